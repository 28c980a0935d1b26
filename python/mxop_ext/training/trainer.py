"""The one owner of a training step."""

from __future__ import annotations

import math
import numbers
import warnings
from typing import Any

import mxnet as mx
import numpy as np

from .._mpi.exchange import Exchange
from .._mpi.link import DEFAULT_TIMEOUT
from .._mxnet import amp
from .._mxnet.gradients import Gradient, gradients_of, require_written
from .._mxnet.optimizers import repeats_itself, require_suitable
from .._mxnet.parameters import OVER_RANKS, is_deferred, ranks_of
from .._mxnet.statistics import UNDOING, end_step, is_statistic
from .._mxnet.trainers import TrainerBase, parameters_of
from ..ops.squares import sums_of_squares
from . import replicas
from .clipping import joint_norm, multiply, require_max_norm

# Far more than chance gives, and few enough that a job which has diverged ends within seconds.
_MOST_SKIPS_IN_A_ROW = 20
_CURE = "Give the Trainer comm=, with which it sums them"


class Trainer(TrainerBase):
    """Gluon's ``Trainer``, which does all of a step, for any head on any devices and ranks.

    :meth:`step` sums the gradients of each parameter's copies, takes their joint norm, skips the
    step if that is not finite, clips it, and updates. There is one optimiser for all devices.
    On a CPU, SGD and Adam update dense float32 centres with faster kernels, which have MXNet's
    formulas and states.

    The first step refuses ``Ftrl`` for class centres, ``AdaGrad`` with both ``wd`` and
    ``sample_rate`` (set the centres' ``wd_mult`` to 0), ``GroupAdaGrad`` with ``wd`` or a parameter
    that is no matrix, and ``DCASGD`` with ``momentum``. ``SGLD`` is refused with ``comm``.

    Args:
        params: A dictionary or a list of parameters.
        optimizer: A name, or an ``mx.optimizer.Optimizer``.
        optimizer_params: The settings of a named one.
        kvstore: The kind of store that sums over the devices of this process.
        compression_params: As for Gluon's.
        update_on_kvstore: It must not be true, since the store only sums.
        max_norm: The largest norm of the mean gradient. None clips nothing.
        comm: An mpi4py communicator, whose ranks each have a copy of all that is not split over
            them. They start from rank 0's values. Every rank must make the trainer and its steps,
            with the same batch size, learning rate and ``max_norm``. If only rank 0 loads values
            after the trainer is made, the first step hands them to all in place of an update.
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
        self._compresses, self._may_differ = bool(compression_params), self.ranks.size > 1
        if self.ranks.size > 1:
            OVER_RANKS.update(self._copied)
            replicas.start_equal(self.ranks, self._copied)
        UNDOING.add(self)

    @property
    def max_norm(self) -> float | None:
        """The argument of that name. It can be assigned."""
        return self._max_norm

    @max_norm.setter
    def max_norm(self, limit: float | None) -> None:
        self._max_norm = None if limit is None else require_max_norm("Trainer", limit)

    def allreduce_grads(self) -> None:
        """Sums the gradients ahead of the step, for a program that reads or changes them."""
        new = replicas.unsummed_on_any_rank(self.ranks, gradients_of(self._copied))
        with mx.autograd.pause():
            for gradient in new:
                gradient.clear_idle()
            grads = [gradient.param.list_grad() for gradient in new]
            if not self._hides_nan(grads):
                self.sum_over_devices([gradient.param for gradient in new])
            replicas.sum_over_ranks(self.ranks, grads)
        for gradient in new:
            gradient.note_summed()

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Makes one update from the last backward pass.

        If a gradient is not finite it warns, and leaves the parameters, the optimiser and the
        running statistics as they were before the step's forward pass, on all devices and ranks.
        That covers the blocks that have run within the same ``autograd.record()`` as one of its
        parameters, since the trainer was made. Give a statistic of your own
        ``differentiable=False``. A value that was loaded or set in between stays.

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
        if self._may_differ and self._start_equal():
            return
        self.allreduce_grads()
        gradients, factor = gradients_of(params), self.gradient_scale() / batch_size
        new = [gradient for gradient in gradients if gradient.is_new]
        self.gradient_norm = joint_norm([(g, factor) for g in new], exchanges, {}, _CURE)
        is_finite = math.isfinite(self.gradient_norm)
        amp.adjust_loss_scale(self, not is_finite)
        if is_finite:
            self.run_optimizer(new, factor * self._clip(new))
            self._end(new, undo=False)
            self.skips_in_a_row = 0
        else:
            self._end(new, undo=True)
            scaler = amp.loss_scaler_of(self)
            # Down to a loss scale of 1, an overflow says nothing against the model.
            self.skips_in_a_row += scaler is None or scaler.loss_scale <= 1
            self._report_skip(f"the gradient's norm is {self.gradient_norm}")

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
        # No update asks a schedule for the rate at 0, so it may have none.
        rate = self.learning_rate if self.optimizer.num_update else self.optimizer.lr
        return {
            "batch_size, which counts the samples of all ranks,": float(batch_size),
            "max_norm": self.max_norm,
            "the learning rate": str(rate),
            "the loss scale": amp.unscaling_factor(self),
        }

    def _start_equal(self) -> bool:
        """Returns whether a rank has changed its values since the trainer was made, as by a load.

        The first gradient then comes from different models, so the step only makes them equal.
        """
        self._may_differ = False
        if not replicas.differ(self.ranks, [p for p in self._copied if not is_statistic(p)]):
            return False
        self._end(gradients_of(parameters_of(self)), undo=True)
        replicas.start_equal(self.ranks, self._copied)
        self._report_skip("the ranks had different values, and now have rank 0's")
        return True

    def _hides_nan(self, grads: list[list[mx.nd.NDArray]]) -> bool:
        """Returns whether the store would compress one away. If so, the norm gets to see it."""
        if not self._compresses:
            return False
        dense = [[g.as_nd_ndarray() for g in each] for each in grads if each[0].stype == "default"]
        if is_bad := not np.isfinite(sums_of_squares([g for each in dense for g in each]).sum()):
            dense[0][0][:] = np.nan
        return is_bad

    def _clip(self, gradients: list[Gradient]) -> float:
        """Returns the factor that is left to the optimiser, which saves a pass."""
        if self.max_norm is None or self.gradient_norm <= self.max_norm:
            return 1.0
        factor, params = self.max_norm / self.gradient_norm, [g.param for g in gradients]
        is_rounded = any(np.dtype(param.dtype) == np.float16 for param in params)
        if repeats_itself(self.optimizer) and (self.optimizer.multi_precision or not is_rounded):
            return factor
        multiply(params, factor)
        return 1.0

    def _end(self, gradients: list[Gradient], *, undo: bool) -> None:
        end_step(parameters_of(self), undo=undo)
        for gradient in gradients:
            gradient.note_spent()

    def _report_skip(self, cause: str) -> None:
        self.skipped_steps += 1
        if self.skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"Trainer: the gradient has not been finite for {self.skips_in_a_row} steps in a "
                "row. Check the data, or go back to a checkpoint with a lower learning rate"
            )
        message = f"Trainer: {cause}, so the step is skipped ({self.skipped_steps} so far)"
        warnings.warn(message, stacklevel=3)
