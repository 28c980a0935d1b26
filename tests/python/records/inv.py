import numpy as np

from .record import BadCall, Example, Record, label_of, ones, transposed, with_singular_values


def reference_gradients(output_grads, a):
    left = np.linalg.solve(transposed(a), output_grads[0])
    return [-transposed(np.linalg.solve(a, transposed(left)))]


def example(*batch, n, large=False):
    def make_inputs(rng):
        return [with_singular_values(rng, batch, np.linspace(1, 2, n))]

    return Example(label_of((*batch, n, n)), make_inputs, large=large)


RECORD = Record(
    operator="mxop_inv",
    function_name="inv",
    reference=lambda a: [np.linalg.inv(a)],
    reference_gradients=reference_gradients,
    differentiable=1,
    epsilons=256,  # The largest size: the pivots of an orthogonal matrix grow about as fast.
    examples=[
        example(4, n=3),
        example(n=1),
        example(n=5),
        example(2, 3, n=2),
        example(1003, n=7, large=True),
        example(5, n=50, large=True),
        example(n=255, large=True),
        example(n=257, large=True),  # On a GPU, it goes to cuSOLVER.
        example(3, n=101, large=True),
    ],
    empty_examples=[example(n=0), example(0, n=3), example(2, n=0)],
    huge_examples=[example(70_000, n=2)],
    bad_calls=[
        BadCall([ones(3)], {}, "a must have shape (..., n, n), got (3,)"),
        BadCall([ones(4, 2, 3)], {}, "a must have shape (..., n, n) = (4, 2, 2), got (4, 2, 3)"),
        BadCall([ones(2, 2)], {}, "a must be invertible, but the matrix is singular to working"),
        BadCall([ones(1, 1)], {"check": 2}, "check must be True or False, got 2"),
    ],
    second_order=True,
)
