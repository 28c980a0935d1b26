"""One small worked example for each operator, for ``python -m mxop_ext``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable

import mxnet as mx
import numpy as np

from .ops.linalg import batch_l2_norm_squared, inv, lstsq, matmul, qr, solve
from .ops.margin import am_softmax, l_softmax, margin_softmax_loss, top_classes


@dataclass(frozen=True)
class KnownValue:
    """A function of one array, its value, and the gradient of that value's sum."""

    function: Callable[[mx.nd.NDArray], Any]
    argument: Sequence[Any]
    value: Sequence[Any]
    gradient: Sequence[Any]

    def check(self) -> None:
        """Raises AssertionError unless both come out right to the five digits given."""
        for dtype in ("float32", "float64"):
            x = mx.nd.array(self.argument, dtype=dtype)
            x.attach_grad()
            with mx.autograd.record():
                y = self.function(x)
            y.backward()
            for got, expected in ((y, self.value), (x.grad, self.gradient)):
                np.testing.assert_allclose(got.asnumpy(), expected, rtol=1e-4, atol=1e-5)


def _identity_like(x: mx.nd.NDArray) -> mx.nd.NDArray:
    return mx.nd.eye(2, dtype=x.dtype)


KNOWN_VALUES = {
    # The target's slope is cos(0.5) + sin(0.5) * 0.6 / 0.8. These numbers lose nothing in TF32.
    "AmSoftmax": KnownValue(
        lambda x: am_softmax(x, _identity_like(x), mx.nd.zeros(1), num_hidden=2, s=5),
        argument=[[3, 4]],
        value=[[0.715045, 4]],
        gradient=[[1.23715, 1]],
    ),
    # The target's logit is (x^2 - y^2) / |(x, y)| / 2 + x / 2.
    "LSoftmax": KnownValue(
        lambda x: l_softmax(x, _identity_like(x), mx.nd.zeros(1), num_hidden=2),
        argument=[[3, 4]],
        value=[[0.8, 4]],
        gradient=[[1.184, 0.312]],
    ),
    "mxop_margin_softmax_loss": KnownValue(
        lambda x: margin_softmax_loss(x, _identity_like(x), mx.nd.zeros(1), m2=0.5),
        argument=[[0.6, 0.8]],
        value=[42.0474],
        gradient=[[-81.394, 61.045]],
    ),
    "mxop_top_classes": KnownValue(
        lambda x: top_classes(x, _identity_like(x), 2)[0],
        argument=[[3, 4]],
        value=[[0.8, 0.6]],
        gradient=[[0, 0]],
    ),
    "mxop_qr": KnownValue(
        lambda x: mx.nd.concat(*qr(x)),
        argument=[[3, 1, 2], [4, 2, 1]],
        value=[[-0.6, -0.8, -5, -2.2, -2], [-0.8, 0.6, 0, 0.4, -1]],
        gradient=[[0.168, -1.4, -1.4], [-1.376, -0.2, -0.2]],
    ),
    "mxop_inv": KnownValue(
        inv,
        argument=[[1, 2], [3, 5]],
        value=[[-5, 2], [3, -1]],
        gradient=[[-6, 4], [3, -2]],
    ),
    "mxop_solve": KnownValue(
        lambda x: solve(x, mx.nd.ones(2, dtype=x.dtype)),
        argument=[[1, 2], [3, 5]],
        value=[-3, 2],
        gradient=[[-6, 4], [3, -2]],
    ),
    # The value is (x + y) / (x^2 + y^2).
    "mxop_lstsq": KnownValue(
        lambda x: lstsq(x, mx.nd.ones(2, dtype=x.dtype)),
        argument=[[1], [2]],
        value=[0.6],
        gradient=[[-0.04], [-0.28]],
    ),
    "mxop_matmul": KnownValue(
        lambda x: matmul(x, x),
        argument=[[1, 2], [3, 4]],
        value=[[7, 10], [15, 22]],
        gradient=[[7, 11], [9, 13]],
    ),
    "mxop_batch_l2_norm_squared": KnownValue(
        batch_l2_norm_squared,
        argument=[[1, 2], [3, 4]],
        value=[5, 25],
        gradient=[[2, 4], [6, 8]],
    ),
}
