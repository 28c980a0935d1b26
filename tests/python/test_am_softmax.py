import mxnet as mx
import numpy as np
import pytest

import checks
import modes
import mxop_ext
from records.am_softmax import RECORD


def logit_and_slope(z, dtype="float32"):
    inputs = [np.array([[z]], dtype), np.ones((1, 1), dtype), np.zeros(1, dtype)]
    outputs, grads = modes.imperative(
        lambda *arrays: mxop_ext.am_softmax(*arrays, num_hidden=1),
        inputs,
        ["write", "null", "null"],
        [np.ones((1, 1), dtype)],
    )
    return outputs[0].item(), grads[0].item()


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("z", "logit", "slope"),
    [
        (38.4, 9.15258, 1.237152),
        (-10, -10, 1),
        (0, -30.68323, 0.877583),
        (64, 56.1653, 0.877583),
        (np.nextafter(np.float32(64), 65), 56.1653, 0.877583),
    ],
)
def test_known_values(z, logit, slope):
    assert logit_and_slope(z) == pytest.approx((logit, slope), rel=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_slope_is_finite_just_below_s(dtype):
    assert np.isfinite(logit_and_slope(np.nextafter(64, 0, dtype=dtype), dtype)).all()


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ["int32", "int64", "float16", "float32", "float64"])
def test_label_types(dtype):
    example = RECORD.examples[0]
    data, weight, label = RECORD.inputs(example, "float32")
    checks.check(RECORD, [data, weight, label.astype(dtype)], example.options)


@pytest.mark.kernel
def test_outside_training_it_is_a_plain_layer_and_reads_no_label():
    data, weight, _ = map(modes.to_nd, RECORD.inputs(RECORD.examples[0]))
    data.attach_grad()
    with mx.autograd.record(train_mode=False):
        logits = mxop_ext.am_softmax(data, weight, mx.nd.full(6, 1e9), num_hidden=4)
    logits.backward()  # In training mode, by default: the forward pass decides.
    checks.assert_close(logits.asnumpy(), data.asnumpy() @ weight.asnumpy().T, 8)
    checks.assert_close(data.grad.asnumpy(), np.ones((6, 4)) @ weight.asnumpy(), 8)


def test_symbol_makes_its_weight_and_hides_its_state():
    symbol = mxop_ext.am_softmax(mx.sym.var("data"), num_hidden=7, name="fc7")
    assert symbol.list_arguments() == ["data", "fc7_weight", "fc7_label"]
    assert symbol.list_outputs() == ["fc7_output"]
    assert symbol.infer_shape(data=(2, 3))[:2] == ([(2, 3), (7, 3), (2,)], [(2, 7)])
    assert symbol.infer_type(data="float64")[0] == [np.float64] * 3


def test_num_hidden_is_required():
    with pytest.raises(mx.MXNetError, match="AmSoftmax: num_hidden must be given"):
        mx.sym.AmSoftmax(mx.sym.var("data"))


def test_output_may_not_overwrite_an_input():
    data = mx.nd.ones((2, 2))
    mx.nd.AmSoftmax(data, mx.nd.ones((2, 2)), mx.nd.zeros(2), num_hidden=2, out=data)
    with pytest.raises(mx.MXNetError, match="output must have memory of its own, got that of data"):
        data.wait_to_read()
    np.testing.assert_array_equal(data.asnumpy(), 1)


def test_output_past_mxnets_limit_is_refused():
    symbol = mxop_ext.am_softmax(mx.sym.var("data"), num_hidden=2**20)
    with pytest.raises(mx.MXNetError, match="output must have fewer than 2147483647 elements"):
        symbol.infer_shape(data=(2**12, 2))


@pytest.mark.kernel
def test_verbose_logs_the_gradient_norms(capfd):
    inputs = RECORD.inputs(RECORD.examples[0])
    _, grads = modes.hybridized(
        lambda *arrays: mxop_ext.am_softmax(*arrays, num_hidden=4, verbose=modes.STEPS, eps=9.0),
        inputs,
        ["write", "write", "null"],
        [np.ones((6, 4))],
    )
    lines = [line for line in capfd.readouterr().err.splitlines() if "_grad norm:" in line]
    logged = [float(line.rpartition(":")[2]) for line in lines]
    assert logged == pytest.approx([np.sqrt(np.sum(grad**2) + 9) for grad in grads[:2]])
