import copy

import mxnet as mx
import numpy as np
import pytest

import checks
import modes
import mxop_ext
from records.l_softmax import RECORD

SCHEDULE = {"num_hidden": 4, "margin": 3, "beta": 8.0, "beta_min": 1.5, "scale": 0.5}
INPUTS = RECORD.inputs(RECORD.examples[0])


def assert_step_has(beta, output, data_grad=None):
    options = {"num_hidden": 4, "margin": 3, "beta": beta}
    checks.assert_close(output.asnumpy(), RECORD.reference(*INPUTS, **options)[0], RECORD.epsilons)
    if data_grad is not None:
        expected = RECORD.reference_gradients([np.ones((6, 4))], *INPUTS, **options)[0]
        checks.assert_close(data_grad.asnumpy(), expected, RECORD.epsilons)


def bind(symbol=None, **options):
    if symbol is None:
        symbol = mxop_ext.l_softmax(mx.sym.var("data"), **SCHEDULE, **options)
    arrays = [modes.to_nd(array) for array in INPUTS]
    return symbol.bind(mx.current_context(), arrays, {"data": mx.nd.zeros_like(arrays[0])})


def assert_steps_have(betas, executor):
    for beta in betas:
        [output] = executor.forward(is_train=True)
        executor.backward(mx.nd.ones_like(output))
        assert_step_has(beta, output, executor.grad_dict["data"])


def test_each_executor_has_its_own_schedule_that_only_backward_passes_advance():
    symbol = mxop_ext.l_softmax(mx.sym.var("data"), **SCHEDULE)
    first, second = bind(symbol), bind(symbol)
    assert_steps_have([8, 4], first)
    first.forward(is_train=True)[0].wait_to_read()
    checks.assert_close(first.forward()[0].asnumpy(), INPUTS[0] @ INPUTS[1].T, 8)
    assert_steps_have([8], second)
    assert_steps_have([2, 1.5, 1.5], first)


@pytest.mark.parametrize(
    "flags",
    [{}, {"inline_limit": 0}, {"static_alloc": True}, {"static_alloc": True, "static_shape": True}],
    ids=str,
)
def test_hybridized_block_keeps_its_schedule(flags):
    block = modes.Block(lambda *arrays: mxop_ext.l_softmax(*arrays, **SCHEDULE))
    block.hybridize(**flags)
    data, *others = map(modes.to_nd, INPUTS)
    data.attach_grad()
    for beta in (8, 4, 2, 1.5):
        with mx.autograd.record():
            output = block(data, *others)
        output.backward()
        assert_step_has(beta, output, data.grad)
        block(data, *others).wait_to_read()  # Validation between the steps.


def test_module_keeps_its_schedule_over_a_validation_at_another_batch_size():
    symbol = mxop_ext.l_softmax(mx.sym.var("data"), **SCHEDULE, name="fc")
    module = mx.mod.Module(symbol, label_names=["fc_label"], context=mx.current_context())
    data, weight, label = map(modes.to_nd, INPUTS)
    module.bind([mx.io.DataDesc("data", data.shape, data.dtype)], [("fc_label", label.shape)])
    module.set_params({"fc_weight": weight}, {})
    for beta in (8, 4, 2):
        module.forward(mx.io.DataBatch([data], [label]), is_train=True)
        [output] = module.get_outputs()
        module.backward([mx.nd.ones_like(output)])
        assert_step_has(beta, output)
        module.forward(mx.io.DataBatch([data[:2]], [label[:2]]), is_train=False)


def test_another_bind_has_its_own_schedule_and_leaves_a_reshaped_executor_its_own():
    symbol = mxop_ext.l_softmax(mx.sym.var("data"), **SCHEDULE)
    executor = bind(symbol)
    assert_steps_have([8], executor)
    validation = symbol.simple_bind(mx.current_context(), "null", data=(2, INPUTS[0].shape[1]))
    validation.forward(is_train=True)[0].wait_to_read()
    # To the same shapes, as for the device whose slice of a short batch is whole.
    executor = executor.reshape(data=INPUTS[0].shape)
    assert_steps_have([4], executor)
    assert_steps_have([8], bind(symbol))
    assert_steps_have([2], executor)


def test_global_step_starts_the_schedule_later(monkeypatch):
    monkeypatch.setenv("GLOBAL_STEP", "1")
    assert_steps_have([4, 2, 1.5], bind())
    monkeypatch.setenv("GLOBAL_STEP", "1000000")
    assert_steps_have([1.5], bind())


def test_beta_from_the_environment_wins_at_each_forward_pass(monkeypatch):
    monkeypatch.setenv("GLOBAL_STEP", "2")
    monkeypatch.setenv("BETA", "100")
    executor = bind()
    assert_steps_have([100, 100], executor)
    monkeypatch.setenv("BETA", "0.25")
    assert_steps_have([0.25], executor)


@pytest.mark.parametrize(
    ("name", "rule"), [("BETA", "a finite number"), ("GLOBAL_STEP", "an integer")]
)
def test_bad_environment_is_named(monkeypatch, name, rule):
    monkeypatch.setenv(name, "soon")
    with pytest.raises(mx.MXNetError, match=f"variable {name} must be {rule} >= 0, got soon"):
        bind()


def test_verbose_logs_beta(capfd):
    assert_steps_have([8, 4, 2], bind(verbose=2))
    log = capfd.readouterr().err
    assert (log.count("current beta"), log.count("x_grad norm")) == (1, 1)
    assert "[2]current beta:4" in log


@pytest.mark.kernel
def test_zero_rows_get_no_margin():
    inputs = [np.float32([[0, 0], [3, 4]]), np.float32([[1, 2], [0, 0]]), np.int32([0, 1])]
    [output], grads = modes.imperative(
        lambda *arrays: mxop_ext.l_softmax(*arrays, num_hidden=2),
        inputs,
        ["write", "write", "null"],
        [np.ones((2, 2), "float32")],
    )
    np.testing.assert_array_equal(output, [[0, 0], [11, 0]])
    np.testing.assert_array_equal(grads[:2], [[[1, 2], [1, 2]], [[3, 4], [3, 4]]])


def test_forward_passes_do_not_overtake_the_backward_passes():
    """Nothing waits, and with "add" no array makes a forward pass wait for a backward pass."""
    block = modes.Block(lambda *arrays: mxop_ext.l_softmax(*arrays, **{**SCHEDULE, "beta_min": 0}))
    block.hybridize(inline_limit=0)
    data, *others = map(modes.to_nd, INPUTS)
    data.attach_grad("add")
    # Holds every backward pass back while the forward passes are queued.
    slow = mx.nd.dot(*[mx.nd.ones((400, 400), dtype="float64")] * 2)[:6, :4] / 400
    outputs = []
    for _ in range(20):
        with mx.autograd.record():
            outputs.append(block(data, *others))
        outputs[-1].backward(slow)
    for step, output in enumerate(outputs):
        assert_step_has(8 * 0.5**step, output)


def test_mirroring_changes_nothing(monkeypatch):
    monkeypatch.setenv("MXNET_BACKWARD_DO_MIRROR", "1")
    executor = bind()
    assert_steps_have([8, 4], executor)
    executor = executor.reshape(data=INPUTS[0].shape)
    assert_steps_have([2], executor)
    executor.backward(mx.nd.ones_like(executor.outputs[0]))  # Again, of the same forward pass.
    assert_step_has(2, executor.outputs[0], executor.grad_dict["data"])


def test_each_reshaped_executor_goes_on_with_its_own_schedule():
    symbol = mxop_ext.l_softmax(mx.sym.var("data"), **SCHEDULE, name="not_a_mirror")
    first, second = bind(symbol), bind(copy.deepcopy(symbol))
    assert_steps_have([8, 4], first)
    assert_steps_have([8], second)
    first, second = (executor.reshape(data=INPUTS[0].shape) for executor in (first, second))
    assert_steps_have([2], first.reshape(data=INPUTS[0].shape))
    assert_steps_have([4], second)


@pytest.mark.parametrize(("verbose", "lines"), [(True, 2), (False, 0)])
def test_verbose_may_be_a_flag(verbose, lines, capfd):
    assert_steps_have([8, 4], bind(verbose=verbose))
    assert capfd.readouterr().err.count("current beta") == lines
