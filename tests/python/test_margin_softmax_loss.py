import functools

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import checks
import modes
import mxop_ext
from margin_loss_step import run
from records.margin_softmax_loss import FALLBACKS, RECORD, WITH_SAMPLE_MARGINS, example

pytestmark = pytest.mark.kernel
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


# From PyTorch in float64.
@each_dtype
@pytest.mark.parametrize(
    ("row", "options", "loss", "gradient"),
    [
        ([0.6, 0.8], {"m2": 0.5}, 42.0474, [-81.394, 61.045]),
        ([0.6, 0.8], {"m3": 0.35}, 35.2, [-71.68, 53.76]),
        ([0.6, 0.8], {"m2": 0.3, "m3": 0.2}, 42.4457, [-78.929, 59.197]),
        ([-0.6, 0.8], {"m2": 0.5}, 109.4458, [9.502, 7.127]),
        *(
            ([-0.96, 0.28], {"m2": 0.5, "fallback": fallback}, loss, None)
            for fallback, loss in zip(FALLBACKS, [83.41, 94.7016, 79.36, 80.43])
        ),
    ],
)
def test_known_values(row, options, loss, gradient, dtype):
    got, data_grad, _ = run([row], np.eye(2), [0], dtype, **options)
    assert got[0] == pytest.approx(loss, rel=1e-4)
    assert gradient is None or data_grad[0] == pytest.approx(gradient, rel=1e-4)


@given(
    batch=st.sampled_from([1, 2, 5, 7, 8, 9, 16, 17, 33, 65]),
    dim=st.sampled_from([3, 4, 7, 8, 9, 16, 17, 31, 64, 70]),
    classes=st.sampled_from([2, 5, 6, 8, 95, 96, 97, 192, 193, 700]),
    fallback=st.sampled_from(FALLBACKS),
    sub_centers=st.sampled_from([1, 1, 2, 5]),
    dtype=st.sampled_from(["float32", "float64"]),
    seed=st.integers(0, 1000),
)
def test_sizes_around_vectors_and_blocks(batch, dim, classes, fallback, sub_centers, dtype, seed):
    # At a small scale no sample is so easy that the reference's own log(1 + tiny) decides.
    options = {"fallback": fallback, "sub_centers": sub_centers, "label_smoothing": seed % 2 / 10}
    case = example("", batch, dim, classes, scale=4.0, m2=0.4, return_pred=True, **options)
    checks.check(RECORD, RECORD.inputs(case, dtype, seed), case.options)


@each_dtype
@pytest.mark.parametrize("fallback", FALLBACKS)
@pytest.mark.parametrize("sign", [1, -1])
def test_parallel_rows_get_no_gradient_from_rounding_noise(sign, fallback, dtype):
    weight = np.array([[3.0, 1, 7], [1, -3, 0]])
    loss, _, weight_grad = run(sign * 3 * weight[:1], weight, [0], dtype, m2=0.5, fallback=fallback)
    assert np.isfinite(loss).all()
    np.testing.assert_array_equal(weight_grad[0], 0)


@each_dtype
@pytest.mark.parametrize("dim", [3000, 10_000, 33_333])
def test_rounding_of_a_long_cosine_is_not_taken_for_an_angle(dim, dtype):
    _, data_grad, weight_grad = run(np.ones((1, dim)), np.ones((2, dim)), [0], dtype, m2=0.5)
    # The other class's part across the data is zero too, up to rounding in its sums.
    bound = 64 * np.sqrt(dim) * np.finfo(dtype).eps
    assert np.abs(data_grad).max() <= bound
    assert np.abs(weight_grad[0]).max() <= bound


@pytest.mark.parametrize("fallback", FALLBACKS)
@pytest.mark.parametrize("key", ["m2", "m3"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_no_fallback_hides_a_bad_margin(poison, key, fallback):
    options = {key: mx.nd.array([poison]), "fallback": fallback}
    loss, data_grad, _ = run([[-0.6, 0.8]], np.eye(2), [0], **options)
    assert np.isnan(loss).all()
    assert np.isnan(data_grad).all()


def test_centre_whose_inverse_length_is_denormal_gives_no_wrong_loss():
    [loss] = run([[0.6, 0.8]], 9e37 * np.eye(2), [0])[0]
    assert np.isnan(loss) or loss == pytest.approx(12.8, rel=1e-4)  # A GPU keeps denormals.


def test_tiny_angle_is_resolved_in_float32():
    # The cosine of this angle rounds to 1.
    loss, data_grad, _ = run([[1, 1e-5, 0]], [[1, 0, 0], [0, 0, 1]], [0], m2=0.5, scale=1.0)
    wrong = 1 / (1 + np.exp(np.cos(0.5 + 1e-5)))
    assert loss[0] == pytest.approx(-np.log1p(-wrong), rel=1e-6)
    assert data_grad[0, 1] == pytest.approx(wrong * np.sin(0.5 + 1e-5), rel=1e-6)


def test_tiny_loss_keeps_its_digits():
    loss, data_grad, _ = run([[1, 0]], np.eye(2), [0], scale=40.0)
    assert loss[0] == pytest.approx(np.exp(-40), rel=1e-6, abs=0)
    assert data_grad[0, 1] == pytest.approx(40 * np.exp(-40), rel=1e-6, abs=0)


@each_dtype
def test_zero_rows_have_zero_cosines_and_gradients(dtype):
    data, weight = [[0, 0], [3, 4], [3, 4]], [[1, 0], [0, 0]]
    loss, data_grad, weight_grad = run(data, weight, [0, 0, 1], dtype, scale=2.0, m2=0.5)
    at_right_angle = 2 * np.cos(np.pi / 2 + 0.5)
    odds = [-at_right_angle, -2 * np.cos(np.arccos(0.6) + 0.5), 1.2 - at_right_angle]
    np.testing.assert_allclose(loss, np.logaddexp(0, odds), rtol=1e-6)
    assert np.isfinite([*data_grad, *weight_grad]).all()
    np.testing.assert_array_equal([data_grad[0], weight_grad[1]], 0)


@pytest.mark.parametrize(("dtype", "exponent"), [("float32", 80), ("float64", 700)])
@pytest.mark.parametrize("sign", [1, -1])
def test_lengths_whose_squares_leave_the_types_range(dtype, exponent, sign):
    data, weight, label = RECORD.inputs(RECORD.examples[0], dtype)
    factor = np.dtype(dtype).type(2.0 ** (sign * exponent))
    expected = run(data, weight, label, dtype, m2=0.5)
    loss, *grads = run(data * factor, weight * factor, label, dtype, m2=0.5)
    for got, value in zip([loss, *(grad * factor for grad in grads)], expected):
        checks.assert_close(got, value, RECORD.epsilons)


def test_scale_far_beyond_the_range_of_exp():
    case = example("", 9, 8, 200, scale=1e4, m2=0.5)
    checks.check(RECORD, RECORD.inputs(case), case.options, epsilons=4e4)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_bad_row_spoils_its_own_loss_only_and_nothing_if_ignored(poison):
    data, weight, label = RECORD.inputs(RECORD.examples[0], "float32")
    clean = run(data[1:], weight, label[1:], return_pred=True)
    data[0, 0] = poison
    loss, pred, _, _ = run(data, weight, label, return_pred=True)
    assert np.isnan(loss[0])
    assert pred[0] == -1
    np.testing.assert_array_equal(loss[1:], clean[0])

    label[0] = -1
    loss, _, data_grad, weight_grad = run(data, weight, label, return_pred=True)
    assert loss[0] == 0
    np.testing.assert_array_equal(data_grad[0], 0)
    checks.assert_close(weight_grad, clean[3], 4)


@pytest.mark.parametrize("dtype", ["int32", "int64", "float16", "float32", "float64"])
def test_pred_has_the_labels_type_and_takes_the_lowest_of_equals(dtype):
    weight = np.tile(np.float32([[0, 1], [1, 0]]), (5000 if dtype != "float16" else 1000, 1))
    inputs = [np.float32([[1, 0], [0, 1]]), weight, np.array([777, -1], dtype)]
    _, pred = checks.evaluate(mxop_ext.margin_softmax_loss, inputs, m2=0.5, return_pred=True)
    assert pred.dtype == dtype
    np.testing.assert_array_equal(pred, [1, 0])


@pytest.mark.parametrize("bad", [-2, 50, 2**31 - 1])
@pytest.mark.parametrize(
    "options", [{}, {"gradient_samples": 4}, {"precision": "float16", "sub_centers": 2}], ids=str
)
def test_unchecked_bad_label_gives_nan(bad, options):
    data, weight, label = RECORD.inputs(example("", 5, 8, 50, **options), "float32")
    expected, *_ = run(data, weight, label, **options)
    np.testing.assert_array_equal(run(data, weight, label, check=False, **options)[0], expected)
    label[3], expected[3] = bad, np.nan
    loss, data_grad, weight_grad = run(data, weight, label, check=False, **options)
    np.testing.assert_array_equal(loss, expected)
    np.testing.assert_array_equal(np.isnan(data_grad).any(axis=1), np.isnan(expected))
    assert np.isnan(weight_grad).any()
    unchecked = functools.partial(mxop_ext.margin_softmax_loss, check=False, **options)
    assert np.isnan(checks.evaluate(unchecked, [data, weight, label], reduction="mean")[0])


def test_huge_scale_keeps_the_gradient_finite():
    """The top cosine must cancel exactly, also where a compiler fuses a product and a sum."""
    inputs = RECORD.inputs(example("", 9, 21, 50), "float32")
    assert all(np.isfinite(array).all() for array in run(*inputs, scale=1e30))


@pytest.mark.parametrize("options", [{}, {"sub_centers": 5, "precision": "bfloat16"}], ids=str)
def test_recomputed_cosines_give_the_same_bits_as_kept_ones(options):
    case = example("", 37, 67, 1001 // options.get("sub_centers", 1), m2=0.5, **options)
    grads = []
    for train_mode in (True, False):  # A cached graph outside training keeps nothing.
        data, weight, label = map(modes.to_nd, RECORD.inputs(case, "float32"))
        data.attach_grad()
        weight.attach_grad()
        block = modes.Block(functools.partial(mxop_ext.margin_softmax_loss, **case.options))
        block.hybridize(static_alloc=True)
        with mx.autograd.record(train_mode):
            loss = block(data, weight, label)
        loss.backward(retain_graph=True)
        loss.backward()  # What was kept serves a second time.
        grads.append(np.concatenate([data.grad.asnumpy(), weight.grad.asnumpy()]))
    np.testing.assert_array_equal(*grads)


def test_of_equal_sub_centres_the_first_gets_the_gradient():
    data, weight, label = RECORD.inputs(RECORD.examples[0], "float32")
    loss, data_grad, weight_grad = run(data, weight, label, m2=0.5)
    got = run(data, np.repeat(weight, 100, axis=0), label, m2=0.5, sub_centers=100)
    spread = np.zeros((100 * len(weight), weight.shape[1]))
    spread[::100] = weight_grad
    for array, expected in zip(got, [loss, data_grad, spread]):
        checks.assert_close(array, expected, 16)


@pytest.mark.parametrize("centre", range(6))
def test_nan_in_any_sub_centre_comes_out(centre):
    weight = np.random.default_rng(0).standard_normal((6, 2))
    weight[centre, 0] = np.nan
    assert np.isnan(run([[1, 2]], weight, [0], sub_centers=3)[0]).all()


@pytest.mark.parametrize("key", ["m2", "m3"])
def test_one_margin_as_an_array_beside_the_other_as_a_number(key):
    inputs, options = RECORD.inputs(RECORD.examples[0]), {"m2": 0.25, "m3": 0.125}
    expected = RECORD.reference(*inputs, **options)[0]
    symbol = mxop_ext.margin_softmax_loss(mx.sym.var("x"), name="f", **{key: mx.sym.var("m")})
    assert symbol.list_arguments() == ["x", "f_weight", "f_label", "m"]
    options[key] = margin = mx.nd.full(7, options[key], dtype="float64")
    margin.attach_grad()
    with mx.autograd.record():
        loss = mxop_ext.margin_softmax_loss(*map(modes.to_nd, inputs), **options)
    loss.backward()
    checks.assert_close(loss.asnumpy(), expected, RECORD.epsilons)
    both = [np.full(7, 0.25), np.full(7, 0.125)]
    grads = WITH_SAMPLE_MARGINS.reference_gradients([np.ones(7)], *inputs[:2], *both, inputs[2])
    checks.assert_close(margin.grad.asnumpy(), grads[2 if key == "m2" else 3], RECORD.epsilons)


@pytest.mark.sweep
def test_sum_over_many_classes_is_accurate():
    classes = 300_000
    weight = np.tile([0.0, 1], (classes, 1))
    loss, _, _ = run([[1, 0]], weight, [5])
    assert loss[0] == pytest.approx(np.log(classes), rel=2e-7)


def test_num_classes_lets_a_symbol_infer_the_weight():
    loss, pred = mxop_ext.margin_softmax_loss(
        mx.sym.var("data"), num_classes=7, return_pred=True, name="head"
    )
    assert loss.list_arguments() == ["data", "head_weight", "head_label"]
    assert pred.list_outputs() == ["head_pred"]
    assert loss.infer_shape(data=(2, 3))[0] == [(2, 3), (7, 3), (2,)]


def test_mixed_kinds_of_array_are_refused():
    with pytest.raises(
        TypeError, match="weight must be an NDArray like data, got an mx.np.ndarray"
    ):
        mxop_ext.margin_softmax_loss(mx.nd.ones((1, 2)), mx.np.ones((2, 2)), mx.nd.zeros(1))


def test_straight_gradient_of_the_worked_example():
    inputs = [np.float32([[0.6, 0.8]]), np.eye(2, dtype="float32"), np.int32([0])]
    options = {"m2": 0.5, "margin_gradient": "straight"}
    [loss], [grad, *_] = modes.imperative(
        lambda *arrays: mxop_ext.margin_softmax_loss(*arrays, **options),
        inputs,
        ["write", "null", "null"],
        [np.float32([1])],
    )
    np.testing.assert_allclose([*loss, *grad[0]], [42.0474, -71.68, 53.76], rtol=1e-5)


def test_bare_operator_refuses_an_input_under_another_inputs_flag():
    arrays, margins = [mx.nd.array([[0.6, 0.8]]), mx.nd.eye(2), mx.nd.zeros(1)], mx.nd.array([0.5])
    for _ in range(2):
        for module in (mx.nd, mx.nd.op):
            with pytest.raises(mx.MXNetError, match="use_sample_m3 must be True with sample_m3"):
                module.mxop_margin_softmax_loss(*arrays, sample_m3=margins, use_sample_m2=True)
            by_name = module.mxop_margin_softmax_loss(*arrays, sample_m3=margins, use_sample_m3=1)
            by_place = module.mxop_margin_softmax_loss(*arrays, margins, use_sample_m3=True)
            np.testing.assert_allclose([by_name.asscalar(), by_place.asscalar()], 44.8, rtol=1e-6)
        mx.library.load(mxop_ext.library_path(), verbose=False)  # Which makes the function anew.
    with pytest.raises(mx.MXNetError, match="sample_m3"):
        mx.sym.mxop_margin_softmax_loss(sample_m3=mx.sym.var("a"), use_sample_m2=True)
    with pytest.raises(TypeError, match="hard_above and hard_shift go together"):
        mxop_ext.margin_softmax_loss(*arrays, hard_above=margins)
