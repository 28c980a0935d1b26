"""The example as a user starts it, and its division of the data."""

import json
import re
import resource
import subprocess
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from PIL import Image

import face_data
import face_results
import train_faces
from face_backbones import make_backbone
from face_sets import LABELS, pack, picture, records_of, write_folders, write_pairs, write_records
from mxop_ext.data import DataWarning
from mxop_ext.data._record_file import RecordFile

SCRIPT = Path(train_faces.__file__)


def run(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.slow
def test_training_beats_raw_pixels_and_the_backbone_needs_no_plugin(tmp_path):
    result = run(SCRIPT, "--steps", 300, "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "of 30 people" in result.stdout
    assert "of 10 unseen people" in result.stdout
    learned, pixels = map(float, re.search(r"AUC (\S+) .*, (\S+) with", result.stdout).groups())
    assert learned > pixels > 0.9
    assert Image.open(tmp_path / "verification.png").format == "PNG"

    prefix = tmp_path / "backbone"
    code = f"""import mxnet as mx
net = mx.gluon.SymbolBlock.imports("{prefix}-symbol.json", ["data"], "{prefix}-0000.params")
print(net(mx.nd.ones((2, 1, 56, 48))).asnumpy().shape, hasattr(mx.nd, "AmSoftmax"))"""
    assert run("-c", code).stdout == "(2, 128) False\n"


@pytest.mark.parametrize(("colour", "shape"), [(False, (1, 56, 48)), (True, (3, 112, 92))])
def test_orl_is_repaired_except_for_two_files(colour, shape):
    with pytest.warns(DataWarning, match="cut short"):
        faces = face_data.read_orl(colour)
    assert (faces.images.shape, faces.people) == ((398, *shape), 40)


def test_the_current_folder_with_strays_and_pair_files_again_and_again(
    tmp_path, monkeypatch, capsys
):
    write_folders(tmp_path, np.repeat(np.arange(5), 2))
    write_pairs(tmp_path / "LFW.BIN")
    strays = [
        "notes.bin",
        "person 0/Thumbs.db",
        "person 1/._0.png",
        *(f"person 2/cut{n}.png" for n in range(12)),
    ]
    for name in strays:
        (tmp_path / name).write_bytes(picture(0)[: 45 * (".png" in name)])
    monkeypatch.chdir(tmp_path)
    for more in ([], ["--resume"], ["--output", "runs/2"], ["--output", "."], ["--overwrite"]):
        train_faces.main(["--data", ".", "--steps", "1", "--batch-size", "4", *more])
        printed = capsys.readouterr()
        assert "6 images of 3 people" in printed.out
        assert "6 pairs of 2 unseen people" in printed.out
        assert re.search(r"LFW.BIN: accuracy \S+ ± \S+, TAR 1.0000 at FAR 0.001", printed.out)
        assert all(f"skipping {tmp_path / name}: " in printed.err for name in strays)
        assert "skipping notes.bin: notes.bin is damaged, or no file of pairs" in printed.err


@pytest.mark.parametrize(
    ("people", "images", "message"), [(3, 2, "at least 4 people"), (4, 1, "needs two images")]
)
def test_unusable_folder_is_explained(tmp_path, people, images, message):
    write_folders(tmp_path, np.repeat(np.arange(people), images))
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        train_faces.main(["--data", str(tmp_path)])


@pytest.mark.parametrize("short_by", [1, 100_000, 1_550_000])
def test_a_full_disk_keeps_the_last_backbone(tmp_path, short_by):
    def export():
        net = make_backbone(None, [mx.cpu()])
        net.hybridize()
        net(mx.nd.ones((1, *face_data.SMALL)))
        face_results.export(net, tmp_path)

    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    export()
    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    # Python ignores the signal, so a write past this limit fails as on a full disk.
    room = max(100, len(before["backbone-0000.params"]) - short_by)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="any earlier one is kept"):
            export()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files() == before
    export()
    assert files().keys() == before.keys()
    assert files() != before


def levels(faces):
    return faces.images[:, 0, 0, 0].astype(int)


@pytest.fixture(params=["all labels", "probes"])
def _both_ways(request, monkeypatch):
    if request.param == "probes":
        monkeypatch.setattr(face_data, "PROBES", 5)


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize(
    ("labels", "packed"),
    [
        (LABELS, False),
        (LABELS, True),
        (np.random.default_rng(0).permutation(LABELS), True),
        (1000 * LABELS + 5, True),
        (LABELS[::-1], True),
    ],
    ids=["folders", "records", "shuffled", "sparse", "reversed"],
)
def test_the_last_people_are_set_aside(tmp_path, labels, packed, colour):
    write_records(tmp_path, records_of(labels)) if packed else write_folders(tmp_path, labels)
    training, test = face_data.load(tmp_path, colour)
    classes = np.unique(labels, return_inverse=True)[1]
    assert (training.people, len(training), test.people) == (6, 18, 2)
    np.testing.assert_array_equal(training.counts(), [3] * 6)
    np.testing.assert_array_equal(np.sort(levels(test)), np.flatnonzero(classes >= 6))
    np.testing.assert_array_equal(test.labels, classes[levels(test)] - 6)
    batch = training.sample(150, np.random.default_rng(0))
    assert (
        batch.images.shape[1:] == test.images.shape[1:] == ((3, 12, 10) if colour else (1, 56, 48))
    )
    np.testing.assert_array_equal(batch.labels, classes[levels(batch)])
    assert set(levels(batch)) == set(np.flatnonzero(classes < 6))


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("image", [0, 17, 18, 23])
@pytest.mark.parametrize("whole_label", [False, True])
def test_damage_never_mixes_the_two_sets(tmp_path, image, whole_label):
    damaged = pack(float(LABELS[image]), bytes(99)) if whole_label else b"text"
    write_records(tmp_path, {**records_of(), image + 1: damaged})

    def both():
        training, test = face_data.load(tmp_path)
        assert training.counts().sum() == 18 - (image < 18 and not whole_label)
        return levels(training.sample(150, np.random.default_rng(0))), levels(test)

    with pytest.warns(DataWarning):
        training, test = both()
    assert set(training) == set(range(18)) - {image}
    assert list(test) == sorted(set(range(18, 24)) - {image})


@pytest.mark.parametrize(("image", "label"), [(2, 7), (21, 0)])
def test_no_person_is_in_both_sets_if_the_probes_miss_a_stray(tmp_path, monkeypatch, image, label):
    monkeypatch.setattr(face_data, "PROBES", 5)
    labels = LABELS.copy()
    labels[image] = label
    write_records(tmp_path, records_of(labels, header=False))
    training, test = face_data.load(tmp_path)
    assert set(labels[levels(training.sample(150, np.random.default_rng(0)))]) == set(range(6))
    assert set(labels[levels(test)]) == {6, 7}


def test_a_large_set_is_not_read_at_the_start(tmp_path, monkeypatch):
    image = picture(0)
    write_records(tmp_path, {key: pack(float(key // 4), image) for key in range(20000)})
    for name, value in {"PROBES": 100, "MOST_TEST_PEOPLE": 10, "MOST_TEST_IMAGES": 30}.items():
        monkeypatch.setattr(face_data, name, value)
    reads, read = [], RecordFile.read
    monkeypatch.setattr(RecordFile, "read", lambda *call: reads.append(call) or read(*call))
    training, test = face_data.load(tmp_path)
    assert (training.people, len(training), test.people, len(test)) == (4990, 19960, 10, 30)
    assert len(reads) < 250


def test_comparison_of_the_heads_takes_gains_seed_by_seed(tmp_path):
    aucs = {"softmax": [0.90, 0.94], "arcface": [0.91, 0.97]}
    runs = {f"--head {h} --steps 1 --seed {s}": a[s] for h, a in aucs.items() for s in (0, 1)}
    (tmp_path / "runs").write_text(json.dumps(runs))
    tool, options = SCRIPT.parents[1] / "tools/compare_heads.py", ["--seeds", 2, "--steps", 1]
    result = run(tool, *options, "--results", tmp_path / "runs", "--heads", *aucs, "cosface")
    assert "| `arcface` | 0.940 | 0.910 | 0.970 | +0.020 ± 0.010 |" in result.stdout, result.stderr
    assert re.search(r"`cosface` \| 0\.[89]", result.stdout)
