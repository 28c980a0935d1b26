"""Checks that a checkpoint fits a job, and turns its arrays into updates of the parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..._mpi.exchange import Exchange
from ..._mxnet.optimizer_state import OptimizerState, map_arrays, named_arrays, set_values
from ..._mxnet.parameters import finish_deferred, has_values, is_deferred
from ...errors import CheckpointError
from . import files
from .files import CENTRES, OF_HEAD, Reader, type_name
from .job import Job, as_dense, columns_of, describe, has_stepped, listed


@dataclasses.dataclass
class Update:
    """What is to replace one parameter's value and state."""

    param: mx.gluon.Parameter
    #: One for all contexts, or one for each. Empty if all of a shard's classes are new.
    values: list[NDArray]
    #: The whole shape if there are new classes, in which case the arrays are only the first rows.
    grown_shape: tuple[int, ...] | None
    state: OptimizerState | None
    counters: dict[str, Any] | None
    #: The state's arrays, in the optimiser's own tuples.
    nest: Any = None

    def install(self) -> None:
        """Puts them in place."""
        if self.grown_shape is not None:
            self._add_new_classes(self.grown_shape)
        set_values(self.param, self.values)
        if self.state is not None:
            self.state.replace(self.nest, self.counters)

    def _add_new_classes(self, shape: tuple[int, ...]) -> None:
        finish_deferred(self.param, shape)
        own = self.param.list_data()[0].as_nd_ndarray()
        self.values = [_overlaid(own.copyto(mx.cpu()), first) for first in self.values or [None]]
        if self.state is not None and has_stepped(self.counters):
            saved = named_arrays(self.nest)
            fresh = self.state.fresh(self.values[0])
            self.nest = map_arrays(fresh, lambda name, array: _overlaid(array, saved.get(name)))


def require_fit(reader: Reader, job: Job, allow_new_classes: bool) -> None:
    """Raises unless the centres, and the names of the other parameters, are the job's."""
    if job.centres:
        _require_same_centres(reader, job, allow_new_classes)
    if job.has_backbone:
        _require_same_names(reader, job)


def read(reader: Reader, job: Job, exchange: Exchange) -> list[Update]:
    """Reads the job's parameters. One that had no value when it was saved is left as it is."""
    updates = [_read_shard(reader, job, weight) for weight in job.centres]
    entries = reader.manifest.parameters
    names = [name for name in job.parameters if name in entries and entries[name].copies]
    arrays = reader.parameters() if names else {}
    return updates + [_read_parameter(reader, job, exchange, name, arrays) for name in names]


def _require_same_centres(reader: Reader, job: Job, allow_new_classes: bool) -> None:
    def text(rows: int, each: int, width: int, dtype: str) -> str:
        return f"{rows // each} classes with sub_centers={each}, in_units={width}, dtype={dtype}"

    folder, manifest, weight = reader.folder, reader.manifest, job.by_name[CENTRES]
    column = manifest.columns[0]
    width = weight.shape[1] if weight.shape[1] > 0 else column.row_shape[0]
    saved = (manifest.rows, manifest.sub_centers, column.row_shape[0], column.dtype)
    wanted = (job.rows, job.sub_centers, width, type_name(weight.dtype))
    only_grew = saved[1:] == wanted[1:] and manifest.rows < job.rows
    if saved != wanted and not (only_grew and allow_new_classes):
        hint = "; pass allow_new_classes=True if the last ones are new" * only_grew
        raise CheckpointError(
            f"{folder} holds {text(*saved)}, but the head has {text(*wanted)}{hint}"
        )
    if only_grew and not (has_values(weight) or is_deferred(weight)):
        raise CheckpointError("the new classes need centres: call the head's initialize() first")


def _require_same_names(reader: Reader, job: Job) -> None:
    folder, manifest = reader.folder, reader.manifest
    if not manifest.has_backbone:
        raise CheckpointError(f"{folder} was saved without backbone=, so it holds none")
    missing = [name for name in job.parameters if name not in manifest.parameters]
    if missing := [name for name in missing if not name.startswith(OF_HEAD)]:
        raise CheckpointError(f"{folder} does not hold {listed(missing)}")
    # A trainer's other parameters may be left out, but not some of a kind: they are only numbered.
    kinds = (
        "backbone.",
        *(name.rpartition("#")[0] + "#" for name in job.parameters if "#" in name),
    )
    surplus = [name for name in manifest.parameters if name not in job.parameters]
    if surplus := [name for name in surplus if name.startswith(kinds)]:
        raise CheckpointError(f"{folder} holds {listed(surplus)}, which this job lacks")


def _read_shard(reader: Reader, job: Job, weight: mx.gluon.Parameter) -> Update:
    manifest, rows, state = reader.manifest, job.centres[weight], job.states.get(weight)
    column, *of_state = manifest.columns
    saved = range(rows.start, min(rows.stop, manifest.rows))
    grown_shape = None if saved == rows else (len(rows), *column.row_shape)
    update = Update(weight, [], grown_shape, state, manifest.optimizer)
    if state is not None:
        _require_same_optimizer(reader, manifest.optimizer, state)
    if not saved:
        return update
    empty = mx.nd.empty((len(saved), *column.row_shape), mx.cpu(), column.stored_type)
    update.values = [_filled(empty, reader.rows(0, saved))]
    if state is not None and has_stepped(manifest.optimizer):
        nest = state.fresh(update.values[0])
        wanted = columns_of(named_arrays(nest), len(saved))
        _require_same_state(reader, state, describe(of_state), describe(wanted))
        pieces = {part.name: reader.rows(index, saved) for index, part in enumerate(of_state, 1)}
        update.nest = map_arrays(nest, lambda name, array: _filled(array, pieces[name]))
    return update


def _read_parameter(
    reader: Reader, job: Job, exchange: Exchange, name: str, arrays: Mapping[str, Any]
) -> Update:
    param, entry = job.parameters[name], reader.manifest.parameters[name]
    # Statistics go back to their own rank and context, if there are as many as there were. Those
    # of a split head must be the same everywhere.
    is_shared = job.is_split and name.startswith(OF_HEAD)
    rank = exchange.rank if len(entry.copies) == exchange.size and not is_shared else 0
    is_initialized = has_values(param) or is_deferred(param)
    contexts = len(param.list_ctx()) if is_initialized else 1
    count = contexts if entry.copies[rank] == contexts else 1
    values = [_to_mxnet(arrays[files.value_name(name, rank, copy)]) for copy in range(count)]
    state, grown_shape = job.states.get(param), _grown_shape(reader, job, name, values[0])
    update = Update(param, values, grown_shape, state, entry.optimizer)
    # One that no trainer had, such as a frozen layer, starts afresh.
    if state is not None and (entry.optimizer or not any(reader.manifest.optimizers.values())):
        _require_same_optimizer(reader, entry.optimizer, state)
    if state is not None and has_stepped(entry.optimizer):
        prefix, nest = files.state_name(name), state.fresh(values[0])
        saved = {part: arrays[part] for part in arrays if part.startswith(prefix)}
        _require_same_state(reader, state, _text(saved), _text(named_arrays(nest, prefix)))
        update.nest = map_arrays(nest, lambda n, a: _stored_like(a, _to_mxnet(saved[n])), prefix)
    return update


def _grown_shape(reader: Reader, job: Job, name: str, saved: NDArray) -> tuple[int, ...] | None:
    """Checks a value's shape and type. Returns the parameter's shape if it has new classes."""
    param, shape = job.parameters[name], saved.shape
    wanted, grown = param.shape or shape, None
    classes = reader.manifest.rows // job.sub_centers, job.rows // job.sub_centers
    if name.startswith(OF_HEAD) and shape[:1] != wanted[:1]:
        heights = [(classes[0] * each, classes[1] * each) for each in (1, job.sub_centers)]
        if (*shape[:1], *wanted[:1]) in heights:
            shape = grown = (wanted[0], *shape[1:])
    dtype = type_name(param.dtype or saved.dtype)
    fits = len(shape) == len(wanted) and all(b in (-1, 0, a) for a, b in zip(shape, wanted))
    if not fits or dtype != type_name(saved.dtype):
        raise CheckpointError(
            f"{reader.folder} holds {_text({name: saved})}, but {param.name} is "
            f"{dtype}{list(wanted)}"
        )
    return grown


def _require_same_optimizer(
    reader: Reader, counters: dict[str, Any] | None, state: OptimizerState
) -> None:
    saved = counters["name"] if counters else "no optimiser"
    if saved != state.name:
        raise CheckpointError(
            f"{reader.folder} holds the state of {saved}, but the trainer has {state.name}; "
            "pass no trainer to load the values alone"
        )


def _require_same_state(reader: Reader, state: OptimizerState, saved: str, wanted: str) -> None:
    if saved != wanted:
        raise CheckpointError(
            f"{reader.folder} holds {saved} for {state.name}, but the trainer's keeps {wanted}"
        )


def _filled(array: NDArray, pieces: Iterable[tuple[int, Any]]) -> NDArray:
    """Returns the array with each piece's rows at their offset, in place if it is dense."""
    dense = as_dense(array)
    for offset, rows in pieces:
        dense[offset : offset + len(rows)][:] = rows
    return array if array.stype == "default" else _stored_like(array, dense)


def _overlaid(whole: NDArray, first: NDArray | None) -> NDArray:
    return whole if first is None else _filled(whole, [(0, as_dense(first))])


def _stored_like(model: NDArray, dense: NDArray) -> NDArray:
    """As ``tostype``, but keeps rows of zeros: optimisers index a row-sparse state as if dense."""
    if model.stype != "row_sparse":
        return dense if model.stype == "default" else dense.tostype(model.stype)
    rows = mx.nd.arange(len(dense), ctx=dense.ctx, dtype="int64")
    return mx.nd.sparse.row_sparse_array((dense, rows), dense.shape, dense.ctx, dense.dtype)


def _to_mxnet(array: np.ndarray[Any, Any]) -> NDArray:
    return mx.nd.array(array, mx.cpu(), array.dtype)


def _text(arrays: Mapping[str, Any]) -> str:
    parts = [f"{name} {type_name(a.dtype)}{list(a.shape)}" for name, a in arrays.items()]
    return ", ".join(parts) or "nothing"
