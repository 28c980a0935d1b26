"""Partial FC's parts: a sample of the classes, and a row-sparse gradient for their centres."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..._mxnet.autograd import expect_gradient
from ..._mxnet.operators import operator_function
from ..._mxnet.parameters import has_sparse_gradient


def sample_size(num_classes: int, sample_rate: float) -> int:
    """Returns the ceiling of their product, for the rate as it is written: 0.07 of 100 is 7."""
    return math.ceil(Fraction(str(sample_rate)) * num_classes)


def select_classes(
    labels: np.ndarray[Any, Any],
    classes: range,
    *,
    total_classes: int,
    sample_rate: float,
    sub_centers: int,
    ignore_label: int,
) -> tuple[NDArray, NDArray]:
    """Chooses the labels' own among `classes`, and others at random up to `sample_rate` of them.

    Returns, on the CPU, their rows in ascending order and each label's place among them. That is -1
    for an ignored row, and their number for any other class. At rate 1 no number is drawn.
    The labels must have been checked. The engine draws, beside a backbone and without a wait.
    """
    wide = labels.astype(np.int64)
    own = np.unique(wide[(wide >= classes.start) & (wide < classes.stop) & (wide != ignore_label)])
    count = max(sample_size(len(classes), sample_rate), len(own))
    with mx.autograd.pause(), mx.cpu():
        if sample_rate < 1:
            seed = mx.nd.random.randint(0, 2**53, shape=1, dtype="int64")
        else:
            seed = mx.nd.zeros(1, dtype="int64")
        rows, places = operator_function("_mxop_select_classes", NDArray)(
            mx.nd.array(wide, dtype=wide.dtype),
            seed,
            total_classes=total_classes,
            first_class=classes.start,
            num_classes=len(classes),
            count=count,
            sub_centers=sub_centers,
            ignore_label=ignore_label,
        )
    return rows, places


def require_sparse_gradient(owner: str, weight: mx.gluon.Parameter) -> None:
    """Raises an error unless a sample of the weight's rows can get their gradient."""
    if np.dtype(weight.dtype).name not in ("float32", "float64"):
        raise TypeError(
            f"{owner}: a sampled weight must be float32 or float64, the types of MXNet's sparse "
            f"gradients, got {np.dtype(weight.dtype).name}"
        )
    if mx.autograd.is_recording() and not has_sparse_gradient(weight):
        raise ValueError(
            f"{owner}: with sample_rate < 1 a shared weight must have a row-sparse gradient, got "
            f"{weight.name} with a dense one. Make this head first, and share its weight instead"
        )


def gather(weight: mx.sym.Symbol, rows: mx.sym.Symbol, like: NDArray) -> mx.sym.Symbol:
    """Returns the rows of a weight like the given one. That weight's gradient is row-sparse."""
    height, width = like.shape
    return operator_function("Embedding", mx.sym.Symbol)(
        rows, weight, input_dim=height, output_dim=width, dtype=like.dtype, sparse_grad=True
    )


def adds_to_sparse_gradient(weight: mx.gluon.Parameter) -> bool:
    """Returns whether a call now must go through :func:`accumulating`."""
    sparse = has_sparse_gradient(weight)
    return sparse and weight.grad_req == "add" and bool(mx.autograd.is_recording())


def accumulating(weight: mx.gluon.Parameter, context: mx.Context) -> NDArray:
    """Returns the weight's data, such that a gradient is added to its row-sparse one.

    src/operator/select_classes/accumulate_op.cc explains how.
    """
    data, grad = weight.data(context).as_nd_ndarray(), weight.grad(context)
    leaf = data.detach()
    mx.autograd.mark_variables([leaf], [grad.detach()], "write")
    expect_gradient(data)
    return operator_function("_mxop_accumulate", NDArray)(leaf, grad.detach(), out=data.detach())
