"""gradient_samples in the heads, together with what else a training job uses."""

import os
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest

import modes
from checks import assert_close
from mxop_ext import gluon, load_checkpoint, save_checkpoint
from sampled_gradient_cases import CLASSES, DIM, assert_unbiased, problem
from screen_cases import require_screen

DEVICES = [mx.cpu(0), mx.cpu(1), mx.cpu(0)]
HEADS = {
    "general": lambda **options: gluon.MarginSoftmaxLoss(CLASSES, label_smoothing=0.1, **options),
    "arc": lambda **options: gluon.ArcFace(CLASSES, interclass_threshold=0.5, **options),
    "cos": lambda **options: gluon.CosFace(CLASSES, reduction="mean", **options),
    "sphere": lambda **options: gluon.SphereFace(CLASSES, **options),
    "am": lambda **options: gluon.AmSoftmax(CLASSES, **options),
    "sub-center": lambda **options: gluon.SubCenterArcFace(CLASSES, label_smoothing=0.1, **options),
    "ada": lambda **options: gluon.AdaFace(CLASSES, rate=0, **options),
    "mag": lambda **options: gluon.MagFace(CLASSES, l_a=1, u_a=4, **options),
    "curricular": lambda **options: gluon.CurricularFace(
        CLASSES, rate=0, label_smoothing=0.1, **options
    ),
    "elastic": lambda **options: gluon.ElasticFace(CLASSES, std=0, **options),
    "class": lambda **options: gluon.ClassMarginFace(np.linspace(0, 0.5, CLASSES), **options),
}


def make(name, dtype="float64", **options):
    head = HEADS[name](dtype=dtype, **options)
    head.scale = 8.0
    head.initialize()
    head.set_centres(problem("shared", each=3 if name == "sub-center" else 1)[1])
    return head


def step(head, seed, dtype="float64"):
    """The loss, the data's gradient and the centres'."""
    data, _, label = problem()
    label[1] = -1
    data = modes.to_nd(data.astype(dtype))
    data.attach_grad()
    mx.random.seed(seed)
    with mx.autograd.record():
        loss = head(data, modes.to_nd(label))
    loss.backward()
    centres = np.concatenate([weight.grad().asnumpy() for weight in head.weights])
    return loss.asnumpy(), data.grad.asnumpy(), centres


@pytest.mark.parametrize("name", HEADS)
def test_every_head_keeps_its_loss_and_is_unbiased(name):
    head, (loss, *expected) = make(name, gradient_samples=10), step(make(name), 0)
    head.hybridize(static_alloc=True, static_shape=True)
    losses, *estimates = map(np.array, zip(*(step(head, seed) for seed in range(200))))
    assert_close(losses[-1], loss, 16)
    for pair in zip(estimates, expected):
        assert_unbiased(*pair)
    assert "gradient_samples=10" in repr(head)


@pytest.mark.parametrize(
    "layout", [{}, {"devices": DEVICES}, {"devices": DEVICES, "sample_rate": 0.997}], ids=len
)
@pytest.mark.parametrize("name", HEADS)
def test_every_head_is_unbiased_with_int8(name, layout):
    require_screen()
    head = make(name, "float32", gradient_samples=20, precision="int8", **layout)
    plain = make(name, "float32")
    loss, *expected = step(plain, 0, "float32")
    head.hybridize(static_alloc=True, static_shape=True)
    losses, *estimates = map(np.array, zip(*(step(head, seed, "float32") for seed in range(60))))
    assert losses.std(axis=0).max() > 1e-6
    np.testing.assert_allclose(losses.mean(axis=0), loss, atol=0.01)
    for pair in zip(estimates, expected):
        assert_unbiased(*pair)
    data = modes.to_nd(problem()[0].astype("float32"))
    for got, wanted in zip(head.topk(data, 3), plain.topk(data, 3)):
        np.testing.assert_array_equal(got.asnumpy(), wanted.asnumpy())


# The CPU lists its pairs for the first two, and at 70 a shard may list all of them.
@pytest.mark.parametrize("samples", [10, 70, 100])
@pytest.mark.parametrize("name", HEADS)
def test_shards_draw_what_one_weight_draws(name, samples):
    whole = step(make(name, gradient_samples=samples), 1)
    split = step(make(name, gradient_samples=samples, devices=DEVICES), 1)
    for got, expected in zip(split, whole):
        assert_close(got, expected, 4096)


@pytest.mark.parametrize("layout", [{}, {"devices": DEVICES}], ids=len)
@pytest.mark.parametrize("name", ["general", "sub-center"])
def test_partial_fc_is_unbiased_on_its_sample(name, layout):
    """The rate leaves out one class of a hundred, which moves the gradient less than the noise."""
    head = make(name, gradient_samples=10, sample_rate=0.99, **layout)
    _, *estimates = map(np.array, zip(*(step(head, seed) for seed in range(150))))
    for pair in zip(estimates, step(make(name), 0)[1:]):
        assert_unbiased(*pair)


def test_sampled_shards_draw_independently():
    head = gluon.ArcFace(400, gradient_samples=40, sample_rate=0.999, devices=DEVICES[:2])
    head.initialize(mx.init.One())
    with mx.autograd.record():
        loss = head(mx.nd.array([[1, 2]]), mx.nd.zeros(1))
    loss.backward()
    first, second = (weight.grad().asnumpy().any(axis=1) for weight in head.weights)
    assert (first & second).sum() < second.sum() / 2


@pytest.mark.parametrize("layout", [{}, {"devices": DEVICES}, {"sample_rate": 0.5}], ids=str)
def test_gradients_add_up(layout):
    head, adding = (make("general", gradient_samples=10, **layout) for _ in range(2))
    for weight in adding.weights:
        weight.grad_req = "add"
    step(adding, 1)
    assert_close(step(adding, 2)[2], step(head, 1)[2] + step(head, 2)[2], 256)


@pytest.mark.parametrize("layout", [{}, {"devices": DEVICES}], ids=len)
def test_half_precision_embeddings(layout):
    head = make("ada", "float32", gradient_samples=10, **layout)
    data = problem()[0].astype("float16")
    assert np.abs(data - problem()[0]).max() > 0
    narrow, wide = step(head, 1, "float16"), step(head, 1, "float32")
    assert narrow[1].dtype == "float16"
    np.testing.assert_array_equal(narrow[2] != 0, wide[2] != 0)
    np.testing.assert_allclose(narrow[1], wide[1], atol=0.01 * np.abs(wide[1]).max())


def test_a_checkpoint_moves_between_exact_and_sampled_heads(tmp_path):
    exact = make("arc")
    save_checkpoint(tmp_path, exact, None)
    head = HEADS["arc"](dtype="float64", gradient_samples=10, devices=DEVICES)
    head.scale = 8.0
    load_checkpoint(tmp_path, head)
    assert_close(step(head, 0)[0], step(exact, 0)[0], 256)


@pytest.mark.parametrize("layout", [{}, {"devices": DEVICES}], ids=len)
def test_an_int8_job_goes_on_exactly_from_its_checkpoint(layout, tmp_path):
    require_screen()

    def job():
        head = make("cos", "float32", gradient_samples=20, precision="int8", **layout)
        head.hybridize()
        return head, gluon.Trainer(head.collect_params(), "adam")

    def train(head, trainer, seed):
        results = step(head, seed, "float32")
        trainer.step(1)
        return [*results, *(weight.data().asnumpy() for weight in head.weights)]

    first, resumed = job(), job()
    train(*first, 0)
    save_checkpoint(tmp_path, *first)
    load_checkpoint(tmp_path, *resumed)
    for got, expected in zip(train(*resumed, 1), train(*first, 1)):
        np.testing.assert_array_equal(got, expected)


def test_an_exported_head_still_draws(tmp_path):
    head = make("arc", gradient_samples=10)
    head.hybridize()
    expected = step(head, 1)
    head.export(tmp_path / "head")
    files = [str(tmp_path / name) for name in ("head-symbol.json", "head-0000.params")]
    imported = mx.gluon.SymbolBlock.imports(files[0], ["data0", "data1"], files[1])
    imported.weights = list(imported.collect_params().values())
    for got, value in zip(step(imported, 1), expected):
        np.testing.assert_array_equal(got, value)


MIRRORED = """
import mxnet as mx, numpy as np, mxop_ext
from sampled_gradient_cases import OPTIONS, assert_unbiased, exact_gradients, problem
inputs = dict(zip("xwy", problem()))
loss = mxop_ext.margin_softmax_loss(*map(mx.sym.var, inputs), gradient_samples=10, **OPTIONS)
arrays = {name: mx.nd.array(array, dtype=array.dtype) for name, array in inputs.items()}
grad = arrays["x"].zeros_like()
executor = mx.sym.sum(loss).bind(mx.cpu(), arrays, {"x": grad})
assert "_mirror" in executor.debug_str()
estimates = []
for _ in range(300):
    executor.forward(is_train=True)
    executor.backward(mx.nd.ones(1, dtype="float64"))
    estimates.append(grad.asnumpy())
assert_unbiased(np.array(estimates), exact_gradients(list(inputs.values()), **OPTIONS)[0])
"""


def test_unbiased_when_mxnet_repeats_the_forward_pass():
    environment = {**os.environ, "MXNET_BACKWARD_DO_MIRROR": "1"}
    folder = os.path.dirname(__file__)
    subprocess.run([sys.executable, "-c", MIRRORED], env=environment, cwd=folder, check=True)


@pytest.mark.parametrize("bad", [0, -1, 0.1, "many"])
def test_bad_count_is_refused_at_once(bad):
    with pytest.raises(mx.MXNetError, match=f"gradient_samples must be None or an .* got {bad}"):
        gluon.ArcFace(CLASSES, in_units=DIM, gradient_samples=bad)
