"""Checks of plain arguments. The operators check everything that reaches them."""

from __future__ import annotations

import math
import numbers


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


def require_angle(owner: str, name: str, value: object, least: float = -math.inf) -> float:
    """Returns the value likewise, if it can be an angle in radians."""
    angle = require_number(owner, name, value, least)
    if abs(angle) > math.pi:
        raise ValueError(
            f"{owner}: {name} must be in radians, from -pi to pi, got {angle:g} "
            f"(so many degrees are {math.radians(angle):.3g} radians)"
        )
    return angle


def require_sample_rate(owner: str, rate: object) -> float:
    """Returns the rate if it is above 0 and at most 1."""
    if isinstance(rate, numbers.Real) and 0 < float(rate) <= 1:
        return float(rate)
    raise ValueError(f"{owner}: sample_rate must be a number in (0, 1], got {rate!r}")
