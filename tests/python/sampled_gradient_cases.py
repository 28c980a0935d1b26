"""A problem for gradient_samples, and the check that its estimates have no bias."""

import mxnet as mx
import numpy as np

import modes
import mxop_ext
from records import margin_softmax_loss as exact

ROWS, DIM, CLASSES = 4, 8, 300
OPTIONS = {"m2": 0.5, "scale": 8.0}


def problem(centres="random", rows=ROWS, classes=CLASSES, each=1):
    rng = np.random.default_rng(0)
    data, weight = rng.standard_normal((rows, DIM)), rng.standard_normal((classes * each, DIM))
    if centres == "shared":
        weight += 3
    elif centres == "equal":
        weight[:] = weight[0]
    elif centres == "rising":
        data = data[0] + 0.1 * data
        weight = weight[np.argsort(weight @ data[0] / np.linalg.norm(weight, axis=1))]
    return data, weight, rng.integers(classes, size=rows, dtype="int32")


def draws(inputs, count, train_mode=True, **options):
    """The losses, the data's gradients and the weight's of so many steps."""
    data, weight, label = map(modes.to_nd, inputs)
    data.attach_grad(), weight.attach_grad()
    steps = []
    for _ in range(count):
        with mx.autograd.record(train_mode):
            loss = mxop_ext.margin_softmax_loss(data, weight, label, **options)
        loss.backward()
        steps.append([array.asnumpy() for array in (loss, data.grad, weight.grad)])
    return [np.array(results) for results in zip(*steps)]


def assert_unbiased(estimates, expected):
    """An unbiased mean's squared error is about the variance over the count."""
    errors = estimates - expected
    variance = np.sum(errors**2) / len(errors)
    assert variance > 1e-12 * np.sum(expected**2), "nothing was drawn"
    # Rarely drawn centres dominate that, so it also looks along the gradient, which shows any loss.
    along = np.tensordot(errors, expected, 2)
    assert np.sum(errors.mean(axis=0) ** 2) < 5 * variance / len(errors)
    assert abs(along.mean()) < 4 * along.std() / np.sqrt(len(errors))


def exact_gradients(inputs, **options):
    return exact.reference_gradients([np.ones(len(inputs[0]))], *inputs, **options)
