"""The files in released-heads/ were written by commit dc30327, after one call in training mode."""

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
