"""Saves and loads the class centres with their optimiser's state, on any number of ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from .._mpi.exchange import Agreement, Exchange
from .._mpi.link import DEFAULT_TIMEOUT
from ..gluon._optimizer_state import OptimizerState, map_arrays, named_arrays
from ..gluon.head import MarginSoftmaxLoss
from . import _format
from ._format import Column, Manifest, ShardEntry
from .errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """What was saved beside the centres.

    Attributes:
        step: The ``step`` that was passed to :func:`save_checkpoint`.
        extra: Rank 0's ``extra``, on every rank.

    Example:
        >>> mxop_ext.distributed.Checkpoint(step=7, extra=b"backbone")
        Checkpoint(step=7)
    """

    step: int
    extra: bytes = dataclasses.field(repr=False)


def save_checkpoint(
    folder: str | os.PathLike[str],
    head: mx.gluon.Block,
    trainer: mx.gluon.Trainer | None,
    *,
    step: int = 0,
    extra: bytes = b"",
    comm: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Replaces the checkpoint in a folder. If it fails or is killed, the last one stays whole.

    If the head or the call has ``comm``, every rank must call it, and all must see the same folder.
    It returns on none of them before the checkpoint can be loaded.

    Args:
        folder: Made if it does not exist.
        head: Any head, split or not, or another block with a ``weight``.
        trainer: The one that updates the centres. Only their state is saved, and none with None.
        step: Any count of progress.
        extra: Stored with the rest, such as a backbone. Only rank 0's counts.
        comm: The mpi4py communicator whose ranks each have a copy of the head. Rank 0 saves
            its copy. By default the process acts alone. A head with ``comm`` uses its own.
        timeout: With ``comm``, how many seconds to wait for another rank.

    Raises:
        CheckpointError: On every rank, if any cannot write.

    Example:
        >>> import tempfile
        >>> head = mxop_ext.gluon.ArcFace(10, in_units=4)
        >>> head.initialize()
        >>> trainer = mx.gluon.Trainer(head.collect_params(), "adam")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mxop_ext.distributed.save_checkpoint(folder, head, trainer, step=7, extra=b"net")
        ...     print(mxop_ext.distributed.load_checkpoint(folder, head, trainer).extra)
        b'net'
    """
    exchange = _exchange_of("save_checkpoint", head, comm, timeout)
    if comm is not None:
        with exchange.together("saving rank 0's copy"):
            if exchange.rank == 0:
                save_checkpoint(folder, head, trainer, step=step, extra=extra)
        return
    with _stage(exchange, "save_checkpoint") as agreement:
        folder = _as_path(exchange.caller, folder)
        if not isinstance(step, numbers.Integral) or int(step) < 0:
            raise ValueError(f"save_checkpoint: step must be an integer >= 0, got {step!r}")
        if not isinstance(extra, (bytes, bytearray)):
            raise TypeError(f"save_checkpoint: extra must be bytes, got {type(extra).__name__}")
        pieces, _, sub_centers = _layout(exchange.caller, head)
        contents = [_contents(exchange.caller, weight, trainer) for weight, _ in pieces]
        layouts = [(_columns(c[0], len(rows)), c[1]) for c, (_, rows) in zip(contents, pieces)]
        columns, counters = layouts[0]
        if any(layout != layouts[0] for layout in layouts):
            raise CheckpointError("the optimiser must have updated all of the head's shards alike")
        agreement.same = {
            "step": int(step),
            "the optimiser": counters,
            "the arrays": _describe(columns),
        }
    with _stage(exchange, "making the folder") as begun:
        if exchange.rank == 0:
            begun.mine = _format.begin_save(folder)

    save = begun.all[0]
    block_rows = max(1, _format.BLOCK_BYTES // max(column.row_bytes for column in columns))
    try:
        with _stage(exchange, "writing shards") as written:
            written.mine = []
            for place, ((arrays, _), (_, rows)) in enumerate(zip(contents, pieces)):
                path = _format.shard_path(folder, save, exchange.rank * len(pieces) + place)
                checksum = _format.write_shard(path, _blocks(arrays, block_rows))
                written.mine.append([rows.start, rows.stop, checksum])
        with _stage(exchange, "committing"):
            if exchange.rank == 0:
                manifest = Manifest(
                    save=save,
                    step=int(step),
                    sub_centers=sub_centers,
                    block_rows=block_rows,
                    columns=columns,
                    shards=[ShardEntry(*entry) for entries in written.all for entry in entries],
                    optimizer=counters,
                    extra_bytes=len(extra),
                    extra_crc32=zlib.crc32(extra),
                )
                _format.commit(folder, manifest, extra)
    finally:
        if exchange.rank == 0:
            _format.discard_unfinished(folder)


def load_checkpoint(
    folder: str | os.PathLike[str],
    head: mx.gluon.Block,
    trainer: mx.gluon.Trainer | None = None,
    *,
    comm: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Checkpoint:
    """Loads the centres and their optimiser's state. If it fails, it changes nothing.

    If the head or the call has ``comm``, every rank must call it, and reads the rows of its own
    classes. It does not matter over which ranks or devices they were split when they were saved.

    Args:
        folder: What was passed to :func:`save_checkpoint`.
        head: Any head, split or not, or another block with a ``weight``.
        trainer: The one that updates the centres, with the kind of optimiser that was saved.
            It keeps its own learning rate and other settings. None loads the centres alone.
        comm: The mpi4py communicator whose ranks each have a copy of the head. All then get
            the same checkpoint, or none does. A head with ``comm`` uses its own.
        timeout: With ``comm``, how many seconds to wait for another rank.

    Raises:
        CheckpointError: On every rank, if a file is missing, cut off or corrupted, or does not fit.

    Example:
        >>> import tempfile
        >>> saved, head = mxop_ext.gluon.ArcFace(10, in_units=4), mxop_ext.gluon.CosFace(10)
        >>> saved.initialize()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mxop_ext.distributed.save_checkpoint(folder, saved, None, step=7)
        ...     print(mxop_ext.distributed.load_checkpoint(folder, head).step, head.weight.shape)
        7 (10, 4)
    """
    exchange = _exchange_of("load_checkpoint", head, comm, timeout)
    with _stage(exchange, "load_checkpoint") as agreement:
        folder = _as_path(exchange.caller, folder)
        pieces, total_rows, sub_centers = _layout(exchange.caller, head)
        states = [
            None if trainer is None else OptimizerState(exchange.caller, trainer, weight)
            for weight, _ in pieces
        ]
        manifest = _format.read_manifest(folder)
        agreement.same["the checkpoint's checksum"] = zlib.crc32(repr(manifest).encode())
        _require_fit(folder, manifest, pieces[0][0], total_rows, sub_centers)
        extra = _format.read_extra(folder, manifest)
        installers = [
            _read_piece(folder, manifest, weight, rows, state)
            for (weight, rows), state in zip(pieces, states)
        ]
    for install in installers:
        install()
    return Checkpoint(manifest.step, extra)


def _contents(
    caller: str, weight: mx.gluon.Parameter, trainer: mx.gluon.Trainer | None
) -> tuple[dict[str, mx.nd.NDArray], dict[str, Any] | None]:
    """Returns the arrays to save for one weight, and its optimiser's counters."""
    arrays = {"weight": weight.list_data()[0]}
    if trainer is None:
        return arrays, None
    state = OptimizerState(caller, trainer, weight)
    return {**arrays, **state.arrays()}, state.counters()


def _read_piece(
    folder: Path,
    manifest: Manifest,
    weight: mx.gluon.Parameter,
    rows: range,
    state: OptimizerState | None,
) -> Callable[[], None]:
    """Reads one weight with its state, and returns the function that puts them in place."""
    value = _read_column(folder, manifest, 0, rows)

    def set_weight() -> None:
        # Unlike set_data, this also takes a parameter that has no shape or no memory yet.
        weight._load_init(value.as_np_ndarray() if mx.is_np_array() else value, None)

    if state is None:
        return set_weight
    nest = _read_state(folder, manifest, rows, state, value)
    return functools.partial(state.replace, set_weight, nest, manifest.optimizer or {})


def _exchange_of(caller: str, head: mx.gluon.Block, comm: Any, timeout: float) -> Exchange:
    if not isinstance(head, MarginSoftmaxLoss) or head._centres.exchange.link is None:
        return Exchange(caller) if comm is None else Exchange.over(comm, caller, timeout)
    if comm is not None:
        raise ValueError(
            f"{caller}: comm must be None for a sharded head, which has its own, got {comm!r}"
        )
    return dataclasses.replace(head._centres.exchange, caller=caller)


@contextlib.contextmanager
def _stage(exchange: Exchange, name: str) -> Iterator[Agreement]:
    with exchange.together(name) as agreement:
        try:
            yield agreement
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"{exchange.caller}: {error}") from error.__cause__


def _as_path(caller: str, folder: object) -> Path:
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"{caller}: folder must be a path, got {folder!r}")
    return Path(folder)


def _layout(
    caller: str, head: mx.gluon.Block
) -> tuple[list[tuple[mx.gluon.Parameter, range]], int, int]:
    """Returns this process's weights with their rows, the number of all rows, and a class's."""
    if isinstance(head, MarginSoftmaxLoss):
        centres = head._centres
        pieces = [(shard.weight, centres.rows_of(shard)) for shard in centres.shards]
        return pieces, centres.num_classes * centres.sub_centers, centres.sub_centers
    weight = getattr(head, "weight", None)
    if not isinstance(weight, mx.gluon.Parameter) or len(weight.shape or ()) != 2:
        raise TypeError(
            f"{caller}: head must have a matrix Parameter named weight, got {type(head).__name__}"
        )
    return [(weight, range(weight.shape[0]))], weight.shape[0], 1


def _columns(arrays: dict[str, mx.nd.NDArray], rows: int) -> list[Column]:
    for name, array in arrays.items():
        if not isinstance(array, mx.nd.NDArray) or array.shape[:1] != (rows,):
            raise CheckpointError(
                f"the optimiser's {name} must be an array with a row for each of {rows} centres, "
                f"got {getattr(array, 'shape', array)!r}"
            )
    return [Column(name, np.dtype(a.dtype).name, list(a.shape[1:])) for name, a in arrays.items()]


def _describe(columns: list[Column]) -> str:
    return ", ".join(f"{c.name} {c.dtype}{c.row_shape}" for c in columns) or "nothing"


def _blocks(arrays: dict[str, mx.nd.NDArray], block_rows: int) -> Iterator[NDArray[Any]]:
    for array in arrays.values():
        dense = array.as_nd_ndarray() if array.stype == "default" else array.tostype("default")
        for start in range(0, len(dense), block_rows):
            yield dense[start : min(start + block_rows, len(dense))].asnumpy()


def _require_fit(
    folder: Path, manifest: Manifest, weight: mx.gluon.Parameter, rows: int, sub_centers: int
) -> None:
    def describe(rows: int, each: int, width: int, dtype: str) -> str:
        return f"{rows // each} classes with sub_centers={each}, in_units={width}, dtype={dtype}"

    column = manifest.columns[0]
    width = weight.shape[1] if weight.shape[1] > 0 else column.row_shape[0]
    saved = (manifest.shards[-1].stop, manifest.sub_centers, column.row_shape[0], column.dtype)
    wanted = (rows, sub_centers, width, np.dtype(weight.dtype).name)
    if saved != wanted:
        raise CheckpointError(
            f"{folder} holds {describe(*saved)}, but the head has {describe(*wanted)}"
        )


def _read_column(
    folder: Path, manifest: Manifest, index: int, rows: range, out: mx.nd.NDArray | None = None
) -> mx.nd.NDArray:
    column = manifest.columns[index]
    if out is None:
        out = mx.nd.empty((len(rows), *column.row_shape), mx.cpu(), column.dtype)
    for offset, piece in _format.read_rows(folder, manifest, index, rows):
        out[offset : offset + len(piece)]._sync_copyfrom(piece)
    return out


def _read_state(
    folder: Path, manifest: Manifest, rows: range, state: OptimizerState, weight: mx.nd.NDArray
) -> Any:
    if manifest.optimizer is None or manifest.optimizer["name"] != state.name:
        saved = manifest.optimizer["name"] if manifest.optimizer else "no optimiser"
        raise CheckpointError(
            f"{folder} holds the state of {saved}, but the trainer has {state.name}; "
            "pass no trainer to load the centres alone"
        )
    if manifest.optimizer["updates"] is None:
        return None
    nest = state.fresh(weight)
    wanted = _columns(named_arrays(nest), len(rows))
    if wanted != manifest.columns[1:]:
        raise CheckpointError(
            f"{folder} holds {_describe(manifest.columns[1:])} for {state.name}, but the trainer's "
            f"keeps {_describe(wanted)}"
        )
    indices = {column.name: index for index, column in enumerate(manifest.columns)}

    def fill(name: str, array: mx.nd.NDArray) -> mx.nd.NDArray:
        if array.stype == "default":
            return _read_column(folder, manifest, indices[name], rows, out=array)
        return _read_column(folder, manifest, indices[name], rows).tostype(array.stype)

    return map_arrays(nest, fill)
