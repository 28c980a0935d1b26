"""One trainer for a backbone that is copied to several devices and a head that is split."""

from __future__ import annotations

import collections
from typing import Any

import mxnet as mx

from .._mxnet.parameters import is_pinned
from ..gluon._loss_scale import loss_scaler_of, take_over_overflow_test


class Trainer(mx.gluon.Trainer):
    """Gluon's ``Trainer``, which also takes the parameters of a head with ``devices``.

    Each of those is updated on its own device. The gradients of all others are first summed over
    their contexts, as usual. There is one optimiser, so one learning rate and one schedule.

    Args:
        params: A dictionary or a list of parameters.
        optimizer: A name, or an ``mx.optimizer.Optimizer``.
        optimizer_params: The settings of a named one.
        kvstore: The kind of store that sums the copies' gradients, within this process.
        compression_params: As for Gluon's.
        update_on_kvstore: It must not be true, since the store never sees the shards.

    Example:
        >>> devices = [mx.cpu(0), mx.cpu(1)]
        >>> head = mxop_ext.gluon.ArcFace(10, in_units=8, devices=devices)
        >>> head.initialize()
        >>> trainer = mxop_ext.gluon.Trainer(head.collect_params(), "sgd", {"momentum": 0.9})
        >>> data = mx.gluon.utils.split_and_load(mx.nd.ones((4, 8)), devices)
        >>> labels = mx.gluon.utils.split_and_load(mx.nd.arange(4), devices)
        >>> with mx.autograd.record():
        ...     losses = head(data, labels)
        >>> mx.autograd.backward(losses)
        >>> trainer.step(4)
    """

    takes_any_contexts = True

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        kvstore: Any = "device",
        compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
    ) -> None:
        if update_on_kvstore or not isinstance(kvstore or "", str) or "dist" in (kvstore or ""):
            raise ValueError(
                "Trainer: kvstore must name a store within one process, without update_on_kvstore "
                f"(give the head comm for several), got {kvstore!r} and {update_on_kvstore!r}"
            )
        super().__init__(params, optimizer, optimizer_params, None, None, False)
        copied = [param for param in self._params if not is_pinned(param)]
        self._summing = None
        if len(self._contexts) > 1:  # It only sums gradients, so its optimiser does not matter.
            self._summing = mx.gluon.Trainer(
                copied, "sgd", None, kvstore, compression_params, False
            )
            for param in copied:
                param._set_trainer(self)

    def _check_contexts(self) -> list[mx.Context]:
        copied = [param.list_ctx() for param in self._params if not is_pinned(param)]
        return max(copied, key=len, default=[mx.current_context()])

    def _init_kvstore(self) -> None:
        self._kv_initialized = True

    def _allreduce_grads(self) -> None:
        if self._summing is not None:
            self._summing.allreduce_grads()

    def _update(self, ignore_stale_grad: bool = False) -> None:
        trained = [(i, param) for i, param in enumerate(self._params) if param.grad_req != "null"]
        take_over_overflow_test(self)
        if (scaler := loss_scaler_of(self)) and scaler.has_overflow(self._params):
            return
        # An optimiser may update all the arrays of one call in one kernel, so on one device.
        calls = collections.defaultdict(list)
        for index, param in trained:
            for copy, (weight, grad) in enumerate(zip(param.list_data(), param.list_grad())):
                if weight._fresh_grad:
                    calls[copy, weight.ctx].append((index, grad, weight))
                elif not ignore_stale_grad:
                    raise UserWarning(
                        f"Trainer: {param.name} on {weight.ctx} has had no backward pass since the "
                        "last step. If that is intended, pass ignore_stale_grad=True"
                    )
        for (copy, _), updates in calls.items():
            self._updaters[copy](*zip(*updates))
            for _, _, weight in updates:
                weight._fresh_grad = False
