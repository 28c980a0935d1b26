"""Types, kinds and lengths of arrays, as the heads need them.

`F` is ``mx.nd`` or ``mx.sym``, and the arrays beside it are of the legacy kinds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import mxnet as mx
import numpy as np

from .._mxnet.operators import Array, is_numpy, operator_function

# As in the loss, a shorter row has no direction.
_SHORTEST = {"float32": 1e-30, "float64": 1e-290}


def loss_type(dtype: Any) -> str:
    """Returns the type of the loss, for data or a weight of the given type."""
    return "float64" if np.dtype(dtype) == np.float64 else "float32"


def without_bfloat16(array: mx.nd.NDArray) -> mx.nd.NDArray:
    """Widens bfloat16, which NumPy would take for integers and few operators know."""
    if np.dtype(array.dtype).names != ("bfloat16",):
        return array
    return mx.nd.amp_cast(array.as_nd_ndarray(), dtype="float32")


def without_amp(F: Any, operator: str) -> Callable[..., Any]:
    """Returns one of MXNet's operators as it is before ``amp.init``.

    AMP would change its inputs' types, with an ``amp_cast`` that fails on a CPU for int64 labels.
    """
    return operator_function(operator, mx.sym.Symbol if F is mx.sym else mx.nd.NDArray)


def read_joined(parts: Sequence[mx.nd.NDArray]) -> np.ndarray[Any, Any]:
    """Returns the values of legacy vectors of one type, on any devices, after a single wait.

    It takes only copies. ``concat`` needs a device's scratch space, and so waits for a backbone.
    """
    filled = [part for part in parts if part.size] or parts[:1]
    if len(filled) == 1:
        return filled[0].asnumpy()
    joined, start = mx.nd.empty(sum(part.size for part in filled), mx.cpu(), parts[0].dtype), 0
    with mx.autograd.pause():
        for part in filled:
            part.copyto(joined[start : start + part.size])
            start += part.size
    return joined.asnumpy()


def of_kind(array: Array, like: Array) -> Array:
    """Returns a legacy array as an ``mx.np`` one, if `like` is such."""
    return array.as_np_ndarray() if is_numpy(like) else array


def total(values: Array, like: Array) -> Array:
    """Returns a legacy array's sum in the kind of `like`. Only NumPy mode has scalars."""
    return of_kind(values, like).sum() if mx.is_np_shape() else of_kind(values.sum(), like)


def _inverse_lengths(F: Any, rows: Array, dtype: str) -> Array:
    """Returns a column of 1 / length. A row that has no direction gets 0, and no gradient."""
    norm = without_amp(F, "norm")
    usable = norm(F.BlockGrad(rows), axis=-1, keepdims=True) >= _SHORTEST[dtype]
    # Moves a zero row away from zero, where the norm's gradient is NaN.
    return usable / norm(F.broadcast_add(rows, 1 - usable), axis=-1, keepdims=True)


def scaled_cosines(
    F: Any, data: Array, weight: Array, of: mx.gluon.Parameter, scale: float, sub_centers: int
) -> Array:
    """Returns the logits against `weight`, the value or the symbol of the parameter `of`."""
    # float16 holds neither the squares of ordinary entries nor their sums.
    dtype, centres = loss_type(of.dtype), of.shape[0]
    rows = F.cast(data, dtype=dtype)
    if np.dtype(of.dtype) != dtype:
        weight = F.cast(weight, dtype=dtype)
    scaled = F.broadcast_mul(rows, _inverse_lengths(F, rows, dtype)) * scale
    # On the raw weight, FullyConnected can infer a deferred width.
    multiply = without_amp(F, "FullyConnected")
    products = multiply(scaled, weight, num_hidden=centres, no_bias=True, flatten=False)
    logits = F.broadcast_mul(products, _inverse_lengths(F, weight, dtype).reshape((-1,)))
    if sub_centers == 1:
        return logits
    return F.max(logits.reshape((-1, centres // sub_centers, sub_centers)), axis=2)
