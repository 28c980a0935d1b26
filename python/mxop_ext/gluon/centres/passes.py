"""Lets Gluon's usual ``for loss in losses: loss.backward()`` work on a split head's losses.

They share one graph, which MXNet can run backward only once, for all of them together. So each
loss notes its call, and the last one runs the pass.
"""

from __future__ import annotations

from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from ..._mxnet.operators import is_numpy, second_handle


class JointBackward:
    """The backward pass of one call's losses."""

    def __init__(self, owner: str, count: int) -> None:
        self._owner, self._count = owner, count
        self._asked: dict[int, tuple[NDArray, Any]] = {}

    def ask(self, place: int, loss: NDArray, out_grad: Any, **options: bool) -> None:
        """Notes one loss's call, and runs the pass if all have called."""
        self._asked[place] = loss, out_grad
        if len(self._asked) == self._count:
            losses, grads = map(list, zip(*self._asked.values()))
            self._asked = {}
            mx.autograd.backward(losses, grads, **options)

    def require_finished(self) -> None:
        """Raises RuntimeError if only some of the losses have called."""
        asked, self._asked = len(self._asked), {}
        if asked:
            raise RuntimeError(
                f"{self._owner}: backward() was called on {asked} of the last call's {self._count} "
                "losses, so it has not run. For only some, use mx.autograd.backward(those)"
            )

    def attach(self, losses: list[NDArray]) -> list[NDArray]:
        """Returns the same losses, whose ``backward`` comes here."""
        parts = []
        for place, loss in enumerate(losses):
            part = (_NumpyPart if is_numpy(loss) else _LegacyPart)(second_handle(loss.handle))
            part._joint, part._place = self, place
            parts.append(part)
        return parts


class _Part:
    _joint: JointBackward
    _place: int

    def backward(
        self, out_grad: Any = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        self._joint.ask(
            self._place, self, out_grad, retain_graph=retain_graph, train_mode=train_mode
        )


class _LegacyPart(_Part, NDArray):
    pass


class _NumpyPart(_Part, mx.np.ndarray):
    pass
