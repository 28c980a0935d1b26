"""The sums of squares of many arrays, with one call and one read for each device and type."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from .arrays import loss_type, without_amp, without_bfloat16
from .linalg import batch_l2_norm_squared


def sums_of_squares(arrays: Sequence[NDArray]) -> np.ndarray[Any, Any]:
    """Returns each legacy array's, in float64. A sparse one stays sparse."""
    groups: dict[Any, dict[int, NDArray]] = {}
    for index, array in enumerate(arrays):
        # This is a view of a sparse array's rows, where `data` would copy them.
        dense = array if array.stype == "default" else mx.nd.from_dlpack(array.to_dlpack_for_read())
        if dense.size:
            dense = without_bfloat16(dense)
            groups.setdefault((dense.ctx, dense.dtype), {})[index] = dense
    queued = []
    for (_, dtype), group in groups.items():
        shapes = [array.shape for array in group.values()]
        rows = _graph(dtype, tuple(len(shape) > 1 for shape in shapes))(*group.values())
        queued.append((list(group), rows, [shape[0] if shape[1:] else 1 for shape in shapes]))
    sums = np.zeros(len(arrays))
    for indices, rows, heights in queued:
        sums[indices] = np.add.reduceat(rows.asnumpy(), np.cumsum([0, *heights[:-1]]), dtype=float)
    for (_, dtype), group in groups.items():  # Beyond 1e19, only float32's squares overflow.
        for index in [i for i in group if np.isinf(sums[i]) and dtype == np.float32]:
            [sums[index]] = sums_of_squares([group[index].astype("float64")])
    return sums


@functools.lru_cache(32)
def _graph(dtype: Any, have_rows: tuple[bool, ...]) -> mx.nd.CachedOp:
    """It joins the sums of all arrays' rows. A call for each array would take 60 microseconds."""
    parts = []
    for place, has_rows in enumerate(have_rows):
        array = mx.sym.var(f"array{place}")
        if np.dtype(dtype) != loss_type(dtype):
            array = without_amp(mx.sym, "Cast")(array, dtype=loss_type(dtype))
        parts.append(batch_l2_norm_squared(array if has_rows else array.reshape((1, -1))))
    return mx.nd.CachedOp(without_amp(mx.sym, "Concat")(*parts, dim=0))
