import collections
import copy

import mxnet as mx
import numpy as np
import pytest

import checks
import modes
from mxop_ext.gluon import ArcFace, PartialFC
from mxop_ext.gluon.centres.sampling import select_classes
from records.margin_softmax_loss import RECORD

DIM = 6


def make_head(classes, rate, **options):
    head = PartialFC(classes, sample_rate=rate, **options)
    head.initialize(mx.init.Normal(1), ctx=mx.current_context())
    return head


def step(head, label, train_mode=True, dtype="float32"):
    """Returns the data, the outputs and the rows that got a gradient."""
    data = mx.nd.random.normal(shape=(len(label), DIM), dtype=dtype)
    data.attach_grad()
    with mx.autograd.record(train_mode):
        outputs = modes.as_list(head(data, mx.nd.array(label, dtype="int32")))
    outputs[0].backward()
    return data, outputs, head.weight.grad().tostype("row_sparse").indices.asnumpy()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sub_centers", [1, 3])
def test_equals_the_loss_over_the_sampled_classes_at_any_batch_size(sub_centers, dtype):
    options = {"m2": 0.5, "label_smoothing": 0.1, "sub_centers": sub_centers, "return_pred": True}
    head = make_head(100, 0.07, ignore_label=5, dtype=dtype, **options)
    rng = np.random.default_rng(0)
    for label in (
        [3],
        [9, 5, 9, 99],
        [1, 2] * 20,
        rng.integers(100, size=30),
        rng.permutation(100),
    ):
        label = np.array(label)
        data, (loss, pred), rows = step(head, label, dtype=dtype)
        classes, positives = rows[::sub_centers] // sub_centers, set(label) - {5}
        assert positives <= set(classes)
        assert len(rows) == sub_centers * max(7, len(positives))
        local = np.where(label == 5, -1, np.searchsorted(classes, label))
        inputs = [*checks.widen([data.asnumpy(), head.weight.data().asnumpy()[rows]]), local]
        expected = RECORD.reference(*inputs, **options)
        checks.assert_close(loss.asnumpy(), expected[0], RECORD.epsilons)
        np.testing.assert_array_equal(pred.asnumpy(), classes[expected[1]])
        grads = RECORD.reference_gradients([np.ones(len(label))], *inputs, **options)
        for got, value in zip([data.grad, head.weight.grad().data], grads):
            checks.assert_close(got.asnumpy(), value, RECORD.epsilons)


@pytest.mark.parametrize(("rate", "train_mode"), [(1.0, True), (0.1, False)])
def test_equals_the_full_head_at_rate_one_and_outside_training(rate, train_mode):
    head, label = make_head(50, rate, m3=0.35), np.array([4, 49, 4])
    data, [loss], _ = step(head, label, train_mode)
    inputs = [*checks.widen([data.asnumpy(), head.weight.data().asnumpy()]), label]
    checks.assert_close(loss.asnumpy(), RECORD.reference(*inputs, m3=0.35)[0], RECORD.epsilons)
    grads = RECORD.reference_gradients([np.ones(3)], *inputs, m3=0.35)
    for got, value in zip([data.grad, head.weight.grad()], grads):
        checks.assert_close(got.asnumpy(), value, RECORD.epsilons)


@pytest.mark.parametrize("rate", [0.15, 0.25, 0.8])
def test_others_are_drawn_uniformly_and_follow_the_seed(rate):
    head, steps = make_head(20, rate), 400
    counts = sum(np.bincount(step(head, [7, 0])[2], minlength=20) for _ in range(steps))
    assert counts[0] == counts[7] == steps
    share = (20 * rate - 2) / 18
    deviations = (np.delete(counts, [0, 7]) - steps * share) / np.sqrt(steps * share * (1 - share))
    assert np.abs(deviations).max() < 4
    samples = []
    for seed in (1, 1, 2):
        mx.random.seed(seed)
        samples.append([list(step(head, [7])[2]) for _ in range(3)])
    assert samples[0] == samples[1] != samples[2]


def draw(classes, rate, labels=()):
    options = {"total_classes": classes, "sample_rate": rate, "sub_centers": 1, "ignore_label": -1}
    return select_classes(np.int64([-1, *labels]), range(classes), **options)[0].asnumpy()


def test_every_sample_is_as_likely():
    """The 105 pairs of 15 others, which the gaps between the draws must not tell apart."""
    pairs = collections.Counter(tuple(draw(16, 3 / 16, [5])) for _ in range(4200))
    assert len(pairs) == 105
    assert sum((count - 40) ** 2 / 40 for count in pairs.values()) < 155  # Chi-squared, at 0.001.


def test_a_small_sample_of_two_billion_classes():
    """A draw that looked at each class would need gigabytes."""
    classes, labels = 2 * 10**9, [0, 10**9, 2 * 10**9 - 1]
    samples = np.stack([draw(classes, 5e-7, labels) for _ in range(100)])
    assert samples.shape == (100, 1000)
    assert (np.diff(samples) > 0).all()
    others = samples[~np.isin(samples, labels)]
    assert len(others) == 100 * 997
    for tenths in (others // (classes // 10), others % 10):
        assert np.abs(np.bincount(tenths) - 9970).max() < 4 * 9970**0.5


@pytest.mark.parametrize(("name", "options"), [("sgd", {"momentum": 0.9}), ("adam", {})])
def test_trainer_leaves_unsampled_centres_and_their_state_alone(name, options):
    head = make_head(60, 0.2, in_units=DIM, scale=4.0)
    trainer = mx.gluon.Trainer(head.collect_params(), name, {"wd": 0.1, **options})

    def arrays():
        state = trainer._updaters[0].states.get(0, [])
        return [array.asnumpy() for array in [head.weight.data(), *modes.as_list(state)]]

    for first in range(6):
        before, rows = arrays(), step(head, [first, 59])[2]
        trainer.step(2)
        for old, new in zip(before, arrays()):
            np.testing.assert_array_equal(np.flatnonzero((old != new).any(axis=1)), rows)


@pytest.mark.parametrize("label", [[0, 40], [0.5, 1], [0, 1, 2, 3, 4, -2]])
def test_bad_label_is_named_and_survived(label):
    head = make_head(40, 0.1)
    with (
        mx.autograd.record(),
        pytest.raises(
            mx.MXNetError, match=r"^PartialFC: label must be an integer in \[0, 40\) or ignore"
        ),
    ):
        head(mx.nd.ones((len(label), DIM)), mx.nd.array(label))
    assert np.isfinite(step(head, [1])[1][0].asnumpy()).all()


@pytest.mark.parametrize("rate", [0, 1.5, float("nan"), "0.1"])
def test_bad_rate_is_refused(rate):
    with pytest.raises(ValueError, match=r"PartialFC: sample_rate must be a number in \(0, 1\]"):
        PartialFC(10, rate)


def test_two_calls_in_one_step_sum_and_a_copy_works():
    head, data = make_head(40, 0.1, scale=4.0), mx.nd.random.normal(shape=(4, DIM))
    labels = [mx.nd.array([0, 1, 2, 3]), mx.nd.array([2, 3, 4, 5])]  # They leave nothing to draw.
    with mx.autograd.record():
        total = head(data, labels[0]) + head(data, labels[1])
    total.backward()
    expected = np.zeros((40, DIM))
    for first in (0, 2):
        inputs = checks.widen([data.asnumpy(), head.weight.data().asnumpy()[first : first + 4]])
        grads = RECORD.reference_gradients([np.ones(4)], *inputs, np.arange(4), scale=4.0)
        expected[first : first + 4] += grads[1]
    checks.assert_close(head.weight.grad().asnumpy(), expected, RECORD.epsilons)
    assert len(step(copy.copy(head), [1])[2]) == len(step(head, [1])[2]) == 4


def test_float16_weight_is_refused():
    with pytest.raises(TypeError, match="PartialFC: a sampled weight must be .* got float16"):
        step(make_head(40, 0.1, dtype="float16"), [1])


def test_sample_weight_and_a_prediction_of_nan():
    head, data = make_head(40, 0.5, return_pred=True), mx.nd.array([[1, 2], [3, 1], [np.nan, 0]])
    with mx.autograd.train_mode():
        loss, pred = head(data, mx.nd.array([1, 2, 3]), mx.nd.array([0, 1, 1]))
    np.testing.assert_array_equal(np.sign(loss.asnumpy()), [0, 1, np.nan])
    np.testing.assert_array_equal(np.isnan(pred.asnumpy()), [False, False, True])


@pytest.mark.parametrize("train_mode", [True, False])
@pytest.mark.parametrize("calls_in_one_pass", [1, 2])
def test_gradients_add_up_and_stay_sparse(train_mode, calls_in_one_pass):
    """The labels leave nothing to draw, so a writing head tells what each call must add."""
    head, data = make_head(40, 0.1, scale=4.0, in_units=DIM), mx.nd.random.normal(shape=(4, DIM))
    trainer = mx.gluon.Trainer(head.collect_params(), "sgd", {"learning_rate": 1})
    labels = [mx.nd.arange(first, first + 4) for first in (0, 2, 9, 2)]

    def run(some):
        with mx.autograd.record(train_mode):
            losses = [head(data, label) for label in some]
        mx.autograd.backward(losses)
        return head.weight.grad()

    expected = sum(run([label]).asnumpy().astype("float64") for label in labels)
    head.weight.grad_req = "add"
    for _ in range(2):
        head.collect_params().zero_grad()
        for first in range(0, 4, calls_in_one_pass):
            grad = run(labels[first : first + calls_in_one_pass])
        checks.assert_close(grad.asnumpy(), expected, 8)
        rows = [0, 1, 2, 3, 4, 5, 9, 10, 11, 12] if train_mode else range(40)
        np.testing.assert_array_equal(grad.indices.asnumpy(), rows)
    before = head.weight.data().asnumpy()
    trainer.step(1)
    checks.assert_close(head.weight.data().asnumpy(), before - expected, 8)


def test_a_full_head_adds_to_the_sparse_gradient_of_a_shared_weight():
    sampled = make_head(12, 0.25, in_units=DIM)
    head = ArcFace(12, params=sampled.collect_params())
    head.hybridize()
    data, label = mx.nd.random.normal(shape=(3, DIM)), mx.nd.arange(3)

    def run():
        with mx.autograd.record():
            loss = head(data, label) + head.logits(data).sum(axis=1)
        loss.backward()
        return head.weight.grad().asnumpy()

    once = run()
    head.weight.grad_req = "add"
    run()
    checks.assert_close(run(), 2 * once, RECORD.epsilons)


@mx.util.use_np
@pytest.mark.parametrize("request_", ["write", "add"])
def test_numpy_mode(request_):
    head = make_head(40, 0.1, in_units=DIM)
    head.weight.grad_req = request_
    trainer = mx.gluon.Trainer(head.collect_params(), "adam")
    before = head.weight.data().asnumpy()
    with mx.autograd.record():
        loss = head(mx.np.random.normal(size=(4, DIM)), mx.np.array([1, 5, 7, 9]))
    loss.backward()
    trainer.step(4)
    assert isinstance(loss, mx.np.ndarray)
    changed = (head.weight.data().asnumpy() != before).any(axis=1)
    assert np.flatnonzero(changed).tolist() == [1, 5, 7, 9]


def test_a_shared_weight_with_a_dense_gradient_is_refused():
    head = PartialFC(12, 0.25, params=make_head(12, 1, in_units=DIM).collect_params())
    with pytest.raises(ValueError, match="PartialFC: .* must have a row-sparse gradient"):
        step(head, [0, 1])
