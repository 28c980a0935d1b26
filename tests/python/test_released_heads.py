"""Programs and files from commits dc30327 and 0e351c1, which saved heads after a training call."""

import contextlib
import json
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mpi4py import MPI

from modes import as_list
from mxop_ext import gluon
from released import unpack_0e351c1

TWO = [mx.cpu(0), mx.cpu(1)]
GRAPHS = [
    "AdaFace",
    "AmSoftmax",
    "ArcFace",
    "ClassMarginFace",
    "CosFace",
    "ElasticFace",
    "MagFace",
    "MarginSoftmaxLoss",
    "SphereFace",
    "SubCenterArcFace",
]
EXPORTED = {"dc30327": GRAPHS, "0e351c1": [*GRAPHS, "CurricularFace"]}
SAVED = {
    "dc30327": [*GRAPHS, "PartialFC", "ShardedMarginSoftmax"],
    "0e351c1": [*GRAPHS, "CurricularFace", "PartialFC", "AdaFace-devices"],
}
SPECIAL = {
    "AdaFace-devices": lambda: gluon.AdaFace(3, devices=TWO),
    "ClassMarginFace": lambda: gluon.ClassMarginFace([0, 0, 0]),
    "PartialFC": lambda: gluon.PartialFC(3, 0.5, m2=0.5),
    "ShardedMarginSoftmax": lambda: gluon.MarginSoftmaxLoss(3, m2=0.5, comm=MPI.COMM_WORLD),
}


def each_head(names):
    pairs = [(release, name) for release in names for name in names[release]]
    return pytest.mark.parametrize(("release", "name"), pairs)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return unpack_0e351c1(tmp_path_factory.mktemp("released"))


@pytest.fixture
def folder(release, unpacked):
    folders = {"dc30327": Path(__file__).with_name("released-heads"), "0e351c1": unpacked / "heads"}
    return folders[release]


def expected_in(folder):
    return json.loads((folder / "expected.json").read_text())


def batch_in(folder):
    return [mx.nd.array(expected_in(folder)[key]) for key in ("data", "label")]


def assert_gives_the_saved_losses(block, folder, name):
    batch = batch_in(folder)
    if name.endswith("-devices"):
        batch = [[array.as_in_context(TWO[0])] for array in batch]
    [loss] = as_list(block(*batch))
    expected = expected_in(folder)["losses"][name]
    np.testing.assert_allclose(loss.asnumpy(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("release", SAVED)
def test_no_stored_head_is_left_out(release, folder):
    assert set(expected_in(folder)["losses"]) == set(SAVED[release])
    assert {path.stem[:-7] for path in folder.glob("*-symbol.json")} == set(EXPORTED[release])


@each_head(SAVED)
def test_parameters_load(folder, name):
    head = SPECIAL[name]() if name in SPECIAL else getattr(gluon, name)(3)
    head.load_parameters(f"{folder}/{name}.params", ctx=mx.current_context())
    assert_gives_the_saved_losses(head, folder, name)


@each_head(EXPORTED)
def test_exported_graphs_load_and_train(folder, name):
    files = f"{folder}/{name}-symbol.json", ["data0", "data1"], f"{folder}/{name}-0000.params"
    block = mx.gluon.SymbolBlock.imports(*files, ctx=mx.current_context())
    assert_gives_the_saved_losses(block, folder, name)
    batch = batch_in(folder)
    with mx.autograd.record():
        loss = block(*batch)
    loss.backward()
    [weight] = [p for p in block.collect_params().values() if p.grad_req != "null"]
    assert np.abs(weight.grad().asnumpy()).max() > 0


def test_a_trainer_goes_on_from_its_saved_states(unpacked):
    """Commit 0e351c1 saved after two steps, and noted the weights after the third."""
    folder = unpacked / "trainer"
    expected = expected_in(folder)
    net = mx.gluon.nn.Dense(3, in_units=3, prefix="net_")
    head = gluon.ArcFace(5, in_units=3, scale=4.0, devices=TWO, prefix="head_")
    net.load_parameters(f"{folder}/net.params", ctx=TWO)
    head.load_parameters(f"{folder}/head.params")
    params = {**net.collect_params(), **head.collect_params()}
    trainer = gluon.Trainer(params, "adam")  # The learning rate comes from the file too.
    trainer.load_states(f"{folder}/adam.states")
    data, labels = (mx.gluon.utils.split_and_load(array, TWO) for array in batch_in(folder))
    with mx.autograd.record():
        losses = head([net(part) for part in data], labels)
    mx.autograd.backward(losses)
    trainer.step(4)
    assert params.keys() == expected["weights"].keys()
    for name, weight in expected["weights"].items():
        for copy in params[name].list_data():
            np.testing.assert_allclose(copy.asnumpy(), weight, rtol=1e-5, atol=1e-6, err_msg=name)


def test_a_symbol_may_leave_the_label_out():
    loss = gluon.ArcFace(5, prefix="head_")(mx.sym.var("data"), None)
    assert loss.list_arguments() == ["data", "head_weight", "head_fwd_label"]


@pytest.mark.parametrize(
    "layout", [{}, {"sample_rate": 0.5}, {"devices": [mx.cpu(0), mx.cpu(1)]}], ids=str
)
@pytest.mark.parametrize("name", ["ArcFace", "AdaFace", "ClassMarginFace", "PartialFC"])
def test_a_loop_that_catches_mxnet_errors_drops_any_bad_batch(name, layout):
    classes = [0.1] * 5 if name == "ClassMarginFace" else 5
    head = getattr(gluon, name)(classes, in_units=3, **{"sample_rate": 1.0, **layout})
    head.initialize()
    data, label = mx.nd.ones((4, 3)), mx.nd.arange(4)
    for batch, culprit in [
        ((data, label[:3]), "label"),
        ((data, label + 4), "label"),
        ((data, label.astype("uint8")), "label"),
        ((data, label.asnumpy()), "label"),
        ((data[:, :2], label), "data|weight"),
        ((data, label, label[:3]), "sample_weight"),
    ]:
        with pytest.raises(mx.MXNetError, match=f"({culprit}) must"), mx.autograd.record():
            head(*batch).wait_to_read()
        with contextlib.suppress(mx.MXNetError):
            mx.nd.waitall()
    assert np.isfinite(head(data, label).asnumpy()).all()
