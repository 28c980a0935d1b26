"""Saves a training job, on any number of ranks."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import os
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mxnet as mx
from numpy.typing import NDArray

from ..._mpi.link import DEFAULT_TIMEOUT
from ..._mxnet.parameters import copies_of, has_values, trainer_of
from ..._mxnet.statistics import is_statistic
from ...errors import CheckpointError
from . import files, guards
from .classes import encode_names
from .folder import new_save
from .job import Job, Trainers, as_path, columns_of, describe, exchange_of, in_blocks, stage
from .manifest import Column, Manifest, ParameterEntry, ShardEntry
from .settings import settings_of


def save_checkpoint(
    folder: str | os.PathLike[str],
    head: mx.gluon.Block,
    trainer: Trainers,
    *,
    backbone: mx.gluon.Block | None = None,
    names: Sequence[str] | NDArray[Any] | None = None,
    step: int = 0,
    extra: bytes = b"",
    overwrite: bool = False,
    comm: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Replaces the checkpoint in a folder. If it fails or is killed, the last one stays whole.

    If the head or the call has ``comm``, every rank must call it, and all must see the same folder.
    It returns on none of them before the checkpoint can be loaded.

    Only a ``gluon.Constant`` may hold values that are not finite. Only running statistics may
    differ between ranks: an imported model's, and parameters with ``differentiable=False``.

    Writers take ``flock`` on ``checkpoint.lock``, which has been tested on a local disk only. On a
    file system without locks, a save warns and goes on. A ``checkpoint.json`` that cannot be read
    is renamed, not overwritten.

    Args:
        folder: Made if it does not exist. Whatever else it holds is left alone.
        head: Any head, split or not, or another block with a ``weight``. All its parameters are
            saved.
        trainer: A trainer or a list of them, whose optimisers' state is saved with each parameter.
            None saves the values alone. With a distributed KVStore, the state is on the servers
            unless the trainer has ``update_on_kvstore=False``, which MXNet refuses for a head with
            ``sample_rate``. LBSGD resumes only roughly while it accumulates gradients.
        backbone: Also saves this block, and any other parameter that a trainer has.
        names: A distinct string for each of the head's classes, on all ranks together, such as
            ``FaceFolders.names``. With them, a load finds each class whatever its number is then.
        step: Any count of progress.
        extra: Stored with the rest, such as the run's settings. Only rank 0's counts.
        overwrite: Lets the save leave out what the folder's checkpoint holds, such as a backbone
            or some names, or go back to an earlier step.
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
    # Of another rank's copy of the head, only the statistics are saved.
    writes = leads or comm is None
    with stage(exchange, caller) as agreement:
        path = as_path(caller, folder)
        if writes:
            if not isinstance(step, numbers.Integral) or int(step) < 0:
                raise ValueError(f"{caller}: step must be an integer >= 0, got {step!r}")
            if not isinstance(extra, (bytes, bytearray)):
                raise TypeError(f"{caller}: extra must be bytes, got {type(extra).__name__}")
        job = Job(caller, head, trainer, backbone, names)
        packed_names = encode_names(job.class_names)
        agreement.same["the checksum of names"] = names_crc32 = zlib.crc32(packed_names)
        columns: list[Column]
        columns, counters = _layout_of_centres(job) if writes else ([], None)
        guards.require_finite(job)
        if comm is None:
            agreement.same |= {
                "step": int(step),
                "the optimiser": counters,
                "the arrays": describe(columns),
                "whether there is a backbone": job.has_backbone,
            }
        own_values, states = _values(job, leads), _states(job) if leads else {}
        own = guards.checksums(job, with_centres=comm is not None) if exchange.size > 1 else {}
    values, checksums = exchange.collect(own_values), exchange.collect(own)

    with contextlib.ExitStack() as lock:
        with stage(exchange, "making the folder") as begun:
            if leads:
                guards.require_equal_ranks(checksums)
                # The other ranks must hear of a refusal before they give up on this one.
                begun.mine = lock.enter_context(new_save(path, exchange.timeout / 2))
                if not overwrite:
                    guards.require_no_less(path, job, step, extra)
                _warn_of_other_trainers(job)
        with stage(exchange, "writing shards") as written:
            written.mine = _write(job, columns, path, begun.all[0], exchange.rank) if writes else []
        with stage(exchange, "committing"):
            if leads:
                parameters = files.pack(values, states)
                manifest = Manifest(
                    save=begun.mine,
                    step=int(step),
                    sub_centers=job.sub_centers,
                    block_rows=_block_rows(columns),
                    columns=columns,
                    shards=[ShardEntry(*entry) for entries in written.all for entry in entries],
                    optimizer=counters,
                    extra_bytes=len(extra),
                    extra_crc32=zlib.crc32(extra),
                    has_backbone=job.has_backbone,
                    parameters={name: _entry(job, name, values) for name in job.parameters},
                    parameters_bytes=len(parameters),
                    parameters_crc32=zlib.crc32(parameters),
                    settings=settings_of(job),
                    names_bytes=len(packed_names),
                    names_crc32=names_crc32,
                )
                files.commit(path, manifest, extra, parameters, packed_names)
                lock.close()  # So that no rank returns to a folder that is still locked.


def _layout_of_centres(job: Job) -> tuple[list[Column], dict[str, Any] | None]:
    """Returns the columns and the optimiser's counters, which all shards have in common."""
    layouts = []
    for weight, rows in job.centres.items():
        if not has_values(weight):
            raise CheckpointError(
                f"{weight.name} has no values yet: initialize the head, and call it or give it "
                "in_units"
            )
        layouts.append((columns_of(_shard(job, weight), len(rows)), _counters(job, weight)))
    if any(layout != layouts[0] for layout in layouts):
        raise CheckpointError("the optimiser must have updated all of the head's shards alike")
    return layouts[0]


def _shard(job: Job, weight: mx.gluon.Parameter) -> dict[str, mx.nd.NDArray]:
    state = job.states[weight].arrays() if weight in job.states else {}
    return {"weight": weight.list_data()[0], **state}


def _counters(job: Job, param: mx.gluon.Parameter) -> dict[str, Any] | None:
    return job.states[param].counters() if param in job.states else None


def _block_rows(columns: list[Column]) -> int:
    return max(1, files.BLOCK_BYTES // max(column.row_bytes for column in columns))


def _write(job: Job, columns: list[Column], folder: Path, save: int, rank: int) -> list[list[int]]:
    """Writes this process's shards. Returns the fields of each one's ShardEntry."""
    entries, step = [], _block_rows(columns)
    for index, (weight, rows) in enumerate(job.centres.items(), rank * len(job.centres)):
        blocks = (b for array in _shard(job, weight).values() for b in in_blocks(array, step))
        checksum = files.write_shard(files.shard_path(folder, save, index), blocks)
        entries.append([rows.start, rows.stop, checksum])
    return entries


def _values(job: Job, leads: bool) -> files.Copies:
    """Returns all copies of the running statistics, which differ, and on rank 0 one of the rest."""
    return {
        name: [copy.asnumpy() for copy in copies_of(param)[: None if is_statistic(param) else 1]]
        for name, param in job.parameters.items()
        if leads or is_statistic(param)
    }


def _states(job: Job) -> dict[str, NDArray[Any]]:
    arrays = {}
    for name, param in job.parameters.items():
        state = job.states.get(param)
        for part, array in (state.arrays(files.state_name(name)) if state else {}).items():
            if not isinstance(array, mx.nd.NDArray):
                raise CheckpointError(f"the optimiser's {part} must be an array, got {array!r}")
            arrays[part] = array.asnumpy()
    return arrays


def _entry(job: Job, name: str, values: list[files.Copies]) -> ParameterEntry:
    counts = itertools.takewhile(bool, (len(of_rank.get(name, ())) for of_rank in values))
    return ParameterEntry(list(counts), _counters(job, job.parameters[name]))


def _warn_of_other_trainers(job: Job) -> None:
    for param in job.names if job.trainers else []:
        if trainer_of(param) and param.grad_req != "null" and param not in job.states:
            warnings.warn(
                f"{job.caller}: {param.name} has another trainer, whose state is not saved. "
                "Pass a list of all trainers",
                stacklevel=3,
            )
            return
