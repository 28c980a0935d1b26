"""Checks of the blocks' own arguments. The operators check everything that reaches them."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._batch_error import BatchError


def require_size(owner: str, name: str, size: object, least: int = 1) -> None:
    """Raises ValueError unless `size` is an integer of at least `least`."""
    if not isinstance(size, numbers.Integral) or int(size) < least:
        raise ValueError(f"{owner}: {name} must be an integer >= {least}, got {size!r}")


def require_number(
    owner: str, name: str, value: object, least: float = -math.inf, most: float = math.inf
) -> float:
    """Returns the value if it is a finite number within the bounds."""
    if isinstance(value, numbers.Real) and math.isfinite(value) and least <= float(value) <= most:
        return float(value)
    bounds = [f" {s} {b:g}" for s, b in ((">=", least), ("<=", most)) if math.isfinite(b)]
    raise ValueError(f"{owner}: {name} must be a finite number{' and'.join(bounds)}, got {value!r}")


def require_sample_rate(owner: str, rate: object) -> float:
    """Returns the rate if it is above 0 and at most 1."""
    if isinstance(rate, numbers.Real) and 0 < float(rate) <= 1:
        return float(rate)
    raise ValueError(f"{owner}: sample_rate must be a number in (0, 1], got {rate!r}")


def require_sparse_gradient(owner: str, weight: Any, recording: bool) -> None:
    """Raises an error unless a sample of the weight's rows can get their gradient."""
    if np.dtype(weight.dtype).name not in ("float32", "float64"):
        raise TypeError(
            f"{owner}: a sampled weight must be float32 or float64, the types of MXNet's sparse "
            f"gradients, got {np.dtype(weight.dtype).name}"
        )
    if recording and weight._grad_stype != "row_sparse":
        raise ValueError(
            f"{owner}: with sample_rate < 1 a shared weight must have a row-sparse gradient, got "
            f"{weight.name} with a dense one. Make this head first, and share its weight instead"
        )


def require_label_type(owner: str, dtype: Any, classes: int) -> None:
    """Raises BatchError unless labels of this type can name every class."""
    dtype = np.dtype(dtype)
    if dtype.name not in ("int32", "int64", "float16", "float32", "float64"):
        raise BatchError(
            f"{owner}: label must have type int32, int64, float16, float32 or float64, got {dtype}"
        )
    largest = 2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else np.iinfo(dtype).max
    if classes - 1 > largest:
        raise BatchError(
            f"{owner}: label must have a type that holds all {classes} classes exactly "
            f"(such as int64), got {dtype}"
        )


def require_classes(
    owner: str, label: NDArray[Any], classes: int, ignore_label: int
) -> NDArray[np.int64]:
    """Returns the labels as integers, for code that uses them outside an operator."""
    wide = label.astype(np.float64 if label.dtype.kind == "f" else np.int64)
    good = (wide == ignore_label) | ((wide >= 0) & (wide < classes) & (wide == wide.round()))
    if not good.all():
        row = int(good.argmin())
        raise BatchError(
            f"{owner}: label must be an integer in [0, {classes}) or "
            f"ignore_label ({ignore_label}), got {wide[row]:.17g} at row {row}"
        )
    return wide.astype(np.int64)
