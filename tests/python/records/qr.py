"""The reference gradient has the two cases of the papers, unlike the operator's."""

import numpy as np

from .record import BadCall, Example, Record, label_of, ones, transposed, with_singular_values


def reference(a, mode="reduced", positive=False):
    q, r = np.linalg.qr(a, "complete" if mode == "complete" else "reduced")
    if positive:
        signs = np.ones(r.shape[:-1])
        signs[..., : min(a.shape[-2:])] = np.copysign(1, np.diagonal(r, axis1=-2, axis2=-1))
        q, r = q * signs[..., None, :], r * signs[..., None]
    return [r] if mode == "r" else [q, r]


def _tall_gradient(q, r, q_grad, r_grad):
    m = r @ transposed(r_grad) - transposed(q_grad) @ q
    mirrored = np.tril(m) + transposed(np.tril(m, -1))
    return transposed(np.linalg.solve(r, transposed(q_grad + q @ mirrored)))


def reference_gradients(output_grads, a, mode="reduced", positive=False):
    q, r = reference(a, positive=positive)
    q_grad, r_grad = (np.zeros_like(q), *output_grads) if mode == "r" else output_grads
    m, n = a.shape[-2:]
    if m >= n:
        return [_tall_gradient(q, r, q_grad, r_grad)]
    v_grad = r_grad[..., m:]
    square = _tall_gradient(
        q, r[..., :m], q_grad + a[..., m:] @ transposed(v_grad), r_grad[..., :m]
    )
    return [np.concatenate([square, q @ v_grad], axis=-1)]


def well_conditioned(rng, shape):
    """Matrices whose leading min(m, n) columns have condition number 2."""
    *batch, m, n = shape
    k = min(m, n)
    a = rng.standard_normal(shape) / np.sqrt(max(m, 1))
    basis = np.linalg.qr(rng.standard_normal((*batch, m, k)))[0]
    a[..., :k] = basis @ with_singular_values(rng, batch, np.linspace(1, 2, k))
    return a


def example(*shape, large=False, **options):
    name = label_of(shape, *(f"{key}={value}" for key, value in options.items()))
    return Example(name, lambda rng: [well_conditioned(rng, shape)], options, large)


def _triangular(rng):
    """LAPACK leaves such columns alone, where a reflection would change their signs."""
    return [
        np.triu(rng.standard_normal((300, 40))) / 40 + np.eye(300, 40) * rng.choice([-1, 1], 40)
    ]


RECORD = Record(
    operator="mxop_qr",
    function_name="qr",
    reference=reference,
    reference_gradients=reference_gradients,
    differentiable=1,
    epsilons=64,  # The root of the longest sum, times the condition number.
    examples=[
        example(4, 3, 5),
        example(5, 3),
        example(2, 2, 3, 3, positive=True),
        example(1, 1),
        example(1, 4),
        example(4, 1),
        example(2, 4, mode="complete"),
        example(4, 3, mode="r"),
        example(2, 3, mode="r", positive=True),
        example(1003, 5, 9, large=True),
        example(5, 50, 83, large=True),
        example(5, 83, 50, large=True, mode="r"),
        example(201, 333, large=True, positive=True),
        example(3, 140, 70, large=True),
        example(4, 2400, 9, large=True),
        # On a GPU, these go to cuSOLVER.
        example(257, 270, large=True),
        example(1001, 70, large=True),
        example(3001, 12, large=True, positive=True),
        Example("triangular", _triangular, large=True),
    ],
    empty_examples=[
        example(0, 0),
        example(5, 0, 1),
        example(0, 3, 3),
        example(2, 3, 0),
        example(0, 2, mode="r"),
    ],
    huge_examples=[example(70_000, 2, 3)],
    bad_calls=[
        BadCall([ones(3)], {}, "a must have shape (..., m, n), got (3,)"),
        BadCall(
            [ones(2, 2)],
            {"mode": "raw"},
            "mode must be one of 'reduced', 'complete', 'r', got 'raw'",
        ),
    ],
    second_order=True,
)
