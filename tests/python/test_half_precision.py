"""What the loss's 16-bit types promise beyond the contract suite's narrow examples."""

import functools
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from mxnet.contrib.amp.amp import bfloat16

import checks
import modes
import mxop_ext
from margin_loss_step import run
from records.margin_softmax_loss import MIXED, RECORD, example, permitted, to_bfloat16

PERMISSIONS = ["tf32", "float16"]


@pytest.mark.kernel
def test_float16_row_whose_squares_overflow_keeps_its_direction():
    loss, data_grad, _ = run([[300, 400]], np.eye(2), [0], "float16", m2=0.5)
    assert loss.dtype == "float32"
    assert loss[0] == pytest.approx(42.0474, rel=1e-6)
    assert data_grad[0] == pytest.approx(np.array([-81.394, 61.045]) / 500, rel=2**-10)


@pytest.mark.kernel
def test_float16_of_every_exponent_is_read_exactly():
    x = np.arange(0, 2**16, 17, dtype="uint16").view("float16")
    x = np.concatenate([x, np.float16([np.inf, 65504, 2**-24, 2**-14])])
    y = np.roll(x, 30)  # Of a similar size, so that the angle depends on both.
    loss, _, _ = run(np.stack([x, y], axis=1), np.eye(2), np.zeros(len(x)), "float16", scale=1.0)
    with np.errstate(invalid="ignore"):
        x, y = x.astype("float64"), y.astype("float64")
        np.testing.assert_allclose(loss, np.logaddexp(0, (y - x) / np.hypot(x, y)), rtol=1e-6)


@pytest.mark.kernel
@pytest.mark.parametrize("loss_scale", [2.0**-22, 1.0, 2.0**16])  # Denormal, normal, infinite.
def test_float16_gradients_are_the_float32_ones_rounded_once(loss_scale):
    case = example("", 9, 21, 50, m2=0.5)
    narrow, results = RECORD.inputs(case, "float16"), []
    for inputs in (narrow, [*(array.astype("float32") for array in narrow[:2]), narrow[2]]):
        results.append(
            modes.imperative(
                lambda *arrays: mxop_ext.margin_softmax_loss(*arrays, m2=0.5),
                inputs,
                ["write", "write", "null"],
                [np.full(9, loss_scale, "float32")],
            )[1][:2]
        )
    for got, wide in zip(*results):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(got, wide.astype("float16"))


@pytest.mark.kernel
def test_mxnets_bfloat16_arrays():
    data, weight, label = RECORD.inputs(example("", 9, 21, 50), "float32")
    data, weight = to_bfloat16(data), to_bfloat16(weight)
    with mx.cpu():
        arrays = [mx.nd.array(array) for array in (data, weight)]
        for array in arrays:
            array.attach_grad()
        with mx.autograd.record():
            narrow = [mx.nd.amp_cast(array, dtype=bfloat16) for array in arrays]
            loss = mxop_ext.margin_softmax_loss(*narrow, modes.to_nd(label))
        loss.backward()
    checks.assert_close(loss.asnumpy(), RECORD.reference(data, weight, label)[0], RECORD.epsilons)
    for array, value in zip(arrays, RECORD.reference_gradients([np.ones(9)], data, weight, label)):
        checks.assert_close(array.grad.asnumpy(), value, RECORD.epsilons + 2**15)  # 2^-8.


@pytest.mark.kernel
def test_bfloat16_products_leave_the_targets_angle_exact():
    """The only other class lies along an axis, where rounding changes nothing."""
    arguments = [[1, 1e-3, 0]], [[1.001, 0, 0], [0, 0, 1]], [0]
    exact, rounded = (
        run(*arguments, m2=0.5, scale=1.0, precision=name) for name in ("float32", "bfloat16")
    )
    np.testing.assert_array_equal(rounded[0], exact[0])
    np.testing.assert_array_equal(rounded[2][0], exact[2][0])


@pytest.mark.kernel
@pytest.mark.parametrize("precision", ["bfloat16", *PERMISSIONS])
@pytest.mark.parametrize("index", [0, 1])
def test_nan_survives_the_rounding(index, precision):
    inputs = RECORD.inputs(example("", 5, 40, 9), "float32")
    inputs[index][3, 33] = np.uint32(0x7FFFFFFF).view("float32")  # Rounding up would carry.
    loss, *grads = run(*inputs, precision=precision)
    assert np.isnan(loss[3])
    assert all(np.isnan(grad).any() for grad in grads)


@pytest.mark.parametrize("precision", PERMISSIONS)
def test_a_cpu_takes_a_permission_for_float32(precision):
    inputs = RECORD.inputs(example("", 9, 21, 50), "float32")
    with mx.cpu():
        for got, expected in zip(run(*inputs, precision=precision), run(*inputs)):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.kernel
@pytest.mark.parametrize("precision", PERMISSIONS)
def test_a_permission_moves_a_cosine_by_at_most_two_roundings(precision):
    """Each operand keeps 11 bits, even if it is cut off. The loss moves by scale times that."""
    inputs = RECORD.inputs(example("", 20, 85, 301), "float32")
    [expected] = RECORD.reference(*checks.widen(inputs), m2=0.5)
    loss, *_ = run(*inputs, m2=0.5, precision=precision)
    np.testing.assert_allclose(loss, expected, rtol=0, atol=64 * 2 * 2**-10)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("length", "loss_scale"), [(2.0**-90, 1.0), (2.0**100, 2.0**80), (1, 2.0**-40), (1, 2.0**60)]
)
def test_float16_products_take_any_length_and_any_loss_scale(length, loss_scale):
    case = permitted("float16", 9, 64, 50, spread=2)
    data, weight, label = RECORD.inputs(case, "float32")
    results = []
    for centres, factor in ((weight, 1), (weight * np.float32(length), loss_scale)):
        [loss], grads = modes.imperative(
            functools.partial(mxop_ext.margin_softmax_loss, **case.options),
            [data, centres, label],
            ["write", "write", "null"],
            [np.full(9, factor, "float32")],
        )
        results.append([loss, *grads[:2]])
    for expected, got, factor in zip(*results, (1, loss_scale, loss_scale / length)):
        checks.assert_close(got, factor * expected.astype("float64"), RECORD.epsilons)


@pytest.mark.kernel
def test_float16_products_give_a_zero_centre_no_direction():
    case = permitted("float16", 9, 64, 50)
    data, weight, label = RECORD.inputs(case, "float32")
    weight[[label[0], 7]] = 0
    for got, expected in zip(
        *(run(data, weight, label, precision=p) for p in ("float16", "float32"))
    ):
        checks.assert_close(got, expected, case.gradient_epsilons)


@pytest.mark.kernel
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"sample_rate": 0.5},
        {"devices": [mx.cpu(0), mx.cpu(1)], "gradient_samples": 4, "label_smoothing": 0.1},
        {"devices": [mx.cpu(0), mx.cpu(1)], "sample_rate": 0.5, "sub_centers": 2},
    ],
    ids=["whole", "sampled", "split-and-drawn", "split-and-sampled"],
)
@pytest.mark.parametrize("head", ["AdaFace", "CurricularFace"])
def test_float16_products_beside_a_heads_other_features(head, layout):
    """As under AMP: float16 embeddings and a loss scale."""
    case = permitted(
        "float16", 8, 16, 40, MIXED, spread=2, sub_centers=layout.get("sub_centers", 1)
    )
    data, weight, label = RECORD.inputs(case, "float32")

    def step(precision):
        mx.random.seed(1)
        block = getattr(mxop_ext.gluon, head)(
            40, in_units=16, precision=precision, check=False, **layout
        )
        block.initialize()
        block.set_centres(weight)
        block.hybridize()
        embeddings = modes.to_nd(data)
        embeddings.attach_grad()
        with mx.autograd.record():
            loss = (
                block([embeddings], [modes.to_nd(label)])[0]
                if "devices" in layout
                else block(embeddings, modes.to_nd(label))
            )
            scaled = 64 * loss
        scaled.backward()
        centres = np.concatenate([shard.grad().asnumpy() for shard in block.weights])
        return loss.asnumpy(), embeddings.grad.asnumpy(), centres

    for got, expected in zip(step("float16"), step("float32")):
        assert np.abs(expected).max() > 0
        checks.assert_close(got, expected, case.gradient_epsilons)


def test_heads_train_under_amp():
    """amp.init changes MXNet for good, so it gets a process of its own."""
    code = """
import mxnet as mx, mxop_ext, numpy
from mxnet.contrib import amp

on_gpu = mx.context.num_gpus() > 0 and mxop_ext.runtime_info().cuda
if not on_gpu and mxop_ext.runtime_info().isa < "avx512":
    raise SystemExit(77)
narrow = "float16" if on_gpu else "bfloat16"
amp.init(narrow)
mx.random.seed(0)
for hybridize in (False, True):
    with mx.gpu() if on_gpu else mx.cpu():
        net = mx.gluon.nn.Dense(16, use_bias=False)
        head = mxop_ext.gluon.ArcFace(8, in_units=16, scale=16.0, precision=narrow)
        parameters = net.collect_params()
        parameters.update(head.collect_params())
        parameters.initialize(ctx=mx.current_context())
        for block in (net, head):
            block.hybridize(hybridize)
        trainer = mx.gluon.Trainer(parameters, "adam", {"learning_rate": 0.01})
        amp.init_trainer(trainer)
        x, label = mx.nd.random.normal(shape=(8, 32)), mx.nd.arange(8)
        for _ in range(60):
            with mx.autograd.record():
                embeddings = net(x)
                loss = head(embeddings, label)
                with amp.scale_loss(loss, trainer) as scaled:
                    mx.autograd.backward(scaled)
            trainer.step(8)
        assert numpy.dtype(embeddings.dtype).itemsize == 2
        assert loss.mean().asscalar() < 0.1, loss
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("MXNet's own 16-bit layers need a GPU or AVX-512")
    assert result.returncode == 0, result.stderr
