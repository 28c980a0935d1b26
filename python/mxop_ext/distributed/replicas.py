"""Keeps the ranks' copies of a backbone equal."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Callable, Union

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from .._mpi.exchange import Exchange
from .._mpi.initializer import ShardInitializer
from .._mpi.link import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    Parameters = Union[mx.gluon.ParameterDict, Iterable[mx.gluon.Parameter]]

# Small arrays travel together, which saves latency; the limit bounds the copy.
_BUCKET_ELEMENTS = 1 << 22


def sum_gradients(
    params: Parameters, comm: Any = None, *, timeout: float = DEFAULT_TIMEOUT
) -> None:
    """Replaces each parameter's gradient with its sum over the ranks. Every rank must call it.

    Args:
        params: The parameters that every rank has a copy of, so not those of a sharded head. Those
            with ``grad_req="null"`` are skipped.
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
    with exchange.together("sum_gradients") as agreement:
        chosen = [p for p in _replicated(exchange.caller, params) if p.grad_req != "null"]
        arrays = [_only(exchange.caller, p, "gradient", p.list_grad()) for p in chosen]
        agreement.same["params"] = _describe(arrays)
    _transform(exchange, arrays, exchange.sum)


def broadcast_parameters(
    params: Parameters, comm: Any = None, *, timeout: float = DEFAULT_TIMEOUT
) -> None:
    """Gives every rank the values of rank 0, running statistics too. Every rank must call it.

    Args:
        params: The parameters that every rank has a copy of. Their shapes must be known.
        comm: An mpi4py communicator, by default ``MPI.COMM_WORLD``.
        timeout: How many seconds to wait for another rank.

    Example:
        >>> backbone = mx.gluon.nn.Dense(2, in_units=3)
        >>> backbone.initialize()
        >>> mxop_ext.distributed.broadcast_parameters(backbone.collect_params())
    """
    exchange = Exchange.over(comm, "broadcast_parameters", timeout)
    with exchange.together("broadcast_parameters") as agreement:
        chosen = _replicated(exchange.caller, params)
        arrays = [_only(exchange.caller, p, "value", p.list_data()) for p in chosen]
        agreement.same["params"] = _describe(arrays)
    _transform(exchange, arrays, exchange.broadcast)


def _replicated(caller: str, params: Any) -> list[mx.gluon.Parameter]:
    values = params.values() if hasattr(params, "values") else params
    chosen = list(values) if isinstance(values, Iterable) else [None]
    if not all(isinstance(param, mx.gluon.Parameter) for param in chosen):
        raise TypeError(
            f"{caller}: params must be a dictionary or list of Parameters, such as "
            f"collect_params() returns, got {type(params).__name__}"
        )
    for param in chosen:
        if isinstance(param.init, ShardInitializer):
            raise ValueError(
                f"{caller}: params must be the same parameters on every rank, got {param.name}, "
                "which is a shard of the class centres"
            )
    return list(dict.fromkeys(chosen))  # One that is listed twice must not be summed twice.


def _only(
    caller: str, param: mx.gluon.Parameter, what: str, copies: list[mx.nd.NDArray]
) -> mx.nd.NDArray:
    if len(copies) != 1 or copies[0].stype != "default":
        raise ValueError(
            f"{caller}: each {what} must be dense and on one context, got {param.name}, which is "
            f"{copies[0].stype!r} on {param.list_ctx()}"
        )
    copies[0].wait_to_read()  # A pending error comes out here, where all ranks hear of it.
    return copies[0]


def _describe(arrays: list[mx.nd.NDArray]) -> str:
    layout = repr([(array.shape, np.dtype(array.dtype).name) for array in arrays])
    return (
        f"{len(arrays)} arrays of {sum(array.size for array in arrays)} elements "
        f"(checksum of shapes and types {zlib.crc32(layout.encode()):08x})"
    )


def _transform(
    exchange: Exchange, arrays: list[mx.nd.NDArray], collective: Callable[[NDArray[Any]], None]
) -> None:
    if exchange.size == 1:
        return
    for bucket in _buckets(arrays):
        # MPI cannot add float16.
        dtype = np.float32 if bucket[0].dtype == np.float16 else bucket[0].dtype
        values = np.concatenate([array.asnumpy().ravel() for array in bucket], dtype=dtype)
        collective(values)
        ends = np.cumsum([array.size for array in bucket])
        for array, part in zip(bucket, np.split(values, ends[:-1])):
            # Through the engine: after inference, a convolution's weight is in oneDNN's layout.
            mx.nd.array(part.reshape(array.shape), dtype=array.dtype).copyto(array)


def _buckets(arrays: list[mx.nd.NDArray]) -> Iterator[list[mx.nd.NDArray]]:
    bucket: list[mx.nd.NDArray] = []
    elements = 0
    for array in arrays:
        if bucket and (array.dtype != bucket[0].dtype or elements + array.size > _BUCKET_ELEMENTS):
            yield bucket
            bucket, elements = [], 0
        bucket.append(array)
        elements += array.size
    if bucket:
        yield bucket
