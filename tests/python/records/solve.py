"""The references of lstsq go through the pseudo-inverse, unlike the operator."""

import numpy as np

from .matmul import sum_to
from .qr import well_conditioned
from .record import BadCall, Example, Record, label_of, normal, ones, transposed


def _columns(array, b):
    return array[..., None] if b.ndim == 1 else array


def reference(a, b, **_):
    x = np.linalg.pinv(a) @ _columns(b, b)
    return [x[..., 0] if b.ndim == 1 else x]


def reference_gradients(output_grads, a, b, **_):
    """By Golub and Pereyra's derivative of the pseudo-inverse."""
    inverse, x_grad, right = np.linalg.pinv(a), _columns(output_grads[0], b), _columns(b, b)
    x, b_grad = inverse @ right, transposed(inverse) @ x_grad
    a_grad = (
        (right - a @ x) @ transposed(inverse @ b_grad)
        + transposed(inverse) @ x @ transposed(x_grad - transposed(a) @ b_grad)
        - b_grad @ transposed(x)
    )
    return [sum_to(a_grad, a.shape), sum_to(b_grad, right.shape).reshape(b.shape)]


def full_rank(rng, shape):
    """Matrices with condition number 2."""
    *batch, m, n = shape
    tall = well_conditioned(rng, (*batch, max(m, n), min(m, n)))
    return np.ascontiguousarray(tall if m >= n else transposed(tall))


def example(a, b, large=False, **options):
    name = label_of(a, b, *options)
    return Example(name, lambda rng: [full_rank(rng, a), rng.standard_normal(b)], options, large)


_BAD_CALLS = [
    BadCall(
        [ones(2, 1, 1), ones(3, 1, 1)],
        {},
        "a and b must have batch axes that broadcast, got (2, 1, 1) and (3, 1, 1)",
    ),
    BadCall([ones(1, 1), ones(1, 1, dtype="float64")], {}, "b must have the type of a, float32"),
    BadCall([ones(1, 1), ones(1)], {"check": 2}, "check must be True or False, got 2"),
    BadCall([ones(1, 1), ones(1)], {"rcond": -1}, "rcond must be None or a finite number >= 0"),
]

SOLVE = Record(
    operator="mxop_solve",
    function_name="solve",
    reference=reference,
    reference_gradients=reference_gradients,
    differentiable=2,
    epsilons=256,  # As for the inverse.
    examples=[
        example((4, 3, 3), (4, 3, 2)),
        example((1, 1), (1, 3)),
        example((2, 3, 3), (3,)),
        example((2, 2), (9, 2, 2)),
        example((2, 1, 2, 2), (3, 2, 1)),
        example((1003, 7, 7), (1003, 7, 1), large=True),
        example((5, 50, 50), (50, 3), large=True),
        example((40, 40), (201, 40, 3), large=True),
        example((257, 257), (257, 70), large=True),
        example((2, 1, 101, 101), (3, 101, 2), large=True),
    ],
    empty_examples=[
        example((0, 0), (0, 2)),
        example((0, 3, 3), (3, 1)),
        example((3, 3), (0, 3, 1)),
        example((2, 3, 3), (2, 3, 0)),
    ],
    huge_examples=[example((70_000, 2, 2), (70_000, 2, 1))],
    bad_calls=[
        *_BAD_CALLS,
        BadCall([ones(2, 3), ones(2, 1)], {}, "a must have shape (..., n, n) = (2, 2), got (2, 3)"),
        BadCall([ones(2, 2), ones(3, 1)], {}, "b must have shape (..., n, k) = (2, ?), got (3, 1)"),
        BadCall([ones(2, 2), ones(2)], {}, "a must be invertible, but the matrix is singular"),
    ],
    second_order=True,
)

LSTSQ = Record(
    operator="mxop_lstsq",
    function_name="lstsq",
    reference=reference,
    reference_gradients=reference_gradients,
    differentiable=2,
    epsilons=128,  # The root of the longest sum, times the square of the condition number.
    examples=[
        example((4, 5, 3), (4, 5, 2)),
        example((2, 2, 4), (2, 2, 3), rcond=0.1),
        example((3, 3), (3, 1)),
        example((2, 4, 2), (4,)),
        example((1, 3), (1,)),
        example((3, 2), (9, 3, 2)),
        example((2, 1, 2, 3), (3, 2, 1)),
        example((1003, 8, 4), (1003, 8, 1), large=True),
        example((5, 50, 83), (50, 3), large=True),
        example((60, 20), (201, 60, 3), large=True),
        example((1001, 40), (1001, 9), large=True),
        example((9, 1001), (9, 20), large=True),
        example((3, 12, 801), (2, 1, 12, 13), large=True),
    ],
    empty_examples=[
        example((3, 0), (3, 2)),
        example((0, 3), (0, 2)),
        example((0, 3, 2), (3, 1)),
        example((3, 2), (0, 3, 1)),
        example((2, 2, 3), (2, 2, 0)),
    ],
    huge_examples=[example((70_000, 3, 2), (70_000, 3, 1))],
    bad_calls=[
        *_BAD_CALLS,
        BadCall([ones(3), ones(3)], {}, "a must have shape (..., m, n), got (3,)"),
        BadCall([ones(3, 2), ones(2)], {}, "b must have shape (m,) = (3,), got (2,)"),
        BadCall([ones(3, 2), ones(3)], {}, "a must have independent columns, but the matrix is"),
        BadCall([ones(2, 3), ones(2)], {}, "a must have independent rows, but the matrix is"),
        # On a GPU, cuSOLVER's sums of equal terms must not hide that.
        BadCall([ones(5000, 2) * np.float32([1, 0.1]), ones(5000)], {}, "a must have independent"),
    ],
    second_order=True,
)


def _whole_system(a, b, c):
    """Solves the symmetric system of solve.h as one matrix."""
    *_, m, n = a.shape
    matrix = np.zeros((*a.shape[:-2], m + n, m + n)) + np.diag([m >= n] * m + [m < n] * n)
    matrix[..., :m, m:], matrix[..., m:, :m] = a, transposed(a)
    return np.split(np.linalg.inv(matrix) @ np.concatenate([b, c], axis=-2), [m], axis=-2)


def _whole_system_gradients(output_grads, a, b, c):
    (u, x), (p, v) = _whole_system(a, b, c), _whole_system(a, 0 * b, output_grads[0])
    return [-sum_to(p @ transposed(x) + u @ transposed(v), a.shape), p, v]


def _with_c(a, batch, k):
    sides = normal((*batch, a[-2], k), (*batch, a[-1], k))
    return Example(label_of(a, batch, k), lambda rng: [full_rank(rng, a), *sides(rng)])


LSTSQ_WITH_C = Record(
    operator="_mxop_lstsq_with_c",
    function_name="",
    input_names=("a", "b", "c"),
    reference=lambda a, b, c: _whole_system(a, b, c)[1:],
    reference_gradients=_whole_system_gradients,
    differentiable=3,
    epsilons=LSTSQ.epsilons,
    examples=[_with_c((4, 5, 3), (4,), 2), _with_c((2, 3), (2,), 1)],
    empty_examples=[_with_c((0, 3, 2), (0,), 1)],
    bad_calls=[BadCall([ones(3, 2), ones(3, 1), ones(3, 1)], {}, "c must have shape (2, 1), got")],
    second_order=True,
)

AS_COLUMNS = Record(
    operator="_mxop_as_columns",
    function_name="",
    input_names=("data", "b"),
    reference=lambda data, b: [_columns(data, b)],
    reference_gradients=lambda output_grads, data, b: [output_grads[0].reshape(data.shape), 0 * b],
    differentiable=2,
    constants=(1,),
    shows_nan=False,
    epsilons=1,
    examples=[Example("vector", normal((3, 2), (2,))), Example("matrix", normal((3, 2), (2, 2)))],
    empty_examples=[Example("empty", normal((0, 2), (2,)))],
    bad_calls=[],
    second_order=True,
)
