"""How far each parameter's gradient has come since the backward pass that wrote it.

MXNet has one flag on each copy, which a backward pass sets. To note more, the flags are taken down,
so a note holds until the next pass that reaches the parameter.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import mxnet as mx


@dataclasses.dataclass(frozen=True)
class Progress:
    """That of one parameter."""

    #: For each copy, whether a backward pass has written its gradient since the last step.
    written: tuple[bool, ...]
    #: Whether the next step must apply the gradient. Another rank may have written it.
    is_new: bool
    #: Whether each copy holds the sum of all.
    is_summed: bool = False


def trained_among(params: Iterable[mx.gluon.Parameter]) -> list[mx.gluon.Parameter]:
    """Returns those that have a gradient, each once."""
    return [param for param in dict.fromkeys(params) if param._grad is not None]


def progress_of(param: mx.gluon.Parameter) -> Progress:
    """Returns the last note, unless a backward pass has come after it."""
    written = tuple(bool(copy._fresh_grad) for copy in param._data)
    noted = vars(param).get("_mxop_progress")
    return noted if noted and not any(written) else Progress(written, any(written))


def note_summed(param: mx.gluon.Parameter) -> None:
    """Notes that each copy holds the whole of a new gradient."""
    _note(param, Progress(progress_of(param).written, is_new=True, is_summed=True))


def note_spent(param: mx.gluon.Parameter) -> None:
    """Notes that a step has applied the gradient, or has dropped it."""
    _note(param, Progress((False,) * len(param._data), False, progress_of(param).is_summed))


def note_written(param: mx.gluon.Parameter) -> None:
    """Has all copies count as written by a backward pass."""
    for copy in param._data:
        copy._fresh_grad = True


def idle_gradients(param: mx.gluon.Parameter) -> list[mx.nd.NDArray]:
    """Returns those of the copies that still hold an earlier step's. Accumulated ones are meant."""
    written = progress_of(param).written if param.grad_req == "write" else ()
    return [grad for grad, is_written in zip(param._grad, written) if not is_written]


def clear_idle(param: mx.gluon.Parameter) -> None:
    """Zeroes those, so that they add nothing to a sum."""
    for grad in idle_gradients(param):
        legacy = grad.as_nd_ndarray().detach() if grad.stype == "default" else grad
        mx.nd.zeros_like(legacy, out=legacy)


def require_written(params: Iterable[mx.gluon.Parameter]) -> None:
    """Raises Gluon's error for a copy that has had no backward pass since the last step."""
    for param in (param for param in params if param.grad_req != "null"):
        written = progress_of(param).written if param._data else (False,)
        if not all(written):
            raise UserWarning(
                f"Gradient of Parameter `{param.name}` on context "
                f"{param.list_ctx()[written.index(False)]} has not been updated by backward since "
                "last `step`. If that is intended, call step with ignore_stale_grad=True"
            )


def _note(param: mx.gluon.Parameter, progress: Progress) -> None:
    for copy in param._data:
        copy._fresh_grad = False
    param._mxop_progress = progress
