"""Keeps the ranks' copies of parameters equal."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from .._mpi.exchange import Exchange
from .._mxnet.gradients import Gradient
from .._mxnet.initializers import draw_seed, seed_deferred
from .._mxnet.parameters import copies_of, is_deferred, ranks_of, trainer_of
from .._mxnet.trainers import TrainerBase

#: Arrays that are to get the same values. The first one's go to the other ranks.
Copies = Sequence[NDArray]
# Small arrays travel together, which saves latency; the limit bounds the copy.
_BUCKET_ELEMENTS = 1 << 22


def ranks_among(params: Iterable[Any], caller: str, *others: Exchange) -> list[Exchange]:
    """Returns a conversation for each group of ranks that splits some, or this process's own."""
    by_link = {r.link: r for r in (*others, *map(ranks_of, params)) if r is not None and r.link}
    return [dataclasses.replace(r, caller=caller) for r in by_link.values()] or [Exchange(caller)]


def let_trainers_sum(params: Sequence[mx.gluon.Parameter]) -> list[mx.gluon.Parameter]:
    """Has those trainers that have several ranks sum now. Returns the others' parameters."""
    trainers = [t for t in dict.fromkeys(map(trainer_of, params)) if isinstance(t, TrainerBase)]
    summing = [trainer for trainer in trainers if trainer.ranks.size > 1]
    for trainer in summing:
        trainer.allreduce_grads()
    return [param for param in params if trainer_of(param) not in summing]


def unsummed_on_any_rank(exchange: Exchange, gradients: Sequence[Gradient]) -> list[Gradient]:
    """Returns those that a backward pass has written on any rank, and that are not yet summed."""
    with exchange.together("choosing gradients") as agreement:
        agreement.same["the number of parameters"] = len(gradients)
    votes = np.array([g.is_new and not g.is_summed for g in gradients], np.int32)
    exchange.sum(votes)
    return [gradient for gradient, count in zip(gradients, votes) if count]


def start_equal(exchange: Exchange, params: Sequence[mx.gluon.Parameter]) -> None:
    """Gives all ranks rank 0's values, and one seed for those that wait for their shape."""
    waiting = list(filter(is_deferred, params))
    with exchange.together("starting equal") as agreement:
        groups = [copies for copies in map(copies_of, params) if copies]
        agreement.same["the number of parameters without a shape"] = len(waiting)
        agreement.mine = draw_seed(mx.cpu()) if waiting else None
    broadcast(exchange, groups)
    for stream, param in enumerate(waiting):
        seed_deferred(param, stream, agreement.all[0])


def differ(exchange: Exchange, params: Sequence[mx.gluon.Parameter]) -> bool:
    """Returns whether any rank has other values than rank 0."""
    with exchange.together("comparing values") as agreement:
        firsts = (copy for param in params for copy in copies_of(param)[:1])
        agreement.mine = hash(tuple(zlib.crc32(copy.asnumpy().tobytes()) for copy in firsts))
    return len(set(agreement.all)) > 1


def broadcast(exchange: Exchange, values: Sequence[Copies]) -> None:
    """Overwrites dense arrays with rank 0's."""
    _require_same_layout(exchange, values)
    _transform(exchange, values, exchange.broadcast)


def sum_over_ranks(exchange: Exchange, grads: Sequence[Copies]) -> None:
    """Sums dense and row-sparse gradients in place."""
    if exchange.size == 1:
        return
    _require_same_layout(exchange, grads)
    _transform(exchange, [g for g in grads if g[0].stype == "default"], exchange.sum)
    for copies in (copies for copies in grads if copies[0].stype != "default"):
        with exchange.together("summing sparse gradients") as agreement:
            own = copies[0].indices.asnumpy(), copies[0].data.asnumpy()
            agreement.mine = len(own[0])
        indices, values = (exchange.gather(array, agreement.all) for array in own)
        rows = np.unique(indices)
        total = np.zeros((len(rows), *values.shape[1:]), values.dtype)
        ends = np.cumsum(agreement.all)
        for of_rank, part in zip(np.split(indices, ends), np.split(values, ends)):
            total[np.searchsorted(rows, of_rank)] += part
        summed = mx.nd.sparse.row_sparse_array((total, rows), copies[0].shape, dtype=total.dtype)
        for copy in copies if len(rows) else ():
            summed.copyto(copy)


def _require_same_layout(exchange: Exchange, groups: Sequence[Copies]) -> None:
    with exchange.together("comparing arrays") as agreement:
        for first, *_ in groups:
            first.wait_to_read()  # A pending error comes out here, where all ranks hear of it.
        layout = repr([(a.shape, np.dtype(a.dtype).name, a.stype) for a, *_ in groups])
        agreement.same["params"] = (
            f"{len(groups)} arrays of {sum(math.prod(a.shape) for a, *_ in groups)} elements "
            f"(checksum of shapes and types {zlib.crc32(layout.encode()):08x})"
        )


def _transform(
    exchange: Exchange, groups: Sequence[Copies], collective: Callable[..., None]
) -> None:
    for bucket in _buckets(groups) if exchange.size > 1 else ():
        parts = [first.asnumpy().ravel() for first, *_ in bucket]
        values = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if values.dtype == np.float16:  # MPI cannot add that.
            values = values.astype(np.float32)
        collective(values)
        for copies, part in zip(bucket, np.split(values, np.cumsum(list(map(len, parts))))):
            # Through the engine: after inference, a convolution's weight is in oneDNN's layout.
            result = mx.nd.array(part.reshape(copies[0].shape), dtype=copies[0].dtype)
            for copy in copies:
                result.copyto(copy)


def _buckets(groups: Sequence[Copies]) -> Iterator[list[Copies]]:
    bucket: list[Copies] = []
    elements = 0
    for copies in groups:
        size, dtype = copies[0].size, copies[0].dtype
        if bucket and (dtype != bucket[0][0].dtype or elements + size > _BUCKET_ELEMENTS):
            yield bucket
            bucket, elements = [], 0
        bucket.append(copies)
        elements += size
    if bucket:
        yield bucket
