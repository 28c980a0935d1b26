"""The check of a batch's labels on the host, before any work on them is queued."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from ..errors import BatchError

LABEL_TYPES = ("int32", "int64", "float16", "float32", "float64")


def read_labels(
    owner: str,
    label: mx.nd.NDArray | NDArray[Any],
    classes: int,
    ignore_label: int | None,
    casts: Sequence[str] = (),
) -> NDArray[Any]:
    """Returns the labels' values, or raises BatchError. It waits for them and nothing else.

    `casts` are the types that they go through before they are used.
    """
    try:
        values = (label if isinstance(label, np.ndarray) else label.asnumpy()).ravel()
        for dtype in casts:
            values = values.astype(dtype)
        _require_type(owner, values.dtype, classes)
        wide = values.astype(np.float64)
        good = (wide >= 0) & (wide < classes) & (wide == np.floor(wide))
        if ignore_label is not None:
            good |= wide == ignore_label
    except MemoryError:  # As the operator would report it.
        raise mx.MXNetError(f"{owner}: the process is out of memory") from None
    if not good.all():
        row = int(good.argmin())
        ignored = "" if ignore_label is None else f" or ignore_label ({ignore_label})"
        raise BatchError(
            f"{owner}: label must be an integer in [0, {classes}){ignored}, "
            f"got {wide[row]:.15g} at row {row}"
        )
    return values


def _require_type(owner: str, dtype: np.dtype[Any], classes: int) -> None:
    if dtype.name not in LABEL_TYPES:
        raise BatchError(
            f"{owner}: label must have type int32, int64, float16, float32 or float64, got {dtype}"
        )
    largest = 2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else np.iinfo(dtype).max
    if classes - 1 > largest:
        raise BatchError(
            f"{owner}: label must have a type that holds all {classes} classes exactly "
            f"(such as int32), got {dtype}"
        )
