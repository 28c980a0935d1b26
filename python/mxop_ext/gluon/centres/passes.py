"""Sees to it that all parts of a split head's batch go through one backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from ..._mxnet import autograd
from ..._mxnet.gradients import gradients_of
from ..._mxnet.operators import is_numpy, second_handle
from .layout import Layout


class SinglePass:
    """Refuses a backward pass that overwrites the shards' gradient of another device's rows.

    An unsplit head has a gradient on each device, so it may be called for each part by itself.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        #: A backward pass reaches one of these if it comes from a call with rows on those devices.
        self._leaves: dict[tuple[frozenset[mx.Context], Any], NDArray] = {}
        self._in_gradient: set[mx.Context] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_leaves": {}}  # Their copies would be no leaves.

    def mark(self, rows: NDArray, contexts: list[mx.Context]) -> NDArray:
        """Returns the rows of a call, marked if its parts may be only some of the batch."""
        devices, overwrites = self._layout.devices, self._layout.weights[0].grad_req == "write"
        is_partial = devices and len(contexts) < max(2, len(set(devices)))
        if not (is_partial and overwrites and mx.autograd.is_recording()):
            return rows
        key = frozenset(contexts), rows.dtype
        if key not in self._leaves:
            self._leaves[key] = autograd.new_leaf(rows.ctx, rows.dtype)
            autograd.WATCHERS.add(self)
        return mx.nd.broadcast_add(rows, self._leaves[key])

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        """Surrounds any backward pass."""
        if not any(gradient.is_new for gradient in gradients_of(self._layout.weights[:1])):
            self._in_gradient = set()
        yield
        reached = [key[0] for key, leaf in self._leaves.items() if autograd.was_reached(leaf)]
        if reached:
            lost, self._in_gradient = self._in_gradient, set().union(*reached)
            if lost and lost.isdisjoint(self._in_gradient):
                raise RuntimeError(
                    f"{self._layout.owner}: this backward pass overwrites the centres' gradient "
                    f"from the rows on {min(map(str, lost))}. Call a head with devices once for "
                    "all parts, as head([x0, x1], [y0, y1]), or pass all losses to one "
                    "mx.autograd.backward"
                )


class JointBackward:
    """Lets Gluon's usual ``for loss in losses: loss.backward()`` work on one call's losses.

    They share one graph, which MXNet can run backward only once, for all of them together. So each
    loss notes its call, and the last one runs the pass.
    """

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
            part.joint, part.place = self, place
            parts.append(part)
        return parts


class _Part:
    joint: JointBackward
    place: int

    def backward(
        self, out_grad: Any = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        self.joint.ask(self.place, self, out_grad, retain_graph=retain_graph, train_mode=train_mode)


class _LegacyPart(_Part, NDArray):
    pass


class _NumpyPart(_Part, mx.np.ndarray):
    pass
