"""The joint norm of gradients, over devices and ranks, and clipping by it."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from .._mpi.exchange import Exchange
from .._mxnet.amp import unscaling_factor
from .._mxnet.gradients import Gradient, gradients_of
from .._mxnet.operators import operator_function
from .._mxnet.parameters import ranks_of, trainer_of
from .._mxnet.trainers import skips_overflows
from ..ops.squares import sums_of_squares
from .replicas import let_trainers_sum, ranks_among

_CALLER = "clip_global_norm"
# Copies of one gradient give the same norm up to the rounding of their devices' float32 sums.
_SAME_NORM = 1e-4


def clip_global_norm(params: Any, max_norm: float) -> float:
    """Scales the gradients so that their joint norm is at most `max_norm`. Returns that norm.

    It is for Gluon's own trainer: :class:`mxop_ext.gluon.Trainer` takes ``max_norm`` itself.

    The norm is the one that a single process with the whole model and the whole batch would find.
    Sparse gradients stay sparse. Under AMP it is the norm without the loss scale, so there is no
    need for ``amp.unscale``. If it is not finite, the gradients are left as they are, and it warns
    unless the trainer will skip the step.

    If a weight is split over ranks, all of them must call it, after ``sum_gradients``. On several
    contexts it may come before or after ``trainer.allreduce_grads``.

    Args:
        params: A dictionary or a list of parameters. Those with ``grad_req="null"`` are skipped.
        max_norm: The largest norm of the gradients as they are, which ``trainer.step`` has yet to
            divide by the batch size.

    Example:
        >>> layer = mx.gluon.nn.Dense(1, in_units=2, use_bias=False)
        >>> layer.initialize()
        >>> with mx.autograd.record():
        ...     output = layer(mx.nd.array([[3, 4]]))
        >>> output.backward()
        >>> mxop_ext.clip_global_norm(layer.collect_params(), 1.0)
        5.0
        >>> print(layer.weight.grad().asnumpy())
        [[0.6 0.8]]
    """
    chosen, max_norm = _as_parameters(params), require_max_norm(_CALLER, max_norm)
    let_trainers_sum(chosen)
    gradients = gradients_of(chosen)
    trained = [gradient.param for gradient in gradients]
    counted = [gradient for gradient in gradients if gradient.is_new] or gradients
    terms = [(gradient, unscaling_factor(trainer_of(gradient.param))) for gradient in counted]
    same = {"max_norm": max_norm, "the number of parameters": len(trained)}
    norm = joint_norm(terms, ranks_among(chosen, _CALLER), same, "Call sum_gradients first")
    if not math.isfinite(norm):
        if not any(skips_overflows(trainer_of(param)) for param in trained):
            warnings.warn(f"{_CALLER}: the norm is {norm}, so nothing is clipped", stacklevel=2)
    elif norm > max_norm:
        multiply(trained, max_norm / norm)
    return norm


def multiply(params: Sequence[mx.gluon.Parameter], factor: float) -> None:
    """Multiplies their gradients in place, by a factor below 1."""
    scale = operator_function("_mul_scalar", NDArray)
    with mx.autograd.pause():
        for grad in (_legacy(grad) for param in params for grad in param.list_grad()):
            # float16 would round the factor itself, to zero if it is small.
            steps = math.ceil(-math.log2(factor) / 14) if grad.dtype == np.float16 else 1
            for _ in range(steps):
                scale(grad, scalar=factor ** (1 / steps), out=grad)


def has_overflow(params: Sequence[mx.gluon.Parameter]) -> bool:
    """Returns whether a new gradient is not finite, on any device or rank."""
    terms = [(gradient, 1.0) for gradient in gradients_of(params) if gradient.is_new]
    return not math.isfinite(joint_norm(terms, ranks_among(params, "Trainer"), {}))


def require_max_norm(caller: str, max_norm: object) -> float:
    """Returns it if it is a number above 0."""
    if not isinstance(max_norm, numbers.Real) or not float(max_norm) > 0:
        raise ValueError(f"{caller}: max_norm must be a number > 0, got {max_norm!r}")
    return float(max_norm)


def joint_norm(
    terms: Sequence[tuple[Gradient, float]],
    exchanges: Sequence[Exchange],
    same: dict[str, Any],
    cure: str | None = None,
) -> float:
    """Returns the norm of some gradients, each times its factor, with the same bits on every rank.

    Args:
        terms: Those pairs. Each shard counts once, and so does the sum of a parameter's copies.
        exchanges: All that have shards or copies of them.
        same: What else must be the same on all ranks.
        cure: If given, it ends the error for copies whose gradients differ between the ranks.
    """
    links = [getattr(ranks_of(gradient.param), "link", None) for gradient, _ in terms]
    of_shards, squares = 0.0, None
    for exchange in exchanges:
        with exchange.together(exchange.caller) as agreement, mx.autograd.pause():
            if squares is None:
                squares = sums_of_squares([_whole(gradient) for gradient, _ in terms])
                squares *= np.square([factor for _, factor in terms])
            own = squares[[link is not None and link is exchange.link for link in links]]
            agreement.same = same
            agreement.mine = own.sum(), squares[[link is None for link in links]].sum()
        shards, copies = np.array(agreement.all).T
        of_shards += shards.sum()
        if cure and np.isfinite(copies).all() and np.ptp(copies) > _SAME_NORM * copies.max():
            raise ValueError(
                f"{exchange.caller}: the copied parameters must have the same gradients on all "
                f"ranks, got norms of {np.sqrt(copies).round(6).tolist()}. {cure}"
            )
    return math.sqrt(of_shards + copies.max())


def _as_parameters(params: Any) -> list[mx.gluon.Parameter]:
    values = params.values() if hasattr(params, "values") else params
    chosen = list(values) if isinstance(values, Iterable) else [values]
    for param in chosen:
        if not isinstance(param, mx.gluon.Parameter):
            raise TypeError(
                f"{_CALLER}: params must be a dictionary or list of Parameters, such as "
                f"collect_params() returns, got {type(param).__name__}"
            )
    return chosen


def _legacy(grad: NDArray) -> NDArray:
    return grad.as_nd_ndarray() if grad.stype == "default" else grad


def _whole(gradient: Gradient) -> NDArray:
    grads = gradient.param.list_grad()
    if len(grads) == 1 or gradient.is_summed:
        return _legacy(grads[0])
    parts = [
        g for place, g in enumerate(grads) if not (gradient.is_new and gradient.is_idle(place))
    ]
    return mx.nd.add_n(*(_legacy(part).as_in_context(grads[0].ctx) for part in parts))
