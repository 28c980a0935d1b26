"""Programs and files from commit dc30327, which wrote released-heads/ after one training call."""

import contextlib
import json
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

from mxop_ext import distributed, gluon

FOLDER = Path(__file__).with_name("released-heads")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
SPECIAL = {
    "ClassMarginFace": lambda: gluon.ClassMarginFace([0, 0, 0]),
    "PartialFC": lambda: gluon.PartialFC(3, 0.5, m2=0.5),
    "ShardedMarginSoftmax": lambda: distributed.ShardedMarginSoftmax(3, in_units=3, m2=0.5),
}


def assert_gives_the_saved_losses(block, name):
    loss = block(mx.nd.array(EXPECTED["data"]), mx.nd.array(EXPECTED["label"]))
    np.testing.assert_allclose(loss.asnumpy(), EXPECTED["losses"][name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", EXPECTED["losses"])
def test_parameters_load(name):
    head = SPECIAL[name]() if name in SPECIAL else getattr(gluon, name)(3)
    head.load_parameters(f"{FOLDER}/{name}.params", ctx=mx.current_context())
    assert_gives_the_saved_losses(head, name)


@pytest.mark.parametrize("name", [path.stem[:-7] for path in sorted(FOLDER.glob("*-symbol.json"))])
def test_exported_graphs_load_and_train(name):
    files = f"{FOLDER}/{name}-symbol.json", ["data0", "data1"], f"{FOLDER}/{name}-0000.params"
    block = mx.gluon.SymbolBlock.imports(*files, ctx=mx.current_context())
    assert_gives_the_saved_losses(block, name)
    with mx.autograd.record():
        loss = block(mx.nd.array(EXPECTED["data"]), mx.nd.array(EXPECTED["label"]))
    loss.backward()
    [weight] = [p for p in block.collect_params().values() if p.grad_req != "null"]
    assert np.abs(weight.grad().asnumpy()).max() > 0


def test_subclasses_keep_their_own_attributes_and_children():
    class Mine(gluon.PartialFC):
        def __init__(self, margin):
            self.margin = margin
            super().__init__(5, 0.5, m2=margin)
            self.weights = [1, 2]
            self.scale = self.params.get("scale", shape=(0,), allow_deferred_init=True)
            self.neck = mx.gluon.nn.Sequential()
            self.neck.add(mx.gluon.nn.Dense(3, in_units=3))

    head = Mine(0.3)
    head.initialize()
    head.cast("float64")
    with pytest.warns(UserWarning, match="Consider using HybridSequential"):
        head.hybridize()
    data, label = head.neck(mx.nd.ones((2, 3), dtype="float64")), mx.nd.zeros(2, ctx=mx.cpu(1))
    loss = head(data, label).asnumpy()
    halved = head(data, label, mx.nd.array([0.5], dtype="float64")).asnumpy()
    np.testing.assert_array_equal(2 * halved, loss)
    assert head.margin == 0.3
    assert isinstance(head.scale, mx.gluon.Parameter)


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
