"""What every head with sub-centres or a margin for each sample does, in each mode and type."""

import contextlib

import mxnet as mx
import numpy as np
import pytest

import checks
import head_references as ref
import modes
from head_cases import (
    CASES,
    CLASSES,
    LABEL,
    each_case,
    expected,
    exported,
    make,
    make_data,
    of,
    to_array,
)
from mxop_ext import gluon
from records.margin_softmax_loss import RECORD

both_ways = pytest.mark.parametrize("hybridize", [False, True])


def weight_of(block):
    return next(p for name, p in block.collect_params().items() if name.endswith("weight"))


def step(block, data, *others, label=LABEL, request="write"):
    """Returns the losses and the gradients of their sum."""
    data = to_array(data)
    data.attach_grad(request)
    with mx.autograd.record():
        loss = block(data, to_array(label), *map(to_array, others))
    assert type(loss) is type(data)
    loss.backward()
    return loss.asnumpy(), data.grad.asnumpy(), weight_of(block).grad().asnumpy()


@each_case
@pytest.mark.parametrize(
    "mode", ["imperative", "hybridized", "static", "exported", "numpy", "numpy-hybridized"]
)
def test_loss_and_gradients_in_float64(case, mode, tmp_path):
    data, sample_weight = make_data("float64"), np.linspace(0.2, 1, len(LABEL))
    with contextlib.ExitStack() as stack:
        if "numpy" in mode:
            stack.enter_context(mx.util.np_shape())
            stack.enter_context(mx.util.np_array())
        block = head = make(case, "float64")
        if mode == "exported":
            block = exported(head, tmp_path, data, LABEL, sample_weight)
        elif mode == "static":
            head.hybridize(static_alloc=True, static_shape=True)
        else:
            head.hybridize("hybridized" in mode)
        loss, *grads = step(block, data, sample_weight, request="add")
        expected_loss, *differences = expected(case, data, head, sample_weight)
    checks.assert_close(loss, expected_loss, RECORD.epsilons)
    for grad, difference in zip(grads, differences):
        checks.assert_matches_differences(grad, difference)


@each_case
@both_ways
@pytest.mark.parametrize(
    ("data_type", "weight_type", "sample_type"),
    [("float32",) * 3, ("float16",) * 3, ("float16", "float32", "float32")],
)
def test_narrow_types(case, hybridize, data_type, weight_type, sample_type):
    head, data = make(case, weight_type), make_data(data_type)
    head.hybridize(hybridize)
    sample_weight = np.full(len(LABEL), 0.5, sample_type)
    loss, *grads = step(head, data, sample_weight)
    expected_loss, *differences = expected(case, data, head, 0.5)
    assert loss.dtype == "float32"
    checks.assert_close(loss, expected_loss, RECORD.epsilons)
    for grad, difference, dtype in zip(grads, differences, (data_type, weight_type)):
        assert grad.dtype == dtype
        # In float16, the only errors are a rounding of each of two paths and one of their sum.
        checks.assert_close(grad, difference, 2 if dtype == "float16" else RECORD.epsilons)
    others = [p for p in head.collect_params().values() if p is not head.weight]
    assert all(p.data().dtype == np.float32 for p in others)


@each_case
def test_float16_export(case, tmp_path):
    head, inputs = make(case, "float16"), [make_data("float16"), LABEL, np.float16([0.5])]
    imported = exported(head, tmp_path, *inputs)
    np.testing.assert_array_equal(checks.evaluate(imported, inputs), checks.evaluate(head, inputs))


@each_case
@both_ways
def test_deferred_width_and_predictions(case, hybridize):
    head, data = case.make(return_pred=True), make_data("float32")
    head.initialize(mx.init.Xavier())
    head.hybridize(hybridize)
    _, pred = checks.evaluate(head, [data, LABEL])
    weight = head.weight.data().asnumpy().astype("float64")
    cosines = ref.cosines(data.astype("float64"), weight, len(weight) // CLASSES)
    checks.assert_close(checks.evaluate(head.logits, [data])[0], 64 * cosines, 16)
    np.testing.assert_array_equal(pred[LABEL >= 0], cosines.argmax(axis=1)[LABEL >= 0])


@each_case
@both_ways
@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_an_ignored_row_may_hold_anything(case, hybridize, value):
    data = make_data("float32")
    wanted = step(make(case), data)
    head = make(case, ignore_label=77)
    head.hybridize(hybridize)
    data[LABEL == -1] = value
    got = step(head, data, label=np.where(LABEL == -1, 77, LABEL).astype("float32"))
    for array, other in zip(got, wanted):
        checks.assert_close(array, other, 4)
    assert not got[0][LABEL == -1].any()
    assert not got[1][LABEL == -1].any()


@each_case
def test_zero_row_is_finite_and_nan_row_is_nan(case):
    data = make_data("float32")
    data[0] = 0
    results = step(make(case), data)
    assert all(np.isfinite(array).all() for array in results)
    assert not results[1][0].any()
    data[0] = np.nan
    np.testing.assert_array_equal(np.isnan(step(make(case), data)[0]), np.isnan(data[:, 0]))


@each_case
def test_bad_label_is_reported_and_training_goes_on(case):
    head, data = make(case), make_data("float32")
    head.hybridize()
    with pytest.raises(mx.MXNetError, match=r"label must be an integer in \[0, 4\)"):
        checks.evaluate(head, [data, LABEL + 100])
    assert np.isfinite(step(head, data)[0]).all()


@both_ways
@pytest.mark.parametrize("weight_type", ["float16", "float32"])
def test_float16_logits(hybridize, weight_type):
    head = gluon.ArcFace(2, sub_centers=2, dtype=weight_type)
    head.initialize(mx.init.Constant(mx.nd.array([[6e4, 0], [-1, 0], [0, -1], [0, 1e-6]])))
    classifier = modes.Block(head.logits)
    classifier.head = head
    classifier.hybridize(hybridize)
    [logits] = checks.evaluate(classifier, [np.float16([[300, 400], [0, 0]])])
    assert logits.dtype == "float32"
    checks.assert_close(logits, np.array([[38.4, 51.2], [0, 0]]), 4)


def test_precision_reaches_the_loss():
    head = gluon.ArcFace(CLASSES, precision="bfloat16")
    assert '"precision": "bfloat16"' in head(mx.sym.var("data"), mx.sym.var("label")).tojson()
    assert repr(head).endswith("precision='bfloat16')")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (of(gluon.SubCenterArcFace, sub_centers=0), "sub_centers must be an integer >= 1, got 0"),
        (of(gluon.AdaFace, rate=2), "AdaFace: rate must be a finite number >= 0 and <= 1, got 2"),
        (of(gluon.AdaFace, margin=np.nan), "AdaFace: margin must be a finite number, got nan"),
        (of(gluon.AdaFace, max_length=0), "AdaFace: max_length must be a finite number >= 0.001"),
        (of(gluon.CurricularFace, rate=-1), "CurricularFace: rate must be a finite number >= 0"),
        (of(gluon.MagFace, l_a=110), "MagFace: l_a and u_a must satisfy 0 < l_a < u_a, got 110"),
        (of(gluon.MagFace, u_m=0.1), "MagFace: u_m must be a finite number >= 0.45, got 0.1"),
        (of(gluon.ElasticFace, std=-1), "ElasticFace: std must be a finite number >= 0, got -1"),
        (of(gluon.ElasticFace, form="sin"), "ElasticFace: form must be 'arc' or 'cos', got 'sin'"),
        (of(gluon.ClassMarginFace, 4), r"ClassMarginFace: margins must hold .* got shape \(\)"),
        (of(gluon.ClassMarginFace, [0, np.inf]), "margins must hold .* got inf for class 1"),
        (of(gluon.ClassMarginFace, "abc"), "margins must hold .* got a str"),
        (of(gluon.margins_from_counts, [3, 0]), "counts must be > 0, got 0 for class 1"),
        (of(gluon.margins_from_counts, [3], largest=0), "largest must be a finite number >= 0.05"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@both_ways
def test_bad_inputs(hybridize):
    head, data = make(CASES["mag"]), make_data("float32")
    head.hybridize(hybridize)
    with pytest.raises(
        mx.MXNetError, match=r"MagFace: data must have shape \(batch, 5\), got \(8,\)"
    ):
        checks.evaluate(head, [data[:, 0], LABEL])
    with pytest.raises(
        mx.MXNetError, match=r"label must have shape \(batch,\) = \(8,\), got \(7,\)"
    ):
        checks.evaluate(head, [data, LABEL[1:]])
    with pytest.raises(
        mx.MXNetError, match=r"must be MXNet arrays of one kind, got .* numpy\.ndarray"
    ):
        head(modes.to_nd(data), LABEL)
