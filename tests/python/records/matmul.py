import numpy as np

from .record import BadCall, Example, Record, label_of, normal, ones, transposed


def _flip(array, flag):
    return transposed(array) if flag and array.ndim > 1 else array


def reference(a, b, transa=False, transb=False, transout=False):
    product = np.asarray(_flip(a, transa) @ _flip(b, transb))
    return [_flip(product, transout and a.ndim > 1 and b.ndim > 1)]


def sum_to(array, shape):
    array = array.sum(axis=tuple(range(array.ndim - len(shape))))
    return array.sum(axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def reference_gradients(output_grads, a, b, transa=False, transb=False, transout=False):
    left = a[None] if a.ndim == 1 else _flip(a, transa)
    right = b[:, None] if b.ndim == 1 else _flip(b, transb)
    grad = _flip(output_grads[0], transout and a.ndim > 1 and b.ndim > 1).reshape(
        (left @ right).shape
    )
    left_grad = sum_to(grad @ transposed(right), left.shape)
    right_grad = sum_to(transposed(left) @ grad, right.shape)
    return [_flip(left_grad, transa).reshape(a.shape), _flip(right_grad, transb).reshape(b.shape)]


def example(a, b, *flags, large=False):
    return Example(label_of(a, b, *flags), normal(a, b), dict.fromkeys(flags, True), large)


RECORD = Record(
    operator="mxop_matmul",
    function_name="matmul",
    reference=reference,
    reference_gradients=reference_gradients,
    differentiable=2,
    epsilons=32,  # The root of the longest sum.
    examples=[
        example((5, 2, 3), (5, 3, 4)),
        example((3, 2), (4, 3), "transa", "transb", "transout"),
        example((2, 1, 3, 2), (3, 3, 4), "transa"),
        example((4, 2, 3), (2, 3), "transb"),
        example((3,), (2, 3, 4), "transa", "transout"),
        example((2, 4, 3), (3,), "transb"),
        example((3,), (3,)),
        example((3003, 3, 5), (3003, 5, 4), "transout", large=True),
        example((7, 33, 20), (7, 20, 41), large=True),
        example((300, 70), (290, 300), "transa", "transb", large=True),
        example((40, 30, 20), (20, 50), large=True),
        example((2, 3), (65, 3, 70), large=True),
        example((40, 30), (700, 30, 3), large=True),
        example((40, 30), (700, 30, 1), large=True),
    ],
    empty_examples=[
        example((0, 3), (3, 2)),
        example((2, 0), (0, 3)),
        example((20, 0), (0, 30)),
        example((0, 3, 3), (3, 3)),
        example((5, 0, 1), (5, 1, 2)),
        example((0,), (0,)),
    ],
    huge_examples=[example((66_000, 2, 65), (66_000, 65, 4))],
    bad_calls=[
        BadCall(
            [ones(2, 3), ones(2, 3)],
            {},
            "a and b must agree on the axis that is summed over, got 3 in (2, 3) and 2 in (2, 3)",
        ),
        BadCall(
            [ones(2, 1, 1), ones(3, 1, 1)],
            {},
            "a and b must have batch axes that broadcast, got (2, 1, 1) and (3, 1, 1)",
        ),
        BadCall(
            [ones(1), ones(1, dtype="int64")], {}, "b must have type float32 or float64, got int64"
        ),
        BadCall([ones(1), ones(1)], {"transa": None}, "transa must be True or False, got None"),
    ],
    second_order=True,
)
