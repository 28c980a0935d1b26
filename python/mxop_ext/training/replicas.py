"""Keeps the ranks' copies of a backbone equal."""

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
from .._mpi.link import DEFAULT_TIMEOUT
from .._mxnet import parameters
from .._mxnet.gradients import Gradient, gradients_of
from .._mxnet.initializers import draw_seed, seed_deferred
from .._mxnet.parameters import copies_of, ranks_of, trainer_of

#: Arrays that are to get the same values. The first one's go to the other ranks.
Copies = Sequence[NDArray]
# Small arrays travel together, which saves latency; the limit bounds the copy.
_BUCKET_ELEMENTS = 1 << 22


def sum_gradients(params: Any, comm: Any = None, *, timeout: float = DEFAULT_TIMEOUT) -> None:
    """Replaces each parameter's gradient with its sum over the ranks. Every rank must call it.

    It is for Gluon's own trainer: :class:`mxop_ext.gluon.Trainer` takes ``comm`` itself.

    Args:
        params: The parameters that every rank has a copy of, so not those of a sharded head. Those
            with ``grad_req="null"`` are skipped. Or the gradients themselves, as NDArrays in a
            dictionary or in lists, as a ``Module`` has them. Each context's copy is summed with
            the other ranks' at its place, so a trainer or a store still adds up the contexts.
        comm: An mpi4py communicator, by default ``MPI.COMM_WORLD``.
        timeout: How many seconds to wait for another rank.

    Example:
        >>> backbone = mx.gluon.nn.Dense(2, in_units=3)
        >>> backbone.initialize()
        >>> with mx.autograd.record():
        ...     output = backbone(mx.nd.ones((4, 3)))
        >>> output.backward()
        >>> mxop_ext.distributed.sum_gradients(backbone.collect_params())
        >>> print(backbone.bias.grad().asnumpy())  # Times the number of ranks.
        [4. 4.]
    """
    exchange = Exchange.over(comm, "sum_gradients", timeout)
    with exchange.together("sum_gradients"):
        owners = _owners(exchange.caller, params)
    left = let_trainers_sum([param for _, param in owners if param is not None])
    for gradient in unsummed_on_any_rank(exchange, gradients_of(left)) if exchange.size > 1 else ():
        gradient.clear_idle()
        gradient.note_written()  # An idle copy gets the other ranks' gradients.
    grads = [grad for param in left if param.grad_req != "null" for grad in param.list_grad()]
    sum_over_ranks(exchange, _singly([*grads, *(item for item, param in owners if param is None)]))


def broadcast_parameters(
    params: Any, comm: Any = None, *, timeout: float = DEFAULT_TIMEOUT
) -> None:
    """Gives every rank the values of rank 0, running statistics too. Every rank must call it.

    Args:
        params: The parameters that every rank has a copy of, or their NDArrays. Their shapes must
            be known.
        comm: An mpi4py communicator, by default ``MPI.COMM_WORLD``.
        timeout: How many seconds to wait for another rank.

    Example:
        >>> backbone = mx.gluon.nn.Dense(2, in_units=3)
        >>> backbone.initialize()
        >>> mxop_ext.distributed.broadcast_parameters(backbone.collect_params())
    """
    exchange = Exchange.over(comm, "broadcast_parameters", timeout)
    with exchange.together("broadcast_parameters") as agreement:
        arrays: list[NDArray] = []
        for item, _ in _owners(exchange.caller, params):
            # list_data names the cause if a parameter has no values.
            arrays += [item] if isinstance(item, NDArray) else item.list_data() and copies_of(item)
        groups = _singly(arrays)
        if sparse := [array.stype for array in arrays if array.stype != "default"]:
            raise ValueError(f"{exchange.caller}: each value must be dense, got {sparse[0]!r}")
        agreement.same["params"] = _describe(groups)
    _transform(exchange, groups, exchange.broadcast)


def ranks_among(params: Iterable[Any], caller: str, *others: Exchange) -> list[Exchange]:
    """Returns a conversation for each group of ranks that splits some, or this process's own."""
    by_link = {r.link: r for r in (*others, *map(ranks_of, params)) if r is not None and r.link}
    return [dataclasses.replace(r, caller=caller) for r in by_link.values()] or [Exchange(caller)]


def let_trainers_sum(params: Sequence[mx.gluon.Parameter]) -> list[mx.gluon.Parameter]:
    """Has those trainers that have several ranks sum now. Returns the others' parameters."""
    trainers = [t for t in dict.fromkeys(map(trainer_of, params)) if hasattr(t, "ranks")]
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
    waiting = list(filter(parameters.is_deferred, params))
    with exchange.together("starting equal") as agreement:
        groups = [copies for copies in map(copies_of, params) if copies]
        agreement.same = {"params": _describe(groups), "those without a shape": len(waiting)}
        agreement.mine = draw_seed(mx.cpu()) if waiting else None
    _transform(exchange, groups, exchange.broadcast)
    for stream, param in enumerate(waiting):
        seed_deferred(param, stream, agreement.all[0])


def sum_over_ranks(exchange: Exchange, grads: Sequence[Copies]) -> None:
    """Sums dense and row-sparse gradients in place."""
    if exchange.size == 1:
        return
    with exchange.together("summing gradients") as agreement:
        agreement.same["params"] = _describe(grads)
    _transform(exchange, [g for g in grads if g[0].stype == "default"], exchange.sum)
    for copies in (copies for copies in grads if copies[0].stype != "default"):
        with exchange.together("summing sparse gradients") as agreement:
            own = copies[0].indices.asnumpy(), copies[0].data.asnumpy()
            agreement.mine = len(own[0])
        indices, values = (exchange.gather(array, agreement.all) for array in own)
        rows = np.unique(indices)
        total, ends = (
            np.zeros((len(rows), *values.shape[1:]), values.dtype),
            np.cumsum(agreement.all),
        )
        for of_rank, part in zip(np.split(indices, ends), np.split(values, ends)):
            total[np.searchsorted(rows, of_rank)] += part
        summed = mx.nd.sparse.row_sparse_array((total, rows), copies[0].shape, dtype=total.dtype)
        for copy in copies if len(rows) else ():
            summed.copyto(copy)


def _owners(caller: str, params: Any) -> list[tuple[Any, mx.gluon.Parameter | None]]:
    """Returns each parameter or array, with its parameter if ranks have to do with that."""
    known = {id(array): p for p in parameters.OVER_RANKS for array in parameters.arrays_of(p)}
    items = _flattened(caller, params, type(params).__name__)
    owners = [(item, known.get(id(item)) if isinstance(item, NDArray) else item) for item in items]
    if shards := [param for _, param in owners if param and ranks_of(param)]:
        raise ValueError(
            f"{caller}: params must be the same parameters on every rank, got {shards[0].name}, "
            "which is a shard of the class centres"
        )
    return owners


def _singly(arrays: Iterable[NDArray]) -> list[Copies]:
    """Returns each array once: one that is listed twice must not be summed twice."""
    return list({id(array): [array] for array in arrays}.values())


def _flattened(caller: str, item: Any, given: str) -> Iterator[Any]:
    """A Module lists each gradient's copies, and has None for a parameter that is fixed."""
    if isinstance(item, (mx.gluon.Parameter, mx.nd.NDArray)):
        yield item
    elif hasattr(item, "values") or (isinstance(item, Iterable) and not isinstance(item, str)):
        for part in item.values() if hasattr(item, "values") else item:
            if part is not None:
                yield from _flattened(caller, part, given)
    else:
        raise TypeError(
            f"{caller}: params must be a dictionary or list of Parameters or NDArrays, such as "
            f"collect_params() returns, got {given}"
        )


def _describe(groups: Sequence[Copies]) -> str:
    for first, *_ in groups:
        first.wait_to_read()  # A pending error comes out here, where all ranks hear of it.
    layout = repr([(a.shape, np.dtype(a.dtype).name, a.stype) for a, *_ in groups])
    return (
        f"{len(groups)} arrays of {sum(math.prod(a.shape) for a, *_ in groups)} elements "
        f"(checksum of shapes and types {zlib.crc32(layout.encode()):08x})"
    )


def _transform(
    exchange: Exchange, groups: Sequence[Copies], collective: Callable[..., None]
) -> None:
    for bucket in _buckets(groups) if exchange.size > 1 else ():
        parts = [first.asnumpy().ravel() for first, *_ in bucket]
        values = np.concatenate(parts) if len(parts) > 1 else parts[0]
        values = (
            values.astype(np.float32) if values.dtype == np.float16 else values
        )  # MPI has none.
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
