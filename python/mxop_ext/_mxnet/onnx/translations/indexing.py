"""Operators that take or give positions."""

from __future__ import annotations

import numpy as np

from ..node import Node, translates


@translates("Embedding")
def _embedding(node: Node) -> str:
    """MXNet reads the nearest row for an index outside, where ONNX counts from the end or fails."""
    last = node.shapes[1][0] - 1
    rows = node.add("Clip", node.cast(node.inputs[0], np.int64), *map(node.constant, (0, last)))
    return node.add("Gather", node.inputs[1], rows)


@translates("one_hot")
def _one_hot(node: Node) -> str:
    """MXNet sets nothing for a negative index, where ONNX's OneHot counts from the end."""
    indices = node.along("Unsqueeze", node.cast(node.inputs[0], np.int64), [-1])
    hot = node.add("Equal", indices, node.constant(range(node.options["depth"])))
    values = node.constant([node.options["off_value"], node.options["on_value"]], node.dtype)
    return node.add("Gather", values, node.cast(hot, np.int32))


@translates("topk", "argsort")
def _sort(node: Node) -> list[str]:
    data, axis, k = node.inputs[0], node.options["axis"], node.options.get("k", 0)
    if (wanted := node.options.get("ret_typ", "indices")) == "mask":
        node.refuse("ret_typ")
    if axis is None:
        data, axis = node.reshape(data, -1), 0
    count = node.constant([k]) if k > 0 else node.sizes(data, [axis])
    largest = int(not node.options["is_ascend"])
    values, indices = node.add_many(2, "TopK", data, count, axis=axis, largest=largest)
    if wanted == "value":
        return [values]
    indices = node.cast(indices, node.options["dtype"], of="int64")
    return [values, indices] if wanted == "both" else [indices]


@translates("SequenceMask")
def _sequence_mask(node: Node) -> str:
    data, axis = node.inputs[0], node.options["axis"]
    if not node.options["use_sequence_length"]:
        return data
    rest = range(2, node.ranks[0])
    steps = node.along("Unsqueeze", node.positions(data, axis), [1 - axis, *rest])
    lengths = node.along("Unsqueeze", node.cast(node.inputs[1], np.int64), [axis, *rest])
    inside = node.add("Less", steps, lengths)
    return node.add("Where", inside, data, node.number(node.options["value"]))
