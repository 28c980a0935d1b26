"""The heads on one GPU and split over two. The emulator checks as in test_gpu_operators.py.

MXNet's own kernels compute nothing on the stubs. So values are compared with the CPU's only where a
head needs none of them, and elsewhere the tests show where its operators run.
"""

import functools

import controls
import mxnet as mx
import numpy as np
import pytest
from controls import GPUS

import checks
from mxop_ext import gluon, training
from mxop_ext.ops.squares import sums_of_squares
from records.margin_softmax_loss import RECORD

CLASSES, DIM = 10, 6
DATA = np.random.default_rng(0).standard_normal((8, DIM)).astype("float32")
LABEL = np.int32([0, 9, 4, 5, 5, 2, 7, 3])


def of(kind, first=CLASSES, **options):
    return functools.partial(kind, first, in_units=DIM, **options)


ONE_OPERATOR = {
    "general": of(gluon.MarginSoftmaxLoss, m1=1.1, m2=0.2, m3=0.1, label_smoothing=0.1),
    "arc": of(gluon.ArcFace),
    "cos": of(gluon.CosFace),
    "sphere": of(gluon.SphereFace),
    "am": of(gluon.AmSoftmax),
    "sub-center": of(gluon.SubCenterArcFace),
}
WITH_MXNETS_OPERATORS = {
    "ada": of(gluon.AdaFace),
    "mag": of(gluon.MagFace),
    "curricular": of(gluon.CurricularFace),
    "elastic": of(gluon.ElasticFace),
    "class-margin": of(gluon.ClassMarginFace, np.linspace(0.1, 0.5, CLASSES)),
    "partial-fc": of(gluon.PartialFC, sample_rate=0.8),
    "sampled-gradient": of(gluon.ArcFace, gradient_samples=4),
    "mean": of(gluon.ArcFace, reduction="mean"),
}
HEADS = {**ONE_OPERATOR, **WITH_MXNETS_OPERATORS}
each_way = pytest.mark.parametrize(
    "flags", [{"active": False}, {}, {"static_alloc": True, "static_shape": True}], ids=str
)


def make(name, device=None, **options):
    head = HEADS[name](**options)
    head.initialize(ctx=device)
    rows = sum(weight.shape[0] for weight in head.weights)
    head.set_centres(np.random.default_rng(1).standard_normal((rows, DIM)))
    return head


def array(values, device):
    return mx.nd.array(values, device, values.dtype)


def step(name, device, flags):
    """Returns the loss and the gradients of the data and the centres."""
    head, data = make(name, device), array(DATA, device)
    head.hybridize(**flags)
    data.attach_grad()
    with mx.autograd.record():
        loss = head(data, array(LABEL, device))
    loss.backward(array(np.ones(loss.shape, "float32"), device))
    return loss, data.grad, head.weight.grad()


def test_every_head_is_here():
    heads = [getattr(gluon, name) for name in gluon.__all__]
    heads = {h for h in heads if isinstance(h, type) and issubclass(h, gluon.MarginSoftmaxLoss)}
    assert heads == {head.func for head in HEADS.values()}


@each_way
@pytest.mark.parametrize("name", ONE_OPERATOR)
def test_values_and_gradients_are_the_cpus(name, flags, gpu):
    for got, expected in zip(step(name, gpu, flags), step(name, mx.cpu(), flags)):
        assert got.context == gpu
        checks.assert_close(got.asnumpy(), expected.asnumpy(), RECORD.epsilons)


@each_way
@pytest.mark.parametrize("name", WITH_MXNETS_OPERATORS)
def test_a_step_stays_on_its_gpu(name, flags, gpu):
    with controls.counting() as counts:
        results = step(name, gpu, flags)
    assert [result.context for result in results] == 3 * [gpu]
    assert counts["products"] >= 3  # One forward and two backward.


def test_topk_is_the_cpus(gpu):
    got, expected = (make("arc", at).topk(array(DATA, at), 3) for at in (gpu, mx.cpu()))
    for result, value in zip(got, expected):
        checks.assert_close(result.asnumpy(), value.asnumpy(), RECORD.epsilons)


@each_way
def test_one_head_serves_a_copy_of_its_weight_on_each_gpu(flags):
    head, halves = make("arc", GPUS), [slice(0, 4), slice(4, 8)]
    head.hybridize(**flags)
    with mx.autograd.record():
        losses = [head(array(DATA[h], gpu), array(LABEL[h], gpu)) for h, gpu in zip(halves, GPUS)]
    mx.autograd.backward(losses, [array(np.ones(4, "float32"), gpu) for gpu in GPUS])
    loss, _, weight_grad = (result.asnumpy() for result in step("arc", mx.cpu(), flags))
    checks.assert_close(np.concatenate([each.asnumpy() for each in losses]), loss, RECORD.epsilons)
    total = sum(grad.asnumpy() for grad in head.weight.list_grad())
    checks.assert_close(total, weight_grad, RECORD.epsilons)


@pytest.mark.parametrize("devices", [GPUS, GPUS[::-1], [mx.cpu(), GPUS[1]]], ids=str)
@pytest.mark.parametrize("name", HEADS)
def test_each_shard_works_on_its_own_device(name, devices):
    head = make(name, devices=devices)
    data, label = (
        [array(half, at) for half, at in zip(np.split(whole, 2), devices)]
        for whole in (DATA, LABEL)
    )
    for part in data:
        part.attach_grad()
    with controls.counting(GPUS[:1]) as first, controls.counting(GPUS[1:]) as second:
        with mx.autograd.record():
            losses = head(data, label)
        mx.autograd.backward(losses)
    for gpu, counts in zip(GPUS, (first, second)):
        assert counts["products"] >= 3 if gpu in devices else not counts
    for results in (losses, [part.grad for part in data], [w.grad() for w in head.weights]):
        assert [result.context for result in results] == devices


@pytest.mark.filterwarnings("ignore:Trainer")
@pytest.mark.parametrize("norm", [0.5, np.nan])
def test_a_trainer_takes_each_shards_norm_on_its_gpu(norm, monkeypatch):
    """MXNet's kernels join the sums, so the norm has no value here, and each outcome is forced."""
    take_norm = training.trainer.joint_norm
    monkeypatch.setattr(training.trainer, "joint_norm", lambda *given: (take_norm(*given), norm)[1])
    net, head = mx.gluon.nn.Dense(DIM, in_units=DIM), make("ada", devices=GPUS)
    net.initialize(ctx=GPUS)
    trainer = gluon.Trainer({**net.collect_params(), **head.collect_params()}, "sgd", max_norm=0.1)
    for _ in range(2):
        with mx.autograd.record():
            losses = head([net(array(DATA, at)) for at in GPUS], [array(LABEL, at) for at in GPUS])
        mx.autograd.backward(losses)
        with controls.counting(GPUS[:1]) as first, controls.counting(GPUS[1:]) as second:
            trainer.step(16)
        assert first["launches"] > second["launches"] >= 1  # The first also has the backbone's.
    assert trainer.skipped_steps == 2 * np.isnan(norm)


def test_the_rows_of_a_sparse_gradient_are_read_on_its_gpu(gpu):
    sparse = mx.nd.array(DATA, mx.cpu()).tostype("row_sparse").copyto(gpu)
    with controls.counting([gpu]) as counts:
        sums_of_squares([sparse])
    assert counts["launches"] >= 1
