"""Comparisons of an operator with its record's references."""

import functools

import mxnet as mx
import numpy as np

import modes
from records.compare import assert_close, compare, random_output_grads, widen

__all__ = ["assert_close", "random_output_grads", "widen"]


def check(record, inputs, options, mode="imperative", requests=None, **arguments):
    """Compares the values and the gradients in one of MXNet's modes. Returns them."""
    run = functools.partial(modes.MODES[mode], functools.partial(record.function, **options))
    scalars = mx.is_np_shape() or mode.startswith("numpy")
    return compare(record, inputs, options, run, requests, scalars=scalars, **arguments)


def evaluate(function, inputs, **options):
    """The outputs in training mode, as NumPy arrays."""
    with mx.autograd.train_mode():
        outputs = modes.as_list(function(*map(modes.to_nd, inputs), **options))
    return [output.asnumpy() for output in outputs]


def central_differences(function, arrays, index, step=1e-6):
    """The derivative of function(arrays) by each element of arrays[index], along the last axes."""
    columns = []
    for position in np.ndindex(arrays[index].shape):
        values = []
        for sign in (1, -1):
            moved = [array.copy() for array in arrays]
            moved[index][position] += sign * step
            values.append(np.asarray(function(moved)))
        columns.append((values[0] - values[1]) / (2 * step))
    return np.stack(columns, axis=-1).reshape(columns[0].shape + arrays[index].shape)


def assert_slopes_match(gradient, function, arrays, index, step=1e-6):
    """Compares the gradient of function(arrays) by arrays[index] with central differences.

    All elements move at once, each by at least `step`. So one wrong element shows at its full size,
    as it would by itself, and several cannot cancel in each of the random directions.
    """
    rng, shape = np.random.default_rng(3), arrays[index].shape
    assert gradient.shape == shape
    for direction in rng.uniform(1, 2, (3, *shape)) * rng.choice([-1, 1], (3, *shape)):
        ahead, behind = (
            function([*arrays[:index], arrays[index] + move * direction, *arrays[index + 1 :]])
            for move in (step, -step)
        )
        error = np.sum(gradient * direction) - (ahead - behind) / (2 * step)
        assert abs(error) <= 1e-6 * np.max(np.abs(gradient), initial=1)


def assert_matches_differences(got, differences):
    # A step of 1e-6 leaves a rounding error of 1e-10 times the function's size, which is below 1e3.
    scale = max(1, np.max(np.abs(differences)))
    np.testing.assert_allclose(got, differences, rtol=0, atol=1e-6 * scale)
