"""Saves a training job, on any number of ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import numbers
import os
import warnings
import zlib
from pathlib import Path
from typing import Any

import mxnet as mx
from numpy.typing import NDArray

from ..._mpi.exchange import Exchange
from ..._mpi.link import DEFAULT_TIMEOUT
from ..._mxnet.parameters import copies_of, has_values, trainer_of
from ..._mxnet.statistics import is_statistic
from ...errors import CheckpointError
from . import files, guards
from .files import Column, Manifest, ParameterEntry, ShardEntry
from .folder import new_save
from .job import Job, Trainers, as_path, columns_of, describe, exchange_of, in_blocks, stage
from .settings import settings_of


def save_checkpoint(
    folder: str | os.PathLike[str],
    head: mx.gluon.Block,
    trainer: Trainers,
    *,
    backbone: mx.gluon.Block | None = None,
    step: int = 0,
    extra: bytes = b"",
    overwrite: bool = False,
    comm: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Replaces the checkpoint in a folder. If it fails or is killed, the last one stays whole.

    If the head or the call has ``comm``, every rank must call it, and all must see the same folder.
    It returns on none of them before the checkpoint can be loaded.

    Args:
        folder: Made if it does not exist. Whatever else it holds is left alone.
        head: Any head, split or not, or another block with a ``weight``. All its parameters are
            saved.
        trainer: A trainer or a list of them, whose optimisers' state is saved with each parameter.
            None saves the values alone.
        backbone: Also saves this block, and any other parameter that a trainer has.
        step: Any count of progress.
        extra: Stored with the rest, such as the run's settings. Only rank 0's counts.
        overwrite: Lets the save leave out what the folder's checkpoint holds, such as a backbone,
            or go back to an earlier step.
        comm: The mpi4py communicator whose ranks each have an equal copy of the head. Rank 0 saves
            its copy. By default the process acts alone. A head with ``comm`` uses its own.
        timeout: How many seconds to wait for another rank, and half as many for another job that
            is saving to the folder. A head with ``comm`` uses its own.

    Raises:
        CheckpointError: On every rank, if any cannot write, a parameter or an optimiser's state is
            not finite, the ranks' copies differ, or the save would leave out part of the last one.

    Example:
        >>> import tempfile
        >>> net, head = mx.gluon.nn.Dense(4, in_units=3), mxop_ext.gluon.AdaFace(10, in_units=4)
        >>> net.initialize()
        >>> head.initialize()
        >>> params = {**net.collect_params(), **head.collect_params()}
        >>> trainer = mxop_ext.gluon.Trainer(params, "adam")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mxop_ext.save_checkpoint(folder, head, trainer, backbone=net, step=7)
        ...     print(mxop_ext.load_checkpoint(folder, head, trainer, backbone=net).step)
        7
    """
    exchange = exchange_of("save_checkpoint", head, comm, timeout)
    caller, leads = exchange.caller, exchange.rank == 0
    with stage(exchange, caller) as agreement:
        path = as_path(caller, folder)
        if leads or comm is None:
            if not isinstance(step, numbers.Integral) or int(step) < 0:
                raise ValueError(f"{caller}: step must be an integer >= 0, got {step!r}")
            if not isinstance(extra, (bytes, bytearray)):
                raise TypeError(f"{caller}: extra must be bytes, got {type(extra).__name__}")
        job = Job(caller, head, trainer, backbone)
        # Of another rank's copy, only the statistics are saved.
        centres = _Centres.of(job) if leads or comm is None else _Centres([], [], None)
        guards.require_finite(job)
        if comm is None:
            agreement.same = {
                "step": int(step),
                "the optimiser": centres.counters,
                "the arrays": describe(centres.columns),
                "whether there is a backbone": job.has_backbone,
            }
        arrays = _values(job, exchange.rank)
        if leads:
            arrays.update(_states(job))
        statistics = b"" if leads else files.pack(arrays)
        own = guards.checksums(job, with_centres=comm is not None) if exchange.size > 1 else {}
        checksums = json.dumps(own).encode()
        agreement.mine = len(statistics), len(checksums)
    statistics_sizes, checksums_sizes = zip(*agreement.all)
    for content in exchange.collect(statistics, statistics_sizes)[1:]:
        arrays.update(files.unpack(content))
    of_ranks = [json.loads(content) for content in exchange.collect(checksums, checksums_sizes)]

    with contextlib.ExitStack() as lock:
        with stage(exchange, "making the folder") as begun:
            if leads:
                guards.require_equal_ranks(of_ranks)
                # The other ranks must hear of a refusal before they give up on this one.
                begun.mine = lock.enter_context(new_save(path, exchange.timeout / 2))
                if not overwrite:
                    guards.require_no_less(path, job, step, extra)
                _warn_of_other_trainers(job)
        with stage(exchange, "writing shards") as written:
            written.mine = centres.write(path, begun.all[0], exchange.rank)
        with stage(exchange, "committing"):
            if leads:
                parameters = files.pack(arrays)
                manifest = Manifest(
                    save=begun.mine,
                    step=int(step),
                    sub_centers=job.sub_centers,
                    block_rows=centres.block_rows,
                    columns=centres.columns,
                    shards=[ShardEntry(*entry) for entries in written.all for entry in entries],
                    optimizer=centres.counters,
                    extra_bytes=len(extra),
                    extra_crc32=zlib.crc32(extra),
                    has_backbone=job.has_backbone,
                    parameters=_entries(job, arrays, exchange),
                    parameters_bytes=len(parameters),
                    parameters_crc32=zlib.crc32(parameters),
                    settings=settings_of(job),
                )
                files.commit(path, manifest, extra, parameters)
                lock.close()  # So that no rank returns to a folder that is still locked.


@dataclasses.dataclass(frozen=True)
class _Centres:
    """This process's shards, as rows and arrays, and what they have in common."""

    shards: list[tuple[range, dict[str, mx.nd.NDArray]]]
    columns: list[Column]
    counters: dict[str, Any] | None

    @classmethod
    def of(cls, job: Job) -> _Centres:
        shards, layouts = [], []
        for weight, rows in job.centres.items():
            if not has_values(weight):
                raise CheckpointError(
                    f"{weight.name} has no values yet: initialize the head, and call it or give it "
                    "in_units"
                )
            state = job.states.get(weight)
            arrays = {"weight": weight.list_data()[0], **(state.arrays() if state else {})}
            shards.append((rows, arrays))
            layouts.append((columns_of(arrays, len(rows)), state.counters() if state else None))
        if any(layout != layouts[0] for layout in layouts):
            raise CheckpointError("the optimiser must have updated all of the head's shards alike")
        return cls(shards, *layouts[0])

    @property
    def block_rows(self) -> int:
        return max(1, files.BLOCK_BYTES // max(column.row_bytes for column in self.columns))

    def write(self, folder: Path, save: int, rank: int) -> list[list[int]]:
        """Returns the fields of each file's ShardEntry."""
        entries = []
        for place, (rows, arrays) in enumerate(self.shards):
            path = files.shard_path(folder, save, rank * len(self.shards) + place)
            blocks = (b for array in arrays.values() for b in in_blocks(array, self.block_rows))
            checksum = files.write_shard(path, blocks)
            entries.append([rows.start, rows.stop, checksum])
        return entries


def _values(job: Job, rank: int) -> dict[str, NDArray[Any]]:
    """Returns all copies of the running statistics, which differ, and on rank 0 one of the rest."""
    arrays = {}
    for name, param in job.parameters.items():
        if rank > 0 and not is_statistic(param):
            continue
        copies = copies_of(param)
        for place, copy in enumerate(copies if is_statistic(param) else copies[:1]):
            arrays[files.value_name(name, rank, place)] = copy.asnumpy()
    return arrays


def _states(job: Job) -> dict[str, NDArray[Any]]:
    arrays = {}
    for name, param in job.parameters.items():
        state = job.states.get(param)
        for part, array in (state.arrays(files.state_name(name)) if state else {}).items():
            if not isinstance(array, mx.nd.NDArray):
                raise CheckpointError(f"the optimiser's {part} must be an array, got {array!r}")
            arrays[part] = array.asnumpy()
    return arrays


def _entries(
    job: Job, arrays: dict[str, NDArray[Any]], exchange: Exchange
) -> dict[str, ParameterEntry]:
    def copies(name: str, rank: int) -> int:
        return next(n for n in itertools.count() if files.value_name(name, rank, n) not in arrays)

    entries = {}
    for name, param in job.parameters.items():
        counts = (copies(name, rank) for rank in range(exchange.size))
        state = job.states.get(param)
        entries[name] = ParameterEntry(
            list(itertools.takewhile(bool, counts)), state.counters() if state else None
        )
    return entries


def _warn_of_other_trainers(job: Job) -> None:
    for param in job.names if job.trainers else []:
        if trainer_of(param) and param.grad_req != "null" and not job.states.get(param):
            warnings.warn(
                f"{job.caller}: {param.name} has another trainer, whose state is not saved. "
                "Pass a list of all trainers",
                stacklevel=3,
            )
            return
