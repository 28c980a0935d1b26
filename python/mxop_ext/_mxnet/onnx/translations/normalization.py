"""Normalisations, and the softmax in its several forms."""

from __future__ import annotations

import numpy as np

from ..node import Node, translates


@translates("BatchNorm")
def _batch_norm(node: Node) -> str:
    """Beside float16 data MXNet keeps the parameters in float32, and ONNX wants one type."""
    data, gamma, *others = node.inputs
    wide, rank, axis = node.dtypes[1], node.ranks[0], node.options["axis"] % node.ranks[0]
    if node.options["fix_gamma"]:  # MXNet ignores this gamma, which weight decay has often shrunk.
        gamma = node.constant(np.ones(node.shapes[1]), wide)
    data = node.cast(data, wide, of=node.dtypes[0])
    data = node.reshape(data, 1, -1) if rank == 1 else node.swap(data, rank, 1, axis)
    result = node.add("BatchNormalization", data, gamma, *others, epsilon=node.options["eps"])
    result = node.reshape(result, -1) if rank == 1 else node.swap(result, rank, 1, axis)
    return node.cast(result, node.dtype, of=wide)


@translates("LayerNorm")
def _layer_norm(node: Node) -> str:
    rank, axis = node.ranks[0], node.options["axis"]
    wide = np.promote_types(node.dtype, np.float32)  # float16 does not hold the squares.
    data, gamma, beta = (node.cast(value, wide, of=node.dtype) for value in node.inputs)
    data = node.swap(data, rank, axis, -1)
    centred = node.add("Sub", data, node.along("ReduceMean", data, [-1]))
    variance = node.along("ReduceMean", node.add("Mul", centred, centred), [-1])
    variance = node.add("Add", variance, node.constant(node.options["eps"], wide))
    scaled = node.add("Mul", node.add("Div", centred, node.add("Sqrt", variance)), gamma)
    return node.cast(node.swap(node.add("Add", scaled, beta), rank, axis, -1), node.dtype, of=wide)


@translates("L2Normalization")
def _l2_normalization(node: Node) -> str:
    axes = range(node.ranks[0])
    summed = {"instance": axes[1:], "channel": axes[1:2], "spatial": axes[2:]}[node.options["mode"]]
    wide = np.promote_types(node.dtype, np.float32)  # float16 holds neither the sums nor the eps.
    value = node.cast(node.inputs[0], wide, of=node.dtype)
    squares = node.along("ReduceSum", node.add("Mul", value, value), summed)
    squares = node.add("Add", squares, node.constant(node.options["eps"], wide))
    return node.cast(node.add("Div", value, node.add("Sqrt", squares)), node.dtype, of=wide)


def _softmax_along(node: Node, value: str, axis: int, operator: str = "Softmax") -> str:
    if node.draft.opset >= 13:
        return node.add(operator, value, axis=axis)
    rank = node.ranks[0]  # Earlier sets take all axes from the given one on.
    return node.swap(node.add(operator, node.swap(value, rank, axis), axis=-1), rank, axis)


@translates("softmax", "log_softmax")
def _softmax(node: Node) -> str:
    rank, axis = node.ranks[0], node.options["axis"] % node.ranks[0]
    wide = np.promote_types(node.dtype, node.dtypes[0])
    value = node.cast(node.inputs[0], wide, of=node.dtypes[0])
    if node.options["temperature"] not in (None, 1):
        value = node.add("Div", value, node.constant(node.options["temperature"], wide))
    if node.operator == "log_softmax":
        node.refuse("use_length")
        value = _softmax_along(node, value, axis, "LogSoftmax")
    elif node.options["use_length"]:
        places = node.along("Unsqueeze", node.positions(value, axis), range(1, rank - axis))
        lengths = node.along("Unsqueeze", node.cast(node.inputs[1], np.int64), [axis])
        inside = node.add("Less", places, lengths)
        value = node.add("Where", inside, value, node.constant(np.finfo(wide).min, wide))
        value = node.add("Mul", _softmax_along(node, value, axis), node.cast(inside, wide))
    else:
        value = _softmax_along(node, value, axis)
    return node.cast(value, node.dtype, of=wide)


@translates("SoftmaxOutput")
def _softmax_output(node: Node) -> str:
    if node.options["multi_output"]:
        return _softmax_along(node, node.inputs[0], 1)
    if node.options["preserve_shape"]:
        return _softmax_along(node, node.inputs[0], -1)
    shape = node.shapes[0]
    if node.dtype == "float32" and shape[-1] > 1 and any(size > 1 for size in shape[1:-1]):
        raise NotImplementedError(
            "MXNet's CPU takes only the last axis here, and its GPU all but the first. Pass "
            "preserve_shape=True for the one, or flatten the data for the other"
        )
    flat = node.add("Softmax", node.add("Flatten", node.inputs[0]), axis=1)
    return flat if node.ranks[0] == 2 else node.reshape(flat, node.add("Shape", node.inputs[0]))


@translates("SoftmaxActivation")
def _softmax_activation(node: Node) -> str:
    return _softmax_along(node, node.inputs[0], 1 if node.options["mode"] == "channel" else -1)
