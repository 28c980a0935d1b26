"""Each of MXNet's optimisers trains each kind of head, or is refused by name."""

import mxnet as mx
import numpy as np
import pytest

from gradient_helpers import TWO, dense
from mxop_ext import gluon
from step_cases import Job

# "test" adds the gradient, for MXNet's own tests.
NAMES = sorted(mx.optimizer.Optimizer.opt_registry.keys() - {"test"})
WITH_MOMENTUM = ("sgd", "ccsgd", "nag", "signum", "lars", "lbsgd")
HEADS = {
    "sampled": {"sample_rate": 0.5},
    "sub-centres": {"sub_centers": 3},
    "split": {"devices": TWO},
    "all three": {"sample_rate": 0.5, "sub_centers": 3, "devices": TWO},
}


def make(name, wd=0, **options):
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.9, base_lr=0.02)
    settings = {"wd": wd, "learning_rate": 0.02, "lr_scheduler": schedule}
    settings.update({"momentum": 0.9} if name in WITH_MOMENTUM else {})
    job = Job(TWO, gluon.ArcFace, name, settings, **options)
    if name == "groupadagrad":
        job.net.collect_params(".*(bias|gamma|beta)").setattr("grad_req", "null")
    return job


def train(job):
    """Returns the losses on one batch and one sample of the classes."""
    losses = []
    for _ in range(5):
        losses.append(job.backward())
        job.trainer.step(6)
    return losses


def centres_of(job):
    return np.concatenate([dense(weight.list_data()[0]) for weight in job.head.weights])


@pytest.mark.parametrize("wd", [0, 0.01])
@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("name", NAMES)
def test_it_learns_and_the_copies_stay_equal_or_it_is_refused(name, head, wd):
    job = make(name, wd, **head)
    before = centres_of(job)
    if name == "ftrl" or (wd and name == "adagrad" and "sample_rate" in head):
        with pytest.raises(ValueError, match=f"(?i)^{name} cannot update arcface.*weight: "):
            train(job)
        np.testing.assert_array_equal(centres_of(job), before)
    elif wd and name == "groupadagrad":
        with pytest.raises(AssertionError, match="Weight decay is not supported for GroupAdaGrad"):
            train(job)
    else:
        losses = train(job)
        assert losses[-1] < losses[0] or name == "sgld"  # Its noise is larger than these steps.
        assert np.linalg.norm(centres_of(job), axis=1).min() > 0.1
        for param in (param for param in job.params.values() if param.grad_req != "null"):
            np.testing.assert_array_equal(*(dense(param.list_data()[i]) for i in (0, -1)))


@pytest.mark.parametrize("name", sorted({*NAMES} - {"ftrl", "sgld", "lamb", "lars", "nadam"}))
def test_splitting_changes_no_step(name):
    """LAMB, LARS and Nadam look at whole parameters, or count them."""
    jobs = [make(name, devices=devices) for devices in (None, TWO)]
    np.testing.assert_allclose(*map(train, jobs), rtol=1e-3)


def test_lars_corrects_the_momentum_of_every_shard():
    weights = [mx.gluon.Parameter(f"weight{i}", shape=2, init="ones") for i in range(2)]
    for weight, context in zip(weights, TWO):
        weight.initialize(ctx=context)
    trainer = gluon.Trainer(weights, "lars", {"momentum": 0.9, "eta": 1})
    for rate in (0.1, 0.01):
        with mx.autograd.record():
            losses = [weight.list_data()[0] * 3 for weight in weights]
        mx.autograd.backward(losses)
        trainer.set_learning_rate(rate)
        trainer.step(1)
    np.testing.assert_array_equal(*(dense(weight.list_data()[0]) for weight in weights))


@pytest.mark.parametrize("kind", [gluon.Trainer, mx.gluon.Trainer])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.filterwarnings("ignore:Accumulating with float16")
def test_adamax_leaves_an_element_without_a_gradient(kind, dtype):
    weight = mx.gluon.Parameter("weight", shape=2, dtype=dtype, init="ones")
    weight.initialize(ctx=TWO[0])
    trainer = kind([weight], "adamax", {"learning_rate": 0.25})
    with mx.autograd.record():
        loss = weight.data() * mx.nd.array([0, 2**-13 * 10 / 16], TWO[0], dtype)
    loss.backward()
    trainer.step(1)
    np.testing.assert_allclose(dense(weight.data()), [1, 0.75], rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("name", "settings"), [("Ftrl", {}), ("GroupAdaGrad", {}), ("DCASGD", {"momentum": 0.9})]
)
def test_gluons_trainer_refuses_too(name, settings):
    job = Job(TWO)
    job.trainer = mx.gluon.Trainer(job.params, name, settings)
    with pytest.raises(ValueError, match=f"{name} cannot update "):
        train(job)
