"""Linear algebra on batches of matrices, differentiable to the second order."""

from __future__ import annotations

from typing import Any, Literal

import mxnet as mx
import numpy as np

from .._mxnet.operators import Array, invoke, is_numpy

QrMode = Literal["reduced", "complete", "r"]


def qr(
    a: Array,
    *,
    mode: QrMode = "reduced",
    positive: bool = False,
    rcond: float | None = None,
    check: bool = True,
    name: str | None = None,
) -> Any:
    """Returns ``(Q, R)`` with ``Q @ R == a``, as ``numpy.linalg.qr`` does, or R alone.

    The factorisation is valid at any rank and scale. It has a gradient for tall, square and wide
    matrices whose first min(m, n) columns are independent, so ``[[1, 2, 0], [0, 0, 1]]`` has none.
    The second derivative may overflow for a very large or small R.

    The signs are LAPACK's, and flip when a pivot passes through zero. At a pivot of -0.0, a few may
    differ from LAPACK's in matrices of more than about 100 rows.

    Args:
        a: Matrices, of shape (..., m, n).
        mode: ``"reduced"`` gives Q min(m, n) columns. ``"complete"`` gives it m, and has no
            gradient if m > n. ``"r"`` returns only the reduced R.
        positive: Makes R's diagonal non-negative. Q and R then vary continuously with ``a``.
        rcond: As in :func:`lstsq`, for the first min(m, n) columns. Only the gradient tests them.
        check: Whether the backward pass raises an error if they are dependent. Otherwise that
            matrix's gradient is NaN.
        name: The name of the symbol.

    Example:
        >>> q, r = mxop_ext.qr(mx.nd.array([[3, 1, 2], [4, 2, 1]]))
        >>> print(r.asnumpy().round(2))
        [[-5.  -2.2 -2. ]
         [ 0.   0.4 -1. ]]
    """
    return invoke("mxop_qr", {"a": a}, name, mode=mode, positive=positive, rcond=rcond, check=check)


def inv(
    a: Array, *, rcond: float | None = None, check: bool = True, name: str | None = None
) -> Array:
    """Returns the inverse of each matrix, computed with partial pivoting.

    It does not rescale, so entries whose ratio exceeds the type's range can overflow. On a GPU,
    a matrix's last digits can depend on the size of its batch. Above 96 x 96, and unless ``rcond``
    is 0, one that holds an infinity or a NaN gives only NaN there.

    Args:
        a: Square matrices, of shape (..., n, n).
        rcond: A matrix is singular if its smallest singular value, in units that balance it, is
            below this. By default it is 4 times the epsilon of the type. 0 tests only for a zero
            pivot. The default finds at least 999 in 1,000 singular matrices, and passes Hilbert's
            up to 5 x 5 in float32 and 11 x 11 in float64.
        check: Whether the call waits, and raises an error that names a singular matrix. Otherwise
            that matrix's inverse is NaN.
        name: The name of the symbol.

    Example:
        >>> print(mxop_ext.inv(mx.nd.array([[1, 2], [3, 5]])).asnumpy().round(2))
        [[-5.  2.]
         [ 3. -1.]]
    """
    return invoke("mxop_inv", {"a": a}, name, rcond=rcond, check=check)


def solve(
    a: Array, b: Array, *, rcond: float | None = None, check: bool = True, name: str | None = None
) -> Array:
    """Returns the ``x`` with ``a @ x == b``, as ``numpy.linalg.solve`` does.

    It leaves a smaller residual than a product with :func:`inv`. Each matrix is factorised once,
    for all of its right sides and for the backward pass. ``a`` and ``b`` have one type.

    Args:
        a: Square matrices, of shape (..., n, n).
        b: The right sides, of shape (..., n, k), with batch axes that broadcast. Or one vector.
        rcond: As in :func:`inv`.
        check: Likewise. Without it, a singular matrix's solutions are NaN, and so is the
            gradient of a ``b`` that is broadcast to it.
        name: The name of the symbol.

    Example:
        >>> a, b = mx.nd.array([[1, 2], [3, 5]]), mx.nd.array([5, 13])
        >>> print(mxop_ext.solve(a, b).asnumpy().round(2))
        [1. 2.]
    """
    return invoke("mxop_solve", {"a": a, "b": b}, name, rcond=rcond, check=check)


def lstsq(
    a: Array, b: Array, *, rcond: float | None = None, check: bool = True, name: str | None = None
) -> Array:
    """Returns the ``x`` that brings ``a @ x`` nearest to ``b``, or for a wide ``a`` the shortest.

    Args:
        a: Matrices of full rank, of shape (..., m, n).
        b: The right sides, of shape (..., m, k), with batch axes that broadcast. Or one vector.
        rcond: The columns are dependent if, at length 1, their smallest singular value is below
            this. For a wide ``a`` it is the rows. By default it is 32 times the epsilon of the
            type. 0 tests only for a zero on the diagonal of their QR's R.
        check: Whether the call waits, and raises an error that names such a matrix. Otherwise its
            solutions are NaN.
        name: The name of the symbol.

    Example:
        >>> a, b = mx.nd.array([[1, 0], [1, 1], [1, 2]]), mx.nd.array([1, 2, 4])
        >>> print(mxop_ext.lstsq(a, b).asnumpy().round(2))
        [0.83 1.5 ]
    """
    return invoke("mxop_lstsq", {"a": a, "b": b}, name, rcond=rcond, check=check)


def matmul(
    a: Array | np.ndarray[Any, Any],
    b: Array | np.ndarray[Any, Any],
    *,
    transa: bool = False,
    transb: bool = False,
    transout: bool = False,
    name: str | None = None,
) -> Array:
    """Returns the matrix product, as ``numpy.matmul`` does.

    Batch axes broadcast, an operand with one axis is a vector, and float32 with float64 gives
    float64. Two vectors give a scalar, which has shape (1,) outside NumPy mode. Each gradient has
    its operand's shape and type. An operand that the whole batch shares needs no reshaping: the
    batch is folded into one product.

    Args:
        a: The left operand. Beside an NDArray, either operand may be a NumPy constant. In a
            hybridized block, make it a ``gluon.Constant``.
        b: The right operand.
        transa: Swaps the last two axes of ``a`` without a copy, unless it is a vector.
        transb: The same for ``b``.
        transout: Swaps the last two axes of the result, unless an operand is a vector.
        name: The name of the symbol.

    Example:
        >>> mxop_ext.matmul(mx.nd.ones((5, 1, 2, 3)), mx.nd.ones((7, 4, 3)), transb=True).shape
        (5, 7, 2, 4)
    """
    operands = {"a": _beside("a", a, b), "b": _beside("b", b, a)}
    return invoke("mxop_matmul", operands, name, transa=transa, transb=transb, transout=transout)


def _beside(name: str, operand: Any, other: Any) -> Any:
    """Gives a NumPy constant the other operand's kind and device."""
    if not (isinstance(operand, np.ndarray) and isinstance(other, mx.nd.NDArray)):
        return operand
    if operand.ndim == 0:  # Outside NumPy mode, MXNet would take its shape for unknown.
        raise ValueError(f"mxop_matmul: {name} must have at least one axis, got shape ()")
    make = mx.np.array if is_numpy(other) else mx.nd.array
    return make(operand, dtype=operand.dtype, ctx=other.ctx)


def batch_l2_norm_squared(x: Array, *, name: str | None = None) -> Array:
    """Returns the sum of squares over all axes but the first, of shape (N,).

    Args:
        x: An array of at least two axes.
        name: The name of the symbol.

    Example:
        >>> print(mxop_ext.batch_l2_norm_squared(mx.nd.array([[1, 2], [3, 4]])).asnumpy())
        [ 5. 25.]
    """
    return invoke("mxop_batch_l2_norm_squared", {"x": x}, name)


def _numpy_qr(a: Array, mode: QrMode = "reduced") -> Any:
    """:func:`mxop_ext.qr` with the signature of ``numpy.linalg.qr``."""
    return qr(a, mode=mode)


def patch_np_linalg() -> None:
    """Makes ``mx.np.linalg.qr`` and ``F.np.linalg.qr`` this plugin's QR, as in MXNet 2.0.

    Example:
        >>> mxop_ext.patch_np_linalg()
        >>> [factor.shape for factor in mx.np.linalg.qr(mx.np.ones((2, 3)))]
        [(2, 2), (2, 3)]
    """
    for module in (mx.np.linalg, mx.nd.np.linalg, mx.sym.np.linalg):
        module.qr = _numpy_qr
