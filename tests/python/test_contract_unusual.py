"""The contract of the internal operators that no record can describe."""

import functools
import json
import re

import mxnet as mx
import numpy as np
import pytest

import checks
import modes
import mxop_ext
from mxop_ext._mxnet.operators import invoke, operator_function

pytestmark = pytest.mark.contract

each_way = pytest.mark.parametrize(
    "flags",
    [{"active": False}, {}, {"static_alloc": True}, {"static_alloc": True, "static_shape": True}],
    ids=str,
)


def follow(state, value, rate=0.25):
    return invoke("_mxop_follow", {"state": state, "value": value}, None, rate=rate, use_value=True)


@pytest.mark.kernel
@each_way
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_follow_moves_in_training_and_towards_finite_values_only(flags, dtype):
    block = modes.Block(follow)
    block.hybridize(**flags)
    state = mx.nd.array([4, 4, 4, 4], dtype=dtype)
    value = mx.nd.array([8, -4, np.nan, np.inf], dtype=dtype)
    value.attach_grad()
    for training, expected in [(False, [4, 4]), (True, [5, 2]), (True, [5.75, 0.5])]:
        with mx.autograd.record(training):
            output = modes.as_list(block(state, value))[0]
        output.backward(train_mode=training)
        np.testing.assert_array_equal([output.asnumpy(), state.asnumpy()], 2 * [[*expected, 4, 4]])
        assert not value.grad.asnumpy().any()


def test_follow_makes_an_auxiliary_state_and_names_bad_calls():
    assert follow(mx.sym.var("state"), mx.sym.var("value")).list_auxiliary_states() == ["state"]
    for arguments, message in [
        ([mx.nd.ones(2), mx.nd.ones(3)], "output must have shape (3,), got (2,)"),
        ([mx.nd.ones(2), mx.nd.ones(2, dtype="float64")], "value must have the type of state"),
        ([mx.nd.ones(2), mx.nd.ones(2), 2], "rate must be a finite number in [0, 1], got 2"),
    ]:
        with pytest.raises(mx.MXNetError, match=re.escape(f"_mxop_follow: {message}")):
            follow(*arguments)


def select(label, seed, **options):
    settings = {"total_classes": 30, "first_class": 10, "num_classes": 8, "count": 4, **options}
    return invoke("_mxop_select_classes", {"label": label, "seed": seed}, None, **settings)


@pytest.mark.parametrize("dtype", ["int32", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("label", [[12, -1, 29, 0, 12], [17, 16, 15, 14, 13, 3]])
def test_select_classes(label, dtype):
    with mx.cpu():
        function = functools.partial(select, sub_centers=2, count=5)
        rows, places = checks.evaluate(function, [np.array(label, dtype), np.int64([7])])
    label = np.array(label)
    here = (label >= 10) & (label < 18)
    rows = rows.reshape(-1, 2)
    np.testing.assert_array_equal(rows, np.unique(rows[:, 0] // 2)[:, None] * 2 + [0, 1])
    assert len(rows) == 5
    np.testing.assert_array_equal(rows[places[here], 0] // 2 + 10, label[here])
    np.testing.assert_array_equal(places[~here], np.where(label[~here] == -1, -1, len(rows)))


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        ([30], {}, "label must be an integer in [0, 30) or ignore_label (-1), got 30 at row 0"),
        ([0], {"count": 9}, "count must be at most num_classes"),
        ([10, 11, 10], {"count": 1}, "count must cover the batch's 2 classes, got 1"),
        ([0], {"first_class": 23}, "count must be at most num_classes, and these must lie within"),
    ],
)
def test_select_classes_names_bad_calls(label, options, message):
    with mx.cpu(), pytest.raises(mx.MXNetError, match=re.escape(f"select_classes: {message}")):
        checks.evaluate(select, [np.int32(label), np.int64([0])], **options)


@pytest.mark.skipif(modes.MXNET_2, reason="only the heads use it, and they need MXNet 1.9")
def test_accumulate_leaves_the_weight_and_adds_to_its_gradient():
    weight, held = mx.nd.arange(8).reshape(4, 2), mx.nd.eye(4, 2).tostype("row_sparse")
    weight.attach_grad(stype="row_sparse")
    with mx.autograd.record():
        same = operator_function("_mxop_accumulate", mx.nd.NDArray)(
            weight, held, out=weight.detach()
        )
        rows = mx.nd.Embedding(mx.nd.array([1, 3]), same, 4, 2, sparse_grad=True)
    rows.backward()
    assert rows.asnumpy().tolist() == [[2, 3], [6, 7]]
    assert weight.grad.indices.asnumpy().tolist() == [0, 1, 3]
    assert weight.grad.data.asnumpy().tolist() == [[1, 0], [1, 2], [1, 1]]


def test_runtime_info_is_json():
    with mx.cpu():
        text = operator_function("_mxop_runtime_info", mx.nd.NDArray)().asnumpy().tobytes()
    assert json.loads(text) == vars(mxop_ext.runtime_info())


@pytest.mark.parametrize("operator", ["_mxop_shard", "_mxop_target_angle", "_mxop_top_classes"])
def test_a_shards_last_class_is_checked_without_overflow(operator):
    symbol = operator_function(operator, mx.sym.Symbol)(first_class=3, num_classes=2**63 - 1)
    with pytest.raises(mx.MXNetError, match=r"must end below 2\^31, got 9223372036854775807 from"):
        symbol.infer_shape_partial()
