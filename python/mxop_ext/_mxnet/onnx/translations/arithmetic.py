"""Arithmetic with a number, reductions, and arrays that are made from nothing."""

from __future__ import annotations

import numpy as np

from ..node import Node, translates, type_code
from ..registered import run_registered

_ARITHMETIC = {
    "_plus_scalar": "Add",
    "_minus_scalar": "Sub",
    "_mul_scalar": "Mul",
    "_div_scalar": "Div",
    "_power_scalar": "Pow",
    "_maximum_scalar": "Max",
    "_minimum_scalar": "Min",
}
_NUMBER_FIRST = {"_rminus_scalar": "Sub", "_rdiv_scalar": "Div", "_rpower_scalar": "Pow"}
_COMPARISONS = {
    "_greater_scalar": "Greater",
    "_greater_equal_scalar": "GreaterOrEqual",
    "_lesser_scalar": "Less",
    "_lesser_equal_scalar": "LessOrEqual",
    "_equal_scalar": "Equal",
}
_REDUCTIONS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "prod": "ReduceProd",
    "max": "ReduceMax",
    "min": "ReduceMin",
}


@translates(*_ARITHMETIC, *_NUMBER_FIRST, *_COMPARISONS)
def _with_number(node: Node) -> str:
    """MXNet tells 1 - x from x - 1 by the node's name, which a user or a prefix may change."""
    value = node.cast(node.inputs[0], node.dtype, of=node.dtypes[0])
    number = node.number(node.options["scalar"])
    if node.operator in _COMPARISONS:
        return node.cast(node.add(_COMPARISONS[node.operator], value, number), node.dtype)
    if node.operator in _NUMBER_FIRST:
        return node.add(_NUMBER_FIRST[node.operator], number, value)
    return node.add(_ARITHMETIC[node.operator], value, number)


@translates("log2")
def _log2(node: Node) -> str:
    return node.add("Div", node.add("Log", node.inputs[0]), node.number(np.log(2)))


@translates(*_REDUCTIONS, "norm")
def _reduction(node: Node) -> str:
    rank, options = node.ranks[0], node.options
    axes = {axis % rank for axis in options["axis"] or range(rank)}
    if options["axis"] and options.get("exclude"):
        axes = set(range(rank)) - axes
    operator = _REDUCTIONS.get(node.operator) or f"ReduceL{options['ord']}"
    value = node.cast(node.inputs[0], node.dtype, of=node.dtypes[0])
    return node.along(operator, value, sorted(axes), keepdims=int(options["keepdims"]))


@translates("mxop_batch_l2_norm_squared")
def _squared_norm(node: Node) -> str:
    return node.along("ReduceSumSquare", node.add("Flatten", node.inputs[0]), [1], keepdims=0)


@translates("_zeros", "_ones")
def _filled(node: Node) -> str:
    """A size of 0, as in a recurrent layer's first state, is one that MXNet infers."""
    shape = node.outputs[0].shape
    if node.draft.dynamic:
        shape = tuple(max(size, 1) for size in node.options["shape"] or shape)
    return node.add("Expand", node.number(node.operator == "_ones"), node.constant(shape))


@translates("_arange")
def _arange(node: Node) -> str:
    start, stop, step, repeat = (node.options[n] for n in ("start", "stop", "step", "repeat"))
    if stop is None and not node.options["infer_range"]:
        start = 0
    places = np.arange(node.outputs[0].shape[0]) // repeat
    return node.constant(node.dtype.type(start) + places * node.dtype.type(step), node.dtype)


@translates("_contrib_arange_like")
def _arange_like(node: Node) -> str:
    like, axis = node.inputs[0], node.options["axis"]
    places = node.positions(node.reshape(like, -1) if axis is None else like, axis or 0)
    places = node.cast(node.add("Div", places, node.constant(node.options["repeat"])), node.dtype)
    steps = node.add("Mul", places, node.number(node.options["step"]))
    values = node.add("Add", steps, node.number(node.options["start"]))
    return node.reshape(values, node.add("Shape", like)) if axis is None else values


@translates("_sample_multinomial")
def _multinomial(node: Node) -> str:
    """MXNet takes probabilities, and ONNX their logarithms."""
    data, shape = node.inputs[0], node.options["shape"]
    logits = node.add("Log", node.add("Flatten", data, axis=-1))
    count = int(np.prod(shape))
    draws = node.add("Multinomial", logits, sample_size=count, dtype=type_code(np.int32))
    draws = node.reshape(draws, node.sizes(data, range(node.ranks[0] - 1)), *shape)
    return node.cast(draws, node.dtype, of=np.int32)


@translates("_random_uniform", "_random_normal")
def _random(node: Node) -> list[str]:
    return run_registered(node, shape=node.outputs[0].shape, dtype=node.dtype)
