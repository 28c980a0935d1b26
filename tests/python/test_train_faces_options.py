"""The example's heads, sampling, checkpoints and processes, on a tiny InsightFace data set."""

import shutil
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

import compare_heads
import face_heads
import head_references as ref
import mxop_ext
import train_faces
from face_data import Faces
from face_model import Model, Settings
from mpi.launch import launch
from mxop_ext import gluon
from ranks import Ranks
from test_face_records import pack, records_of, write_records


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    # Enough people that sampling leaves some out of a batch of 32.
    write_records(tmp_path, records_of(np.repeat(np.arange(60), 2)))
    monkeypatch.setattr(train_faces, "draw", lambda *_: None)
    return ["--data", str(tmp_path), "--output", str(tmp_path / "output")]


def saved(output, head):
    """Returns the exported backbone and the centres."""
    mxop_ext.load_checkpoint(output / "checkpoint", head)
    backbone = mx.nd.load(f"{output}/backbone-0000.params")
    arrays = [array.asnumpy() for array in (*backbone.values(), head.weight.data())]
    assert all(np.isfinite(array).all() for array in arrays)
    return arrays


@pytest.mark.parametrize("name", face_heads.NAMES)
def test_each_head_takes_a_step(name):
    faces = Faces(np.random.default_rng(0).integers(256, size=(8, 1, 56, 48)), np.arange(8) // 2)
    model = Model(faces, Settings(name), Ranks())
    before = model.head.weight.data().asnumpy()
    loss, _ = model.train_step(0, 1)
    assert np.isfinite(loss)
    assert np.abs(model.head.weight.data().asnumpy() - before).max() > 1e-4


@pytest.mark.parametrize(
    "options",
    [
        "--head subcenter",
        "--head adaface",
        "--head elasticface",
        "--sample-rate 0.7",
        "--gradient-samples 2",
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(arguments, options, tmp_path, monkeypatch, capsys):
    arguments += [*options.split(), "--steps", "4", "--checkpoint-every", "2"]
    head = gluon.ArcFace(45, sub_centers=3 if "subcenter" in options else 1)
    folder, save = tmp_path / "output/checkpoint", mxop_ext.save_checkpoint

    def save_and_keep(folder, *job, step, **options):
        save(folder, *job, step=step, **options)
        shutil.copytree(folder, tmp_path / f"step {step}")

    with monkeypatch.context() as patch:
        patch.setattr(mxop_ext, "save_checkpoint", save_and_keep)
        train_faces.main(arguments)
    unbroken = saved(tmp_path / "output", head)
    shutil.rmtree(tmp_path / "output")
    shutil.copytree(tmp_path / "step 2", folder)
    train_faces.main([*arguments, "--resume"])
    assert "90 images of 45 people.\nResuming after step 2." in capsys.readouterr().out
    for got, wanted in zip(saved(tmp_path / "output", head), unbroken):
        np.testing.assert_array_equal(got, wanted)


def test_resuming_another_run_is_refused(arguments):
    with pytest.raises(SystemExit, match=r"checkpoint\.json is missing"):
        train_faces.main([*arguments, "--resume"])
    train_faces.main([*arguments, "--steps", "2"])
    for options, message in {
        "--head cosface": "of a run with --head arcface, but this one has --head cosface",
        "--seed 1": "of a run with --seed 0, but this one has --seed 1",
        "--steps 1": "has done 2 steps, more than --steps 1",
    }.items():
        with pytest.raises(SystemExit, match=message):
            train_faces.main([*arguments, "--resume", *options.split()])


def test_a_checkpoint_of_the_released_example_resumes(tmp_path):
    # Commit dc30327 wrote it, with +-(i + 1) / 64 in the backbone's i-th parameter and momentum.
    shutil.unpack_archive(Path(__file__).with_name("example-checkpoint-format-1.tar.xz"), tmp_path)
    faces = Faces(np.zeros((8, 1, 56, 48), np.uint8), np.arange(8) // 2)
    model = Model(faces, Settings("adaface"), Ranks())
    assert train_faces.resume(tmp_path / "checkpoint", model) == 1
    assert (model.head.weight.data().asnumpy() == 2).all()
    assert model.head.running_mean.data().asscalar() == 7
    for i, (name, parameter) in enumerate(sorted(model.backbone.collect_params().items())):
        assert (parameter.data().asnumpy() == (i + 1) / 64).all()
        if parameter.grad_req != "null":
            momentum = model.trainer._updaters[0].states[model.trainer._param2idx[name]]
            assert (momentum.asnumpy() == -(i + 1) / 64).all()
    with pytest.raises(mxop_ext.CheckpointError, match="of a run with --head adaface"):
        train_faces.resume(tmp_path / "checkpoint", Model(faces, Settings("cosface"), Ranks()))


def test_bad_rate(capsys):
    with pytest.raises(SystemExit):
        train_faces.main(["--sample-rate", "0"])
    assert "--sample-rate must be in (0, 1], got 0" in capsys.readouterr().err


def test_one_process_needs_no_mpi4py(arguments, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    train_faces.main([*arguments, "--steps", "1"])
    monkeypatch.setenv("PMI_RANK", "1")
    monkeypatch.setenv("PMI_SIZE", "2")
    with pytest.raises(SystemExit, match="error on rank 1: several processes need mpi4py"):
        train_faces.main(arguments)


# One launch does all runs, since starting MXNet takes longer than they do.
RUNS = """
import sys
sys.path.insert(0, sys.argv[1])
import train_faces
train_faces.draw = lambda *_: None
train_step = train_faces.Model.train_step

def step_of_four(model, step, _):
    result = train_step(model, step, 4)
    from mpi4py import MPI
    copied = [p for p in model.backbone.collect_params().values() if p.grad_req != "null"]
    copied += [p for p in model.head.collect_params().values() if p is not model.head.weight]
    copies = [p.data().asnumpy().tobytes() for p in copied]
    assert MPI.COMM_WORLD.bcast(copies) == copies, "the ranks' copies differ"
    return result

train_faces.Model.train_step = step_of_four
for options in ("--head curricularface", "--head adaface --sample-rate 0.5"):
    for name, more in (("whole", "4"), ("resumed", "2"), ("resumed", "4 --resume")):
        output = f"{sys.argv[2]}/{options.split()[1]}-{name}"
        arguments = f"{options} --steps {more}".split()
        train_faces.main(["--data", sys.argv[2], "--output", output, *arguments])
"""


@pytest.mark.usefixtures("arguments")
def test_two_ranks_resume_exactly(tmp_path):
    # Apart from the rest, into whose lines the progress bars would break.
    options = ["-outfile-pattern", tmp_path / "printed"]
    folder = Path(train_faces.__file__).parent
    status, errors = launch(2, "-c", RUNS, folder, tmp_path, options=options)
    assert status == 0, errors
    printed = (tmp_path / "printed").read_text()
    assert printed.count("45 people, in 2 processes") == printed.count("AUC") == 6
    for kind in ("curricularface", "adaface"):
        runs = [saved(tmp_path / f"{kind}-{n}", gluon.ArcFace(45)) for n in ("whole", "resumed")]
        for whole, resumed in zip(*runs):
            np.testing.assert_array_equal(whole, resumed)


def test_a_damaged_image_on_one_rank_ends_both(tmp_path):
    write_records(tmp_path, records_of(np.repeat(np.arange(60), 2)))
    training, _ = train_faces.load(tmp_path)
    first, second = (
        set(training.sample(32, np.random.default_rng([0, 0, rank])).images[:, 0, 0, 0].tolist())
        for rank in range(2)
    )
    image = min(second - first)
    damaged = {image + 1: pack(float(image // 2), b"text")}
    write_records(tmp_path, {**records_of(np.repeat(np.arange(60), 2)), **damaged})
    # This fault comes before the training's first exchange.
    options = ["--data", tmp_path, "--output", tmp_path, "--head", "adaface"]
    status, output = launch(2, train_faces.__file__, *options)
    assert status != 0
    assert f"on rank 1: {tmp_path}/train.rec: record {image + 1} is not an image" in output
    assert "Traceback" not in output


def test_data_that_one_rank_lacks_ends_both(arguments):
    other_rank = [":", "-n", 1, sys.executable, train_faces.__file__, "--data", "nowhere"]
    status, output = launch(1, train_faces.__file__, *arguments, *other_rank)
    assert status != 0
    assert "error on rank 1: nowhere is not a folder" in output


def test_comparison_reads_target_logits_off_the_heads():
    logits = compare_heads.target_logits(gluon.ArcFace(2, in_units=3, scale=1.0))
    np.testing.assert_allclose(logits, ref.arc(0.5)(np.radians(compare_heads.DEGREES)), atol=1e-6)
    table = compare_heads.table({"a": [0.90, 0.94], "b": [0.91, 0.97]})
    assert table.endswith("| `b` | 0.940 | 0.910 | 0.970 | +0.020 ± 0.010 |")
