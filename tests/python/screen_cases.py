"""Centres that are hard on the screen, and what its tests need to know of the device."""

import numpy as np
import pytest

import modes
import mxop_ext

KINDS = ["random", "crowded", "sparse", "one axis", "wild lengths", "ternary"]


def rows_of(kind, count, dim, rng):
    rows = rng.standard_normal((count, dim))
    if kind == "crowded":
        rows = 0.2 * rows + np.sin(np.arange(1, dim + 1))
    elif kind == "sparse":
        rows *= (rng.random((count, dim)) < 4 / dim) | np.eye(dim, dtype=bool)[
            np.arange(count) % dim
        ]
    elif kind == "one axis":
        rows[:, dim // 2] += 1.5 * np.sqrt(dim)
    elif kind == "wild lengths":
        rows *= 10 ** rng.uniform(-25, 25, (count, 1))
    elif kind == "ternary":
        rows = np.sign(rows) * ((np.abs(rows) > 0.3) | (np.arange(dim) == 0))
    return rows.astype("float32")


def arrays(kind, batch, dim, centres):
    """Returns embeddings and centres."""
    rng = np.random.default_rng(0)
    return rows_of(kind, batch, dim, rng), rows_of(kind, centres, dim, rng)


def has_screen():
    """A GPU and the baseline have none."""
    return modes.computes_on_cpu() and mxop_ext.runtime_info().isa != "baseline"


def require_screen():
    if not has_screen():
        pytest.skip("this device has no screen")
