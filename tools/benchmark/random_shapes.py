"""Seeded random cases for the linear algebra, which find the cliffs that chosen shapes hide."""

from __future__ import annotations

import math

import numpy as np

from .jobs import Case, Shape

_CASES = {"matmul": 60, "qr": 15, "inv": 10, "solve": 20, "lstsq": 15}
# Of all inputs and outputs. With fewer, a step times MXNet's engine and not the operator.
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 2**19, 2**22
_MOST_FLOPS = 1e10
# The peers copy an operand, or its gradient, along the axes where it is broadcast.
_MOST_EXPANDED_ELEMENTS = 2**25


def _between(rng: np.random.Generator, low: int, high: int) -> int:
    """Each doubling is equally likely."""
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


def _batch_axes(rng: np.random.Generator) -> tuple[Shape, Shape, Shape]:
    """Returns the result's batch axes, and two that broadcast to them."""
    count = rng.choice([0, 1, 1, 2, 3])
    batch = tuple(_between(rng, 2, round(2 ** (18 / count))) for _ in range(count))
    kind = rng.choice(["same", "same", "shared", "mixed"])
    if kind == "mixed":
        lacks = rng.integers(3, size=count)
        a, b = (tuple(1 if lack == i else n for n, lack in zip(batch, lacks)) for i in (0, 1))
        return batch, a, b
    other = batch if kind == "same" else ()
    return (batch, batch, other) if rng.random() < 0.5 else (batch, other, batch)


def _draw(rng: np.random.Generator, job: str) -> tuple[Case, int]:
    """Returns a case of any size, and the elements of its largest operand once it is expanded."""
    dtype = str(rng.choice(["float32", "float64"]))
    batch, a_batch, b_batch = _batch_axes(rng)
    m, k, n = (_between(rng, 1, 1024 if batch else 2**17) for _ in range(3))
    k = m if job in ("inv", "solve") else k
    expanded = math.prod(batch) * k * max(m, n)
    if job in ("qr", "inv"):
        return Case(job, (*batch, m, k), dtype), 0
    if job != "matmul":
        return Case(job, (*a_batch, m, k), dtype, right=(*b_batch, m, min(n, 256))), expanded
    flags = tuple(flag for flag in ("transa", "transb") if rng.random() < 0.25)
    a = (*a_batch, *((k, m) if "transa" in flags else (m, k)))
    b = (*b_batch, *((n, k) if "transb" in flags else (k, n)))
    if rng.random() < 0.15:
        a, b = ((k,), (*batch, k, n)) if rng.random() < 0.5 else ((*batch, m, k), (k,))
        flags = ()
    return Case(job, a, dtype, right=b, flags=flags), expanded


def random_cases(seed: int) -> list[Case]:
    """Returns the same cases for the same seed."""
    rng = np.random.default_rng(seed)
    cases: list[Case] = []
    for job, count in _CASES.items():
        wanted = len(cases) + count
        while len(cases) < wanted:
            case, expanded = _draw(rng, job)
            elements = sum(math.prod(shape) for shapes in case.shapes() for shape in shapes)
            if (
                _FEWEST_ELEMENTS <= elements <= _MOST_ELEMENTS
                and case.flops() <= _MOST_FLOPS
                and expanded <= _MOST_EXPANDED_ELEMENTS
            ):
                cases.append(case)
    return cases
