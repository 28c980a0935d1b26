"""Weighs each sample's loss, as Gluon's losses do."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np

from .._batch_error import BatchError
from .._mxnet.operators import Array
from ..ops.arrays import loss_type


def apply_sample_weight(F: Any, loss: Array, sample_weight: Array | None, dtype: str) -> Array:
    """Returns the (N,) legacy losses of the given type, times a checked `sample_weight`."""
    if sample_weight is None:
        return loss
    # Flat, because a column would broadcast the losses to (N, N).
    weights = F.cast(sample_weight.as_nd_ndarray().reshape((-1,)), dtype=dtype)
    return F.broadcast_mul(loss, weights if F is mx.sym else weights.as_in_context(loss.ctx))


def check_sample_weight(owner: str, sample_weight: object, rows: int, dtype: Any) -> None:
    """Raises an error unless it suits a batch of this size and type."""
    if not isinstance(sample_weight, mx.nd.NDArray):
        raise BatchError(
            f"{owner}: sample_weight must be an MXNet array, got {type(sample_weight).__name__}"
        )
    types = ["float64"] if loss_type(dtype) == "float64" else ["float16", "float32"]
    shapes = ((rows,), (rows, 1))
    given = np.dtype(sample_weight.dtype).name
    if given not in types or not (sample_weight.size == 1 or sample_weight.shape in shapes):
        raise BatchError(
            f"{owner}: sample_weight must be {' or '.join(types)} of shape {shapes[0]} or "
            f"{shapes[1]}, got {given} of shape {sample_weight.shape}"
        )
