"""Which products go to the tensor cores of which GPU, and what that does to the results."""

import controls
import mxnet as mx
import numpy as np
import pytest

import checks
import mxop_ext
from records import am_softmax, l_softmax
from records.margin_softmax_loss import RECORD, SINGLE, narrow, permitted

PASCAL, TURING, AMPERE = "6", "7", "8"
NEEDS = {"float16": TURING, "tf32": AMPERE, "bfloat16": AMPERE}
TF32_EPSILONS = 2**-9 / np.finfo("float32").eps  # Two operands of 11 bits.
each_layer = pytest.mark.parametrize(
    "record", [am_softmax.RECORD, l_softmax.RECORD], ids=lambda record: record.name
)


@pytest.mark.parametrize("generation", [PASCAL, TURING, AMPERE])
@pytest.mark.parametrize("precision", NEEDS)
def test_the_loss_takes_the_cores_that_the_gpu_has(precision, generation, gpu, monkeypatch):
    monkeypatch.setenv("MXOP_EMULATOR_GENERATION", generation)
    case = permitted(precision, 9, 16, 31)
    if precision == "bfloat16":
        case = narrow(SINGLE, 9, 16, 31, precision=precision)
    with controls.counting() as counts:
        inputs = RECORD.inputs(case, "float32")
        checks.check(RECORD, inputs, case.options, gradient_epsilons=case.gradient_epsilons)
    has_cores = generation >= NEEDS[precision]
    assert counts["tensor_core_products"] == counts["products"] * has_cores


@pytest.mark.parametrize("precision", NEEDS)
@pytest.mark.parametrize(
    ("batch", "width", "classes"),
    [(1, 8, 3), (101, 512, 85_741), (509, 512, 200_001), (16, 7, 16)],
)
def test_only_the_width_decides_whether_products_are_aligned(batch, width, classes, precision):
    """The third has more cosines than are kept."""
    shapes = [(batch, width), (classes, width), batch]
    data, weight, label = (mx.nd.zeros(shape, controls.GPUS[0]) for shape in shapes)
    data.attach_grad()
    weight.attach_grad()
    with controls.only_counting() as counts:
        with mx.autograd.record():
            loss = mxop_ext.margin_softmax_loss(data, weight, label, precision=precision)
        loss.backward()
        mxop_ext.top_classes(data, weight, precision=precision)
    assert counts["tensor_core_products"] == counts["products"] >= 4
    assert counts["unaligned_products"] == (counts["products"] if width % 8 else 0)


@pytest.mark.parametrize("precision", ["tf32", "float16"])
def test_a_head_passes_on_its_precision_and_its_check(precision, gpu):
    head = mxop_ext.gluon.ArcFace(10, in_units=8, precision=precision, check=False)
    head.initialize(ctx=gpu)
    head.set_centres(np.random.default_rng(0).standard_normal((10, 8)))
    head.hybridize()
    data, label = mx.nd.array(np.eye(3, 8)), mx.nd.array([0, 10, 2])
    with controls.counting() as counts:
        loss = head(data, label)
        head.topk(data)
    assert (counts["products"], counts["tensor_core_products"], counts["waits"]) == (2, 2, 0)
    assert np.isnan(loss.asnumpy()).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("trains", "return_pred", "rounds"), [(True, False, 1), (True, True, 0), (False, False, 0)]
)
def test_int8_takes_the_cores_only_where_it_may_estimate(trains, return_pred, rounds, gpu):
    options = {"precision": "int8", "gradient_samples": 2, "return_pred": return_pred}
    data, weight, label = mx.nd.eye(3, 8), mx.nd.eye(16, 8), mx.nd.arange(3)
    data.attach_grad()
    with controls.counting() as counts:
        with mx.autograd.record(trains):
            results = mxop_ext.margin_softmax_loss(data, weight, label, **options)
        (results[0] if return_pred else results).backward(train_mode=trains)
    assert counts["tensor_core_products"] == counts["products"] * rounds
    with controls.counting() as counts, mx.autograd.train_mode():
        mxop_ext.top_classes(data, weight, precision="int8")
    assert (counts["products"], counts["tensor_core_products"]) == (1, 0)


@each_layer
@pytest.mark.parametrize(
    ("settings", "rounds"),
    [
        ({}, True),
        ({"MXNET_CUDA_ALLOW_TENSOR_CORE": "1"}, True),
        ({"MXNET_CUDA_ALLOW_TENSOR_CORE": "0"}, False),
        ({"MXNET_CUDA_ALLOW_TENSOR_CORE": "False"}, False),
        ({"NVIDIA_TF32_OVERRIDE": "0"}, False),
        ({"MXOP_EMULATOR_GENERATION": TURING}, False),
    ],
    ids=str,
)
def test_a_layer_permits_tf32_as_fully_connected_does(record, settings, rounds, gpu, monkeypatch):
    monkeypatch.delenv("MXNET_CUDA_ALLOW_TENSOR_CORE", raising=False)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    case = record.examples[0]
    with controls.counting() as counts:
        epsilons = TF32_EPSILONS if rounds else None
        checks.check(record, record.inputs(case, "float32"), case.options, epsilons=epsilons)
        checks.check(record, record.inputs(case, "float64"), case.options)
    assert 2 * counts["tensor_core_products"] == counts["products"] * rounds


def test_tf32_leaves_a_layers_target_exact(gpu, monkeypatch):
    """At an angle of 0.01, a rounded logit could change the angle several times over."""
    monkeypatch.delenv("MXNET_CUDA_ALLOW_TENSOR_CORE", raising=False)
    weight = np.float32([[np.cos(0.7), np.sin(0.7)]])
    inputs = [64 * np.float32([[np.cos(0.71), np.sin(0.71)]]), weight, np.int32([0])]
    [logits] = checks.evaluate(mxop_ext.am_softmax, inputs, num_hidden=1)
    # The angle's error is float32's epsilon over its sine.
    np.testing.assert_allclose(logits, [[64 * np.cos(0.51)]], rtol=2e-5)
