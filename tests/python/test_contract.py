"""What every operator does. Each test runs for each record."""

import functools
import itertools
import re

import mxnet as mx
import numpy as np
import pytest

import checks
import modes
import mxop_ext
import registry
from contract_cases import WITHOUT_RECORD, each, each_dtype, each_record, first_example
from mxop_ext._mxnet.operators import operator_function
from records import RECORDS

pytestmark = pytest.mark.contract

# A mode changes no kernel. The emulator's run is also the bridge's under ASan, for which it takes
# the two modes that plan their memory ahead.
each_mode = pytest.mark.parametrize(
    "mode",
    [
        mode if mode in ("static_shape", "executor") else pytest.param(mode, marks=pytest.mark.once)
        for mode in modes.MODES
    ],
)


def combinations(requests, count):
    """Every pair of requests, for each two inputs in turn, and then for the last two alone."""
    pairs = [p for p in itertools.product(requests, repeat=min(count, 2)) if set(p) != {"null"}]
    alone = [("null",) * (count - 2) + pair for pair in pairs if count > 2]
    return [(pair * count)[:count] for pair in pairs] + alone


def test_every_registered_operator_has_a_record():
    """Or tests of its own, if it is no function from dense float arrays to others."""
    forward = [name for name in registry.operators() if not name.startswith("_backward_")]
    assert forward == sorted({r.operator for r in RECORDS} | set(WITHOUT_RECORD))
    public = sorted({r.operator for r in RECORDS if r.function_name})
    assert mxop_ext._mxnet.operators.registered_operators() == public


@pytest.mark.kernel
@each_dtype
@each("examples")
def test_values_and_gradients(record, case, dtype):
    checks.check(record, record.inputs(case, dtype), case.options)


@pytest.mark.kernel
@pytest.mark.parametrize(("mode", "request_"), [("imperative", "write"), ("static_shape", "add")])
@each("narrow_examples")
def test_half_precision(record, case, mode, request_):
    inputs, requests = record.inputs(case, "float32"), [request_] * record.differentiable
    checks.check(
        record, inputs, case.options, mode, requests, gradient_epsilons=case.gradient_epsilons
    )


@each("huge_examples")
def test_huge_batches(record, case):
    checks.check(record, record.inputs(case, "float32"), case.options, epsilons=case.epsilons)


@pytest.mark.once  # It checks the reference, with which the other tests compare each kernel.
@each("examples", lambda _, example: example.true_gradient and not example.large)
def test_gradients_match_finite_differences(record, case):
    inputs = record.inputs(case)
    outputs, grads = checks.check(record, inputs, case.options)
    output_grads = checks.random_output_grads(outputs, "float64")

    def weighted_sum(arrays):
        outputs = checks.evaluate(record.function, arrays, **case.options)
        return sum(np.sum(o * g) for o, g in zip(outputs, output_grads) if g is not None)

    for index in set(range(record.differentiable)) - set(record.constants):
        checks.assert_slopes_match(grads[index], weighted_sum, inputs, index)


@each_mode
@each_record
def test_each_grad_req_in_each_mode(record, mode):
    for requests in combinations(["write", "add", "null"], record.differentiable):
        checks.check(record, *first_example(record), mode, requests)


@pytest.mark.kernel
@each("examples")
def test_each_grad_req_in_each_kernel(record, case):
    for requests in combinations(["add", "null"], record.differentiable):
        checks.check(record, record.inputs(case, "float32"), case.options, requests=requests)


@each_mode
@each("examples", lambda _, example: not example.large)
def test_each_example_in_each_mode(record, case, mode):
    checks.check(record, record.inputs(case), case.options, mode)


@pytest.mark.skipif(modes.MXNET_2, reason="MXNet 2.0 has no Module")
@each_record
def test_module_infers_shapes_and_returns_input_gradients(record):
    inputs, options = first_example(record)
    expected, expected_grads = checks.check(record, inputs, options)
    names = [f"x{i}" for i in range(len(inputs))]
    symbol = mx.sym.Group(modes.as_list(record.function(*map(mx.sym.var, names), **options)))
    module = mx.mod.Module(symbol, names, label_names=None, context=mx.current_context())
    # An empty layout tells Module that the array has no batch axis to split.
    descriptions = [mx.io.DataDesc(n, a.shape, a.dtype, layout="") for n, a in zip(names, inputs)]
    layout = "TNC" if record.stacks_shards else "NCHW"
    descriptions[0] = mx.io.DataDesc(names[0], inputs[0].shape, inputs[0].dtype, layout)
    module.bind(descriptions, inputs_need_grad=True)
    module.init_params()
    module.forward(mx.io.DataBatch(list(map(modes.to_nd, inputs))), is_train=True)
    output_grads = checks.random_output_grads(checks.widen(expected), expected[0].dtype)
    module.backward([modes.to_nd(e if g is None else g) for e, g in zip(expected, output_grads)])
    got = module.get_outputs() + module.get_input_grads()[: record.differentiable]
    for array, value in zip(got, expected + expected_grads):
        np.testing.assert_array_equal(array.asnumpy(), value)


@pytest.mark.kernel
@each("examples")
def test_inference_without_a_backward_pass(record, case):
    """A cached graph gives the hidden outputs no memory at all."""
    inputs = record.inputs(case, "float32")
    block = modes.Block(functools.partial(record.function, **case.options))
    block.hybridize(static_alloc=True)
    expected = checks.evaluate(record.function, inputs, **case.options)
    for got, value in zip(checks.evaluate(block, inputs), expected):
        np.testing.assert_array_equal(got, value)


@each("examples", lambda r, example: example is r.examples[0] and not r.stacks_shards)
def test_one_block_serves_changing_shapes(record, case):
    options = record.examples[0].options
    block = modes.Block(functools.partial(record.function, **options))
    block.hybridize(static_alloc=True)
    inputs = record.inputs(record.examples[0])
    batch = len(inputs[0])
    for rows in (batch, 1, batch - 1):
        part = [a[:rows] if len(a) == batch else a for a in inputs]
        for got, value in zip(checks.evaluate(block, part), record.reference(*part, **options)):
            checks.assert_close(got, value, record.epsilons)


@pytest.mark.kernel
@pytest.mark.parametrize("mode", ["numpy", "numpy_hybridized"])
@pytest.mark.parametrize("request_", ["write", "add"])
@each("empty_examples")
def test_zero_size_arrays(record, case, mode, request_):
    requests = [request_] * record.differentiable
    checks.check(record, record.inputs(case, "float32"), case.options, mode, requests)


@pytest.mark.kernel
@each("examples", lambda _, example: example.large)
def test_same_input_gives_same_bits(record, case):
    inputs = record.inputs(case, "float32")
    runs = [checks.check(record, inputs, case.options) for _ in range(2)]
    for first, second in zip(*([*outputs, *grads] for outputs, grads in runs)):
        np.testing.assert_array_equal(first, second)


@pytest.mark.kernel
@each_dtype
@each("examples", lambda r, example: r.shows_nan and (example.large or example is r.examples[0]))
def test_nan_comes_out_as_nan(record, case, dtype):
    function = functools.partial(record.function, **case.options)
    for index in range(record.differentiable):
        inputs = record.inputs(case, dtype)
        output_grads = checks.random_output_grads(
            record.reference(*checks.widen(inputs), **case.options), record.output_type(dtype)
        )
        inputs[index][(-2 % len(inputs[index]),) + (0,) * (inputs[index].ndim - 1)] = np.nan
        requests = ["write" if i < record.differentiable else "null" for i in range(len(inputs))]
        outputs, grads = modes.imperative(function, inputs, requests, output_grads)
        assert np.isnan(outputs[0]).any()
        if len(record.constants) < record.differentiable:
            assert any(np.isnan(grad).any() for grad in grads[: record.differentiable])


@pytest.mark.kernel
@pytest.mark.parametrize("hybridize", [False, True])
@each("bad_calls")
def test_bad_call_is_named_and_survived(record, case, hybridize):
    block = modes.Block(functools.partial(record.function, **case.options))
    block.hybridize(hybridize, static_alloc=True)
    with pytest.raises(mx.MXNetError, match=re.escape(f"{record.operator}: {case.message}")):
        checks.evaluate(block, case.inputs)
    checks.check(record, *first_example(record))


@each("bad_calls")
def test_an_error_reaches_only_what_depends_on_it(record, case):
    arrays, twice = list(map(modes.to_nd, case.inputs)), 2 * mx.nd.eye(3)
    try:
        with mx.autograd.train_mode():
            failed = modes.as_list(record.function(*arrays, **case.options))
    except mx.MXNetError:
        return  # Refused at the call, so nothing was queued.
    # Enough to come round to each of MXNet's temporary spaces.
    others = [(mxop_ext.inv(twice), mx.nd.sum(twice)) for _ in range(8)]
    for inverse, total in others:
        np.testing.assert_array_equal(inverse.asnumpy(), np.eye(3) / 2)
        assert total.asscalar() == 6
    with pytest.raises(mx.MXNetError, match=record.operator):
        failed[0].wait_to_read()


@pytest.mark.parametrize("shape", [(), (0,)])
@each("examples", lambda r, example: example is r.examples[0] and "softmax" in r.function_name)
def test_label_that_mxnet_takes_for_unknown_is_refused(record, case, shape):
    """Outside NumPy mode, a cached graph infers a shape for such an array and runs with it."""
    *arrays, _ = map(modes.to_nd, record.inputs(case, "float32"))
    with mx.np_shape(True):
        arrays.append(mx.nd.zeros(shape, dtype="int32"))
    variables = [mx.sym.var(f"x{i}") for i in range(len(arrays))]
    symbol = modes.as_list(record.function(*variables, **case.options))[0]
    ordered = [arrays[int(name[1:])] for name in symbol.list_inputs()]
    cached = mx.nd.CachedOp(symbol, [("static_alloc", True)])
    with pytest.raises(mx.MXNetError, match=f"{record.operator}: label must have shape"):
        cached(*ordered).wait_to_read()


@pytest.mark.parametrize("dtype", ["int32", "float16"])
@each_record
def test_other_types_are_refused(record, dtype):
    if dtype in record.types:
        dtype = "uint8"
    inputs, options = first_example(record)
    inputs[: record.differentiable] = [a.astype(dtype) for a in inputs[: record.differentiable]]
    message = f"{record.operator}: \\w+ must have type {record.types}, got {dtype}"
    with pytest.raises(mx.MXNetError, match=message):
        checks.evaluate(record.function, inputs, **options)


@each_record
def test_numpy_arrays_are_refused(record):
    inputs, options = first_example(record)
    with pytest.raises(TypeError, match=f"{record.operator}: .* got numpy.ndarray"):
        record.function(*inputs, **options)


@each_record
def test_unknown_attribute_is_refused(record):
    with pytest.raises(mx.MXNetError, match=f"{record.operator}: an option must be .* got 'typo'"):
        operator_function(record.operator, mx.sym.Symbol)(typo=1, **record.examples[0].options)


@each_record
def test_symbol_takes_a_name(record):
    inputs, options = first_example(record)
    variables = [mx.sym.var(f"x{i}") for i in range(len(inputs))]
    outputs = modes.as_list(record.function(*variables, name="mine", **options))
    assert {output.name for output in outputs} == {"mine"}


def _first_gradients(record, options, arrays, output_grads, create_graph=False):
    outputs = modes.as_list(record.function(*arrays, **options))
    # MXNet treats head_grads as constants. Here each output's gradient, cos(o + g), depends on g,
    # through two of the few operators of MXNet's own that have a second order.
    heads = [
        mx.nd.sin(mx.nd.elemwise_add(o, g)) for o, g in zip(outputs, output_grads) if g is not None
    ]
    return mx.autograd.grad(heads, arrays, create_graph=create_graph)


@pytest.mark.parametrize("used", ["all", "first", "last"])
@each("examples", lambda record, example: record.second_order and not example.large)
def test_second_order_matches_differences_of_the_first(record, case, used):
    """`used` picks the outputs that get a gradient, and the gradients that are differentiated."""
    inputs = record.inputs(case)
    outputs = checks.evaluate(record.function, inputs, **case.options)
    part = {"all": slice(None), "first": slice(1), "last": slice(-1, None)}[used]
    given = range(len(outputs))[part]
    values = inputs + checks.random_output_grads(outputs, "float64")[part]
    directions = checks.random_output_grads(inputs, "float64", seed=2)[part]

    def first_gradients(values, create_graph=False):
        arrays = [modes.to_nd(value) for value in values]
        for array in arrays:
            array.attach_grad()
        output_grads = dict(zip(given, arrays[len(inputs) :]))
        with mx.autograd.record():
            grads = _first_gradients(
                record,
                case.options,
                arrays[: len(inputs)],
                [output_grads.get(i) for i in range(len(outputs))],
                create_graph,
            )
        return arrays, grads[part]

    def weighted_sum(values):
        return sum(np.sum(g.asnumpy() * d) for g, d in zip(first_gradients(values)[1], directions))

    arrays, grads = first_gradients(values, create_graph=True)
    mx.autograd.backward(grads, list(map(modes.to_nd, directions)))
    for index, array in enumerate(arrays):
        checks.assert_slopes_match(array.grad.asnumpy(), weighted_sum, values, index)


@each("empty_examples", lambda record, _: record.second_order)
@mx.util.use_np
def test_second_order_of_zero_size_arrays(record, case):
    arrays = [mx.np.array(array) for array in record.inputs(case, "float32")]
    for array in arrays:
        array.attach_grad()
    with mx.autograd.record():
        outputs = modes.as_list(record.function(*arrays, **case.options))
        squares = [output * output for output in outputs]
        grads = mx.autograd.grad(outputs, arrays, squares, create_graph=True)
    mx.autograd.backward(grads)
    for array in arrays:
        np.testing.assert_array_equal(array.grad.asnumpy(), np.zeros(array.shape))


@each("examples", lambda r, example: example is r.examples[0] and not r.constants)
def test_missing_second_order_is_an_error_not_a_zero(record, case):
    inputs, options = first_example(record)
    arrays = list(map(modes.to_nd, inputs))
    arrays[0].attach_grad()
    with mx.autograd.record():
        output = modes.as_list(record.function(*arrays, **options))[0]
        [grad] = mx.autograd.grad(output, arrays[:1], create_graph=True)
    if record.second_order:
        grad.backward()
        assert np.isfinite(arrays[0].grad.asnumpy()).all()
    else:
        # MXNet 2.0 leaves out the space.
        with pytest.raises(mx.MXNetError, match=f"{record.operator} ?is non-differentiable"):
            grad.backward()
