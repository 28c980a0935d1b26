"""The one owner of a training step."""

from __future__ import annotations

import math
import numbers
import warnings
from typing import Any

import mxnet as mx

from .._mpi.exchange import Exchange
from .._mpi.link import DEFAULT_TIMEOUT
from .._mxnet import amp
from .._mxnet.gradients import gradients_of, require_written
from .._mxnet.optimizers import require_suitable
from .._mxnet.parameters import OVER_RANKS, is_deferred, ranks_of
from .._mxnet.statistics import Backup, is_statistic, statistics_beside
from .._mxnet.trainers import TrainerBase, parameters_of
from . import replicas
from .clipping import joint_norm, require_max_norm

# Far more than chance gives, and few enough that a job which has diverged ends within seconds.
_MOST_SKIPS_IN_A_ROW = 20
_CURE = "Give the Trainer comm=, with which it sums them"


class Trainer(TrainerBase):
    """Gluon's ``Trainer``, which does all of a step, for any head on any devices and ranks.

    :meth:`step` sums the gradients of each parameter's copies, takes their joint norm, skips the
    step if that is not finite, clips it, and updates. There is one optimiser for all devices.

    Args:
        params: A dictionary or a list of parameters.
        optimizer: A name, or an ``mx.optimizer.Optimizer``.
        optimizer_params: The settings of a named one.
        kvstore: The kind of store that sums over the devices of this process.
        compression_params: As for Gluon's.
        update_on_kvstore: It must not be true, since the store only sums.
        max_norm: The largest norm of the mean gradient. None clips nothing.
        comm: An mpi4py communicator, whose ranks each have a copy of all that is not split over
            them. They start from rank 0's values. Every rank must make the trainer and its steps.
        timeout: How many seconds to wait for another rank of ``comm``.

    Attributes:
        gradient_norm: That of the last step's mean gradient, before clipping and without AMP's
            loss scale.
        skipped_steps: How many steps it has skipped.
        skips_in_a_row: How many since its last update, except those that AMP needs to find its
            loss scale.

    Example:
        >>> devices = [mx.cpu(0), mx.cpu(1)]
        >>> head = mxop_ext.gluon.ArcFace(10, in_units=8, devices=devices)
        >>> head.initialize()
        >>> trainer = mxop_ext.gluon.Trainer(head.collect_params(), "sgd", max_norm=5)
        >>> data = mx.gluon.utils.split_and_load(mx.nd.ones((4, 8)), devices)
        >>> labels = mx.gluon.utils.split_and_load(mx.nd.arange(4), devices)
        >>> with mx.autograd.record():
        ...     losses = head(data, labels)
        >>> mx.autograd.backward(losses)
        >>> trainer.step(4)
        >>> trainer.skipped_steps
        0
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        kvstore: str | None = "device",
        compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
        *,
        max_norm: float | None = None,
        comm: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        has_ranks = comm is not None
        #: The conversation with the ranks that have copies.
        self.ranks = Exchange.over(comm, "Trainer", timeout) if has_ranks else Exchange("Trainer")
        with self.ranks.together("making a trainer"):
            if update_on_kvstore or not isinstance(kvstore or "", str) or "dist" in (kvstore or ""):
                raise ValueError(
                    "Trainer: kvstore must name a store within one process, without "
                    f"update_on_kvstore (pass comm for several), got {kvstore!r} and "
                    f"{update_on_kvstore!r}"
                )
            self.max_norm = max_norm
            super().__init__(params, optimizer, optimizer_params, kvstore, compression_params)
            if self.ranks.size > 1 and isinstance(self.optimizer, mx.optimizer.SGLD):
                raise ValueError("Trainer: SGLD cannot have comm: each rank adds its own noise")
        self.gradient_norm, self.skipped_steps, self.skips_in_a_row = math.nan, 0, 0
        self._copied = [p for p in dict.fromkeys(parameters_of(self)) if ranks_of(p) is None]
        self._is_first_step = True
        if self.ranks.size > 1:
            OVER_RANKS.update(self._copied)
            replicas.start_equal(self.ranks, self._copied)
        self._backup = Backup(statistics_beside(parameters_of(self)))

    @property
    def max_norm(self) -> float | None:
        """The argument of that name. It can be assigned."""
        return self._max_norm

    @max_norm.setter
    def max_norm(self, limit: float | None) -> None:
        self._max_norm = None if limit is None else require_max_norm("Trainer", limit)

    def allreduce_grads(self) -> None:
        """Sums the gradients ahead of the step, for a program that reads or changes them."""
        if self._is_first_step and self.ranks.size > 1:  # A rank may have loaded values since.
            replicas.start_equal(self.ranks, [p for p in self._copied if not is_statistic(p)])
        self._is_first_step = False
        new = replicas.unsummed_on_any_rank(self.ranks, gradients_of(self._copied))
        with mx.autograd.pause():
            for gradient in new:
                gradient.clear_idle()
            self.sum_over_devices([gradient.param for gradient in new])
            replicas.sum_over_ranks(self.ranks, [gradient.param.list_grad() for gradient in new])
        for gradient in new:
            gradient.note_summed()

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Makes one update from the last backward pass.

        If a gradient is not finite it warns, and leaves the parameters, the optimiser and the
        running statistics as they were before the step's forward pass, on all devices and ranks.

        Args:
            batch_size: The number of samples on all devices and ranks, by which it divides.
            ignore_stale_grad: Lets a parameter or a device go without a backward pass. A device
                that had none adds nothing, and its copy is updated with the others.

        Raises:
            FloatingPointError: At the 20th skipped step in a row.
        """
        params = parameters_of(self)
        exchanges = replicas.ranks_among(params, "Trainer", self.ranks)
        for exchange in exchanges:
            with exchange.together("beginning a step") as agreement:
                agreement.same = self._checked_settings(batch_size, ignore_stale_grad)
        self.allreduce_grads()
        gradients, factor = gradients_of(params), self.gradient_scale() / batch_size
        new = [(gradient, factor) for gradient in gradients if gradient.is_new]
        self.gradient_norm = norm = joint_norm(new, exchanges, {}, _CURE)
        amp.adjust_loss_scale(self, not math.isfinite(norm))
        if math.isfinite(norm):
            limit = self.max_norm or math.inf
            self.run_optimizer(gradients, factor * limit / norm if norm > limit else factor)
            self.skips_in_a_row = 0
        else:
            self._backup.restore()
        self._backup.is_due = True
        for gradient in gradients:
            gradient.note_spent()
        if not math.isfinite(norm):
            self._report_skip()

    update = step

    def _checked_settings(self, batch_size: Any, ignore_stale_grad: bool) -> dict[str, Any]:
        """Returns what must be the same on all ranks, or their copies would drift apart."""
        if not isinstance(batch_size, numbers.Real) or not 0 < float(batch_size) < math.inf:
            raise ValueError(f"Trainer: batch_size must be a number > 0, got {batch_size!r}")
        if not ignore_stale_grad:
            for param in parameters_of(self):
                if param.grad_req != "null" and is_deferred(param):
                    raise UserWarning(f"Trainer: no forward pass has used {param.name}")
            require_written(gradients_of(parameters_of(self)))
        require_suitable(self.optimizer, parameters_of(self))
        return {
            "batch_size, which counts the samples of all ranks,": float(batch_size),
            "max_norm": self.max_norm,
            "the learning rate": str(self.optimizer.lr),
            "the loss scale": amp.unscaling_factor(self),
        }

    def _report_skip(self) -> None:
        scaler = amp.loss_scaler_of(self)
        self.skipped_steps += 1
        # Down to a loss scale of 1, an overflow says nothing against the model.
        self.skips_in_a_row += scaler is None or scaler.loss_scale <= 1
        if self.skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"Trainer: the gradient has not been finite for {self.skips_in_a_row} steps in a "
                "row. Check the data, or go back to a checkpoint with a lower learning rate"
            )
        warnings.warn(
            f"Trainer: the gradient's norm is {self.gradient_norm}, so the step is skipped "
            f"({self.skipped_steps} so far)",
            stacklevel=3,
        )
