"""Prints what first-order training with MXNet's own layers computes and runs, step by step.

With the argument "plugin" it imports mxop_ext first, which must change nothing in the output.
"""

import hashlib
import importlib
import json
import sys

import mxnet as mx
import numpy as np
from mxnet import autograd, nd
from mxnet.gluon import nn

WAYS = {
    "imperative": {"active": False},
    "cached": {},
    "inlined": {"inline_limit": 10**6},
    "static": {"static_alloc": True, "static_shape": True},
}
# How often these run depends on the garbage collector, and on which thread comes first.
HOUSEKEEPING = {"DeleteOperator", "DeleteVariable", "Reorder", "Reorder2Default", "WaitForVar"}


def convolutions():
    return [
        nn.Conv2D(16, 3, padding=1),
        nn.BatchNorm(),
        nn.PReLU(),
        nn.MaxPool2D(),
        mx.gluon.model_zoo.vision.BasicBlockV1(16, 1),
        nn.Conv2DTranspose(16, 2, groups=16, in_channels=16),
        nn.AvgPool2D(2, 1, count_include_pad=False),
        nn.Conv2DTranspose(3, 2),
        nn.BatchNorm(use_global_stats=True),
        nn.Conv2DTranspose(1, 2),
        nn.Dropout(0.25),
        nn.Dense(4),
    ]


def arithmetic(F, x):
    x = x.clip(-1, 2) + F.broadcast_div(x, x.norm(axis=1, keepdims=True))
    x = F.broadcast_mul(x, (2 + x.tanh()).prod(axis=1, keepdims=True).log())
    x = F.broadcast_sub(x, x.mean(axis=0, keepdims=True)) / (x * x + 1e-3).sqrt()
    x = F.linalg.gemm2(x.flip(axis=1), x.exp() ** 0.5, transpose_b=True)
    return sum(F.log_softmax(x * k) for k in range(9))  # MXNet sums so many gradients in place.


def dense():
    return [
        nn.GroupNorm(),
        nn.Dense(8, "tanh"),
        nn.LayerNorm(),
        nn.ELU(),
        nn.BatchNorm(),
        nn.Dense(6, "softrelu"),
        nn.HybridLambda(arithmetic),
        nn.LeakyReLU(0.1),
        nn.Dense(4),
    ]


def start(layers):
    mx.random.seed(0)
    np.random.seed(0)
    network = nn.HybridSequential(prefix="net")
    with network.name_scope():
        network.add(*layers())
    return network, nd.random.normal(shape=(4, 3, 8, 8))


def gluon_steps(layers, flags, dtype="float32", grad_req="write"):
    network, images = start(layers)
    network.collect_params(".*weight").setattr("grad_req", grad_req)
    network.initialize(mx.init.Xavier())
    network.cast(dtype)
    network.hybridize(**flags)
    images = images.astype(dtype)
    images.attach_grad()
    for _ in range(2):
        with autograd.record():
            loss = network(images) ** 2
        loss.backward()
        nd.waitall()  # MXNet would change the mode of a static graph's waiting operators.
        yield from (images.grad, network(images))
        for p in network.collect_params().values():
            yield p.data() if p.grad_req == "null" else p.grad()


def module_steps(layers):
    network, images = start(layers)
    symbol = mx.sym.SoftmaxOutput(network(mx.sym.var("data")), name="softmax")
    module = mx.mod.Module(symbol)
    module.bind([("data", images.shape)], [("softmax_label", (4,))])
    module.init_params(mx.init.Xavier())
    module.init_optimizer()
    batch = mx.io.DataBatch([images], [nd.arange(4)])
    for _ in range(2):
        module.forward_backward(batch)
        module.update()
        nd.waitall()
        module.forward(batch, is_train=False)
        yield from module.get_outputs()
    yield from (array for part in module.get_params() for array in part.values())
    yield np.frombuffer(symbol.tojson().encode(), "uint8")
    yield np.frombuffer(module._exec_group.execs[0].debug_str().encode(), "uint8")  # Its memory.


def a_graph_used_twice():
    network, images = start(dense)
    network.initialize(mx.init.Xavier())
    images.attach_grad()
    with autograd.record():
        loss = network(images) ** 2
    for _ in range(2):
        loss.backward(retain_graph=True)
        yield images.grad


def sparse_and_recurrent_layers():
    mx.random.seed(0)
    words, lstm = nn.Embedding(9, 4, sparse_grad=True), mx.gluon.rnn.LSTM(3)
    weight = nd.ones((4, 2))
    weight.attach_grad(stype="row_sparse")
    for block in (words, lstm):
        block.initialize()
    with autograd.record():
        loss = lstm(words(nd.array([[1, 5], [1, 7]]))).norm()
        loss = loss + nd.sparse.dot(nd.eye(3, 4).tostype("csr"), weight).mean()
    loss.backward()
    for gradient in (words.weight.grad(), weight.grad):
        yield from (gradient.indices, gradient.data)


def report(title, arrays):
    digest = hashlib.sha256()
    for array in arrays:
        values = array if isinstance(array, np.ndarray) else array.asnumpy()
        assert np.isfinite(values).all()
        digest.update(values.tobytes())
    nd.waitall()
    profile = json.loads(mx.profiler.dumps(reset=True, format="json"))["Time"]["operator"]
    counts = {name: profile[name]["Count"] for name in sorted(profile.keys() - HOUSEKEEPING)}
    print(title, digest.hexdigest(), counts, flush=True)


def main():
    if sys.argv[1:] == ["plugin"]:
        importlib.import_module("mxop_ext")
    mx.profiler.set_config(profile_imperative=True, profile_symbolic=True, aggregate_stats=True)
    mx.profiler.set_state("run")
    for layers in (convolutions, dense):
        name = layers.__name__
        for way, flags in WAYS.items():
            report(f"{name} {way}", gluon_steps(layers, flags))
        report(f"{name} float64", gluon_steps(layers, {}, dtype="float64"))
        report(f"{name} add", gluon_steps(layers, {}, grad_req="add"))
        report(f"{name} Module", module_steps(layers))
    report("twice", a_graph_used_twice())
    report("sparse", sparse_and_recurrent_layers())
    mx.profiler.set_state("stop")


if __name__ == "__main__":
    main()
