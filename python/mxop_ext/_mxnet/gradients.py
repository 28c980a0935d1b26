"""How far each parameter's gradient has come since the backward pass that wrote it.

MXNet has one flag on each copy, which a backward pass sets. To note more, the flags are taken down,
so a note holds until the next pass that reaches the parameter.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import mxnet as mx


class Gradient(NamedTuple):
    """That of one parameter, as it was when it was looked up."""

    param: mx.gluon.Parameter
    #: For each copy, whether a backward pass has written it since the last step.
    written: list[bool]
    #: Whether the next step must apply it. Another rank may have written it.
    is_new: bool
    #: Whether each copy holds the sum of all.
    is_summed: bool
    #: Whether a step has had it. One that a program wrote by itself is neither new nor spent.
    is_spent: bool = False

    def is_idle(self, place: int) -> bool:
        """Returns whether a copy still holds an earlier step's. An accumulated one is meant."""
        return not self.written[place] and self.param.grad_req == "write"

    def clear_idle(self) -> None:
        """Zeroes such copies, so that they add nothing to a sum."""
        for place, grad in enumerate(self.param._grad):
            if self.is_idle(place):
                legacy = grad.as_nd_ndarray().detach() if grad.stype == "default" else grad
                mx.nd.zeros_like(legacy, out=legacy)

    def note_written(self, copies: Iterable[bool]) -> None:
        """Sets MXNet's flags as if a backward pass had just written those copies."""
        for copy, is_written in zip(self.param._data, copies):
            copy._fresh_grad = is_written

    def note_summed(self) -> None:
        """Notes that each copy holds the whole of a new gradient."""
        self._note(self.written, True, True)

    def note_spent(self) -> None:
        """Notes that a step has applied it, or has dropped it."""
        if self.is_new:
            self._note([False] * len(self.written), False, self.is_summed, True)

    def _note(self, *progress: object) -> None:
        for copy in self.param._data:
            copy._fresh_grad = False
        self.param._mxop_progress = progress


def gradients_of(params: Iterable[mx.gluon.Parameter]) -> list[Gradient]:
    """Returns those of the parameters that have one, each once."""
    found = []
    for param in dict.fromkeys(params):
        if param._grad is not None:
            written = [bool(copy._fresh_grad) for copy in param._data]
            noted: Any = None if any(written) else vars(param).get("_mxop_progress")
            is_valid = noted and len(noted[0]) == len(written)  # reset_ctx may have come between.
            found.append(Gradient(param, *(noted if is_valid else (written, any(written), False))))
    return found


def arrays_of_module(module: Any) -> Any:
    """Returns a bound ``Module``'s gradients, which it has no public name for, or else None."""
    return getattr(getattr(module, "_exec_group", None), "grad_arrays", None)


def require_written(gradients: Iterable[Gradient]) -> None:
    """Raises Gluon's error for a copy that has had no backward pass since the last step."""
    for param, written, *_ in gradients:
        if not all(written):
            raise UserWarning(
                f"Gradient of Parameter `{param.name}` on context "
                f"{param.list_ctx()[written.index(False)]} has not been updated by backward since "
                "last `step`. If that is intended, call step with ignore_stale_grad=True"
            )
