"""Loads a training job, on any number of ranks.

All is first read and checked. Only when every rank has succeeded is anything put in place.
"""

from __future__ import annotations

import dataclasses
import os
import time
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np

from ..._mpi.exchange import Exchange
from ..._mpi.link import DEFAULT_TIMEOUT
from ..._mxnet.optimizer_state import require_settable
from ...errors import CheckpointError
from . import files, restore
from .job import Job, Trainers, as_path, exchange_of, stage
from .settings import changes, settings_of


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """What was saved beside the parameters.

    Attributes:
        step: The ``step`` that was passed to :func:`save_checkpoint`.
        extra: Rank 0's ``extra``, on every rank.

    Example:
        >>> mxop_ext.Checkpoint(step=7, extra=b"settings")
        Checkpoint(step=7)
    """

    step: int
    extra: bytes = dataclasses.field(repr=False)


def load_checkpoint(
    folder: str | os.PathLike[str],
    head: mx.gluon.Block | None,
    trainer: Trainers = None,
    *,
    backbone: mx.gluon.Block | None = None,
    allow_new_classes: bool = False,
    comm: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Checkpoint:
    """Loads parameters and their optimiser's state. If it fails, it changes nothing.

    If the head or the call has ``comm``, every rank must call it, and reads the rows of its own
    classes. It does not matter over which ranks or devices they were split when they were saved.

    Args:
        folder: What was passed to :func:`save_checkpoint`. Another job may be saving to it.
        head: Any head, split or not, or another block with a ``weight``. None loads only the
            backbone.
        trainer: A trainer or a list of them, with the kinds of optimiser that were saved. Each
            keeps its own learning rate and other settings, as the head keeps its scale and margin.
            A warning names those that were saved with other values. None loads the values alone.
        backbone: Also loads this block, and any other parameter that a trainer has. Their shapes
            need not be known yet.
        allow_new_classes: Lets the head have more classes than were saved. Those come last, keep
            their centres and start with a fresh optimiser's state.
        comm: As for :func:`save_checkpoint`. All ranks get the same checkpoint, or none does.
        timeout: How many seconds to wait for another rank. A head with ``comm`` uses its own.

    Raises:
        CheckpointError: On every rank, if a file is missing, cut off or corrupted, or does not fit.

    Example:
        >>> import tempfile
        >>> saved, head = mxop_ext.gluon.ArcFace(10, in_units=4), mxop_ext.gluon.ArcFace(12)
        >>> saved.initialize()
        >>> head.initialize()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mxop_ext.save_checkpoint(folder, saved, None, step=7)
        ...     found = mxop_ext.load_checkpoint(folder, head, allow_new_classes=True)
        >>> found.step, head.weight.shape
        (7, (12, 4))
    """
    exchange = exchange_of("load_checkpoint", head, comm, timeout)
    with stage(exchange, exchange.caller):
        folder = as_path(exchange.caller, folder)
        job = Job(exchange.caller, head, trainer, backbone, needs_head=backbone is None)
        for param in job.names:
            require_settable(exchange.caller, param)

    deadline = time.monotonic() + exchange.timeout
    current = _current_saves(exchange, folder)
    while True:
        try:
            manifest, extra, updates = _read(exchange, folder, job, allow_new_classes)
            break
        except (CheckpointError, ValueError):
            # A save beside this load may have removed the files, or come between two ranks.
            before, current = current, _current_saves(exchange, folder)
            with exchange.together("trying again") as late:
                late.mine = time.monotonic() > deadline
            if current == before or any(late.all):
                raise
    if exchange.rank == 0:
        for text in _surprises(folder, manifest, job, updates):
            warnings.warn(f"{job.caller}: {text}", stacklevel=2)
    with mx.autograd.pause():
        while updates:  # Each one's memory is let go as soon as it is in place.
            updates.pop(0).install()
    # Only now is a schedule at the saved step.
    if exchange.rank == 0 and (changed := changes(manifest.settings, settings_of(job))):
        warnings.warn(
            f"{job.caller}: {folder} was saved with other settings, and this job keeps its own: "
            + "; ".join(changed),
            stacklevel=2,
        )
    return Checkpoint(manifest.step, extra)


def _current_saves(exchange: Exchange, folder: Path) -> list[int | None]:
    """Returns a checksum of the manifest that each rank sees now."""
    with exchange.together("looking for the checkpoint") as seen:
        try:
            seen.mine = zlib.crc32((folder / files.MANIFEST).read_bytes())
        except OSError:
            seen.mine = None
    return seen.all


def _read(
    exchange: Exchange, folder: Path, job: Job, allow_new_classes: bool
) -> tuple[files.Manifest, bytes, list[restore.Update]]:
    shards = list(job.centres.values())
    own_rows = range(shards[0].start, shards[-1].stop) if shards else range(0)
    with stage(exchange, "reading") as agreement, files.Reader(folder, own_rows) as reader:
        agreement.same["the checkpoint's checksum"] = zlib.crc32(repr(reader.manifest).encode())
        restore.require_fit(reader, job, allow_new_classes)
        with mx.autograd.pause():
            return reader.manifest, reader.extra(), restore.read(reader, job, exchange)


def _surprises(
    folder: Path, manifest: files.Manifest, job: Job, updates: list[restore.Update]
) -> Iterator[str]:
    """Describes what a load leaves out or replaces that the caller may not expect."""
    if absent := job.parameters.keys() - manifest.parameters:
        names = ", ".join(sorted(name.removeprefix(files.OF_HEAD) for name in absent))
        yield f"{folder} does not hold the head's {names}, so the present values stay"
    if manifest.has_backbone and not job.has_backbone and job.states.keys() - job.names:
        yield f"{folder} holds a backbone too, which is loaded only with backbone="
    # A constant, such as the classes' margins, is also a setting, which may have been changed.
    for update in updates:
        if isinstance(update.param, mx.gluon.Constant) and update.values:
            saved = np.atleast_1d(update.values[0].asnumpy())
            own = np.atleast_1d(update.param.value.asnumpy())[: len(saved)].astype(saved.dtype)
            if not np.array_equal(saved, own):
                first = np.argmax(saved != own)
                yield (
                    f"{update.param.name} gets the saved values, in place of those that it was "
                    f"made with, such as {saved.flat[first]!s} for {own.flat[first]!s}. To keep "
                    "those, set them after the load"
                )
