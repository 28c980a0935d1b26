"""The operators on mx.gpu(0) and mx.gpu(1), as a CUDA build of MXNet dispatches them.

The emulator ends the process at any call that is not on the worker's stream, with its device
current and that device's memory. So even a test that reads no value checks those.
"""

import functools
import re

import controls
import mxnet as mx
import pytest

import checks
import modes
from contract_cases import each, each_dtype, each_record, first_example

# Not the first, which a forgotten ordinal would choose too.
on_second_gpu = pytest.mark.parametrize("gpu", controls.GPUS[1:], indirect=True, ids=["gpu1"])


def requests_for(record, request):
    """A constant's gradient is written by MXNet's zeros_like, which is a stub."""
    return ["add" if i in record.constants else request for i in range(record.differentiable)]


def check(record, inputs, options, mode="imperative", request="write", **arguments):
    checks.check(record, inputs, options, mode, requests_for(record, request), **arguments)


@pytest.mark.parametrize(
    ("mode", "gpu"),
    [("imperative", controls.GPUS[0]), *((mode, controls.GPUS[1]) for mode in modes.MODES)],
    indirect=["gpu"],
    ids=str,
)
@each_record
def test_values_and_gradients_in_each_mode(record, mode, gpu):
    """The first GPU shows what an operator keeps from one to the other, in any mode alike."""
    for request in ("write", "add"):
        check(record, *first_example(record), mode, request)


@on_second_gpu
@each_dtype
@each("examples", lambda _, example: not example.large)
def test_small_examples(record, case, dtype, gpu):
    check(record, record.inputs(case, dtype), case.options)


@on_second_gpu
@each("narrow_examples", lambda _, example: not example.large)
def test_half_precision(record, case, gpu):
    inputs = record.inputs(case, "float32")
    check(record, inputs, case.options, gradient_epsilons=case.gradient_epsilons)


@on_second_gpu
@each_record
def test_large_examples_keep_to_the_stream_and_device(record, gpu):
    """These take other paths. Their values are checked without MXNet, so no kernel runs here."""
    for case in record.examples + record.narrow_examples + record.huge_examples:
        arrays = list(map(modes.to_nd, record.inputs(case, "float32")))
        for array in arrays[: record.differentiable]:
            array.attach_grad()
        with controls.only_counting() as counts:
            with mx.autograd.record():
                outputs = modes.as_list(record.function(*arrays, **case.options))
            mx.autograd.backward(outputs)
        assert counts["launches"] + counts["products"] > 0, case.name


@on_second_gpu
@each_record
def test_zero_size_arrays(record, gpu):
    for case in [record.examples[0], *record.empty_examples]:
        check(record, record.inputs(case, "float32"), case.options, "numpy")


@on_second_gpu
@each("bad_calls")
def test_bad_call_is_named_and_survived(record, case, gpu):
    with pytest.raises(mx.MXNetError, match=re.escape(f"{record.operator}: {case.message}")):
        checks.evaluate(functools.partial(record.function, **case.options), case.inputs)
    check(record, *first_example(record))


@on_second_gpu
@each("examples", lambda record, example: record.second_order and example is record.examples[0])
def test_second_order_keeps_to_the_stream_and_device(record, case, gpu):
    """Its graph also has operators of MXNet's own, so the values mean nothing."""
    arrays = list(map(modes.to_nd, record.inputs(case)))
    for array in arrays:
        array.attach_grad()
    with mx.autograd.record():
        outputs = modes.as_list(record.function(*arrays, **case.options))
        grads = mx.autograd.grad(outputs, arrays, create_graph=True)
    mx.autograd.backward(grads)
    for array in arrays:
        assert array.grad.context == gpu
        array.grad.wait_to_read()
