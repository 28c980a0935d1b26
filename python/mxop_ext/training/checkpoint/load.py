"""Loads a training job, on any number of ranks.

All is first read and checked. Only when every rank has succeeded is anything put in place.
"""

from __future__ import annotations

import dataclasses
import os
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from ..._mpi.exchange import Exchange
from ..._mpi.link import DEFAULT_TIMEOUT
from ..._mxnet.optimizer_state import require_settable
from ...errors import CheckpointError
from . import files, restore
from .classes import ClassMap, encode_names
from .fit import require_fit
from .job import Job, Trainers, as_path, exchange_of, listed, stage
from .manifest import OF_HEAD, Manifest, read_text
from .schedules import restart_ended, stands_still
from .settings import changes, settings_of


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """What was saved beside the parameters.

    Attributes:
        step: The ``step`` that was passed to :func:`save_checkpoint`.
        extra: Rank 0's ``extra``, on every rank.
        names: The list of the ``names`` that were saved, in their order then, or None.

    Example:
        >>> mxop_ext.Checkpoint(step=7, extra=b"settings")
        Checkpoint(step=7)
    """

    step: int
    extra: bytes = dataclasses.field(repr=False)
    names: list[str] | None = dataclasses.field(default=None, repr=False, hash=False)


def load_checkpoint(
    folder: str | os.PathLike[str],
    head: mx.gluon.Block | None,
    trainer: Trainers = None,
    *,
    backbone: mx.gluon.Block | None = None,
    names: Sequence[str] | NDArray[Any] | None = None,
    allow_new_classes: bool = False,
    comm: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Checkpoint:
    """Loads parameters and their optimiser's state. If it fails, it changes nothing.

    If the head or the call has ``comm``, every rank must call it, and reads the rows of its own
    classes. It does not matter over which ranks or devices they were split when they were saved.
    Each rank and context gets its own running statistics back, or the first one's if their number
    has changed. It needs memory for the new arrays beside the old, but no write permission. Call it
    after ``amp.init_trainer``, and with a distributed KVStore before the first step.

    Args:
        folder: What was passed to :func:`save_checkpoint`. Another job may be saving to it.
        head: Any head, split or not, or another block with a ``weight``. None loads only the
            backbone, and without one only the result. A parameter that the checkpoint lacks keeps
            its values, with a warning.
        trainer: A trainer or a list of them, with the kinds of optimiser that were saved. Each
            keeps its own learning rate and other settings, as the head keeps its scale and margin.
            A warning names those that were saved with other values. None loads the values alone.
        backbone: Also loads this block, and any other parameter that a trainer has. Their shapes
            need not be known yet. Layers are matched by their position, and a ``SymbolBlock``'s
            parameters by the order of their names.
        names: A distinct string for each of the head's classes. Each class gets what was saved
            under its name: its centres, their optimiser's state, and its rows of any other
            parameter of the head, such as its margin. If the checkpoint or the call has no names,
            classes go by position.
        allow_new_classes: Lets `names` have new ones, and lack saved ones. If neither side has
            names, it lets the head have more classes, which come last. A new class keeps its
            centres and starts with a fresh optimiser's state. If the classes do change and a
            trainer's schedule has ended, that schedule and its optimiser start afresh. It has ended
            at 95% of its ``max_update``, if the saved step equals that, or without one at a rate of
            1e-8. To start afresh in any other case, load without the trainer.
        comm: As for :func:`save_checkpoint`. All ranks get the same checkpoint, or none does.
        timeout: How many seconds to wait for another rank. A head with ``comm`` uses its own.

    Raises:
        CheckpointError: On every rank, if a file is missing, cut off or corrupted, or does not fit.

    Example:
        >>> import tempfile
        >>> saved, head = mxop_ext.gluon.ArcFace(2), mxop_ext.gluon.ArcFace(3)
        >>> saved.initialize()
        >>> head.initialize(mx.init.Zero())
        >>> saved.set_centres([[1, 0], [0, 1]])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mxop_ext.save_checkpoint(folder, saved, None, names=["bob", "carol"], step=7)
        ...     names = ["alice", "bob", "carol"]
        ...     found = mxop_ext.load_checkpoint(folder, head, names=names, allow_new_classes=True)
        >>> found.step, found.names, head.weight.data().asnumpy().tolist()
        (7, ['bob', 'carol'], [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
    """
    exchange = exchange_of("load_checkpoint", head, comm, timeout)
    with stage(exchange, exchange.caller) as agreement:
        folder = as_path(exchange.caller, folder)
        needs_head = names is not None or (backbone is None and trainer is not None)
        job = Job(exchange.caller, head, trainer, backbone, names, needs_head=needs_head)
        if exchange.size > 1:
            agreement.same["the checksum of names"] = zlib.crc32(encode_names(job.class_names))
        for param in job.names:
            require_settable(exchange.caller, param)

    deadline = time.monotonic() + exchange.timeout
    current = _current_saves(exchange, folder)
    while True:
        try:
            manifest, found, classes, updates = _read(exchange, folder, job, allow_new_classes)
            break
        except (CheckpointError, ValueError):
            # A save beside this load may have removed the files, or come between two ranks.
            before, current = current, _current_saves(exchange, folder)
            with exchange.together("trying again") as late:
                late.mine = time.monotonic() > deadline
            if current == before or any(late.all):
                raise
    surprises = list(_surprises(folder, manifest, job, classes, updates))
    if classes.has_changed and restart_ended(updates, manifest.step):
        surprises.append(
            f"the classes have changed, and the schedule has ended at the step of {folder}, so "
            "the schedule and its optimiser start afresh"
        )
    _warn(exchange, surprises)
    with mx.autograd.pause():
        while updates:  # Each one's memory is let go as soon as it is in place.
            updates.pop(0).install()
    _warn(exchange, _other_settings(folder, manifest, job))  # Only now is a schedule at its step.
    return found


def _current_saves(exchange: Exchange, folder: Path) -> list[int | None]:
    """Returns a checksum of the manifest that each rank sees now."""
    with exchange.together("looking for the checkpoint") as seen:
        try:
            seen.mine = zlib.crc32(read_text(folder))
        except OSError:
            seen.mine = None
    return seen.all


def _read(
    exchange: Exchange, folder: Path, job: Job, allow_new_classes: bool
) -> tuple[Manifest, Checkpoint, ClassMap, list[restore.Update]]:
    with stage(exchange, "reading") as agreement, files.Reader(folder) as reader:
        agreement.same["the checkpoint's checksum"] = zlib.crc32(repr(reader.manifest).encode())
        names = reader.names()
        classes = require_fit(reader, job, names, allow_new_classes)
        for rows in job.centres.values():
            reader.expect(classes.rows(rows, job.sub_centers)[1])
        found = Checkpoint(reader.manifest.step, reader.extra(), names)
        with mx.autograd.pause():
            return reader.manifest, found, classes, restore.read(reader, job, exchange, classes)


def _warn(exchange: Exchange, texts: Iterable[str]) -> None:
    for text in texts if exchange.rank == 0 else ():
        warnings.warn(f"{exchange.caller}: {text}", stacklevel=3)


def _other_settings(folder: Path, manifest: Manifest, job: Job) -> Iterator[str]:
    if changed := "; ".join(changes(manifest.settings, settings_of(job))):
        yield f"{folder} was saved with other settings, and this job keeps its own: {changed}"
    if stands_still(job.trainers):
        yield (
            f"the schedule has ended at the step of {folder}, with a rate of 0. To train on, give "
            "it more steps, or load without the trainer"
        )


def _surprises(
    folder: Path, manifest: Manifest, job: Job, classes: ClassMap, updates: list[restore.Update]
) -> Iterator[str]:
    """Describes what a load leaves out or replaces that the caller may not expect."""
    if classes.gone:
        yield f"names= lacks {listed(classes.gone, repr)} of {folder}, so those are left out"
    if absent := job.parameters.keys() - manifest.parameters:
        names = ", ".join(sorted(name.removeprefix(OF_HEAD) for name in absent))
        yield f"{folder} does not hold the head's {names}, so the present values stay"
    if manifest.has_backbone and not job.has_backbone and job.states.keys() - job.names:
        yield f"{folder} holds a backbone too, which is loaded only with backbone="
    # A constant, such as the classes' margins, is also a setting, which may have been changed.
    for update in updates:
        if isinstance(update.param, mx.gluon.Constant) and update.values:
            saved = np.atleast_1d(update.values[0].asnumpy())
            own = np.atleast_1d(update.param.value.asnumpy()).astype(saved.dtype)
            own = own if update.places is None else own[update.places]
            if not np.array_equal(saved, own):
                first = np.argmax(saved != own)
                yield (
                    f"{update.param.name} gets the saved values, in place of those that it was "
                    f"made with, such as {saved.flat[first]!s} for {own.flat[first]!s}. To keep "
                    "those, set them after the load"
                )
