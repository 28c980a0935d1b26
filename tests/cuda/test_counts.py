"""How many calls the operators make. Without a GPU, these counts stand for their times."""

import controls
import mxnet as mx
import numpy as np
import pytest

import mxop_ext


def count_step(function, *shapes):
    """The calls of one forward and backward pass on float32 arrays. No kernel really runs."""
    arrays = [mx.nd.zeros(shape, controls.GPUS[0]) for shape in shapes]
    for array in arrays:
        array.attach_grad()
    with controls.only_counting() as counts:
        with mx.autograd.record():
            outputs = function(*arrays)
        mx.autograd.backward(outputs)
    return counts


@pytest.mark.parametrize("batch", [2, 64])
def test_batched_matmul_makes_one_call_for_each_product(batch):
    counts = count_step(mxop_ext.matmul, (batch, 128, 128), (batch, 128, 128))
    assert (counts["products"], counts["launches"], counts["waits"]) == (3, 0, 0)


def test_each_kind_of_call_is_counted():
    """A small inverse is one kernel, with a flag that is cleared before it and read after it."""
    matrix = mx.nd.array(2 * np.eye(3), controls.GPUS[0])
    with controls.counting() as counts:
        mxop_ext.inv(matrix)
    assert counts == {"selections": 1, "launches": 1, "memsets": 1, "copies": 1, "waits": 1}
