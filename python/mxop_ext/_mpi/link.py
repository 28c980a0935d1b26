"""The package's own MPI communicator: waits that end, and an end to the job when a rank fails."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import mxnet as mx

from ..errors import RankError

DEFAULT_TIMEOUT = 1800.0

MAIN_TAG, _FAREWELL_TAG, _FIRST_PRIVATE_TAG = 0, 1, 2
_LAST_TAG = 32767  # The largest that every MPI must accept.
# MPI does not order messages with different tags, so a farewell may overtake a rank's last word.
_FAREWELL_GRACE = 1.0
# The launcher forwards a rank's output, and drops what it has not yet read at an abort.
_OUTPUT_GRACE = 0.2


def load_mpi(caller: str) -> Any:
    """Returns ``mpi4py.MPI``. The first import starts MPI."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The latter if mpi4py finds no MPI library.
        raise ImportError(
            f"{caller}: needs mpi4py and an MPI library. Run `pip install mpi4py`, and "
            f"`pip install mpich` if the machine has no MPI ({error})"
        ) from error
    return MPI


def name_ranks(ranks: Iterable[int]) -> str:
    """Returns "rank 1" or "ranks 1, 2"."""
    names = [str(rank) for rank in sorted(set(ranks))]
    return f"rank{'s' if len(names) > 1 else ''} {', '.join(names)}"


class Link:
    """A duplicate of the user's communicator, so that their messages never meet ours."""

    def __init__(self, mpi: Any, comm: Any, caller: str, timeout: float) -> None:
        self.mpi = mpi
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self._private_tags = 0
        self._farewells: dict[int, Any] = {}
        self._broken: str | None = None
        self._abandoned: list[Any] = []
        if self.peers:
            _abort_on_uncaught_errors(mpi)
            atexit.register(self._leave)
        self.comm, request = comm.Idup()
        self.wait([(None, request)], caller, timeout, idle=True)
        self._farewells = {p: self.comm.Irecv(bytearray(), p, _FAREWELL_TAG) for p in self.peers}

    def __deepcopy__(self, memo: Any) -> Link:
        return self  # A copy of a model talks to the same ranks.

    def private_tag(self) -> int:
        """Returns a tag for exchanges on another thread. All ranks must ask in the same order."""
        self._private_tags += 1
        return _FIRST_PRIVATE_TAG + self._private_tags % (_LAST_TAG - _FIRST_PRIVATE_TAG)

    def require_whole(self, caller: str) -> None:
        """Raises if an exchange was given up: its messages could be taken for the next one's."""
        if self._broken:
            raise RankError(f"{caller}: the ranks lost touch earlier: {self._broken}")

    def wait(
        self, requests: Sequence[tuple[int | None, Any]], caller: str, timeout: float, *, idle: bool
    ) -> None:
        """Completes the requests, each given with its peer if it has one, or raises RankError.

        `idle` says that the peers may not have arrived. The wait then sleeps, and looks out for
        their exit. Otherwise it spins, since MPI moves data only while it is being called.
        """
        start, pending = time.monotonic(), list(requests)
        gone: dict[int, float] = {}
        try:
            while pending := [(peer, request) for peer, request in pending if not request.Test()]:
                waited = time.monotonic() - start
                late = [peer for peer, _ in pending if peer is not None]
                if waited > timeout:
                    who = name_ranks(late) if late else "the other ranks"
                    raise RankError(f"{caller}: no answer from {who} within {timeout:g} s")
                if not idle:
                    os.sched_yield()
                    continue
                for peer in late:
                    if (
                        self._farewells[peer].Get_status()
                        and waited - gone.setdefault(peer, waited) > _FAREWELL_GRACE
                    ):
                        raise RankError(f"{caller}: rank {peer} has exited")
                time.sleep(min(waited / 16, 0.01))  # Adds at most a sixteenth to the wait.
        except BaseException as error:
            self._broken = str(error) or type(error).__name__
            self._abandoned += pending  # MPI may still write to their buffers.
            raise

    def _leave(self) -> None:
        """Runs at exit, before MPI_Finalize, which would wait for every other rank."""
        with contextlib.suppress(mx.MXNetError):
            mx.nd.waitall()  # A backward pass may still be exchanging.
        if self.mpi.Is_finalized():
            return
        if self._broken:
            print(f"Rank {self.rank} ends the job: {self._broken}", file=sys.stderr)
            _abort(self.mpi)
        for peer, farewell in self._farewells.items():
            self.comm.Isend(b"", peer, _FAREWELL_TAG).Free()
            farewell.Free()


def link_for(comm: Any, caller: str, timeout: float) -> Link:
    """Returns the link of a communicator, by default the world's. The first call is collective."""
    mpi = load_mpi(caller)
    comm = mpi.COMM_WORLD if comm is None else comm
    if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise TypeError(f"{caller}: comm must be an mpi4py intracommunicator, got {comm!r}")
    if mpi.Query_thread() != mpi.THREAD_MULTIPLE:
        raise RuntimeError(
            f"{caller}: MPI must have the thread level 'multiple' (mpi4py's default), because "
            f"MXNet runs the backward pass on another thread, got level {mpi.Query_thread()}"
        )
    link = comm.Get_attr(_link_key(mpi))
    if link is None:
        link = Link(mpi, comm, caller, timeout)
        comm.Set_attr(_link_key(mpi), link)
    return link


@functools.cache
def _link_key(mpi: Any) -> int:
    return mpi.Comm.Create_keyval()


@functools.cache
def _abort_on_uncaught_errors(mpi: Any) -> None:
    report = sys.excepthook

    def report_and_abort(*error: Any) -> None:
        try:
            report(*error)
        finally:
            if not mpi.Is_finalized():
                _abort(mpi)

    sys.excepthook = report_and_abort


def _abort(mpi: Any) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    time.sleep(_OUTPUT_GRACE)
    mpi.COMM_WORLD.Abort(1)
    os._exit(1)  # The standard lets MPI_Abort return.
