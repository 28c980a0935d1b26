"""The sums of squares of many arrays, with one call for each device and type, and one wait."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from .arrays import loss_type, read_joined, without_amp, without_bfloat16


def sums_of_squares(arrays: Sequence[NDArray]) -> np.ndarray[Any, Any]:
    """Returns each legacy array's, in float64. A sparse one stays sparse."""
    groups: dict[Any, dict[int, NDArray]] = {}
    for index, array in enumerate(map(without_bfloat16, arrays)):
        if math.prod(array.shape):
            groups.setdefault((array.ctx, array.dtype), {})[index] = array
    sums = np.zeros(len(arrays))
    if groups:
        parts = [_graph(dtype, len(each))(*each.values()) for (_, dtype), each in groups.items()]
        sums[[index for each in groups.values() for index in each]] = read_joined(parts)
    # Beyond 1e19, only float32's squares overflow.
    if again := [i for i in np.flatnonzero(np.isinf(sums)) if arrays[i].dtype == np.float32]:
        sums[again] = sums_of_squares([arrays[i].astype("float64") for i in again])
    return sums


@functools.lru_cache(32)
def _graph(dtype: Any, count: int) -> mx.nd.CachedOp:
    """It joins the sums of so many arrays. A call for each would take 60 microseconds."""
    cast, join, squares = (
        without_amp(mx.sym, name) for name in ("Cast", "Concat", "_mxop_sum_of_squares")
    )
    arrays = [mx.sym.var(f"array{place}") for place in range(count)]
    if np.dtype(dtype) != loss_type(dtype):
        arrays = [cast(array, dtype=loss_type(dtype)) for array in arrays]
    return mx.nd.CachedOp(cast(join(*map(squares, arrays), dim=0), dtype="float64"))
