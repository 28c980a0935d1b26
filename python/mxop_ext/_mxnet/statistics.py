"""Running statistics, such as BatchNorm's: which parameters they are, and how to undo a step's.

They move in the forward or the backward pass, before anything is known of the step's gradient, and
need not be among a trainer's parameters. So a step is taken to begin when autograd first records
after any trainer's last one, and each statistic is copied before the step first uses it.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from typing import Any

import mxnet as mx

from .operators import operator_function

#: The trainers that may undo a step. Without any, nothing is copied.
UNDOING: weakref.WeakSet[Any] = weakref.WeakSet()
#: Flat views of arrays, by their device and type.
_Views = list[list[mx.nd.NDArray]]


def is_statistic(param: mx.gluon.Parameter) -> bool:
    """Returns whether each context and rank may have its own values of it."""
    return not param._differentiable and not isinstance(param, mx.gluon.Constant)


def import_graph(make: Any, block: mx.gluon.SymbolBlock, *args: Any, **kwargs: Any) -> None:
    """Gluon's layers declare their statistics as not differentiable. A SymbolBlock forgets to."""
    make(block, *args, **kwargs)
    for name in block.params.keys() & block._cached_graph[1].list_auxiliary_states():
        block.params[name]._differentiable = False


def begin_at_recording(set_recording: Any, switch: Any, previous: Any) -> int:
    """Nothing else tells that a step begins."""
    if switch.value and not STEP.is_open and UNDOING:
        STEP.begin()
    return set_recording(switch, previous)


def copy_before_use(data: Any, param: mx.gluon.Parameter, ctx: Any = None) -> mx.nd.NDArray:
    """Every block gets its values here. A user's own statistic may be a mere frozen vector."""
    value = data(param, ctx)
    may_move = param._grad is None and not isinstance(param, mx.gluon.Constant)
    if may_move and STEP.is_open and (is_statistic(param) or value.ndim < 2):
        STEP.use(param)
    return value


def forget_at_load(load: Any, param: mx.gluon.Parameter, *args: Any, **kwargs: Any) -> None:
    """No skip may undo a load, as when a program goes back to a checkpoint in place of a step."""
    if param in STEP.covered:
        STEP.forget()
    load(param, *args, **kwargs)


class _Step(threading.local):
    """The values that statistics had before this thread's present or last step."""

    def __init__(self) -> None:
        self._last_batch: tuple[list[mx.nd.NDArray], _Views] = [], []
        self._used: weakref.WeakSet[Any] = weakref.WeakSet()
        self.forget()

    def forget(self) -> None:
        """Leaves nothing to undo."""
        self.is_open = False
        #: The parameters that are copied, each with its copy unless that is in the batch.
        self.covered: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._batch: Any = []

    def begin(self) -> None:
        """Copies those that the last step used, with two operators for each device and type."""
        params, self._used = sorted(self._used, key=id), weakref.WeakSet()
        arrays = [array for param in params for array in param._data or ()]
        if list(map(id, arrays)) != list(map(id, self._last_batch[0])):
            self._last_batch = arrays, _views_of(arrays)
        self.is_open = True
        self.covered = weakref.WeakKeyDictionary({param: [] for param in params if param._data})
        self._batch = _copy(self._last_batch[1])

    def use(self, param: mx.gluon.Parameter) -> None:
        """Copies it, unless this step has done so."""
        self._used.add(param)
        if param not in self.covered:
            self.covered[param] = _copy(_views_of(param._data))

    def end(self, *, undo: bool) -> None:
        """Has the next recording begin a step. Till then, another trainer may still undo this."""
        for saved in [self._batch, *self.covered.values()] if undo else ():
            _write_back(saved)
        self.is_open = False


STEP = _Step()


def _views_of(arrays: list[mx.nd.NDArray]) -> _Views:
    groups: dict[Any, list[mx.nd.NDArray]] = {}
    for array in (array for array in arrays if array.size):
        flat = array.as_nd_ndarray().detach().reshape(-1)
        groups.setdefault((array.ctx, array.dtype), []).append(flat)
    return list(groups.values())


def _copy(groups: _Views) -> list[tuple[mx.nd.NDArray, list[mx.nd.NDArray]]]:
    with mx.autograd.pause():
        join = operator_function("Concat", mx.nd.NDArray)
        saved = [(join(*views, dim=0), views) for views in groups]
    # Under static_shape the engine takes a graph that moves a statistic for a mere reader, and
    # would run it beside the copy. It does wait for a write.
    _write_back(saved)
    return saved


def _write_back(saved: list[tuple[mx.nd.NDArray, list[mx.nd.NDArray]]]) -> None:
    split = operator_function("_split_v2", mx.nd.NDArray)
    for joined, views in saved:
        with mx.autograd.pause():
            starts = tuple(itertools.accumulate(map(len, views[:-1]), initial=0))
            split(joined, indices=starts, axis=0, out=views)
