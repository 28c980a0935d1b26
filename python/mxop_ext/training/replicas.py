"""Keeps the ranks' copies of a backbone equal."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Callable, Union

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from .._mpi.exchange import Exchange
from .._mpi.link import DEFAULT_TIMEOUT
from .._mxnet.initializers import ShardInitializer
from .._mxnet.parameters import rank_shards, ranks_of
from ..ops.arrays import settled_values

if TYPE_CHECKING:
    Parameters = Union[mx.gluon.ParameterDict, Iterable[mx.gluon.Parameter]]
    ParametersOrArrays = Union[Parameters, Mapping[str, mx.nd.NDArray], Iterable[Any]]

# Small arrays travel together, which saves latency; the limit bounds the copy.
_BUCKET_ELEMENTS = 1 << 22


def sum_gradients(
    params: ParametersOrArrays, comm: Any = None, *, timeout: float = DEFAULT_TIMEOUT
) -> None:
    """Replaces each parameter's gradient with its sum over the ranks. Every rank must call it.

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
    with exchange.together("sum_gradients") as agreement:
        arrays = _replicated(
            exchange.caller,
            params,
            "gradient",
            lambda param: [] if param.grad_req == "null" else param.list_grad(),
        )
        agreement.same["params"] = _describe(arrays)
    _transform(exchange, arrays, exchange.sum)


def broadcast_parameters(
    params: ParametersOrArrays, comm: Any = None, *, timeout: float = DEFAULT_TIMEOUT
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
        arrays = _replicated(exchange.caller, params, "value", settled_values)
        agreement.same["params"] = _describe(arrays)
    _transform(exchange, arrays, exchange.broadcast)


def _replicated(
    caller: str,
    params: Any,
    what: str,
    arrays_of: Callable[[mx.gluon.Parameter], list[mx.nd.NDArray]],
) -> list[mx.nd.NDArray]:
    """Returns each array once: one that is listed twice must not be summed twice."""
    # An NDArray does not know its parameter. A copy of a shard keeps only its initializer.
    owners = {
        id(array): weight
        for weight in rank_shards()
        for array in (*(weight._data or ()), *(weight._grad or ()))
    }
    arrays = {}
    for item in _flattened(caller, params, type(params).__name__):
        is_parameter = isinstance(item, mx.gluon.Parameter)
        param = item if is_parameter else owners.get(id(item))
        if param is not None and (ranks_of(param) or isinstance(param.init, ShardInitializer)):
            raise ValueError(
                f"{caller}: params must be the same parameters on every rank, got {param.name}, "
                "which is a shard of the class centres"
            )
        for array in arrays_of(item) if is_parameter else [item]:
            if array.stype != "default":
                raise ValueError(
                    f"{caller}: each {what} must be dense, got "
                    f"{item.name if is_parameter else 'one'} that is {array.stype!r}"
                )
            array.wait_to_read()  # A pending error comes out here, where all ranks hear of it.
            arrays[id(array)] = array
    return list(arrays.values())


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
        parts = [array.asnumpy().ravel().astype(dtype, copy=False) for array in bucket]
        values = np.concatenate(parts) if len(parts) > 1 else parts[0]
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
