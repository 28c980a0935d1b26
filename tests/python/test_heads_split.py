"""Every margin with sampling and on several devices, and the training of such heads."""

import copy
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet.contrib import amp

import checks
import head_references as ref
import modes
from head_cases import (
    CASES,
    CLASSES,
    DIM,
    LABEL,
    each_case,
    expected,
    make,
    make_data,
    whole,
)
from modes import to_nd
from mxop_ext import gluon, load_checkpoint, save_checkpoint
from records.margin_softmax_loss import RECORD

TWO = [mx.cpu(0), mx.cpu(1)]
CUTS = [slice(0, 3), slice(3, None)]
LAYOUTS = {
    # This rate rounds up to all classes, which leaves the references as they are.
    "sampled": {"sample_rate": 0.99},
    "devices": {"devices": TWO},
    "sampled-devices": {"devices": [mx.cpu(1), mx.cpu(2), mx.cpu(1)], "sample_rate": 0.99},
}


def in_parts(array, devices=TWO):
    return [to_nd(array[cut]).as_in_context(device) for cut, device in zip(CUTS, devices)]


def joined(arrays):
    return np.concatenate([np.atleast_1d(array.asnumpy()) for array in modes.as_list(arrays)])


def step(head, data, *others, label=LABEL, times=1):
    """Returns the losses and the gradients of their sum. Several steps add their gradients."""
    convert = in_parts if hasattr(head, "shard0_weight") else to_nd
    parts = convert(data)
    for part in modes.as_list(parts):
        part.attach_grad("add")
    for _ in range(times):
        with mx.autograd.record():
            losses = head(parts, *map(convert, (label, *others)))
        mx.autograd.backward(losses)
    assert [loss.ctx for loss in modes.as_list(losses)] == [p.ctx for p in modes.as_list(parts)]
    grads = [part.grad for part in modes.as_list(parts)]
    return joined(losses), joined(grads), whole(head, lambda weight: weight.grad())


@each_case
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_loss_and_gradients(case, layout):
    head, data = make(case, "float64", **layout), make_data("float64")
    head.hybridize()
    sample_weight = np.linspace(0.2, 1, len(LABEL))
    loss, *grads = step(head, data, sample_weight)
    expected_loss, *differences = expected(case, data, head, sample_weight)
    checks.assert_close(loss, expected_loss, RECORD.epsilons)
    for grad, difference in zip(grads, differences):
        checks.assert_matches_differences(grad, difference)
    sparse = "sample_rate" in layout
    assert all((weight.grad().stype == "row_sparse") == sparse for weight in head.weights)


@pytest.mark.parametrize("layout", [{}, *LAYOUTS.values()], ids=["full", *LAYOUTS])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("hybridize", [False, True])
def test_reductions_and_added_gradients(layout, reduction, hybridize):
    case, data, weights = CASES["mag-mixed"], make_data("float32"), np.float32(np.arange(8) / 8)
    head = make(case, reduction=reduction, **layout)
    head.hybridize(hybridize)
    head.collect_params().setattr("grad_req", "add")
    loss, *grads = step(head, data, weights, times=2)
    share = 1 / np.sum(LABEL >= 0) if reduction == "mean" else 1
    expected_loss, *differences = expected(case, data, head, share * weights)
    assert loss.shape == (2 if "devices" in layout else 1,)
    checks.assert_close(loss.sum(), expected_loss.sum(), RECORD.epsilons)
    for grad, difference in zip(grads, differences):
        checks.assert_close(grad, 2 * difference, RECORD.epsilons)
    assert not step(head, data, weights, label=np.full_like(LABEL, -1))[0].any()


@pytest.mark.parametrize("name", ["ada", "curricular", "mag", "class-arc"])
@pytest.mark.parametrize("devices", [None, TWO])
def test_a_true_sample_equals_the_head_over_the_sampled_classes(name, devices):
    classes, margins, data = 60, np.linspace(0, 0.6, 60), make_data("float64")
    label = np.where(LABEL < 0, -1, 13 * LABEL)

    def make_head(used, **options):
        first = margins[used] if name == "class-arc" else len(used)
        head = CASES[name].make.func(
            first, dtype="float64", label_smoothing=0.1, return_pred=False, **options
        )
        head.initialize()
        head.set_centres(np.random.default_rng(0).standard_normal((classes, DIM))[used])
        return head

    loss, data_grad, grad = step(
        make_head(np.arange(classes), sample_rate=0.2, devices=devices), data, label=label
    )
    used = np.flatnonzero(grad.any(axis=1))
    assert len(used) == 12
    places = np.where(label < 0, -1, np.searchsorted(used, label))
    for got, wanted in zip(
        (loss, data_grad, grad[used]), step(make_head(used), data, label=places)
    ):
        checks.assert_close(got, wanted, RECORD.epsilons)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("label_type", ["int64", "float32"])
def test_predictions_topk_and_logits(layout, label_type):
    head = make(CASES["curricular-mixed"], return_pred=True, **layout)
    data, convert = make_data("float32"), in_parts if "devices" in layout else to_nd
    cosines = ref.cosines(*checks.widen([data, whole(head)]), sub_centers=2)
    checks.assert_close(joined(head.logits(convert(data))), 64 * cosines, 16)
    data[0, 0] = np.nan
    with mx.autograd.train_mode():
        pred = joined(head(convert(data), convert(LABEL.astype(label_type)))[1])
    none = -1 if label_type == "int64" else np.nan
    np.testing.assert_array_equal(pred, np.array([none, *cosines.argmax(axis=1)[1:]], label_type))
    assert pred.dtype == label_type
    best, classes = map(joined, head.topk(convert(data), 3))
    np.testing.assert_array_equal(classes, [[-1] * 3, *np.argsort(-cosines)[1:, :3]])
    checks.assert_close(best[1:], -np.sort(-cosines)[1:, :3], 16)
    assert np.isnan(best[0]).all()


@pytest.mark.parametrize(("data_type", "weight_type"), [("float16",) * 2, ("float16", "float32")])
def test_narrow_types_on_devices(data_type, weight_type):
    case, data = CASES["curricular"], make_data(data_type)
    head = make(case, weight_type, devices=TWO)
    loss, *grads = step(head, data)
    expected_loss, *differences = expected(case, data, head)
    checks.assert_close(loss, expected_loss, RECORD.epsilons)
    for grad, difference in zip(grads, differences):
        checks.assert_close(grad, difference, RECORD.epsilons)


@mx.util.use_np
def test_numpy_arrays_and_an_empty_part():
    case, data = CASES["mag"], make_data("float32")
    head = make(case, devices=TWO, reduction="mean", return_pred=True)
    parts = [mx.np.array(rows, ctx=device) for rows, device in zip((data[:0], data), TWO)]
    labels = [mx.np.array(rows, ctx=device) for rows, device in zip((LABEL[:0], LABEL), TWO)]
    for part in parts:
        part.attach_grad()
    with mx.autograd.record():
        losses, preds = head(parts, labels)
    mx.autograd.backward(losses)
    assert all(isinstance(array, mx.np.ndarray) for array in losses + preds)
    assert [array.shape for array in losses + preds] == [(), (), (0,), (8,)]
    expected_loss, grad, _ = expected(case, data, head, 1 / 7)
    checks.assert_close(joined(losses), np.array([0, expected_loss.sum()]), RECORD.epsilons)
    checks.assert_close(parts[1].grad.asnumpy(), grad, RECORD.epsilons)


def test_only_the_labels_of_devices_go_through_numpy():
    head = make(CASES["curricular"], devices=TWO, sample_rate=0.5, return_pred=True)
    data, label = in_parts(make_data("float32")), in_parts(LABEL)
    with mock.patch.object(mx.nd.NDArray, "asnumpy", return_value=LABEL) as read:
        with mx.autograd.record():
            losses, _ = head(data, label)
        mx.autograd.backward(losses)
        head.topk(data, 2)
    assert read.call_count == 1
    assert np.isfinite(joined(losses)).all()


class Model(mx.gluon.Block):
    def __init__(self, devices, **options):
        super().__init__()
        self.backbone = mx.gluon.nn.Dense(DIM, in_units=DIM, dtype="float64")
        self.head = gluon.AdaFace(CLASSES, devices=devices, scale=8.0, dtype="float64", **options)
        self.initialize(mx.init.Constant(0.5), ctx=devices or mx.cpu())
        self.backbone.weight.set_data(to_nd(np.eye(DIM)))
        self.backbone.hybridize()
        self.head.set_centres(np.random.default_rng(0).standard_normal((CLASSES, DIM)))
        self.split = devices is not None

    def train(self, trainer, steps):
        for _ in range(steps):
            with mx.autograd.record():
                if self.split:
                    embeddings = [self.backbone(x) for x in in_parts(make_data("float64"))]
                    losses = self.head(embeddings, in_parts(LABEL))
                else:
                    losses = self.head(self.backbone(to_nd(make_data("float64"))), to_nd(LABEL))
            mx.autograd.backward(losses)
            trainer.step(len(LABEL))
        return [
            *(copy.asnumpy() for copy in self.backbone.weight.list_data()[-1:]),
            whole(self.head),
        ]


@pytest.mark.parametrize("rate", [1, 0.99])
@pytest.mark.parametrize(
    ("name", "settings"), [("sgd", {"momentum": 0.9, "wd": 0.1}), ("adam", {})]
)
def test_one_trainer_steps_a_copied_backbone_and_the_shards(name, settings, rate, tmp_path):
    def start(devices, kind):
        model = Model(devices, sample_rate=rate)
        schedule = mx.lr_scheduler.FactorScheduler(1, 0.5)
        return model, kind(model.collect_params(), name, {**settings, "lr_scheduler": schedule})

    with mx.cpu():
        single, trainer = start(None, mx.gluon.Trainer)
        wanted = single.train(trainer, 4)
    model, trainer = start(TWO, gluon.Trainer)
    assert [weight.list_ctx() for weight in model.head.weights] == [TWO[:1], TWO[1:]]
    model.train(trainer, 2)
    model.save_parameters(f"{tmp_path}/model")
    trainer.save_states(f"{tmp_path}/states")
    model, trainer = start(TWO, gluon.Trainer)
    model.load_parameters(f"{tmp_path}/model", ctx=TWO)
    trainer.load_states(f"{tmp_path}/states")
    for got, value in zip(model.train(trainer, 2), wanted):
        checks.assert_close(got, value, RECORD.epsilons)


def test_checkpoints_load_on_any_devices(tmp_path):
    def start(devices):
        head = make(CASES["sub-center"], devices=devices, scale=4.0)
        return head, gluon.Trainer(head.collect_params(), "adam")

    def go_on(head, trainer):
        step(head, make_data("float32"))
        trainer.step(8)
        return whole(head)

    head, trainer = start(TWO)
    go_on(head, trainer)
    save_checkpoint(tmp_path, head, trainer)
    wanted = go_on(head, trainer)
    for devices in (None, [mx.cpu(2), mx.cpu(1), mx.cpu(2)]):
        head, trainer = start(devices)
        load_checkpoint(tmp_path, head, trainer)
        checks.assert_close(go_on(head, trainer), wanted, 16)


@pytest.mark.filterwarnings("ignore:Trainer")
@pytest.mark.parametrize("rate", [1, 0.5])
def test_an_overflow_on_any_device_skips_the_whole_step(rate):
    head = make(CASES["filtered"], devices=TWO, sample_rate=rate)
    trainer = gluon.Trainer(head.collect_params(), "sgd")
    trainer._amp_loss_scaler = amp.loss_scaler.LossScaler()
    before = whole(head)
    for overflows in (True, False):
        step(head, make_data("float32"))
        if overflows:
            grad = head.weights[1].grad()
            (grad * np.inf).copyto(grad)
        trainer.step(8)
        assert np.array_equal(whole(head), before) == overflows


def test_trainers_name_what_they_cannot_do():
    head = make(CASES["ada"], devices=TWO)
    with pytest.raises(ValueError, match=r"use mxop_ext\.gluon\.Trainer"):
        mx.gluon.Trainer(head.collect_params(), "sgd")
    with pytest.raises(ValueError, match="kvstore must name a store within one process"):
        gluon.Trainer(head.collect_params(), "sgd", kvstore="dist_sync")
    trainer = gluon.Trainer(head.collect_params(), "sgd")
    with pytest.raises(UserWarning, match="has not been updated by backward since last"):
        trainer.step(1)
    trainer.step(1, ignore_stale_grad=True)


def test_a_device_named_twice_lifts_the_limit_on_the_weights():
    with pytest.raises(ValueError, match="at most 4194303 classes.*name a device twice"):
        gluon.ArcFace(5_000_000, in_units=512)
    head = gluon.ArcFace(5_000_000, in_units=512, devices=[mx.cpu()] * 2)
    assert [weight.shape for weight in head.weights] == [(2_500_000, 512)] * 2


def test_many_shards_and_a_deferred_width():
    data, label = make_data("float32"), np.int32(np.arange(8) * 2)
    head = gluon.CosFace(19, devices=[mx.cpu(index % 3) for index in range(9)])
    head.initialize()
    got = step(head, data, label=label)
    single = gluon.CosFace(19)
    single.initialize()
    single.set_centres(whole(head))
    for array, wanted in zip(step(single, data, label=label), got):
        checks.assert_close(array, wanted, RECORD.epsilons)


def test_a_deep_copy_has_centres_and_graphs_of_its_own():
    head, data = make(CASES["mag"], devices=[mx.cpu()] * 2, sample_rate=0.99), make_data("float32")
    [wanted] = checks.evaluate(head, [data, LABEL])
    other = copy.deepcopy(head)
    head.set_centres(np.ones((CLASSES, DIM)))
    del head
    np.testing.assert_array_equal(checks.evaluate(other, [data, LABEL])[0], wanted)


def test_bad_calls_are_named_and_survived():
    head, data, label = (
        make(CASES["ada"], devices=TWO),
        in_parts(make_data("float32")),
        in_parts(LABEL),
    )
    for arguments, kind, message in [
        (
            [data, label[:1]],
            mx.MXNetError,
            r"label must be a list with an array for each part .*got 1",
        ),
        ([data, label[0]], mx.MXNetError, "label must be a list .* got a NDArray"),
        ([[], []], mx.MXNetError, r"data must be a list .*\(at least one\), got 0"),
        (
            [data, label[::-1]],
            mx.MXNetError,
            r"label must have shape \(batch,\) = \(3,\), got \(5,\)",
        ),
        ([[data[0], data[1].astype("float64")], label], mx.MXNetError, "data must have one type"),
        ([[data[0], LABEL], label], mx.MXNetError, "data must be a dense NDArray .* numpy.ndarray"),
        ([data, label, data], mx.MXNetError, "sample_weight must be"),
        ([mx.sym.var("x"), mx.sym.var("y")], TypeError, "takes arrays and no symbols"),
    ]:
        with pytest.raises(kind, match=f"AdaFace: .*{message}"):
            head(*arguments)
    with pytest.raises(mx.MXNetError, match=r"^AdaFace: label must be an integer in .* row 1"):
        step(head, make_data("float32"), label=LABEL + 1)
    assert np.isfinite(step(head, make_data("float32"))[0]).all()
    for options, kind, message in [
        ({"devices": mx.cpu()}, TypeError, "devices must be a list of contexts"),
        ({"devices": TWO * 3}, ValueError, "num_classes must be an integer >= 6, got 4"),
        ({"devices": TWO, "shard_sizes": [4]}, ValueError, "2 integers >= 1, one for each device"),
    ]:
        with pytest.raises(kind, match=message):
            gluon.ArcFace(4, **options)


def test_backward_may_be_called_on_each_loss_in_turn():
    head, data = make(CASES["mag"], devices=TWO), make_data("float32")
    _, data_grad, weight_grad = step(head, data)
    parts = in_parts(data)
    for part in parts:
        part.attach_grad()

    def call():
        with mx.autograd.record():
            return head(parts, in_parts(LABEL))

    for loss in call():
        loss.backward(2 * mx.nd.ones_like(loss))
    checks.assert_close(joined([part.grad for part in parts]), 2 * data_grad, 4)
    checks.assert_close(whole(head, lambda weight: weight.grad()), 2 * weight_grad, 4)
    call()[0].backward()
    with pytest.raises(RuntimeError, match=r"backward\(\) was called on 1 of the last call's 2"):
        call()
    mx.autograd.backward(call())


def test_a_subclass_learns_its_margin_on_devices():
    class Learned(gluon.Margin):
        def terms(self, batch):
            return gluon.Terms(m3=batch.F.broadcast_mul(batch.counted, batch.parameters["m"]))

    def train(devices):
        head = gluon.MarginSoftmaxLoss(CLASSES, margin=Learned(), devices=devices)
        head.m = head.params.get("m", shape=(1,), init="ones")
        head.initialize(ctx=devices)
        head.set_centres(np.eye(CLASSES, DIM))
        step(head, make_data("float32"))
        gluon.Trainer(head.collect_params(), "sgd").step(8)
        return joined(head.m.list_data())

    checks.assert_close(train(TWO[::-1]), train(None), 4)
    assert train(None) < 1
