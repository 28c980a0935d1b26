"""The jobs as hybridized Gluon blocks, from the plugin's operators or from MXNet's own."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable

import mxnet as mx
import numpy as np

import mxop_ext

from . import jobs
from .jobs import MARGIN, SCALE, Case, NumpyArray

VERSION = f"MXNet {mx.__version__}"


def _own_arcface(case: Case, x: Any, w: Any, y: Any) -> Any:
    F, classes = mx.sym, case.shape[2]
    factors = [F.L2Normalization(x) * SCALE, F.L2Normalization(w)]
    if case.variant == "bfloat16":
        factors = [F.amp_cast(f, dtype=np.dtype([("bfloat16", np.uint16)])) for f in factors]
    logits = F.FullyConnected(*factors, num_hidden=classes, no_bias=True)
    if case.variant == "bfloat16":
        logits = F.amp_cast(logits, dtype="float32")
    target = F.pick(logits, y, keepdims=True)
    shift = SCALE * F.cos(F.arccos(target / SCALE) + MARGIN) - target
    return -F.pick(F.log_softmax(logits + F.broadcast_mul(F.one_hot(y, classes), shift)), y)


def _own_matmul(case: Case, a: Any, b: Any) -> Any:
    product = mx.sym.batch_dot if len(case.shape) > 2 else mx.sym.dot
    return product(a, b, transpose_a="transa" in case.flags, transpose_b="transb" in case.flags)


def _fused_arcface(case: Case, x: Any, w: Any, y: Any) -> Any:
    options: dict[str, Any] = {"scale": SCALE, "m2": MARGIN}
    if case.variant == "sample_margins":  # They depend on the data, so that they get gradients.
        options["m2"] = options["m3"] = mx.sym.sigmoid(x.slice_axis(1, 0, 1).reshape(-1)) * MARGIN
    elif case.variant == "sub_centers":
        options["sub_centers"], y = 3, y % (case.shape[2] // 3)
    elif case.variant == "label_smoothing":
        options["label_smoothing"] = 0.1
    elif case.variant == "negative_rules":  # Both, with about half of the classes hard.
        options["hard_above"] = options["hard_shift"] = mx.sym.zeros_like(y).astype("float32")
        options["interclass_threshold"] = 0.1
    elif case.variant == "bfloat16":
        options["precision"] = "bfloat16"
    options.update(jobs.ESTIMATES.get(case.variant, {}))
    return mxop_ext.margin_softmax_loss(x, w, y, **options)


_JOBS: dict[str, dict[str, Callable[..., Any]]] = {
    "mxop_ext": {
        "arcface": _fused_arcface,
        "am_softmax": lambda case, x, w, y: mxop_ext.am_softmax(x, w, y, num_hidden=case.shape[2]),
        "qr": lambda _, a: mxop_ext.qr(a),
        "inv": lambda _, a: mxop_ext.inv(a),
        "solve": lambda _, a, b: mxop_ext.solve(a, b),
        "lstsq": lambda _, a, b: mxop_ext.lstsq(a, b),
        "matmul": lambda case, a, b: mxop_ext.matmul(
            a, b, transa="transa" in case.flags, transb="transb" in case.flags
        ),
        "norm": lambda _, x: mxop_ext.batch_l2_norm_squared(x),
    },
    "MXNet": {
        "inv": lambda _, a: mx.sym.linalg.inverse(a),
        "matmul": _own_matmul,
        "norm": lambda _, x: mx.sym.sum(mx.sym.square(x), axis=1),
        "arcface": _own_arcface,
        "am_softmax": lambda case, x, w: mx.sym.FullyConnected(
            x, w, num_hidden=case.shape[2], no_bias=True
        ),
    },
}


class _Block(mx.gluon.HybridBlock):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def hybrid_forward(self, _: Any, *inputs: Any) -> Any:
        return self._function(*inputs)


def to_numpy(array: Any) -> NumpyArray:
    """Returns one of a step's results as a NumPy array."""
    return array.asnumpy().astype(np.promote_types(array.dtype, "float32"), copy=False)


class _OwnHead(mx.gluon.HybridBlock):
    def __init__(self, case: Case, centres: Any) -> None:
        super().__init__()
        self._case = case
        self.weight = self.params.get("weight", shape=centres.shape)
        self.initialize(mx.init.Zero())
        self.weight.set_data(centres)

    def hybrid_forward(self, _: Any, data: Any, label: Any, weight: Any) -> Any:
        return _own_arcface(self._case, data, weight, label)


def _make_head(case: Case, centres: Any) -> Any:
    layouts: dict[str, dict[str, Any]] = {
        "": {},
        **jobs.ESTIMATES,
        "partial_fc": {"sample_rate": jobs.SAMPLE_RATE},
        "two_shards": {"devices": [mx.cpu()] * 2},
    }
    _, dim, classes = case.shape
    head = mxop_ext.gluon.ArcFace(
        classes, in_units=dim, scale=SCALE, margin=MARGIN, **layouts[case.variant]
    )
    head.initialize(mx.init.Zero())
    head.set_centres(centres)
    return head


def _make_training_step(contender: str, case: Case) -> Callable[[], list[Any]]:
    data, weight, label = (
        mx.nd.array(a, dtype=a.dtype) for a in (*case.inputs(), *case.constants())
    )
    data.attach_grad()
    head = (_OwnHead if contender == "MXNet" else _make_head)(case, weight)
    head.hybridize(static_alloc=True, static_shape=True)
    weights = list(head.collect_params().values())
    settings = {"learning_rate": jobs.LEARNING_RATES[case.job], "wd": jobs.WEIGHT_DECAY}
    optimizer = (
        ("adam", settings)
        if case.job == "adam"
        else ("sgd", {**settings, "momentum": jobs.MOMENTUM})
    )
    trainer = (mx if contender == "MXNet" else mxop_ext).gluon.Trainer(weights, *optimizer)

    def differentiate() -> Any:
        with mx.autograd.record():
            loss = head(data, label)
        loss.backward()
        return loss

    def step() -> list[Any]:
        loss = differentiate()
        trainer.step(len(data))
        mx.nd.waitall()
        return [loss, data.grad, *(weight.grad() for weight in weights)]

    def update() -> list[Any]:
        weights[0].data()._fresh_grad = True  # As a backward pass would.
        trainer.step(len(data))
        mx.nd.waitall()
        return [weights[0].data()]

    if case.job == "train":
        return step
    differentiate()
    return update


def _own_topk(case: Case, x: Any, w: Any) -> Any:
    F = mx.sym
    products = F.FullyConnected(F.L2Normalization(x), w, num_hidden=case.shape[2], no_bias=True)
    cosines = F.broadcast_div(products, F.norm(w, axis=1).reshape((1, -1)))
    return F.topk(cosines, k=jobs.TOP_K, ret_typ="both", dtype="int32")


def _make_topk_step(contender: str, case: Case) -> Callable[[], list[Any]]:
    data, weight = (mx.nd.array(array) for array in case.inputs())
    if contender == "MXNet":
        block: Any = _Block(functools.partial(_own_topk, case))
        block.hybridize(static_alloc=True, static_shape=True)
        search = functools.partial(block, data, weight)
    else:
        search = functools.partial(mxop_ext.top_classes, data, weight, jobs.TOP_K)

    def step() -> list[Any]:
        results = list(search())
        mx.nd.waitall()
        return results

    return step


def _make_critic_step(case: Case) -> Callable[[], list[Any]]:
    nn = mx.gluon.nn
    critic = nn.HybridSequential()
    for factor in (1, 2, 4):
        critic.add(nn.Conv2D(factor * case.shape[3], 4, 2, 1), nn.LeakyReLU(jobs.LEAK))
    critic.add(nn.Dense(1, use_bias=False))
    parameters = list(critic.collect_params().values())
    for parameter, values in zip(parameters, case.inputs()):
        parameter.shape = values.shape
        parameter.initialize(mx.init.Constant(mx.nd.array(values)))
    critic.hybridize(inline_limit=10**6)
    real, fake, shares = map(mx.nd.array, case.constants())

    def step() -> list[Any]:
        between = real + shares * (fake - real)
        between.attach_grad()
        with mx.autograd.record():
            [gradient] = mx.autograd.grad(critic(between), [between], create_graph=True)
            penalty = ((mxop_ext.batch_l2_norm_squared(gradient).sqrt() - 1) ** 2).mean()
            loss = jobs.PENALTY_WEIGHT * penalty + (critic(fake) - critic(real)).mean()
        loss.backward()
        mx.nd.waitall()
        return [loss, *(parameter.grad() for parameter in parameters)]

    return step


def make_step(contender: str, case: Case) -> Callable[[], list[Any]]:
    """Returns a function that runs one step and returns the outputs and the gradients."""
    if variant := contender.partition(" ")[2]:
        return make_step(
            "mxop_ext", dataclasses.replace(case, variant=variant.removeprefix("plain"))
        )
    if case.job in jobs.LEARNING_RATES:
        return _make_training_step(contender, case)
    if case.job == "critic":
        return _make_critic_step(case)
    if case.job == "topk":
        return _make_topk_step(contender, case)
    inputs, constants, output_grads = (
        [mx.nd.array(array, dtype=array.dtype) for array in arrays]
        for arrays in (case.inputs(), case.constants(), case.output_grads())
    )
    if contender == "MXNet" and case.job == "am_softmax":
        constants = []  # A hybridized block warns of an input that it does not use.
    if case.variant == "float16":
        inputs = [array.astype("float16") for array in inputs]
    for array in inputs:
        array.attach_grad()
    function = _JOBS[contender][case.job]
    block = _Block(lambda *arrays: function(case, *arrays))
    block.hybridize(static_alloc=True, static_shape=True)

    def step() -> list[Any]:
        with mx.autograd.record():
            result = block(*inputs, *constants)
        outputs = list(result) if isinstance(result, (list, tuple)) else [result]
        mx.autograd.backward(outputs, output_grads)
        mx.nd.waitall()
        return outputs + [array.grad for array in inputs]

    return step
