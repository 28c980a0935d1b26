"""Running statistics, such as BatchNorm's: which parameters they are, and how to undo a step's.

They move in the forward or the backward pass, before anything is known of the step's gradient. So
they are copied when autograd first records after a step, which leaves in whatever the program has
done to them in between.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import mxnet as mx

from .operators import operator_function

#: For each parameter, those that were made by the same block.
_layers: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_backups: weakref.WeakSet[Backup] = weakref.WeakSet()


def is_statistic(param: mx.gluon.Parameter) -> bool:
    """Returns whether each context and rank may have its own values of it."""
    return not param._differentiable and not isinstance(param, mx.gluon.Constant)


def import_graph(make: Any, block: mx.gluon.SymbolBlock, *args: Any, **kwargs: Any) -> None:
    """Gluon's layers declare their statistics as not differentiable. A SymbolBlock forgets to."""
    make(block, *args, **kwargs)
    for name in block.params.keys() & block._cached_graph[1].list_auxiliary_states():
        block.params[name]._differentiable = False


def note_layer(get: Any, params: mx.gluon.ParameterDict, *args: Any, **kwargs: Any) -> Any:
    """A trainer is often given only what it trains, and must find the statistics beside that."""
    param = get(params, *args, **kwargs)
    _layers.setdefault(param, weakref.ref(params))
    return param


def statistics_beside(params: Iterable[mx.gluon.Parameter]) -> list[mx.gluon.Parameter]:
    """Returns the statistics among the parameters, and those of the blocks that made them."""
    found = dict.fromkeys(params)
    for layer in dict.fromkeys(_layers[param]() for param in list(found) if param in _layers):
        found.update(dict.fromkeys(layer.values() if layer is not None else ()))
    return list(filter(is_statistic, found))


def save_before_recording(set_recording: Any, switch: Any, previous: Any) -> int:
    """Nothing else tells that a step begins."""
    if switch.value:
        for backup in [backup for backup in _backups if backup.is_due]:
            backup.save()
    return set_recording(switch, previous)


def set_data(original: Any, param: mx.gluon.Parameter, data: Any) -> None:
    """A load outdates the backups, also after a pass that no step has followed."""
    original(param, data)
    for backup in _backups if is_statistic(param) else ():
        backup.is_due = backup.is_due or param in backup.statistics


class Backup:
    """The values that some statistics had before the present step.

    Attributes:
        statistics: Their parameters.
        is_due: Whether the next recording begins a step.
    """

    def __init__(self, statistics: list[mx.gluon.Parameter]) -> None:
        self.statistics = statistics
        self._copies: list[mx.nd.NDArray] = []
        self._groups: dict[Any, list[mx.nd.NDArray]] = {}
        self.save()
        self.is_due = True
        _backups.add(self)

    def save(self) -> None:
        """Copies them, with two operators for each device and type."""
        self.is_due = False
        self._deferred = {p: p._deferred_init for p in self.statistics if p._deferred_init}
        copies = [c for p in self.statistics if p._stype == "default" for c in p._data or ()]
        if list(map(id, copies)) != list(map(id, self._copies)):
            self._copies, self._groups = copies, {}
            for copy in copies:
                flat = copy.as_nd_ndarray().detach().reshape(-1)
                self._groups.setdefault((copy.ctx, copy.dtype), []).append(flat)
        join = operator_function("Concat", mx.nd.NDArray)
        with mx.autograd.pause():
            self._saved = [(join(*views, dim=0), views) for views in self._groups.values()]
        # Under static_shape the engine takes a graph that moves a statistic for a mere reader, and
        # would run it beside the copy. It does wait for a write.
        self._write_back()

    def restore(self) -> None:
        """Puts the values back. One that had none yet starts afresh."""
        self._write_back()
        for param, start in self._deferred.items():
            if param._data is not None:
                fresh = mx.gluon.Parameter(param.name, "null", param.shape, param.dtype)
                fresh._deferred_init = start
                fresh._finish_deferred_init()
                for copy in param._data:
                    fresh._data[0].copyto(copy)

    def _write_back(self) -> None:
        split = operator_function("_split_v2", mx.nd.NDArray)
        with mx.autograd.pause():
            for joined, views in self._saved:
                starts = tuple(itertools.accumulate(map(len, views[:-1]), initial=0))
                split(joined, indices=starts, axis=0, out=views)
