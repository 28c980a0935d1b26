"""The loss's three matrix products alone, in the fastest way that MKL or OpenBLAS offers."""

from __future__ import annotations

import functools
import time
from typing import Any, Callable

import numpy as np
import torch

from .jobs import Case, NumpyArray

VERSION = f"PyTorch {torch.__version__}"

Product = Callable[[], Any]


def to_numpy(array: Any) -> NumpyArray:
    """Returns one of a step's results as a NumPy array."""
    return np.asarray(array)


def _seconds(product: Product) -> float:
    """The shorter of two runs, or of as many as fit into half a second."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.5:
        start = time.perf_counter()
        product()
        times.append(time.perf_counter() - start)
    return min(times)


def _fastest_products(multiply: Any, arrays: list[Any]) -> tuple[float, list[Product]]:
    """Each product may have the logits by rows or by columns, whatever the others have."""
    data, weight, data_grad, weight_grad, by_rows = arrays
    by_columns = by_rows.reshape(len(weight), len(data))
    choices = [
        [(data, weight.T, by_rows), (weight, data.T, by_columns)],
        [(by_rows, weight, data_grad), (by_columns.T, weight, data_grad)],
        [(by_rows.T, data, weight_grad), (by_columns, data, weight_grad)],
    ]
    total = 0.0
    chosen: list[Product] = []
    for layouts in choices:
        products = [functools.partial(multiply, a, b, out=out) for a, b, out in layouts]
        times = list(map(_seconds, products))
        total += min(times)
        chosen.append(products[int(np.argmin(times))])
    return total, chosen


def make_step(_: str, case: Case) -> Callable[[], list[Any]]:
    """Returns a function that runs the products, into arrays that are allocated once."""
    data, weight = case.inputs()
    logits = np.empty((len(data), len(weight)), data.dtype)
    arrays = [data, weight, np.empty_like(data), np.empty_like(weight), logits]
    libraries = [(torch.mm, list(map(torch.from_numpy, arrays))), (np.matmul, arrays)]
    products = min((_fastest_products(*each) for each in libraries), key=lambda pair: pair[0])[1]

    def step() -> list[Any]:
        for product in products:
            product()
        return []

    return step
