"""What a program on several MPI ranks needs if it trains without ``mxop_ext.gluon.Trainer``."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from ._mpi.exchange import Exchange
from ._mpi.link import DEFAULT_TIMEOUT
from ._mxnet.gradients import arrays_of_module, gradients_of
from ._mxnet.parameters import OVER_RANKS, arrays_of, copies_of, ranks_of
from .errors import RankError
from .training import replicas

__all__ = ["RankError", "broadcast_parameters", "sum_gradients"]


def sum_gradients(params: Any, comm: Any = None, *, timeout: float = DEFAULT_TIMEOUT) -> None:
    """Replaces each parameter's gradient with its sum over the ranks. Every rank must call it.

    Args:
        params: The parameters that every rank has a copy of, so not those of a sharded head. Those
            with ``grad_req="null"`` are skipped. Or a bound ``Module``, or the gradients
            themselves as NDArrays in a dictionary or in lists. Each context's copy is summed with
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
        owners = _owners(exchange.caller, arrays_of_module(params) or params)
    left = replicas.let_trainers_sum([param for _, param in owners if param is not None])
    if exchange.size == 1:
        return
    for gradient in replicas.unsummed_on_any_rank(exchange, gradients_of(left)):
        gradient.clear_idle()
        gradient.note_written(itertools.repeat(True))  # An idle copy gets the other ranks' sum.
    grads = [grad for param in left if param.grad_req != "null" for grad in param.list_grad()]
    grads += [item for item, param in owners if param is None]
    replicas.sum_over_ranks(exchange, _singly(grads))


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
    with exchange.together("broadcast_parameters"):
        arrays: list[NDArray] = []
        for item, _ in _owners(exchange.caller, params):
            # list_data names the cause if a parameter has no values.
            arrays += [item] if isinstance(item, NDArray) else item.list_data() and copies_of(item)
        if sparse := [array.stype for array in arrays if array.stype != "default"]:
            raise ValueError(f"{exchange.caller}: each value must be dense, got {sparse[0]!r}")
    replicas.broadcast(exchange, _singly(arrays))


def _owners(caller: str, params: Any) -> list[tuple[Any, mx.gluon.Parameter | None]]:
    """Returns each parameter or array, with its parameter if ranks have to do with that."""
    known = {id(array): p for p in OVER_RANKS for array in arrays_of(p)}
    items = _flattened(caller, params, type(params).__name__)
    owners = [(item, known.get(id(item)) if isinstance(item, NDArray) else item) for item in items]
    if shards := [param for _, param in owners if param and ranks_of(param)]:
        raise ValueError(
            f"{caller}: params must be the same parameters on every rank, got {shards[0].name}, "
            "which is a shard of the class centres"
        )
    return owners


def _singly(arrays: Iterable[NDArray]) -> list[replicas.Copies]:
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
