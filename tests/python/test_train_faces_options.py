"""The example's heads, sampling, checkpoints and processes, on a tiny InsightFace data set."""

import json
import shutil
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

import face_data
import face_results
import mxop_ext
import train_faces
from face_backbones import fingerprint, make_backbone
from face_data import Faces
from face_model import HEADS, DivergedError, Model, Settings
from face_sets import pack, records_of, write_pairs, write_records
from mpi.launch import launch
from mxop_ext import gluon
from ranks import Ranks

# `saved` reads the centres into a plain ArcFace.
pytestmark = pytest.mark.filterwarnings("ignore:.* was saved with other settings")

CPU, TWO = [mx.cpu()], [mx.cpu(0), mx.cpu(1)]


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    # Enough people that sampling leaves some out of a batch of 32.
    write_records(tmp_path, records_of(np.repeat(np.arange(60), 2), size=(40, 32)))
    monkeypatch.setattr(face_results, "draw", lambda *_: None)
    # Two CPU contexts stand in for GPUs.
    monkeypatch.setattr(Ranks, "devices", lambda _, gpus: [mx.cpu(n) for n in gpus or [0]])
    return ["--data", str(tmp_path), "--output", str(tmp_path / "output")]


def saved(output, head):
    """Returns the exported backbone and the centres."""
    mxop_ext.load_checkpoint(output / "checkpoint", head)
    backbone = mx.nd.load(f"{output}/backbone-0000.params")
    arrays = [array.asnumpy() for array in (*backbone.values(), head.weight.data())]
    assert all(np.isfinite(array).all() for array in arrays)
    return arrays


@pytest.mark.parametrize("devices", [CPU, TWO], ids=["one", "two"])
@pytest.mark.parametrize("name", HEADS)
def test_each_head_takes_a_step(name, devices):
    faces = Faces(np.random.default_rng(0).integers(256, size=(8, 1, 56, 48)), np.arange(8) // 2)
    model = Model(faces, Settings(name, scale=20.0, batch_size=5), Ranks(), devices)
    before = model.head.weights[-1].data().asnumpy()
    loss, _ = model.train_step(model.batch(0), 0)
    assert (np.isfinite(loss), model.head.scale) == (True, 20)
    assert np.abs(model.head.weights[-1].data().asnumpy() - before).max() > 1e-4


@pytest.mark.parametrize(
    "options",
    [
        "--head subcenter",
        "--head adaface",
        "--head elasticface",
        "--sample-rate 0.7",
        "--gradient-samples 2",
        "--head adaface --gpus 0,1 --sample-rate 0.7 --workers 2 --batch-size 9 --scale 30",
        "--backbone MobileNet0.25 --batch-size 8",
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


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_is_replaced_only_when_asked(arguments, tmp_path):
    arguments += ["--steps", "1", "--batch-size", "4"]
    train_faces.main([*arguments, "--backbone", "mobilenet0.25"])
    output = tmp_path / "output"
    before = contents(output)
    with pytest.raises(SystemExit, match="already holds a run .* --resume .* --overwrite"):
        train_faces.main([*arguments, "--backbone", "mobilenet0.25"])
    with pytest.raises(SystemExit, match="neither an exported model"):
        train_faces.main([*arguments, "--overwrite", "--backbone", "mistyped"])
    assert contents(output) == before
    train_faces.main([*arguments, "--overwrite"])
    assert saved(output, gluon.ArcFace(45))[-1].shape == (45, 128)
    shutil.rmtree(output / "checkpoint")
    with pytest.raises(SystemExit, match=r"already holds a run \(backbone-symbol.json\)"):
        train_faces.main(arguments)


@pytest.mark.parametrize("other", ["--data .", "--steps 3", "--steps 2 --resume", "--seed 1"])
def test_the_default_run_replaces_only_itself(arguments, other, tmp_path, monkeypatch):
    # The same faces with and without --data, so that no count tells the runs apart.
    faces = face_data.load(tmp_path)
    monkeypatch.setattr(face_data, "load", lambda *_: faces)
    monkeypatch.setattr(train_faces, "STEPS", 1)
    monkeypatch.chdir(tmp_path)
    train_faces.main([])
    train_faces.main([])
    if "--resume" not in other:
        with pytest.raises(SystemExit, match="already holds a run"):
            train_faces.main(other.split())
        other += " --overwrite"
    train_faces.main(other.split())
    before = contents(tmp_path / "output")
    with pytest.raises(SystemExit, match="already holds a run"):
        train_faces.main([])
    assert contents(tmp_path / "output") == before


def test_a_resumed_run_names_the_options_that_changed(arguments, capsys):
    arguments += ["--batch-size", "4"]
    chosen = ["--steps", "2", "--scale", "30", "--learning-rate", "0.001"]
    train_faces.main([*arguments, *chosen])
    train_faces.main([*arguments, *chosen, "--resume"])
    assert " was " not in "".join(capsys.readouterr())
    train_faces.main([*arguments, "--steps", "2", "--resume"])
    assert [line for line in "".join(capsys.readouterr()).splitlines() if " was " in line] == [
        "--scale was 30.0 until step 2, and is 16.0 now.",
        "--learning-rate was 0.001 until step 2, and is 0.01 now.",
    ]


@pytest.mark.parametrize(
    ("every", "message"),
    [("99", "not been finite for 20 steps in a row"), ("3", "may have diverged: 2 steps")],
)
def test_a_diverged_run_stops_and_keeps_its_files(arguments, every, message, tmp_path):
    arguments += ["--batch-size", "4", "--checkpoint-every", every]
    train_faces.main([*arguments, "--steps", "3"])
    before = contents(tmp_path / "output")
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        train_faces.main([*arguments, "--steps", "99", "--resume", "--learning-rate", "1e38"])
    assert contents(tmp_path / "output") == before


def test_a_backbone_that_is_not_finite_is_not_exported(tmp_path):
    """Its embeddings are finite, and an earlier release's checkpoint may hold one."""
    net = make_backbone(None, CPU)
    net.hybridize()
    net(mx.nd.ones((1, *face_data.SMALL))).wait_to_read()
    face_results.export(net, tmp_path)
    before = contents(tmp_path)
    net[-1].running_var.data()[0] = np.inf
    with pytest.raises(DivergedError, match="running_var is not finite"):
        face_results.export(net, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("devices", [CPU, TWO], ids=["one", "two"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_the_released_example_resumes(tmp_path, devices, version):
    # Commits dc30327 and 0e351c1 wrote them, with +-(i + 1) / 64 in the backbone's i-th parameter
    # and momentum.
    archive = Path(__file__).with_name(f"example-checkpoint-format-{version}.tar.xz")
    shutil.unpack_archive(archive, tmp_path)
    with pytest.raises(SystemExit, match="already holds a run"):
        train_faces.main(["--output", str(tmp_path)])
    faces = Faces(np.zeros((8, 1, 56, 48), np.uint8), np.arange(8) // 2)
    model = Model(faces, Settings("adaface"), Ranks(), devices)
    assert train_faces.resume(tmp_path / "checkpoint", model, {"steps": 9}) == 1
    assert all((weight.data().asnumpy() == 2).all() for weight in model.head.weights)
    assert model.head.running_mean.data().asscalar() == 7
    for i, (name, parameter) in enumerate(sorted(model.backbone.collect_params().items())):
        assert (parameter.data(devices[-1]).asnumpy() == (i + 1) / 64).all()
        if parameter.grad_req != "null":
            momentum = model.trainer._updaters[-1].states[model.trainer._param2idx[name]]
            assert (momentum.asnumpy() == -(i + 1) / 64).all()
    other = Model(faces, Settings("cosface"), Ranks(), devices)
    with pytest.raises(mxop_ext.CheckpointError, match="of a run with --head adaface"):
        train_faces.resume(tmp_path / "checkpoint", other, {})


@pytest.mark.parametrize("backbone", [None, "squeezenet1.1", "exported"])
def test_dropout_follows_the_seed_on_a_gpu_too(backbone, tmp_path):
    """That needs cudnn_off, which must not make an earlier run's backbone pass for another."""
    faces = Faces(np.zeros((8, 3, 32, 32), np.uint8), np.arange(8) // 2)
    if backbone == "exported":
        net, backbone = make_backbone(None, CPU), str(tmp_path / "given")
        net.hybridize()
        net(mx.nd.array(faces.images))
        net.export(backbone)
    model = Model(faces, Settings(backbone=backbone), Ranks(), CPU)
    model.train_step(model.batch(0), 0)
    model.backbone.export(str(tmp_path / "trained"))
    nodes = json.loads((tmp_path / "trained-symbol.json").read_text())["nodes"]
    assert [node["attrs"]["cudnn_off"] for node in nodes if node["op"] == "Dropout"] == ["True"]
    if backbone:
        assert model.identity()["--backbone {}"] == fingerprint(make_backbone(backbone, CPU))


@pytest.mark.parametrize(
    "options",
    ["--sample-rate 0", "--scale nan", "--batch-size 3 --gpus 0,1", "--gradient-samples 0"],
)
def test_bad_options(options, capsys):
    with pytest.raises(SystemExit):
        train_faces.main(options.split())
    assert f"{options.split()[0]} must be " in capsys.readouterr().err


def test_a_gpu_that_is_not_there():
    with pytest.raises(SystemExit, match=r"--gpus 0,99 must name each GPU once.* MXNet sees \d"):
        train_faces.main(["--gpus", "0,99"])


@pytest.mark.parametrize("name", ["resnet18_v2", "mobilenetv2_0.25", "squeezenet1.1"])
def test_a_model_of_the_zoo_trains_in_colour_at_the_datas_size(arguments, name, tmp_path, capsys):
    write_pairs(tmp_path / "lfw.bin")
    train_faces.main([*arguments, "--backbone", name, "--steps", "1", "--batch-size", "16"])
    assert "lfw.bin: accuracy" in capsys.readouterr().out
    graph = mx.sym.load(f"{tmp_path}/output/backbone-symbol.json")
    assert graph.infer_shape(data=(2, 3, 40, 32))[1] == [(2, 512)]


def export_as_insightface(prefix, with_head=False):
    """Returns the parameters of epoch 7. The file also has centres, which the graph may lack."""
    net = mx.sym.Convolution(mx.sym.var("input") / 255, num_filter=2, kernel=(3, 3), name="conv")
    net = mx.sym.FullyConnected(mx.sym.LeakyReLU(net, act_type="prelu", name="relu"), num_hidden=6)
    net = mx.sym.BatchNorm(net, name="fc1")
    whole = mx.sym.AmSoftmax(net, num_hidden=3, name="fc7")
    executor = whole.simple_bind(mx.cpu(), input=(2, 3, 40, 32))
    params = {n: a for n, a in executor.arg_dict.items() if n not in ("input", "fc7_label")}
    for epoch in (3, 7):
        for array in (*params.values(), *executor.aux_arrays):
            array[:] = mx.nd.random.uniform(0.5, 1, array.shape)
        graph = whole if with_head else net
        mx.model.save_checkpoint(str(prefix), epoch, graph, params, executor.aux_dict)
    return params


@pytest.mark.parametrize("ending", ["", ",7", "-symbol.json", "-0007.params"])
def test_an_exported_model_goes_on_from_its_weights(arguments, tmp_path, ending):
    start = export_as_insightface(tmp_path / "r[1]")["conv_weight"].asnumpy()
    arguments += ["--backbone", f"{tmp_path}/r[1]{ending}", "--gpus", "0,1"]
    train_faces.main([*arguments, "--steps", "1"])
    train_faces.main([*arguments, "--steps", "2", "--resume"])
    trained = mx.nd.load(f"{tmp_path}/output/backbone-0000.params")["arg:conv_weight"].asnumpy()
    assert 0 < np.abs(trained - start).max() < 0.05
    graph = tmp_path / "r[1]-symbol.json"
    graph.write_text(graph.read_text().replace('"255"', '"128"'))
    with pytest.raises(SystemExit, match="is of a run with --backbone of checksum"):
        train_faces.main([*arguments, "--steps", "3", "--resume"])


@pytest.mark.parametrize("first", [[], ["--backbone", "mobilenet0.25"]], ids=["grey", "colour"])
def test_a_runs_own_export_goes_on_as_a_backbone(arguments, first, tmp_path, capsys):
    write_pairs(tmp_path / "lfw.bin")
    arguments += ["--steps", "1", "--batch-size", "8"]
    train_faces.main([*arguments, *first])
    before = mx.nd.load(f"{tmp_path}/output/backbone-0000.params")
    again = ["--backbone", f"{tmp_path}/output/backbone", "--learning-rate", "1e-6", "--seed", "1"]
    train_faces.main([*arguments, *again, "--overwrite"])
    printed = capsys.readouterr().out
    assert printed.count("lfw.bin: accuracy") == 2
    assert "infer_shape" not in printed
    after = mx.nd.load(f"{tmp_path}/output/backbone-0000.params")
    changes = [(after[n] - before[n]).abs().max().asscalar() for n in before if "weight" in n]
    assert 0 < max(changes) < 0.01


def test_many_damaged_images_end_the_run_unless_allowed(arguments, tmp_path):
    records = records_of(np.repeat(np.arange(60), 2))
    damaged = {key: pack(key // 2, bytes(99)) for key in range(1, 90, 2)}
    write_records(tmp_path, {**records, **damaged})
    with pytest.raises(SystemExit, match="too many damaged images: 11 "):
        train_faces.main([*arguments, "--steps", "1"])
    train_faces.main([*arguments, "--steps", "1", "--max-damaged", "45"])


def test_a_backbone_that_cannot_serve_is_explained(arguments, tmp_path):
    export_as_insightface(tmp_path / "whole", with_head=True)
    export_as_insightface(tmp_path / "cut")
    (tmp_path / "cut-0007.params").write_bytes(b"text")
    for name, message in {
        "resnet": "is neither an exported model.* nor one of alexnet, densenet121",
        f"{tmp_path}/whole": r"must take images alone .* takes \['input', 'fc7_label'\]",
        f"{tmp_path}/whole,4": "has no .*whole-0004.params beside it",
        f"{tmp_path}/cut": "cut-0007.params cannot be read",
        "inceptionv3": r"cannot take images of shape \(3, 40, 32\)",
    }.items():
        with pytest.raises(SystemExit, match=f"error: .*{message}"):
            train_faces.main([*arguments, "--backbone", name])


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
import face_results, train_faces
face_results.draw = lambda *_: None
train_step = train_faces.Model.train_step

def step_at_one_rate(model, batch, _):
    result = train_step(model, batch, 0)
    from mpi4py import MPI
    copied = [p for p in model.backbone.collect_params().values() if p.grad_req != "null"]
    copied += [p for p in model.head.collect_params().values() if p is not model.head.weight]
    copies = [p.data().asnumpy().tobytes() for p in copied]
    assert MPI.COMM_WORLD.bcast(copies) == copies, "the ranks' copies differ"
    return result

train_faces.Model.train_step = step_at_one_rate
for options in ("--head curricularface", "--head adaface --sample-rate 0.5"):
    for name, more in (("whole", "4"), ("resumed", "2"), ("resumed", "4 --resume")):
        output = f"{sys.argv[2]}/{options.split()[1]}-{name}"
        arguments = f"{options} --steps {more}".split()
        train_faces.main(["--data", sys.argv[2], "--output", output, *arguments])
"""


@pytest.mark.slow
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


@pytest.mark.slow
def test_two_ranks_train_past_a_damaged_image(tmp_path):
    write_records(tmp_path, {**records_of(), 2: pack(0.0, bytes(99))})
    options = ["--data", tmp_path, "--output", tmp_path, "--steps", 2]
    status, output = launch(2, train_faces.__file__, *options)
    assert status == 0, output
    assert f"skipping {tmp_path}/train.rec: record 2: not an image" in output


@pytest.mark.slow
def test_data_that_one_rank_lacks_ends_both(arguments):
    other_rank = [":", "-n", 1, sys.executable, train_faces.__file__, "--data", "nowhere"]
    status, output = launch(1, train_faces.__file__, *arguments, *other_rank)
    assert status != 0
    assert "error on rank 1: nowhere is not a folder" in output
