"""The trainer's own SGD and Adam on dense centres, against NumPy and against MXNet's."""

import mxnet as mx
import numpy as np
import pytest

import modes
import mxop_ext
from mxop_ext import gluon

CLASSES, DIM, BATCH = 1031, 301, 4
CASES = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "wd": 0.01}),
    ("sgd", {"momentum": 0.5, "wd": 0.1, "clip_gradient": 0.2, "rescale_grad": 3.0}),
    ("adam", {}),
    ("adam", {"beta1": 0.0, "beta2": 0.75, "epsilon": 1e-3, "wd": 0.1, "clip_gradient": 0.2}),
]
each_case = pytest.mark.parametrize(("name", "settings"), CASES, ids=str)


@pytest.fixture(autouse=True)
def _on_a_cpu():
    if not modes.computes_on_cpu():
        pytest.skip("a GPU keeps MXNet's kernels")


def start():
    return np.random.default_rng(0).standard_normal((CLASSES, DIM)).astype("float32")


def gradient(step):
    """From large down to denormal, and zero."""
    sizes = 10 ** np.linspace(1, -50, CLASSES)[:, None]
    return (np.random.default_rng([1, step]).random((CLASSES, DIM)) * sizes).astype("float32")


def make(kind, name, settings):
    head = gluon.ArcFace(CLASSES, in_units=DIM)
    head.initialize()
    head.set_centres(start())
    head.weight.lr_mult, head.weight.wd_mult = 2.0, 0.5
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.5)
    options = {**settings, "learning_rate": 0.1, "lr_scheduler": schedule}
    return head, kind(head.collect_params(), name, options)


def train(head, trainer, steps):
    for step in steps:
        with mx.autograd.record():
            loss = head.weight.data() * mx.nd.array(gradient(step))
        loss.backward()
        trainer.step(BATCH)
    return head.weight.data().asnumpy()


def reference(name, steps, momentum=0, wd=0, clip_gradient=np.inf, rescale_grad=1, **adam):
    beta1, beta2, epsilon = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, **adam}.values()
    weight, mean, variance = start().astype(float), 0, 0
    for step in range(steps):
        rate, decay = 0.2 * 0.5**step, 0.5 * wd * weight
        grad = gradient(step).astype(float) * rescale_grad / BATCH
        if name == "sgd":
            mean = momentum * mean - rate * (grad.clip(-clip_gradient, clip_gradient) + decay)
            weight = weight + mean
        else:
            grad = (grad + decay).clip(-clip_gradient, clip_gradient)
            mean = beta1 * mean + (1 - beta1) * grad
            variance = beta2 * variance + (1 - beta2) * grad**2
            rate *= np.sqrt(1 - beta2 ** (step + 1)) / (1 - beta1 ** (step + 1))
            weight = weight - rate * mean / (np.sqrt(variance) + epsilon)
    return weight


@pytest.mark.kernel
@each_case
def test_it_follows_the_formulas(name, settings):
    got = train(*make(gluon.Trainer, name, settings), range(3))
    np.testing.assert_allclose(got, reference(name, 3, **settings), atol=1e-5)


@each_case
@pytest.mark.parametrize("order", [1, -1])
def test_either_trainer_goes_on_from_the_others_checkpoint(name, settings, order, tmp_path):
    first, second = (make(k, name, settings) for k in [gluon.Trainer, mx.gluon.Trainer][::order])
    train(*first, range(2))
    mxop_ext.save_checkpoint(tmp_path, *first)
    mxop_ext.load_checkpoint(tmp_path, *second)
    got = train(*second, range(2, 4))
    np.testing.assert_allclose(got, reference(name, 4, **settings), atol=1e-5)


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_mxnets_kernels_are_not_called(name, monkeypatch):
    job = make(gluon.Trainer, name, {})
    monkeypatch.setattr(job[1].optimizer, "update_multi_precision", None)
    assert (train(*job, [0]) != start()).any()


@pytest.mark.parametrize(
    "settings", [{"epsilon": 1e-30}, {"epsilon": "1e-8", "clip_gradient": "0.2"}], ids=str
)
def test_a_tiny_epsilon_and_settings_as_text_do_what_they_do_in_mxnet(settings):
    ours, theirs = (make(kind, "adam", settings) for kind in (gluon.Trainer, mx.gluon.Trainer))
    np.testing.assert_allclose(train(*ours, [0]), train(*theirs, [0]), atol=1e-5)


def test_centres_that_a_layer_has_used_for_inference():
    """oneDNN may have rearranged them in place."""
    head, trainer = make(gluon.Trainer, "sgd", {"momentum": 0.9})
    for step in range(2):
        with mx.autograd.record():
            loss = head.weight.data() * mx.nd.array(gradient(step))
        loss.backward()
        mx.nd.FullyConnected(mx.nd.ones((64, DIM)), head.weight.data(), None, CLASSES, no_bias=True)
        trainer.step(BATCH)
    got = head.weight.data().asnumpy()
    np.testing.assert_allclose(got, reference("sgd", 2, momentum=0.9), atol=1e-5)


@pytest.mark.kernel
def test_the_norm_keeps_sums_of_denormal_squares():
    rows = np.full((4, 4096), [[1e-20], [3e-19], [1e-21], [0]], "float32")
    rows[1, 1:] = 1e-21
    got = mxop_ext.batch_l2_norm_squared(mx.nd.array(rows)).asnumpy()
    np.testing.assert_allclose(got, np.sum(rows.astype(float) ** 2, axis=1), rtol=1e-4)
