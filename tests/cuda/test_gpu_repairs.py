"""The repairs of MXNet's own kernels on mx.gpu(). Those are stubs here, so values mean nothing."""

import controls
import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd

import modes

GPU = controls.GPUS[1]


def batch_norm_in_prediction(x):
    with autograd.predict_mode():
        return nd.BatchNorm(x, *(nd.ones(3, GPU) for _ in range(4)))


@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.norm(axis=1),
        lambda x: x.prod(axis=1),
        lambda x: x.mean(axis=1),
        lambda x: x.clip(0, 1),
        lambda x: (x * x).sum().sqrt(),
        lambda x: nd.Dropout(x, cudnn_off=True),
        batch_norm_in_prediction,
    ],
)
def test_a_mended_gradient_stays_on_the_device(function, grad_req):
    """The host would crash on a GPU's memory, which is not mapped for it."""
    for rows in (2, 500, 2):
        x = nd.ones((rows, 3), GPU)
        x.attach_grad(grad_req)
        with autograd.record():
            y = function(x)
        y.backward()
        assert x.grad.asnumpy().shape == x.shape


def test_numpy_matmul_gets_the_plugins_gradient_where_its_own_is_wrong():
    a, b, dy = np.ones((2, 1, 1, 2)), np.arange(12.0).reshape(2, 3, 2, 1), np.ones((2, 3, 1, 1))
    with GPU:
        _, [da, _] = modes.numpy_imperative(mx.np.matmul, [a, b], ["write", "null"], [dy])
    assert da.ravel().tolist() == [6, 9, 24, 27]
