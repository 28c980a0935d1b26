import mxnet as mx
import numpy as np
import pytest

import checks
import modes
import mxop_ext
from mxop_ext import gluon
from records.margin_softmax_loss import RECORD, reference

HEADS = {
    gluon.MarginSoftmaxLoss: {},
    gluon.ArcFace: {"m2": 0.5},
    gluon.CosFace: {"m3": 0.35},
    gluon.SphereFace: {"m1": 1.35},
    gluon.AmSoftmax: {"m2": 0.5, "fallback": "easy"},
}
each_head = pytest.mark.parametrize("kind", HEADS)
both_ways = pytest.mark.parametrize("hybridize", [False, True])
DATA, _, LABEL = RECORD.inputs(RECORD.examples[0], "float32")
CLASSES = 4


def make(kind, hybridize=False, **options):
    head = kind(CLASSES, **options)
    head.initialize()
    head.hybridize(hybridize)
    return head


def expected_loss(head):
    inputs = checks.widen([DATA, head.weight.data().asnumpy(), LABEL])
    return reference(*inputs, **HEADS[type(head)])[0]


@each_head
@both_ways
def test_defaults_and_deferred_width(kind, hybridize):
    head = make(kind, hybridize)
    [loss] = checks.evaluate(head, [DATA, LABEL])
    assert head.weight.shape == (CLASSES, DATA.shape[1])
    checks.assert_close(loss, expected_loss(head), RECORD.epsilons)


@both_ways
@pytest.mark.parametrize("shape", [(7,), (7, 1), (1,)])
def test_sample_weight(hybridize, shape):
    head = make(gluon.ArcFace, hybridize, return_pred=True)
    weights = np.random.default_rng(0).uniform(size=shape).astype("float32")
    loss, pred = checks.evaluate(head, [DATA, LABEL, weights])
    checks.assert_close(loss, expected_loss(head) * weights.ravel(), RECORD.epsilons)
    np.testing.assert_array_equal(pred, checks.evaluate(head.logits, [DATA])[0].argmax(axis=1))


@both_ways
@mx.util.use_np
def test_numpy_arrays(hybridize):
    head = make(gluon.CosFace, hybridize)
    data, label = mx.np.array(DATA), mx.np.array(LABEL)
    loss = head(data, label, 2 * mx.np.ones((7, 1)))
    assert type(loss) is type(head.logits(data)) is mx.np.ndarray
    checks.assert_close(loss.asnumpy(), 2 * expected_loss(head), RECORD.epsilons)


@both_ways
def test_cast_to_float64(hybridize):
    head = make(gluon.ArcFace, hybridize)
    head.cast("float64")
    [loss] = checks.evaluate(head, [DATA.astype("float64"), LABEL])
    checks.assert_close(loss, expected_loss(head), RECORD.epsilons)


@each_head
def test_training_separates_the_classes(kind):
    label = mx.nd.arange(32) % CLASSES
    data = mx.nd.one_hot(label, 8) + 0.05 * mx.nd.random.normal(shape=(32, 8))
    head = make(kind, hybridize=True)
    trainer = mx.gluon.Trainer(head.collect_params(), "adam", {"learning_rate": 0.02})
    for _ in range(150):
        with mx.autograd.record():
            loss = head(data, label)
        loss.backward()
        trainer.step(32)
    assert loss.mean().asscalar() < 0.1
    np.testing.assert_array_equal(head.logits(data).argmax(axis=1).asnumpy(), label.asnumpy())


@each_head
def test_export_and_saved_parameters(kind, tmp_path):
    head = make(kind, hybridize=True)
    [loss] = checks.evaluate(head, [DATA, LABEL])
    head.export(f"{tmp_path}/head")
    imported = mx.gluon.SymbolBlock.imports(
        f"{tmp_path}/head-symbol.json", ["data0", "data1"], f"{tmp_path}/head-0000.params"
    )
    head.save_parameters(f"{tmp_path}/saved")
    loaded = kind(CLASSES)
    loaded.load_parameters(f"{tmp_path}/saved")
    for block in (imported, loaded):
        np.testing.assert_array_equal(checks.evaluate(block, [DATA, LABEL])[0], loss)


def test_logits_have_no_margin_and_need_no_plugin():
    head = make(gluon.ArcFace, scale=30.0)
    [logits] = checks.evaluate(head.logits, [1e-6 * DATA])
    u, v = (
        m / np.linalg.norm(m, axis=1, keepdims=True) for m in (DATA, head.weight.data().asnumpy())
    )
    checks.assert_close(logits, 30 * u @ v.T, 16)

    classifier = modes.Block(head.logits)
    classifier.head = head
    classifier.hybridize()
    checks.assert_close(checks.evaluate(classifier, [DATA])[0], logits, 16)
    assert "mxop" not in head.logits(mx.sym.var("data")).tojson()


def test_hybridized_logits_infer_a_deferred_width():
    head = make(gluon.ArcFace)
    classifier = modes.Block(head.logits)
    classifier.head = head
    classifier.hybridize()
    assert checks.evaluate(classifier, [DATA])[0].shape == (len(DATA), CLASSES)


def test_logits_of_extreme_and_zero_rows():
    head = gluon.ArcFace(3, in_units=2)
    head.initialize(mx.init.Constant(mx.nd.array([[1e20, 0], [0, 1e-20], [0, 0]])))
    data = np.float32([[0.6, 0.8]]) * np.float32([[1e20], [1e-20], [0]])
    [logits], [grad] = modes.imperative(
        head.logits, [data], ["write"], [np.ones((3, 3), "float32")]
    )
    np.testing.assert_allclose(logits, [[38.4, 51.2, 0], [38.4, 51.2, 0], [0, 0, 0]], rtol=1e-6)
    np.testing.assert_array_equal([grad[2], head.weight.grad().asnumpy()[2]], 0)


def test_bad_arguments_are_named_and_leave_the_head_usable():
    with pytest.raises(ValueError, match="ArcFace: num_classes must be an integer >= 1, got None"):
        gluon.ArcFace(None)
    with pytest.raises(ValueError, match="in_units must be an integer >= 0, got -3"):
        gluon.ArcFace(5, in_units=-3)
    head = make(gluon.ArcFace)
    with pytest.raises(
        mx.MXNetError, match=r"data must have shape \(batch, dim\), got \(7, 5, 1, 1\)"
    ):
        checks.evaluate(head.logits, [DATA[..., None, None]])
    for weights in (np.ones((1, 7), "float32"), np.ones(7, "float64")):
        with pytest.raises(mx.MXNetError, match=r"must be float16 or float32 of shape \(7,\) or"):
            checks.evaluate(head, [DATA, LABEL, weights])
    checks.assert_close(
        checks.evaluate(head, [DATA, LABEL])[0], expected_loss(head), RECORD.epsilons
    )


def test_am_softmax_head_equals_insightfaces_graph():
    head = make(gluon.AmSoftmax, margin=0.4, s=16.0)
    [loss] = checks.evaluate(head, [DATA, LABEL])

    def graph(data, label):
        data, weight = 16 * mx.nd.L2Normalization(data), mx.nd.L2Normalization(head.weight.data())
        logits = mxop_ext.am_softmax(data, weight, label, num_hidden=CLASSES, margin=0.4, s=16.0)
        return mx.gluon.loss.SoftmaxCrossEntropyLoss()(logits, label)

    checks.assert_close(loss, checks.evaluate(graph, [DATA, LABEL])[0], RECORD.epsilons)


def test_bad_option_is_refused_at_construction():
    with pytest.raises(mx.MXNetError, match=r"scale must be a finite number in \(0, .*, got 0"):
        gluon.ArcFace(10, scale=0)


@pytest.mark.parametrize("static", [False, True])
def test_bad_label_leaves_the_weight_alone_and_training_goes_on(static):
    head = make(gluon.ArcFace, in_units=5)
    head.hybridize(static_alloc=static, static_shape=static)
    trainer = mx.gluon.Trainer(head.collect_params(), "sgd")

    def step(label):
        with mx.autograd.record():
            loss = head(modes.to_nd(DATA), modes.to_nd(label))
        loss.backward()
        trainer.step(7)
        mx.nd.waitall()
        return head.weight.data().asnumpy()

    before = step(LABEL)
    with pytest.raises(mx.MXNetError, match="label must be an integer"):
        step(LABEL + 100)
    np.testing.assert_array_equal(head.weight.data().asnumpy(), before)
    assert np.abs(step(LABEL) - before).max() > 0


@both_ways
def test_mean_of_numpy_arrays_outside_numpy_mode(hybridize):
    head = make(gluon.ArcFace, hybridize, reduction="mean")
    loss = head(mx.np.array(DATA), mx.np.array(LABEL))
    checks.assert_close(loss.asnumpy(), expected_loss(head).mean(keepdims=True), RECORD.epsilons)
