"""Operators as ONNX nodes: ours, and those of MXNet's that it refuses or gets wrong."""

from __future__ import annotations

import functools
import json
from typing import Any, Callable

import numpy as np
from mxnet.onnx.mx2onnx._op_translations import _op_translations_opset12 as mxnets
from mxnet.onnx.mx2onnx._op_translations import _op_translations_opset13 as mxnets_later
from onnx import helper, numpy_helper

from .graph import RANKS, axes_of, is_set


class Node:
    """One of MXNet's nodes. A translation adds ONNX nodes, of which the last is the result."""

    def __init__(self, node: dict[str, Any], context: dict[str, Any]) -> None:
        self.name, self.inputs, self.attributes = mxnets.get_inputs(node, context)
        self.dtypes = mxnets.get_input_dtypes(node, context)
        self.ranks = json.loads(self.attributes.get(RANKS, "[]"))
        self.dtype = self.dtypes[0]  # Of the result.
        self.made: list[Any] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Returns the name of the new node's output."""
        output = f"{self.name}/{len(self.made)}"
        self.made.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        """Adds a constant."""
        return self.add("Constant", value=numpy_helper.from_array(np.array(value).astype(dtype)))

    def cast(self, value: str, dtype: Any, of: Any = None) -> str:
        """Adds a conversion, unless the value is `of` that type already."""
        if of is not None and of == dtype:
            return value
        return self.add("Cast", value, to=numpy_helper.from_array(np.zeros(1, dtype)).data_type)

    def swap_last_axes(self, value: str, rank: int) -> str:
        """Adds a transposition of each matrix."""
        return self.add("Transpose", value, perm=[*range(rank - 2), rank - 1, rank - 2])


def _translation(build: Callable[[Node], object]) -> Callable[..., Any]:
    """Gives a function the form that MXNet's exporter calls."""

    def translate(source: dict[str, Any], **context: Any) -> Any:
        node = Node(source, context)
        build(node)
        node.made[-1].output[0] = node.name
        return node.made, (node.dtype,)

    return translate


def _matmul(node: Node) -> None:
    node.dtype = np.result_type(*node.dtypes)
    operands, added_axes = [], []
    sides = zip(node.inputs, node.dtypes, node.ranks, ("transa", "transb"), (-2, -1))
    for value, dtype, rank, flag, axis in sides:
        value = node.cast(value, node.dtype, of=dtype)
        if rank == 1:  # onnxruntime gives wrong values for a transposed batch times a vector.
            value = node.add("Unsqueeze", value, node.constant([axis]))
            added_axes.append(axis)
        elif is_set(node.attributes, flag):
            value = node.swap_last_axes(value, rank)
        operands.append(value)
    product = node.add("MatMul", *operands)
    if added_axes:  # Two vectors give shape (1,).
        node.add("Squeeze", product, node.constant(added_axes[:1]))
    elif is_set(node.attributes, "transout"):
        node.swap_last_axes(product, max(node.ranks))


def _squared_norm(node: Node) -> None:
    node.add("ReduceSumSquare", node.add("Flatten", node.inputs[0]), axes=[1], keepdims=0)


def _margin_layer(node: Node) -> None:
    node.add("Gemm", *node.inputs[:2], transB=1)


def _l2_normalization(node: Node) -> None:
    axes = range(node.ranks[0])
    summed = {"instance": axes[1:], "channel": axes[1:2], "spatial": axes[2:]}
    # float16 holds neither the sums nor the default eps.
    wide = np.promote_types(node.dtype, np.float32)
    value = node.cast(node.inputs[0], wide, of=node.dtype)
    if over := list(summed[node.attributes.get("mode", "instance")]):
        squares = node.add("ReduceSumSquare", value, axes=over, keepdims=1)
    else:  # ONNX takes no axes for all.
        squares = node.add("Mul", value, value)
    eps = node.constant(float(node.attributes.get("eps", 1e-10)), wide)
    unit = node.add("Div", value, node.add("Sqrt", node.add("Add", squares, eps)))
    node.cast(unit, node.dtype, of=wide)


def _batch_norm(node: Node) -> None:
    """Beside float16 data MXNet keeps the parameters in float32, and ONNX wants one type."""
    if axes_of(node.attributes) not in ([], [1]):
        raise NotImplementedError("ONNX has BatchNorm only along axis 1. Transpose its input.")
    value, wide = node.cast(node.inputs[0], node.dtypes[1], of=node.dtype), node.dtypes[1]
    eps = float(node.attributes.get("eps", 1e-3))
    result = node.add("BatchNormalization", value, *node.inputs[1:], epsilon=eps)
    node.cast(result, node.dtype, of=wide)


def _flip(node: Node) -> None:
    """MXNet's translation holds for the exported shape only."""
    axes = axes_of(node.attributes)
    last, before_first = (node.constant([place] * len(axes)) for place in (-1, -(2**63)))
    node.add("Slice", node.inputs[0], last, before_first, node.constant(axes), last)


def _prelu(node: Node) -> None:
    """ONNX would lay the slopes along the last axis, and MXNet has one for each channel."""
    (value, slopes), (rank, slopes_rank) = node.inputs, node.ranks
    if rank > slopes_rank + 1:
        added = range(slopes_rank, rank - 1)
        slopes = node.add("Unsqueeze", slopes, node.constant(list(added)))
    node.add("PRelu", value, slopes)


def _leaky_relu(source: dict[str, Any], **context: Any) -> Any:
    learned = source["attrs"].get("act_type") == "prelu"
    return (_translation(_prelu) if learned else mxnets.convert_leakyrelu)(source, **context)


def _with_number(operator: str, number_first: bool, node: Node) -> None:
    """MXNet tells 1 - x from x - 1 by the node's name, which a user or a prefix may change."""
    number = node.constant(float(node.attributes["scalar"]), node.dtype)
    node.add(operator, *([number, node.inputs[0]] if number_first else [node.inputs[0], number]))


def _comparison(operator: str, node: Node) -> None:
    number = node.constant(float(node.attributes["scalar"]), node.dtype)
    node.cast(node.add(operator, node.inputs[0], number), node.dtype)


def _log2(node: Node) -> None:
    node.add("Div", node.add("Log", node.inputs[0]), node.constant(np.log(2), node.dtype))


def _variable(source: dict[str, Any], **context: Any) -> Any:
    """MXNet would pass a weight through a Python list, at ten times its size."""
    if context["is_input"]:
        return mxnets.convert_weights_and_inputs(source, **context)
    name, values = source["name"], context["weights"][source["name"]]
    tensor = numpy_helper.from_array(values, name)
    context["initializer"].append(tensor)
    return [helper.make_tensor_value_info(name, tensor.data_type, values.shape)], (values.dtype,)


def _add_constant(values: Any, name: str, initializer: list[Any], dtype: Any = "int64") -> None:
    initializer.append(numpy_helper.from_array(np.array(values, dtype), name))


def _add_typed_constant(name: str, value: Any, context: dict[str, Any]) -> None:
    _add_constant(value, name, context["initializer"], value.dtype)


def mend_constants() -> None:
    """MXNet hands ONNX the bits of a float16 constant as an integer, which it takes for the value.

    Its translations of the comparisons and of log2 do so too, and are replaced below.
    """
    for module in (mxnets, mxnets_later):
        module.create_tensor = _add_constant
        module.create_const_scalar_node = module.create_const_node = _add_typed_constant


_COMPARISONS = {
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "lesser": "Less",
    "lesser_equal": "LessOrEqual",
    "equal": "Equal",
}
_ARITHMETIC = {"plus": "Add", "minus": "Sub", "mul": "Mul", "div": "Div", "power": "Pow"}

TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "mxop_matmul": _translation(_matmul),
    "mxop_batch_l2_norm_squared": _translation(_squared_norm),
    "AmSoftmax": _translation(_margin_layer),
    "LSoftmax": _translation(_margin_layer),
    "L2Normalization": _translation(_l2_normalization),
    "BatchNorm": _translation(_batch_norm),
    "reverse": _translation(_flip),
    "LeakyReLU": _leaky_relu,
    "null": _variable,
    "log2": _translation(_log2),
    **{
        f"_{name}_scalar": _translation(functools.partial(_comparison, operator))
        for name, operator in _COMPARISONS.items()
    },
    **{
        f"_{'r' * reverse}{name}_scalar": _translation(
            functools.partial(_with_number, operator, reverse)
        )
        for name, operator in _ARITHMETIC.items()
        for reverse in (False, True)
        if not reverse or name in ("minus", "div", "power")
    },
}
