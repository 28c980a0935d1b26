"""Second derivatives through MXNet's own operators."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, NDArrayHandle, c_handle_array, check_call

from ._invoke import operator_function

# The places of some arguments of MXAutogradBackwardEx.
_HEADS, _HEAD_GRADS, _CREATE_GRAPH = 1, 2, 6
_REFUSAL_OF_A_BLOCK = b"CachedOp does not support higher order gradients"


@functools.cache
def patch_second_order() -> None:
    """Gives MXNet's own operators and layers a second derivative, for the rest of the process.

    Call it before the first ``autograd.grad(..., create_graph=True)``, while no other thread uses
    MXNet. Later calls do nothing. First derivatives keep their values and their speed. Hybridize a
    block that is differentiated twice with ``hybridize(inline_limit=10**6)``.

    Example:
        >>> mxop_ext.patch_second_order()
        >>> x = mx.nd.array([1, 2])
        >>> x.attach_grad()
        >>> with mx.autograd.record():
        ...     [slope] = mx.autograd.grad((x * x * x).sum(), [x], create_graph=True)
        >>> slope.backward()
        >>> print(x.grad.asnumpy())
        [ 6. 12.]
    """
    operator_function("mxop_patch_second_order", mx.nd.NDArray)()
    # Unlike mx.autograd.grad itself, this is also reached from modules that imported it earlier.
    _LIB.MXAutogradBackwardEx = functools.partial(_differentiate, _LIB.MXAutogradBackwardEx)


def _differentiate(original: Any, *given: Any) -> int:
    """Stands in for the C function under ``autograd.grad`` and ``backward``."""
    arguments = list(given)
    if not getattr(arguments[_CREATE_GRAPH], "value", arguments[_CREATE_GRAPH]):
        return original(*arguments)
    if arguments[_HEAD_GRADS]:
        heads = list(map(_with_gradient, arguments[_HEADS], arguments[_HEAD_GRADS]))
        arguments[_HEADS] = c_handle_array(heads)
    status = original(*arguments)
    if status != 0 and _REFUSAL_OF_A_BLOCK in _LIB.MXGetLastError():
        raise mx.MXNetError(
            "A hybridized block has a second order only if MXNet inlines it. Call "
            "block.hybridize(inline_limit=10**6), without static_alloc."
        )
    return status


def _with_gradient(head: int, head_grad: int | None) -> mx.nd.NDArray:
    """Returns a head that keeps its gradient in the graph, where MXNet would make it a constant."""
    if head_grad is None:
        return _array_at(head)
    with mx.autograd.record():
        function = operator_function("_mxop_with_gradient", mx.nd.NDArray)
        return function(_array_at(head), _array_at(head_grad))


def _array_at(address: int) -> mx.nd.NDArray:
    """Returns a second owner of the array with this handle, at the same place in the graph."""
    handle = NDArrayHandle()
    check_call(_LIB.MXShallowCopyNDArray(ctypes.c_void_p(address), ctypes.byref(handle)))
    return mx.nd.NDArray(handle)
