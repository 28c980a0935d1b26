"""Pooling.

Runtimes disagree on ONNX's ``ceil_mode``: on what a window that hangs over the edge divides by, and
on whether there is one that begins outside. So the translation pads the far edges instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..node import Node, translates


@translates("Pooling")
def _pooling(node: Node) -> str:
    rank, channels_last = node.ranks[0], (node.options["layout"] or "").endswith("C")
    order = [0, rank - 1, *range(1, rank - 1)] if channels_last else list(range(rank))
    kind, value = node.options["pool_type"], node.transpose(node.inputs[0], order)
    if kind in ("max", "avg") and node.options["global_pool"]:
        value = node.add("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", value)
    elif kind == "max":
        value = _Windows(node).largest(value)
    elif kind == "avg":
        value = _Windows(node).mean(value)
    elif kind == "sum":
        value = _total(node, value, node.dtype)
    else:  # Unlike ONNX's LpPool, MXNet keeps the signs for an odd p.
        p, wide = node.options["p_value"], np.promote_types(node.dtype, np.float32)
        powers = node.add("Pow", node.cast(value, wide, of=node.dtype), node.constant(p, wide))
        sums = _total(node, powers, wide)
        root = node.add("Pow", node.add("Abs", sums), node.constant(1 / p, wide))
        value = node.cast(node.add("Mul", node.add("Sign", sums), root), node.dtype, of=wide)
    return node.transpose(value, np.argsort(order).tolist())


def _total(node: Node, value: str, dtype: object) -> str:
    if node.options["global_pool"]:
        return node.along("ReduceSum", value, range(2, node.ranks[0]))
    return _Windows(node).total(value, dtype)


class _Windows:
    def __init__(self, node: Node) -> None:
        kernel = node.options["kernel"]
        ones = (1,) * len(kernel)
        stride = node.options["stride"] or ones
        self._node, self._windows = node, {"kernel_shape": kernel, "strides": stride}
        self._size = math.prod(kernel)
        self._pad = node.options["pad"] or (0,) * len(kernel)
        # So far the last window may reach beyond the padding.
        reach = {"valid": ones, "full": stride, "same": kernel}[node.options["pooling_convention"]]
        self._overhang = [size - 1 for size in reach]
        self._far_pad = [pad + more for pad, more in zip(self._pad, self._overhang)]
        # onnxruntime's pooling takes no pads that could fill a whole window.
        self._pads_fit = all(pad < size for pad, size in zip(self._far_pad, kernel))

    def _padded(self, value: str, near: Sequence[int], far: Sequence[int], *fill: str) -> str:
        return self._node.add("Pad", value, self._node.constant([0, 0, *near, 0, 0, *far]), *fill)

    def _pool(self, operator: str, value: str, *fill: str, **options: Any) -> str:
        if self._pads_fit:
            options["pads"] = [*self._pad, *self._far_pad]
        else:
            value = self._padded(value, self._pad, self._far_pad, *fill)
        return self._node.add(operator, value, **self._windows, **options)

    def largest(self, value: str) -> str:
        dtype = self._node.dtype
        lowest = (np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)).min
        return self._pool("MaxPool", value, self._node.constant(lowest, dtype))

    def mean(self, value: str) -> str:
        node = self._node
        pads_count = node.options["count_include_pad"] is not False and any(self._pad)
        if self._pads_fit and not pads_count:
            return self._pool("AveragePool", value, count_include_pad=0)
        mean = self._pool("AveragePool", value, count_include_pad=1)
        if pads_count and not any(self._overhang):
            return mean
        # The overhang never counts. So divide by the share of each window that does, if any.
        shape = node.vector(1, 1, node.sizes(value, range(2, node.ranks[0])))
        counted = node.add("Expand", node.number(1), shape)
        counted = self._padded(counted, self._pad, self._pad, node.number(pads_count))
        counted = self._padded(counted, [0] * len(self._pad), self._overhang)
        share = node.add("AveragePool", counted, **self._windows)
        return node.add("Div", mean, node.add("Max", share, node.number(0.5 / self._size)))

    def total(self, value: str, dtype: object) -> str:
        size = self._node.constant(self._size, dtype)
        return self._node.add("Mul", self._pool("AveragePool", value, count_include_pad=1), size)
