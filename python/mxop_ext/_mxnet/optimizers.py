"""Where MXNet's optimisers go wrong with class centres, or with copies of a parameter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import optimizer as stock

from .parameters import has_sparse_gradient

#: What Nadam and LARS keep outside their states, and move at each call.
MOVING = ("m_schedule", "cur_lr", "last_lr")


def repeats_itself(optimizer: stock.Optimizer) -> bool:
    """Returns whether it is known to give equal copies equal updates.

    Nadam, LARS and LBSGD carry numbers from one call to the next, and SGLD adds noise.
    """
    return type(optimizer) in (stock.SGD, stock.NAG, stock.Adam, stock.RMSProp, stock.LAMB)


def require_suitable(optimizer: stock.Optimizer, params: Sequence[mx.gluon.Parameter]) -> None:
    """Raises ValueError if the optimiser cannot train these parameters and their class centres."""
    trained = [param for param in params if param._grad is not None]
    for param in trained if any(map(is_centres, trained)) else ():
        decays_sample = has_sparse_gradient(param) and optimizer.wd * param.wd_mult
        if isinstance(optimizer, stock.Ftrl) and is_centres(param):
            fault = "it sets a centre with a small gradient to zero, where it gets no more"
        elif isinstance(optimizer, stock.DCASGD) and optimizer.momentum:
            fault = "MXNet fails at its momentum, so that must be 0"
        elif isinstance(optimizer, stock.AdaGrad) and decays_sample:
            fault = "with a sparse gradient, wd or the weight's wd_mult must be 0"
        elif isinstance(optimizer, stock.contrib.GroupAdaGrad) and len(param.shape) != 2:
            fault = "it takes only matrices"
        else:
            continue
        raise ValueError(f"{type(optimizer).__name__} cannot update {param.name}: {fault}")


def is_centres(param: mx.gluon.Parameter) -> bool:
    """Returns whether it holds a head's class centres."""
    return getattr(param, "is_centres", False)


def update_without_nan(
    update: Any, adamax: stock.Adamax, index: int, weight: Any, grad: Any, state: Any
) -> None:
    """Adamax divides by an element's largest gradient so far, which is 0 for an unused centre."""
    largest = state[1]
    # The update first multiplies it by beta2. That must leave a normal number, since others are
    # slow or flushed to zero. But in float16, gradients below those are usual.
    least = 2.0**-24 if largest.dtype == np.float16 else float(np.finfo(largest.dtype).tiny)
    floor = 2 * least / (adamax.beta2 or 1)
    mx.nd._internal._maximum_scalar(largest, scalar=floor, out=largest)
    update(adamax, index, weight, grad, state)
