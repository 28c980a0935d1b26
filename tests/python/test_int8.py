"""precision="int8": what it estimates has no bias, and the rest is exact."""

import mxnet as mx
import numpy as np
import pytest

import modes
import mxop_ext
from records import margin_softmax_loss as exact
from sampled_gradient_cases import assert_unbiased, draws, exact_gradients
from screen_cases import KINDS, arrays, require_screen

ROWS, CLASSES = 5, 400
OPTIONS = {"m3": 0.35, "scale": 16.0}
RULES = {"hard_above": np.full(ROWS, 0.3, "float32"), "hard_shift": np.ones(ROWS, "float32")}
OTHER_OPTIONS = [
    {"label_smoothing": 0.3},
    {"sub_centers": 3},
    {"interclass_threshold": 0.35},
    RULES,
    {"label_smoothing": 0.3, "sub_centers": 2, "interclass_threshold": 0.4, **RULES},
]


@pytest.fixture(autouse=True)
def _on_a_screen():
    require_screen()


def problem(kind="random", dim=32, each=1, rows=ROWS, classes=CLASSES):
    return *arrays(kind, rows, dim, classes * each), np.arange(rows, dtype="int32") * 71 % classes


def widened(inputs):
    return [inputs[0].astype(float), inputs[1].astype(float), inputs[2]]


def estimates(inputs, count, samples=30, **options):
    given = {k: modes.to_nd(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    return draws(inputs, count, gradient_samples=samples, precision="int8", **given)


def assert_all_unbiased(inputs, count, **options):
    losses, *gradients = estimates(inputs, count, **options)
    [expected] = exact.reference(*widened(inputs), **options)
    # Without smoothing, expm1(loss) is the other classes' sum, over the target's exact term.
    errors = np.expm1(losses.astype(float)) / np.expm1(expected) - 1
    assert (np.abs(errors.mean(axis=0)) < 4.5 * errors.std(axis=0) / np.sqrt(count) + 1e-5).all()
    assert errors.std() < 0.02
    for rows, got, wanted in zip(inputs, gradients, exact_gradients(widened(inputs), **options)):
        lengths = np.linalg.norm(rows.astype(float), axis=1, keepdims=True)
        if rows.shape[1] == 1:  # No direction can turn.
            np.testing.assert_allclose(got * lengths, 0, atol=1e-4)
        else:
            assert_unbiased(got * lengths, wanted * lengths)
    return errors


@pytest.mark.parametrize("dim", [1, 2, 7, 64, 513, pytest.param(4096, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_sum_and_the_gradients_have_no_bias(kind, dim):
    scale = 16.0 if dim < 1000 else 2.0  # Low enough for the screen to stay on.
    errors = assert_all_unbiased(problem(kind, dim, classes=200), 120, m3=0.35, scale=scale)
    are_bytes = dim == 1 or kind == "ternary"
    assert are_bytes or errors.std(axis=0).max() > 1e-7, "nothing was estimated"


@pytest.mark.parametrize("options", OTHER_OPTIONS, ids="-".join)
def test_no_bias_with_other_options(options):
    inputs = problem(each=options.get("sub_centers", 1))
    assert assert_all_unbiased(inputs, 300, **OPTIONS, **options).std(axis=0).min() > 1e-6


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("options", [{}, *OTHER_OPTIONS], ids="-".join)
def test_only_the_classes_left_to_chance_add_an_error(options, dtype):
    """At this scale most of a row's sum is certain to be drawn, and a rough logit errs by 0.15."""
    options = {**OPTIONS, **options, "scale": 64.0}
    if "label_smoothing" in options:
        options["label_smoothing"] = 1e-4  # Its own draws are as noisy as ever.
    data, weight, label = problem(dim=21, each=options.get("sub_centers", 1), classes=1000)
    label[1], data[1] = -1, 0
    inputs = [data.astype(dtype), weight.astype(dtype), label]
    [loss], *gradients = estimates(inputs, 1, samples=120, **options)
    inputs[0][1] = 1
    softmax = exact.Softmax(*widened(inputs), **options)
    shares = np.exp(softmax.log_p)
    shares[softmax.target] = 0
    shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1e-300)
    slope = 3 if "hard_above" in options else 1
    deviation = 0.15 * slope * np.sqrt(np.sum(shares * np.maximum(1 / 120 - shares, 0), axis=1))
    assert (
        np.abs(loss - exact.reference(*widened(inputs), **options)) < 4 * deviation + 2e-5
    ).all()
    for [got], wanted in zip(gradients, exact_gradients(widened(inputs), **options)):
        assert np.linalg.norm(got - wanted) < 0.06 * np.linalg.norm(wanted)


@pytest.mark.kernel
def test_smoothing_adds_its_exact_term():
    inputs, added = problem("crowded"), []
    for smoothing in (0, 0.5):
        mx.random.seed(1)
        [loss], _, _ = estimates(inputs, 1, label_smoothing=smoothing, **OPTIONS)
        added.append(loss - exact.reference(*widened(inputs), label_smoothing=smoothing, **OPTIONS))
    np.testing.assert_allclose(*added, atol=5e-6)


@pytest.mark.kernel
@pytest.mark.parametrize("rule", ["interclass_threshold", "hard_above"])
def test_a_class_next_to_a_threshold_is_on_its_true_side(rule):
    """Each row has a class just below it that outweighs all others, and one just above."""
    data, weight, label = problem(dim=256, rows=16)
    data /= np.linalg.norm(data, axis=1, keepdims=True)
    for first, cosine in ((1, 0.4999), (201, 0.5001)):
        across = weight[first : first + 16].copy()
        across -= data * np.sum(across * data, axis=1, keepdims=True)
        across *= np.sqrt(1 - cosine**2) / np.linalg.norm(across, axis=1, keepdims=True)
        weight[first : first + 16] = cosine * data + across
    options = {"scale": 64.0, rule: 0.5}
    if rule == "hard_above":
        options.update(hard_above=np.full(16, 0.5, "f"), hard_shift=np.zeros(16, "f"))
    [loss], _, _ = estimates([data, weight, label], 1, **options)
    np.testing.assert_allclose(
        loss, *exact.reference(*widened([data, weight, label]), **options), atol=1e-4
    )


@pytest.mark.kernel
@pytest.mark.parametrize(("dim", "first"), [(384, 1), (768, 1), (512, 14.7), (512, 9.1)])
def test_binary_codes_whose_elements_all_round_the_same_way(dim, first):
    """Each row has a class just below the threshold, by a few flipped signs."""
    data, weight, label = problem(dim=dim, rows=16)
    data, weight = np.sign(data), np.sign(weight)
    for n in range(16):
        weight[n + 1] = data[n] * np.where(np.arange(dim) < dim - dim // 8 - n, 1, -1)
    data[:, 0] = weight[:, 0] = first
    threshold = 1e-3 + data[0] @ weight[1] / (data[0] @ data[0])
    options = {"scale": 64.0, "interclass_threshold": float(threshold)}
    [loss], _, _ = estimates([data, weight, label], 1, **options)
    [expected] = exact.reference(*widened([data, weight, label]), **options)
    np.testing.assert_allclose(loss, expected, atol=1e-3)


@pytest.mark.kernel
def test_an_ignored_row_may_hold_nan_and_changes_nothing():
    data, weight, label = problem(each=2)
    label[2], results = -1, []
    for value in (1, np.nan):
        data[2] = value
        mx.random.seed(1)
        results.append(estimates([data, weight, label], 1, **OPTIONS, **OTHER_OPTIONS[-1]))
    np.testing.assert_equal(*results)


@pytest.mark.kernel
@pytest.mark.parametrize("each", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_the_prediction_is_exact_and_changes_no_draw(kind, each):
    data, weight, label = problem(kind, 40, each, rows=21, classes=1500)
    weight[30:51] += data
    weight[-21:] = weight[30:51] * (1 + 1e-3 * np.sin(np.arange(40)))
    inputs = [modes.to_nd(array) for array in (data, weight, label)]
    inputs[0].attach_grad()

    def step(**options):
        mx.random.seed(1)
        with mx.autograd.record():
            return mxop_ext.margin_softmax_loss(*inputs, sub_centers=each, **OPTIONS, **options)

    loss, pred = step(gradient_samples=30, precision="int8", return_pred=True)
    np.testing.assert_array_equal(pred.asnumpy(), step(return_pred=True)[1].asnumpy())
    alone = step(gradient_samples=30, precision="int8")
    np.testing.assert_array_equal(loss.asnumpy(), alone.asnumpy())


@pytest.mark.kernel
def test_outside_training_all_is_exact():
    got = estimates(problem(), 1, train_mode=False, **OPTIONS)
    for pair in zip(got, draws(problem(), 1, **OPTIONS)):
        np.testing.assert_array_equal(*pair)


def _with_lost_tails(data, weight, label):
    """The small elements of row 0 round to zero, and one centre lies along them."""
    data[0] = weight[300] = np.sign(data[0])
    data[0, 0], weight[300, 0] = 270, 0
    return data, weight, label


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("inputs", "scale"), [(problem(), 1e4), (_with_lost_tails(*problem(dim=2048)), 64.0)]
)
def test_it_steps_aside_where_bytes_are_too_coarse(inputs, scale):
    [loss], _, _ = estimates(inputs, 1, scale=scale)
    np.testing.assert_array_equal(loss, draws(inputs, 1, scale=scale)[0][0])


def test_a_single_draw_never_leaves_a_sum_far_off():
    """With logits that err by 0.3, its correction would at times make the sum negative."""
    inputs = problem("one axis", rows=16)
    inputs[0][:], inputs[1][:] = inputs[0][0], inputs[1][0]
    losses = np.concatenate([estimates(inputs, 100, 1, scale=s)[0] for s in (64.0, 128.0, 200.0)])
    assert (np.abs(losses - np.log(CLASSES)) < np.log(4) + 1).all()


@pytest.mark.kernel
@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 1])
def test_a_fault_shows_where_float32_shows_it(place, fault):
    inputs = problem()
    inputs[place][3, 3] = fault
    got = estimates(inputs, 1, **OPTIONS)
    for mine, plain in zip(got, draws(inputs, 1, gradient_samples=30, **OPTIONS)):
        assert np.isnan(mine).any()
        np.testing.assert_array_equal(np.isnan(mine), np.isnan(plain))
