"""Runs one function forward and backward in each of MXNet's execution modes.

A mode takes the function, its NumPy inputs, each input's grad_req and the outputs' gradients (None
for an output that is left unused). It runs STEPS steps, so that cached graphs are reused and
gradients add up, starting from gradient buffers full of INITIAL_GRAD. It returns the outputs and
each input's gradient buffer.
"""

import functools
import os
import tempfile

import mxnet as mx
import numpy as np

from records.compare import INITIAL_GRAD, STEPS

MXNET_2 = mx.__version__.startswith("2.")


def computes_on_cpu():
    """The emulator runs the CUDA kernels on mx.cpu()."""
    return mx.current_context() == mx.cpu() and "MXOP_EMULATE_GPU" not in os.environ


def to_nd(array):
    return mx.nd.array(array, dtype=array.dtype)


def _fill(grad):
    """By a copy, which also works where MXNet's own kernels are stubs."""
    if grad.size:
        grad._sync_copyfrom(np.full(grad.shape, INITIAL_GRAD, grad.dtype))


def as_list(result):
    return list(result) if isinstance(result, (list, tuple)) else [result]


def _with_numpy_arrays(block, *inputs):
    """MXNet 2.0's blocks take nothing but mx.np arrays."""
    if not MXNET_2 or isinstance(inputs[0], mx.np.ndarray):
        return block(*inputs)
    return [o.as_nd_ndarray() for o in as_list(block(*(a.as_np_ndarray() for a in inputs)))]


class Block(mx.gluon.HybridBlock):
    def __init__(self, function):
        super().__init__()
        self.function = function

    if MXNET_2:

        def forward(self, *inputs):
            return self.function(*inputs)

        def __call__(self, *inputs):
            return _with_numpy_arrays(super().__call__, *inputs)

    else:

        def hybrid_forward(self, F, *inputs):
            return self.function(*inputs)


def _steps(count, function, inputs, requests, output_grads, convert=to_nd):
    arrays = [convert(array) for array in inputs]
    for array, request in zip(arrays, requests):
        if request != "null":
            array.attach_grad(request)
            _fill(array.grad.as_nd_ndarray())
    for _ in range(count):
        with mx.autograd.record():
            outputs = as_list(function(*arrays))
        assert all(type(output) is type(arrays[0]) for output in outputs)
        used = [(o, convert(g)) for o, g in zip(outputs, output_grads) if g is not None]
        mx.autograd.backward(*map(list, zip(*used)))
    grads = [None if r == "null" else a.grad.asnumpy() for a, r in zip(arrays, requests)]
    outputs = [output.asnumpy() for output in outputs]
    assert all(a.asnumpy().tobytes() == given.tobytes() for a, given in zip(arrays, inputs))
    return outputs, grads


def imperative(function, inputs, requests, output_grads, convert=to_nd):
    """One step is enough without a sum, since no graph is kept and the inputs must not change."""
    count = STEPS if "add" in requests else 1
    return _steps(count, function, inputs, requests, output_grads, convert)


def hybridized(function, *arguments, convert=to_nd, **flags):
    block = Block(function)
    block.hybridize(**flags)
    return _steps(STEPS, block, *arguments, convert=convert)


def _to_np(array):
    return mx.np.array(array, dtype=array.dtype)


@mx.util.use_np
def numpy_imperative(*arguments):
    return imperative(*arguments, convert=_to_np)


@mx.util.use_np
def numpy_hybridized(*arguments):
    return hybridized(*arguments, convert=_to_np, inline_limit=0)


def exported(function, inputs, *arguments):
    block = Block(function)
    block.hybridize()
    block(*map(to_nd, inputs))
    names = ["data"] if len(inputs) == 1 else [f"data{i}" for i in range(len(inputs))]
    with tempfile.TemporaryDirectory() as folder:
        block.export(f"{folder}/model")
        imported = mx.gluon.SymbolBlock.imports(f"{folder}/model-symbol.json", names)
    return _steps(STEPS, functools.partial(_with_numpy_arrays, imported), inputs, *arguments)


def _variables(inputs):
    return [mx.sym.var(f"x{i}", shape=a.shape, dtype=a.dtype) for i, a in enumerate(inputs)]


def _heads(outputs, output_grads):
    pairs = zip(as_list(outputs), output_grads)
    return mx.sym.Group([mx.sym.BlockGrad(o) if g is None else o for o, g in pairs])


def executor(function, inputs, requests, output_grads):
    """The engine under Module, from a graph that went through JSON."""
    load_json = mx.sym.fromjson if MXNET_2 else mx.sym.load_json
    symbol = load_json(_heads(function(*_variables(inputs)), output_grads).tojson())
    names = [f"x{i}" for i in range(len(inputs))]
    bind = symbol._simple_bind if MXNET_2 else symbol.simple_bind
    bound = bind(mx.current_context(), grad_req=dict(zip(names, requests)))
    for name, array, request in zip(names, inputs, requests):
        bound.arg_dict[name][:] = to_nd(array)
        if request != "null":
            _fill(bound.grad_dict[name])
    for _ in range(STEPS):
        outputs = bound.forward(is_train=True)
        bound.backward([o if g is None else to_nd(g) for o, g in zip(outputs, output_grads)])
    grads = [None if r == "null" else bound.grad_dict[n].asnumpy() for n, r in zip(names, requests)]
    return [output.asnumpy() for output in outputs], grads


MODES = {
    "imperative": imperative,
    "hybridized": hybridized,  # MXNet inlines a graph this small into the tape.
    "cached": functools.partial(hybridized, inline_limit=0),
    "static_alloc": functools.partial(hybridized, static_alloc=True),
    "static_shape": functools.partial(hybridized, static_alloc=True, static_shape=True),
    "numpy": numpy_imperative,
    "numpy_hybridized": numpy_hybridized,
    "exported": exported,
    "executor": executor,
}
