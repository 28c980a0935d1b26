"""Translates a graph node by node, and checks each translation against MXNet's shapes and types."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import helper

from . import translations  # noqa: F401  They register themselves.
from .graph import Graph, Value
from .node import TRANSLATIONS, Draft, Node, type_code
from .registered import is_mxnets, opsets_of_programs, registered, run_registered

# MXNet's translations are written for this set of operators, and many are invalid in the newest.
# ONNX 1.7, which has only the set before, brought this file format.
_OPSET, _IR_VERSION = 13, 7

_OUTSIDE = (
    "If it depends on parameters alone, compute it now and make the result a parameter. Otherwise "
    "export the graph up to its inputs, and compute it after the model."
)
_OF_A_HEAD = "It is part of a head's loss. Export the backbone alone, or head.logits(embeddings)."
_ADVICE = {
    "mxop_qr": f"Replace an OrthogonalDense by its to_dense(). For any other QR: {_OUTSIDE}",
    "mxop_inv": _OUTSIDE,
    "mxop_solve": _OUTSIDE,
    "mxop_lstsq": _OUTSIDE,
    "mxop_top_classes": "In place of head.topk, export head.logits and MXNet's topk of them. "
    "In place of top_classes, export the products of normalised rows likewise.",
    "mxop_margin_softmax_loss": _OF_A_HEAD,
}


class _NeedsLaterOpsetError(NotImplementedError):
    """The translation is not valid in this operator set. It may be in a later one."""


def operators(opset: int) -> set[str]:
    """Returns the names of the operators that can be translated."""
    return {*registered(opset), *TRANSLATIONS}


def require_known_operators(graph: Graph) -> None:
    """Names the graph's operators that have no translation."""
    missing = {node["op"] for node in graph.nodes} - operators(onnx.defs.onnx_opset_version())
    for operator in reversed(_ADVICE):  # A loss brings other operators, which would only confuse.
        if operator in missing:
            raise NotImplementedError(f"ONNX has nothing like {operator}. {_ADVICE[operator]}")
    if missing:
        raise NotImplementedError(
            f"MXNet cannot translate {', '.join(sorted(missing))} to ONNX. Write that part with "
            "the operators that mx.onnx.get_operator_support() lists, or leave it out of the graph."
        )


def convert(graph: Graph, dynamic: bool) -> Draft:
    """Translates into the usual operator set, or the first later one that has all it takes."""
    newest, errors = onnx.defs.onnx_opset_version(), []
    first = max([_OPSET, *opsets_of_programs({node["op"] for node in graph.nodes})])
    for opset in range(min(first, newest), newest + 1):
        draft = Draft(graph, opset, dynamic)
        try:
            for place, source in enumerate(graph.nodes):
                if source["op"] != "null":
                    _translate(Node(draft, place))
        except _NeedsLaterOpsetError as error:
            errors.append(error)
        else:
            return draft
    raise NotImplementedError(str(errors[0]))


def _translate(node: Node) -> None:
    operator, draft = node.operator, node.draft
    refusal = f"Cannot export the {operator} named {node.name!r} to ONNX"
    theirs = registered(draft.opset).get(operator)
    programs = theirs is not None and not is_mxnets(theirs)
    translation = run_registered if programs else TRANSLATIONS.get(operator, run_registered)
    try:
        _name_outputs(node, translation(node))
    except (NotImplementedError, AttributeError) as error:  # MXNet refuses with either.
        raise NotImplementedError(f"{refusal}: {' '.join(str(error).split())}") from error
    try:
        _check(node)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        types = ", ".join(map(str, node.dtypes))
        raise _NeedsLaterOpsetError(f"{refusal}, with inputs of {types}: {error}") from error
    draft.nodes += node.made
    draft.constants += node.constants


def _name_outputs(node: Node, results: Any) -> None:
    results = [results] if isinstance(results, str) else results
    for place, output in node.outputs.items():
        if place >= len(results):
            raise NotImplementedError(f"there is no translation for its output {place}")
        result = results[place]
        if output.shape == (1,):  # MXNet's shape for what is a scalar in ONNX.
            result = node.reshape(result, -1)
        maker = next((step for step in node.made if result in step.output), None)
        if maker is None or any(result in step.input for step in node.made):
            result, maker = node.add("Identity", result), node.made[-1]
        maker.output[list(maker.output).index(result)] = maker.name = output.name


def _check(node: Node) -> None:
    """Has ONNX infer the outputs' types and shapes, and compare them with MXNet's."""
    read = {name for step in node.made for name in step.input}
    values = node.draft.graph.values
    inputs = [declaration(values[name], values[name].shape) for name in read if name in values]
    # An array of zeros or ones may leave a size to broadcasting.
    outputs = [
        declaration(value, value.shape if node.inputs else [None] * len(value.shape))
        for value in node.outputs.values()
    ]
    alone = helper.make_graph(node.made, node.name, inputs, outputs, node.constants)
    onnx.checker.check_model(model_of(alone, node.draft.opset), full_check=True)


def declaration(value: Value, shape: Any) -> Any:
    """Describes an input or output of a graph."""
    return helper.make_tensor_value_info(value.name, type_code(value.dtype), shape)


def model_of(graph: Any, opset: int) -> Any:
    """Labels an ONNX graph with its versions."""
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
