"""The parts of a step that Gluon's trainer and the package's share, and the latter's base class."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Sequence
from typing import Any, Callable

import mxnet as mx

from . import updates
from .amp import adjust_loss_scale, loss_scaler_of
from .gradients import Gradient, gradients_of, require_written
from .optimizers import MOVING, repeats_itself, require_suitable
from .parameters import HeadParameter, device_of, has_sparse_gradient
from .statistics import end_step

#: Whether any gradient of some parameters is not finite, on any device or rank.
OverflowTest = Callable[[Sequence[Any]], bool]
# The most that MXNet's SGD takes in one call, where its default is 4. GPUs are idle from the norm
# until Python has made these calls. On a CPU, the kernel's loop over all arrays would cost more.
_ARRAYS_IN_A_GPU_UPDATE = 60


def parameters_of(trainer: mx.gluon.Trainer) -> list[mx.gluon.Parameter]:
    """Returns all that it was given."""
    return trainer._params


def makes_own_store(trainer: mx.gluon.Trainer) -> bool:
    """Returns whether the trainer's kvstore, if any, is neither distributed nor the user's."""
    store = trainer._kvstore_params["kvstore"]
    return store is None or (isinstance(store, str) and "dist" not in store)


def skips_overflows(trainer: Any) -> bool:
    """Returns whether the trainer leaves out a step whose gradients are not finite."""
    is_scaled = bool(loss_scaler_of(trainer)) and not trainer._update_on_kvstore
    return is_scaled or isinstance(trainer, TrainerBase)


def make_store(original: Any, trainer: mx.gluon.Trainer) -> None:
    """On several contexts Gluon lets the store update, which it does before AMP's test."""
    require_suitable(trainer.optimizer, trainer._params)
    settings = trainer._kvstore_params
    is_open = settings["update_on_kvstore"] is None and not trainer._contains_sparse_weight
    if is_open and loss_scaler_of(trainer) and makes_own_store(trainer):
        settings["update_on_kvstore"] = False
    original(trainer)


def sum_once(allreduce: Any, trainer: mx.gluon.Trainer) -> None:
    """Gluon adds an idle device's old gradient, and keeps no note that it has summed."""
    has_copies = trainer._kvstore and len(trainer._contexts) > 1
    gradients = gradients_of(trainer._params if has_copies else [])
    new = [gradient for gradient in gradients if gradient.is_new]
    if new and all(gradient.is_summed for gradient in new):
        return
    # Beside those, a store that updates would apply an unused parameter's old gradient again.
    spent = [g for g in gradients if g.is_spent and new and trainer._update_on_kvstore]
    for gradient in new + spent:
        gradient.clear_idle()
    allreduce(trainer)
    for gradient in [] if trainer._update_on_kvstore else new:
        gradient.note_summed()
    if type(trainer)._update is not mx.gluon.Trainer._update:
        trainer._update = functools.partial(_update_as_subclass, trainer)


def _update_as_subclass(trainer: mx.gluon.Trainer, *args: Any, **kwargs: Any) -> None:
    """One that has an update of its own goes by MXNet's flags, which a note has taken down."""
    for gradient in gradients_of(trainer._params):
        gradient.note_spent()
        gradient.note_written(gradient.written)
    type(trainer)._update(trainer, *args, **kwargs)


def update(
    has_overflow: OverflowTest, _: Any, trainer: mx.gluon.Trainer, ignore_stale_grad: bool = False
) -> None:
    """Gluon's leaves out an idle device's copy, which then differs from the others for good.

    And AMP's test makes a sampled gradient dense, and lets each rank decide alone.
    """
    gradients, is_skipped = gradients_of(trainer._params), False
    if scaler := loss_scaler_of(trainer):
        if any(isinstance(param, HeadParameter) for param in trainer._params):
            adjust_loss_scale(trainer, is_skipped := has_overflow(trainer._params))
        else:
            is_skipped = scaler.has_overflow(trainer._params)
    if not (is_skipped or ignore_stale_grad):
        require_written(gradients)
    if not (is_skipped or trainer._update_on_kvstore):
        _run_optimizer(trainer, gradients)
    for gradient in gradients:
        gradient.note_spent()
    end_step(trainer._params, undo=False)


def _indices(trainer: mx.gluon.Trainer) -> dict[mx.gluon.Parameter, int]:
    """Returns the optimiser's number for each parameter. Their names need not differ."""
    return {param: index for index, param in reversed(list(enumerate(trainer._params)))}


def _run_optimizer(trainer: mx.gluon.Trainer, gradients: Sequence[Gradient]) -> None:
    """Applies the new ones, such that copies with the same gradient stay the same."""
    optimizer, indices = trainer.optimizer, _indices(trainer)
    calls, followers = collections.defaultdict(list), []
    for param, written, is_new, is_summed, _ in gradients:
        weights = param._data if is_new else []
        if is_summed and not repeats_itself(optimizer):
            followers += [(weights[0], copy) for copy in weights[1:]]
            weights = weights[:1]
        for place, (weight, grad, context) in enumerate(zip(weights, param._grad, param._ctx_list)):
            if not (is_summed or written[place]):
                continue
            if isinstance(trainer, TrainerBase) and updates.has_own_kernel(optimizer, param, grad):
                updates.update(trainer._updaters[place], indices[param], grad, weight)
            else:
                # An optimiser may update all the arrays of one call in one kernel, on one device.
                # A sparse gradient would keep SGD from that.
                apart = isinstance(optimizer, mx.optimizer.SGD) and has_sparse_gradient(param)
                calls[place, context, apart].append((indices[param], grad, weight))
    moving = {name: value for name, value in vars(optimizer).items() if name in MOVING}
    for (place, *_), arguments in calls.items():
        vars(optimizer).update(moving)
        trainer._updaters[place](*zip(*arguments))
    with mx.autograd.pause():
        for first, copy in followers:
            first.detach().copyto(copy.detach())


class TrainerBase(mx.gluon.Trainer):
    """Gluon's trainer for parameters on any contexts, with a store that does nothing but sum."""

    takes_any_contexts = True

    def _check_contexts(self) -> list[mx.Context]:
        copied = [param.list_ctx() for param in self._params if device_of(param) is None]
        return max(copied, key=len, default=[mx.current_context()])

    def _init_optimizer(self, *arguments: Any) -> None:
        super()._init_optimizer(*arguments)
        on_gpus = all(context.device_type == "gpu" for context in self._contexts)
        is_chosen = "MXNET_OPTIMIZER_AGGREGATION_SIZE" in os.environ
        if on_gpus and type(self.optimizer) is mx.optimizer.SGD and not is_chosen:
            self.optimizer.aggregate_num = _ARRAYS_IN_A_GPU_UPDATE

    def _init_kvstore(self) -> None:
        self._kv_initialized, self._update_on_kvstore = True, False
        self._params_to_init.clear()
        self._store, self._stored = None, set[int]()
        if len(self._contexts) > 1:
            self._store = mx.kv.create(self._kvstore_params["kvstore"] or "device")
            if self._compression_params:
                self._store.set_gradient_compression(self._compression_params)

    def sum_over_devices(self, params: Sequence[mx.gluon.Parameter]) -> None:
        """Gives each copy of those parameters the sum of their gradients."""
        if not self._kv_initialized:
            self._init_kvstore()
        indices = _indices(self)
        for param in (param for param in params if len(param.list_ctx()) > 1):
            assert self._store is not None
            index, grads = indices[param], param.list_grad()
            if index not in self._stored:
                self._store.broadcast(index, param.list_data()[0], param.list_data())
                self._stored.add(index)
            if grads[0].stype == "default":
                self._store.pushpull(index, grads, priority=-index)
            else:
                self._store.push(index, grads, priority=-index)
                self._store.pull(index, grads, priority=-index, ignore_sparse=False)

    def gradient_scale(self) -> float:
        """Returns the optimiser's own ``rescale_grad``, over AMP's loss scale."""
        return self._scale

    def run_optimizer(self, gradients: Sequence[Gradient], factor: float) -> None:
        """Applies the new ones, times the factor."""
        self.optimizer.rescale_grad = factor
        _run_optimizer(self, gradients)
