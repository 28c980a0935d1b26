"""Compares an operator with its record's references, however it is run."""

import functools

import numpy as np

STEPS = 2
INITIAL_GRAD = 0.25


def computed_in(dtype):
    return np.promote_types(dtype, "float32")


def assert_close(got, expected, epsilons):
    assert got.shape == np.shape(expected)
    if not np.issubdtype(got.dtype, np.floating):
        return np.testing.assert_array_equal(got, expected)
    tolerance = _relative_error(got.dtype, epsilons) * np.max(np.abs(expected), initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, equal_nan=False)


def _relative_error(dtype, epsilons):
    rounding = STEPS * np.finfo("float16").eps / 2  # Each step rounds its result once.
    return epsilons * np.finfo(computed_in(dtype)).eps + (rounding if dtype == "float16" else 0)


def _row_sizes(array):
    array = np.atleast_1d(array)
    return np.max(np.abs(array), axis=tuple(range(1, array.ndim)), initial=0)


def assert_rows_close(got, expected, epsilons, similar):
    """Compares each row, along the first axis, within its own size. So small rows count too.

    A row may be small because its terms happen to cancel, which leaves it their errors. Its size is
    then taken from similar(): the same gradient for other gradients of the outputs, and any terms
    that the record names.
    """
    assert_close(got, expected, epsilons)
    # Below this, a type has lost digits, or the CPU's kernels flush the terms of a sum.
    floor = np.finfo(got.dtype).tiny * (
        1 if got.dtype == "float16" else 1 / np.finfo(got.dtype).eps
    )
    errors, sizes = _row_sizes(got - expected), np.maximum(_row_sizes(expected), floor)
    allowed = _relative_error(got.dtype, epsilons)
    if (errors > allowed * sizes).any():
        sizes = np.max([sizes, *map(_row_sizes, similar())], axis=0)
    worst = np.max(errors / sizes, initial=0)
    assert worst <= allowed, f"row {np.argmax(errors / sizes)} is off by {worst:.2g} of its size"


def widen(arrays):
    return [a.astype("float64") if a.dtype in ("float16", "float32") else a for a in arrays]


def random_output_grads(outputs, dtype, seed=1):
    """None for an output that is not differentiable."""
    rng = np.random.default_rng(seed)
    return [
        np.asarray(rng.standard_normal(o.shape), dtype) if o.dtype == "float64" else None
        for o in outputs
    ]


def compare(
    record,
    inputs,
    options,
    run,
    requests=None,
    unused=(),
    epsilons=None,
    gradient_epsilons=None,
    scalars=True,
):
    """Compares and returns what run(inputs, requests, output_grads) gives: see modes.py."""
    dtype, count = record.output_type(inputs[0].dtype), record.differentiable
    epsilons = epsilons or record.epsilons
    expected = record.reference(*widen(inputs), **options)
    if not scalars:
        expected = [np.atleast_1d(e) for e in expected]
    output_grads = random_output_grads(expected, dtype)
    output_grads = [None if i in unused else g for i, g in enumerate(output_grads)]
    requests = [*(requests or ["write"] * count), *["null"] * (len(inputs) - count)]
    outputs, grads = run(inputs, requests, output_grads)

    assert len(outputs) == len(expected)
    for output, value in zip(outputs, expected):
        assert output.dtype == (dtype if value.dtype == "float64" else value.dtype)
        computed = output.astype(computed_in(inputs[0].dtype)) if record.sums_type else output
        assert_close(computed, value, epsilons)

    def gradients(given, function=record.reference_gradients):
        dense = [
            np.zeros_like(e) if o is None else g for e, o, g in zip(expected, output_grads, given)
        ]
        return function(widen(dense), *widen(inputs), **options)

    def similar(place):
        for seed in (2, 3, 4):
            yield gradients(random_output_grads(expected, dtype, seed))[place]
        if place == 0 and record.cancelling_terms:
            yield gradients(output_grads, record.cancelling_terms)

    for place, (value, request) in enumerate(zip(gradients(output_grads), requests)):
        if request != "null":
            assert grads[place].dtype == inputs[place].dtype
            total = INITIAL_GRAD + STEPS * value if request == "add" else value
            allowed = gradient_epsilons or epsilons
            assert_rows_close(grads[place], total, allowed, functools.partial(similar, place))
    return outputs, grads
