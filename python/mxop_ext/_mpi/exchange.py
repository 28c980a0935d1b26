"""What the ranks say to each other: agreements, which spread errors, and arrays.

Messages go from rank to rank rather than through MPI's collectives. Collectives must start in the
same order everywhere, which MXNet's engine does not promise for backward passes; messages have
tags. They also tell which rank is late, and give sums the same order in every run.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import numbers
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import BatchError, CheckpointError, RankError
from .link import MAIN_TAG, Link, link_for, name_ranks

_NOTE_BYTES = 8192
_MESSAGE_BYTES = 1 << 30  # Before MPI 4, and so in Open MPI, a count is a C int.
_ERROR_CHARACTERS = 1000  # JSON takes up to 6 bytes for one.
_SHARED_ERRORS = {
    kind.__name__: kind for kind in (BatchError, CheckpointError, TypeError, ValueError)
}


@dataclasses.dataclass
class Agreement:
    """The little that each rank tells the others at the end of a stage. All of it is JSON."""

    #: What must be the same on all ranks, by the name that an error gives it.
    same: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: This rank's own news.
    mine: Any = None
    #: Afterwards, every rank's news.
    all: list[Any] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Exchange:
    """A conversation among all ranks. Without a link, that of one process with itself."""

    caller: str
    link: Link | None = None
    timeout: float = 0.0
    tag: int = MAIN_TAG

    @classmethod
    def over(cls, comm: Any, caller: str, timeout: float) -> Exchange:
        """Returns the main thread's conversation on a communicator."""
        seconds = cls.alone(caller, timeout).timeout
        return cls(caller, link_for(comm, caller, seconds), seconds)

    @classmethod
    def alone(cls, caller: str, timeout: float) -> Exchange:
        """Returns that of one process, for a caller that waits for other things than ranks."""
        if not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
            raise ValueError(f"{caller}: timeout must be a number of seconds > 0, got {timeout!r}")
        return cls(caller, None, float(timeout))

    @property
    def rank(self) -> int:
        """This process's rank."""
        return self.link.rank if self.link else 0

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.link.size if self.link else 1

    def aside(self) -> Exchange:
        """Returns a conversation that may run on another thread, at any time."""
        return dataclasses.replace(self, tag=self.link.private_tag() if self.link else MAIN_TAG)

    @contextlib.contextmanager
    def together(self, stage: str) -> Iterator[Agreement]:
        """Runs a block of local work, and then waits for all ranks to finish theirs.

        If the block raises on any rank, it raises on all. They are then still in step.
        """
        agreement = Agreement()
        if self.size == 1:
            yield agreement
            agreement.all = [agreement.mine]
            return
        failure = None
        try:
            yield agreement
            note = [stage, None, agreement.same, agreement.mine]
            message = json.dumps(note, separators=(",", ":")).encode()
            if len(message) > _NOTE_BYTES:
                raise ValueError(f"{self.caller}: too much to tell the other ranks: {note}")
        except Exception as error:
            failure = error
            report = [type(error).__name__, str(error)[:_ERROR_CHARACTERS]]
            message = json.dumps([stage, report, {}, None], ensure_ascii=False).encode(
                errors="replace"
            )
        inbox = np.full((self.size, _NOTE_BYTES), ord(" "), np.uint8)
        outgoing = np.frombuffer(message, np.uint8)
        inbox[self.rank, : len(outgoing)] = outgoing
        self._swap([outgoing] * self.size, list(inbox), idle=True)
        stages, reports, same, agreement.all = map(
            list, zip(*(json.loads(row.tobytes()) for row in inbox))
        )
        self._raise_failure(reports, failure)
        if len(set(stages)) > 1:
            raise RankError(f"{self.caller}: the ranks are out of step: {_by_rank(stages)}")
        for name in same[0]:
            values = [repr(entries.get(name)) for entries in same]
            if len(set(values)) > 1:
                raise ValueError(
                    f"{self.caller}: {name} must be the same on all ranks, got {_by_rank(values)}"
                )

    def gather(self, rows: NDArray[Any], counts: Sequence[int]) -> NDArray[Any]:
        """Returns all ranks' rows in order. `counts` says how many each has."""
        return self.deal([np.ascontiguousarray(rows)] * self.size, counts)

    def hand_back(self, rows: NDArray[Any], counts: Sequence[int]) -> NDArray[Any]:
        """Sends each gathered row's values to its owner. Returns (ranks, own rows, ...)."""
        parts = _split(np.ascontiguousarray(rows), counts)
        own = parts[self.rank]
        return self.deal(parts, [len(own)] * self.size).reshape(self.size, *own.shape)

    def deal(self, values: Sequence[NDArray[Any]], counts: Sequence[int]) -> NDArray[Any]:
        """Sends the contiguous ``values[r]`` to rank r. Returns the rows that all ranks sent."""
        result = np.empty((sum(counts), *values[0].shape[1:]), values[0].dtype)
        parts = _split(result, counts)
        parts[self.rank][...] = values[self.rank]
        self._swap(values, parts)
        return result

    def collect(self, value: Any) -> list[Any]:
        """Returns all ranks' objects on rank 0, and none elsewhere. They may be of any size."""
        own = np.frombuffer(pickle.dumps(value) if self.rank else b"", np.uint8)
        sizes = self.gather(np.array([len(own)]), [1] * self.size).tolist()
        outbox = [own, *[own[:0]] * (self.size - 1)]
        if self.rank > 0:
            self.deal(outbox, [0] * self.size)
            return []
        others = _split(self.deal(outbox, sizes), sizes)[1:]
        return [value, *(pickle.loads(part.data) for part in others)]

    def sum(self, values: NDArray[Any]) -> None:
        """Sums an array over the ranks, in place. For the main thread only."""
        if self.link:
            for piece in _pieces(values):
                request = self.link.comm.Iallreduce(self.link.mpi.IN_PLACE, piece)
                self.link.wait([(None, request)], self.caller, self.timeout, idle=False)

    def broadcast(self, values: NDArray[Any]) -> None:
        """Overwrites an array with rank 0's. For the main thread only."""
        if self.link:
            for piece in _byte_pieces(values):
                request = self.link.comm.Ibcast(piece, root=0)
                self.link.wait([(None, request)], self.caller, self.timeout, idle=False)

    def _swap(
        self, outbox: Sequence[NDArray[Any]], inbox: Sequence[NDArray[Any]], idle: bool = False
    ) -> None:
        if self.link is None:
            return
        self.link.require_whole(self.caller)
        comm, peers = self.link.comm, self.link.peers
        requests = [(p, comm.Irecv(b, p, self.tag)) for p in peers for b in _byte_pieces(inbox[p])]
        # Each rank starts with its successor, so that they do not all send to rank 0 at once.
        order = peers[self.rank :] + peers[: self.rank]
        requests += [
            (p, comm.Isend(b, p, self.tag)) for p in order for b in _byte_pieces(outbox[p])
        ]
        self.link.wait(requests, self.caller, self.timeout, idle=idle)

    def _raise_failure(self, reports: list[Any], cause: Exception | None) -> None:
        first = next((report for report in reports if report), None)
        if first is None:
            return
        name, text = first
        where = name_ranks(rank for rank, report in enumerate(reports) if report == first)
        if name in _SHARED_ERRORS:
            raise _SHARED_ERRORS[name](f"{text} (on {where})") from cause
        raise RankError(f"{self.caller}: {name} on {where}: {text}") from cause


def _by_rank(values: Sequence[str]) -> str:
    return "; ".join(
        f"{value} on {name_ranks(rank for rank, v in enumerate(values) if v == value)}"
        for value in dict.fromkeys(values)
    )


def _split(rows: NDArray[Any], counts: Sequence[int]) -> list[NDArray[Any]]:
    return np.split(rows, np.cumsum(counts)[:-1])


def _pieces(array: NDArray[Any]) -> list[NDArray[Any]]:
    """Returns a contiguous array as at least one flat view, each of which fits into a message."""
    flat, step = array.reshape(-1), _MESSAGE_BYTES // array.itemsize
    return [flat[start : start + step] for start in range(0, max(len(flat), 1), step)]


def _byte_pieces(array: NDArray[Any]) -> list[NDArray[np.uint8]]:
    """Likewise, but as bytes. MPI has no float16."""
    return _pieces(array.reshape(-1).view(np.uint8))
