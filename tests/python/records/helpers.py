"""The small internal operators under QR's second order and under random margins."""

import numpy as np

from .record import BadCall, Example, Record, normal, ones

BAND_MASK = Record(
    operator="_mxop_band_mask",
    function_name="",
    input_names=("like",),
    reference=lambda like, lowest=0, highest=0: [np.tril(np.triu(1 + 0 * like, lowest), highest)],
    reference_gradients=lambda _, like, **options: [0 * like],
    differentiable=1,
    constants=(0,),
    shows_nan=False,
    epsilons=1,
    examples=[
        Example("band", normal((3, 4, 5)), {"lowest": -1, "highest": 2}),
        Example("diagonal", normal((3, 2))),
    ],
    empty_examples=[Example("no-matrices", normal((0, 2, 2)))],
    bad_calls=[BadCall([ones(3)], {}, "like must have shape (..., m, n), got (3,)")],
)

IN_TRAINING = Record(
    operator="_mxop_in_training",
    function_name="",
    input_names=("like", "values"),
    reference=lambda like, values: [values],
    reference_gradients=lambda _, like, values: [0 * like, 0 * values],
    differentiable=2,
    constants=(0, 1),
    shows_nan=False,
    epsilons=1,
    examples=[Example("vector", normal((5,), (5,)))],
    empty_examples=[Example("empty", normal((0,), (0,)))],
    bad_calls=[BadCall([ones(3), ones(2)], {}, "output must have shape (2,), got (3,)")],
)
