"""Clips gradients by their joint norm, over devices and ranks."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from .._mpi.exchange import Exchange
from .._mxnet.parameters import ranks_among, ranks_of
from ..gluon._loss_scale import skips_overflows, unscaling_factor
from ..ops.arrays import squares_of_rows, stored_values

if TYPE_CHECKING:
    from .replicas import Parameters

_CALLER = "clip_global_norm"
# Copies of one gradient give the same norm up to the rounding of their devices' float32 sums.
_SAME_NORM = 1e-4


def clip_global_norm(params: Parameters, max_norm: float) -> float:
    """Scales the gradients so that their joint norm is at most `max_norm`. Returns that norm.

    The norm is the one that a single process with the whole model and the whole batch would find.
    Sparse gradients stay sparse. Under AMP it is the norm without the loss scale, so there is no
    need for ``amp.unscale``. If it is not finite, the gradients are left as they are.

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
    chosen = _as_parameters(params)
    if not isinstance(max_norm, numbers.Real) or not float(max_norm) > 0:
        raise ValueError(f"{_CALLER}: max_norm must be a number > 0, got {max_norm!r}")
    trained = [param for param in chosen if param.grad_req != "null" and not param._deferred_init]
    with mx.autograd.pause():
        norm = math.sqrt(_over_ranks(trained, ranks_among(chosen, _CALLER), float(max_norm)))
        if not math.isfinite(norm):
            if not any(skips_overflows(param._trainer) for param in trained):
                warnings.warn(f"{_CALLER}: the norm is {norm}, so nothing is clipped", stacklevel=2)
        elif norm > max_norm:
            for grad in (grad for param in trained for grad in param.list_grad()):
                _scale(grad, float(max_norm) / norm)
    return norm


def _as_parameters(params: Any) -> list[mx.gluon.Parameter]:
    values = params.values() if hasattr(params, "values") else params
    chosen = list(values) if isinstance(values, Iterable) else [values]
    for param in chosen:
        if not isinstance(param, mx.gluon.Parameter):
            raise TypeError(
                f"{_CALLER}: params must be a dictionary or list of Parameters, such as "
                f"collect_params() returns, got {type(param).__name__}"
            )
    return list(dict.fromkeys(chosen))


def _over_ranks(
    params: Sequence[mx.gluon.Parameter], exchanges: Sequence[Exchange], max_norm: float
) -> float:
    """Returns the squared norm, with the same bits on every rank."""
    copied = [param for param in params if ranks_of(param) is None]
    of_shards = 0.0
    for exchange in exchanges:
        shards = [p for p in params if (ranks := ranks_of(p)) and ranks.link is exchange.link]
        with exchange.together(_CALLER) as agreement:
            agreement.same = {"max_norm": max_norm, "the number of parameters": len(params)}
            agreement.mine = [_squared_norm(shards), _squared_norm(copied)]
        own, of_copies = np.array(agreement.all).T
        of_shards += float(own.sum())
        if np.isfinite(of_copies).all() and not _all_same(of_copies):
            raise ValueError(
                f"{_CALLER}: the copied parameters must have the same gradients on all ranks, got "
                f"norms of {np.sqrt(of_copies).round(6).tolist()}. Call sum_gradients first"
            )
    return of_shards + float(of_copies.max())


def _squared_norm(params: Sequence[mx.gluon.Parameter]) -> float:
    """Returns that of this process's gradients, each summed over its contexts."""
    by_trainer: dict[Any, list[list[NDArray]]] = {}
    for param in params:
        by_trainer.setdefault((param._trainer, len(param.list_ctx())), []).append(param.list_grad())
    total = 0.0
    for (trainer, contexts), grads in by_trainer.items():
        total += _squares_of_sums(trainer, grads, contexts).sum() * unscaling_factor(trainer) ** 2
    return float(total)


def _squares_of_sums(
    trainer: mx.gluon.Trainer | None, grads: Sequence[Sequence[NDArray]], contexts: int
) -> np.ndarray[Any, Any]:
    if contexts == 1 or _may_have_summed(trainer):
        squares = _squares([grad for copies in grads for grad in copies]).reshape(-1, contexts)
        if contexts == 1 or _are_summed(grads, squares):
            return squares[:, 0]
    return _squares([_sum_of(copies) for copies in grads])


def _may_have_summed(trainer: mx.gluon.Trainer | None) -> bool:
    """False for a trainer whose store has not been used yet, or sums only while it updates."""
    trainer = getattr(trainer, "_summing", trainer)
    if trainer is None or trainer._kvstore_params["kvstore"] is None:
        return True
    return trainer._kv_initialized and not trainer._update_on_kvstore


def _are_summed(grads: Sequence[Sequence[NDArray]], squares: np.ndarray[Any, Any]) -> bool:
    """Whether each context holds the whole gradient already. No trainer keeps a note of that."""
    if not all(_all_same(row) for row in squares):
        return False
    # Parts of a batch could have equal norms by symmetry, so the cheapest gradient is compared too.
    telling = [copies for copies, row in zip(grads, squares) if row[0] > 0]
    first, *others = min(telling, key=lambda copies: math.prod(copies[0].shape), default=grads[0])
    values = [stored_values(grad) for grad in (first, *others)]
    arrays = [None if array is None else array.asnumpy() for array in values]
    return all(np.array_equal(arrays[0], other) for other in arrays[1:])  # type: ignore[arg-type]


def _all_same(squares: np.ndarray[Any, Any]) -> bool:
    return bool(np.allclose(squares, squares[0], rtol=_SAME_NORM, atol=0))


def _sum_of(copies: Sequence[NDArray]) -> NDArray:
    legacy = [grad.as_nd_ndarray() if grad.stype == "default" else grad for grad in copies]
    return mx.nd.add_n(*(grad.as_in_context(copies[0].ctx) for grad in legacy))


def _squares(grads: Sequence[NDArray]) -> np.ndarray[Any, Any]:
    """Returns each gradient's sum of squares. It reads from each device once, as a rule."""
    stored = {i: v for i, v in enumerate(map(stored_values, grads)) if v is not None}
    groups: dict[Any, dict[int, NDArray]] = {}
    for index, values in stored.items():
        rows = squares_of_rows(values)
        groups.setdefault((rows.ctx, rows.dtype), {})[index] = rows
    sums = np.zeros(len(grads))
    for group in groups.values():
        starts = np.cumsum([0, *map(len, group.values())])[:-1]
        joined = mx.nd.concat(*group.values(), dim=0).asnumpy()
        sums[list(group)] = np.add.reduceat(joined, starts, dtype=float)
    for index in map(int, np.flatnonzero(np.isinf(sums))):  # Beyond 1e19 only the squares overflow.
        sums[index] = squares_of_rows(stored[index].astype("float64")).asnumpy().sum()
    return sums


def _scale(grad: NDArray, factor: float) -> None:
    grad = grad.as_nd_ndarray() if grad.stype == "default" else grad
    # float16 would round the factor itself, to zero if it is small.
    steps = math.ceil(-math.log2(factor) / 14) if grad.dtype == np.float16 else 1
    for _ in range(steps):
        mx.nd._internal._mul_scalar(grad, scalar=factor ** (1 / steps), out=grad)
