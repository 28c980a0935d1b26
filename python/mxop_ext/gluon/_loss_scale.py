"""Makes AMP's dynamic loss scale work with sparse gradients, shards and ranks.

MXNet's own test for an overflow makes each gradient dense, reads one device only, and lets each
rank decide alone whether to skip the step.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import Any

import mxnet as mx

from .._mxnet.parameters import makes_own_store, ranks_among
from ..ops.arrays import squares_of_rows, stored_values


def loss_scaler_of(trainer: mx.gluon.Trainer | None) -> Any:
    """Returns what ``amp.init_trainer`` gave a trainer, or None."""
    return getattr(trainer, "_amp_loss_scaler", None)


def take_over_overflow_test(trainer: mx.gluon.Trainer | None) -> None:
    """Replaces the test of the trainer's scaler, if it has one."""
    scaler = loss_scaler_of(trainer)
    if trainer is None or scaler is None or "has_overflow" in vars(scaler):
        return
    scaler.has_overflow = functools.partial(_has_overflow, scaler)
    # On several contexts Gluon would let the store update, which it does before the test.
    is_open = trainer._kvstore_params["update_on_kvstore"] is None and not trainer._kv_initialized
    if is_open and makes_own_store(trainer) and not trainer._contains_sparse_weight:
        trainer._kvstore_params["update_on_kvstore"] = False


def skips_overflows(trainer: mx.gluon.Trainer | None) -> bool:
    """Returns whether the trainer leaves out a step whose gradients are not finite."""
    return trainer is not None and bool(loss_scaler_of(trainer)) and not trainer._update_on_kvstore


def unscaling_factor(trainer: mx.gluon.Trainer | None) -> float:
    """Returns what takes the factor of ``amp.scale_loss`` out of the trainer's gradients."""
    if loss_scaler_of(trainer) is None:
        return 1.0
    assert trainer is not None
    return 1.0 if trainer._scale == 1 else float(trainer._scale / trainer._amp_original_scale)


def _has_overflow(scaler: Any, params: Sequence[mx.gluon.Parameter]) -> bool:
    """Decides, and has the scaler's own method adjust the scale to that decision."""
    trained, finite = [param for param in params if param._grad is not None], True
    for exchange in ranks_among(params, "Trainer.step"):
        with exchange.together("testing for an overflow") as agreement:
            agreement.mine = finite and _all_finite(trained)
        finite = all(agreement.all)
    verdict = mx.nd.full(1, 0 if finite else float("inf"), mx.cpu())
    return bool(type(scaler).has_overflow(scaler, [types.SimpleNamespace(_grad=[verdict])]))


def _all_finite(params: Sequence[mx.gluon.Parameter]) -> bool:
    """Reads one copy of each gradient, since the trainer has already summed them."""
    groups: dict[Any, list[mx.nd.NDArray]] = {}
    with mx.autograd.pause():
        for values in (stored_values(param._grad[0]) for param in params):
            if values is None:
                continue
            # On a CPU MXNet's test takes 40 ns for an element, twice a whole sampled step. The
            # squares also overflow for a finite gradient above 1e19, which is as well skipped.
            probe = values if values.ctx.device_type == "gpu" else squares_of_rows(values)
            groups.setdefault((probe.ctx, probe.dtype), []).append(probe)
        most = 200  # That MXNet's operator takes.
        chunks = [g[i : i + most] for g in groups.values() for i in range(0, len(g), most)]
        flags = [mx.nd.multi_all_finite(*chunk, num_arrays=len(chunk)) for chunk in chunks]
    return all(flag.asscalar() for flag in flags)
