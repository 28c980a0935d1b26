"""Second derivatives through MXNet's own operators."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, c_handle_array

from .operators import library_path, operator_function, second_handle

#: Whether loading the library patches this MXNet.
APPLIES = mx.__version__.startswith("1.9.")
# The places of some arguments of MXAutogradBackwardEx.
_HEADS, _HEAD_GRADS, _VARIABLE_COUNT, _VARIABLES, _RETAIN_GRAPH, _CREATE_GRAPH = range(1, 7)
_REFUSAL_OF_A_BLOCK = b"CachedOp does not support higher order gradients"


def patch_second_order() -> None:
    """Checks that MXNet's own operators have their second derivatives, which the import brings.

    Give a block that is differentiated twice ``hybridize(inline_limit=10**6)``. These have one:

    - ``+ - * / **``, negation, ``%`` by a number, maximum, minimum, where, clip, add_n, abs, sign,
      square, reciprocal, roots, exponentials, logarithms, the trigonometric and hyperbolic
      functions and their inverses, erf, smooth_l1, cast and AMP's casts;
    - sum, mean, prod, max, min, norm, softmax, softmin and log_softmax;
    - reshape, flatten, expand_dims, squeeze, transpose, swapaxes, broadcast_to, concat, stack,
      split, tile, repeat, reverse, pad, depth_to_space, ``x[...]``, the slices, pick, take,
      gather_nd and Embedding;
    - dot, batch_dot, linalg.gemm2, Dense, and convolutions and transposed ones in 1 to 3
      dimensions, with strides, dilation and groups;
    - max, average, sum, global and adaptive pooling, nearest UpSampling, BilinearResize2D, Dropout;
    - every Activation, LeakyReLU, PReLU, ELU, SELU, GELU, Swish and hard_sigmoid;
    - BatchNorm, whose statistics move once in a step, InstanceNorm, LayerNorm, GroupNorm and
      L2Normalization;
    - in ``mx.np``, that arithmetic and those functions and reductions, var, std, cumsum, trace,
      reshape, transpose, moveaxis, squeeze, broadcast_to, concatenate, the stacks, split, flip,
      roll, rot90, indexing other than by a mask, dot, matmul, tensordot, and linalg.norm of vectors
      or Frobenius's.

    Raises:
        MXNetError: If this is not MXNet 1.9, whose operators alone get a second derivative.

    Example:
        >>> x = mx.nd.array([1, 2])
        >>> x.attach_grad()
        >>> with mx.autograd.record():
        ...     [slope] = mx.autograd.grad((x * x * x).sum(), [x], create_graph=True)
        >>> slope.backward()
        >>> print(x.grad.asnumpy())
        [ 6. 12.]
    """
    if not APPLIES:
        raise mx.MXNetError(f"patch_second_order: this needs MXNet 1.9, got {mx.__version__}")


def differentiate(original: Any, *given: Any) -> int:
    """Lets ``autograd.grad`` differentiate by computed arrays, and record its ``head_grads``.

    The C function beneath it is also reached from modules that imported it earlier.
    """
    if not given[_VARIABLE_COUNT]:  # A call of backward.
        return original(*given)
    arguments = list(given)
    heads, variables = (list(map(_array_at, given[place])) for place in (_HEADS, _VARIABLES))
    if given[_CREATE_GRAPH].value:
        for head in heads:
            _library().mxop_freeze_statistics(head.handle)
        if given[_HEAD_GRADS]:
            heads = list(map(_with_gradient, heads, given[_HEAD_GRADS]))
    if any(map(_is_computed, variables)):
        # MXNet would also free what lies before those arrays, and make constants of them.
        arguments[_RETAIN_GRAPH] = ctypes.c_int(1)
        heads = [_record("_copy", head) for head in heads]  # A head may be one of the variables.
        variables = [_probe(array, heads) if _is_computed(array) else array for array in variables]
    arguments[_HEADS], arguments[_VARIABLES] = c_handle_array(heads), c_handle_array(variables)
    status = original(*arguments)
    if status != 0 and _REFUSAL_OF_A_BLOCK in _LIB.MXGetLastError():
        raise mx.MXNetError(
            "A hybridized block has a second order only if MXNet inlines it. Call "
            "block.hybridize(inline_limit=10**6), without static_alloc."
        )
    return status


def _with_gradient(head: mx.nd.NDArray, head_grad: int | None) -> mx.nd.NDArray:
    """Returns a head that keeps its gradient in the graph, where MXNet would make it a constant."""
    if head_grad is None:
        return head
    return _record("_mxop_with_gradient", head, _array_at(head_grad))


def _is_computed(array: mx.nd.NDArray) -> bool:
    """Whether a recorded call made the array."""
    try:
        return mx.autograd.get_symbol(array).get_children() is not None
    except mx.MXNetError:  # It is in no graph, which the backward pass reports.
        return False


def _probe(array: mx.nd.NDArray, heads: list[mx.nd.NDArray]) -> mx.nd.NDArray:
    """Returns a variable with the gradient of a computed array, such as MAML's adapted weights.

    MXNet differentiates only by variables. So one of zeros is added to the array, after the event.
    """
    probe, gradient = (mx.nd.zeros(array.shape, array.context, array.dtype) for _ in range(2))
    mx.autograd.mark_variables(probe, gradient)
    probed = _record("elemwise_add", array, probe)
    for head in heads:
        _library().mxop_reroute(head.handle, array.handle, probed.handle)
    return probe


def _record(operator: str, *inputs: mx.nd.NDArray) -> mx.nd.NDArray:
    """Applies the operator in the graph, without the casts that AMP puts into ``mx.nd``."""
    with mx.autograd.record():
        return operator_function(operator, mx.nd.NDArray)(*inputs)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(library_path())


def _array_at(address: int) -> mx.nd.NDArray:
    return mx.nd.NDArray(second_handle(ctypes.c_void_p(address)))
