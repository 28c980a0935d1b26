"""Reads an MXNet graph: the options of each node, and a name, shape and type for each value."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np

# The place of the input that each of these reads in training only.
_LABEL_PLACES = {
    "AmSoftmax": 2,
    "LSoftmax": 2,
    "SoftmaxOutput": 1,
    "LogisticRegressionOutput": 1,
}

#: One result of a node: the node's place in the graph, and the result's among the node's.
Entry = tuple[int, int]


@dataclass(frozen=True)
class Value:
    """An array in the graph. The shape is the one for the caller's ``in_shapes``."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def claim(name: str, taken: set[str]) -> str:
    """Takes a name, with a number if need be. ONNX's must be unique, and MXNet repeats its own."""
    while name in taken:
        name += f"~{len(taken)}"
    taken.add(name)
    return name


class Graph:
    """A symbol and its parameters, on their way to ONNX.

    Attributes:
        nodes: The nodes of the symbol's JSON.
        heads: The symbol's outputs.
        params: The parameters that it has, by their plain names.
        labels: The inputs that only training reads.
        values: After `infer`, every value that is read or is an output, by its name.
        outputs: The same for each node, by their place among its results.
    """

    def __init__(self, symbol: mx.sym.Symbol, params: dict[str, Any]) -> None:
        self._json = json.loads(symbol.tojson())
        self.nodes: list[dict[str, Any]] = self._json["nodes"]
        self._merge_variables_of_one_name()
        self.heads: list[Entry] = [(head[0], head[1]) for head in self._json["heads"]]
        params = {re.sub("^(arg|aux):", "", name): value for name, value in params.items()}
        variables = self._symbol(self.heads).list_inputs()
        self.params = {name: params[name] for name in variables if name in params}
        self._inputs = [name for name in variables if name not in self.params]
        sources = [
            source
            for node in self.nodes
            for place, source in enumerate(node["inputs"])
            if place != _LABEL_PLACES.get(node["op"])
        ]
        read = {self.nodes[source[0]]["name"] for source in [*sources, *self.heads]}
        self.labels = set(self._inputs) - read
        self.values: dict[str, Value] = {}
        self.outputs: list[dict[int, Value]] = [{} for _ in self.nodes]

    def _merge_variables_of_one_name(self) -> None:
        places: dict[str, int] = {}
        for source in [*(s for node in self.nodes for s in node["inputs"]), *self._json["heads"]]:
            if self.nodes[source[0]]["op"] == "null":
                source[0] = places.setdefault(self.nodes[source[0]]["name"], source[0])

    def _symbol(self, outputs: Sequence[Entry]) -> mx.sym.Symbol:
        return mx.sym.load_json(json.dumps({**self._json, "heads": [[*o, 0] for o in outputs]}))

    def inputs_for(self, shapes: Sequence[Any]) -> list[str]:
        """Returns the inputs that the caller's shapes describe. The labels' may be left out."""
        data = [name for name in self._inputs if name not in self.labels]
        if len(shapes) and self.params and not data:
            raise ValueError(
                f"export_model: params must leave out the inputs, but has all of {[*self.params]}"
            )
        if len(shapes) >= len(self._inputs):  # MXNet ignores shapes beyond those.
            return self._inputs
        if len(shapes) != len(data):
            raise ValueError(
                f"export_model: in_shapes must have a shape for each of {data}, got {len(shapes)}. "
                "Any of those that is a parameter is missing from params"
            )
        return data

    def infer(self, shapes: dict[str, Any], dtypes: dict[str, Any]) -> None:
        """Finds `values`, from the inputs' shapes and types."""
        read = [(source[0], source[1]) for node in self.nodes for source in node["inputs"]]
        entries = list(dict.fromkeys([*self.heads, *read]))  # Outputs get the first pick of names.
        everything = self._symbol(entries)
        _, all_shapes, _ = everything.infer_shape(
            **{name: value.shape for name, value in self.params.items()},
            **{name: tuple(shape) for name, shape in shapes.items()},
        )
        if all_shapes is None:
            raise ValueError(f"export_model: in_shapes leave some shapes unknown, got {shapes}")
        _, all_dtypes, _ = everything.infer_type(
            **{name: value.dtype for name, value in self.params.items()}, **dtypes
        )
        taken = set(everything.list_inputs())
        for (place, result), name, shape, dtype in zip(
            entries, everything.list_outputs(), all_shapes, all_dtypes
        ):
            # Programs ask for an output by the name that MXNet's own exporter gives it.
            if (node := self.nodes[place])["op"] == "RNN":
                name = claim(f"{node['name']}{result or ''}", taken)
            elif node["op"] != "null":
                name = claim(re.sub(r"_output(\d*)$", r"\1", name), taken)
            self.values[name] = self.outputs[place][result] = Value(name, shape, np.dtype(dtype))


def options_of(node: dict[str, Any]) -> dict[str, Any]:
    """Returns each of a node's options as MXNet reads it, whether given or not.

    A graph stores the text that its author wrote: ``1`` or ``True``, ``3`` or ``[3]``, or nothing.
    """
    given, declared = node.get("attrs", {}), mx.operator.get_operator_arguments(node["op"])
    options = {}
    for name, description in zip(declared.names, declared.types):
        kind, has_default, default = description.partition("default=")  # int, optional, default='1'
        if name in given or has_default:
            options[name] = _parse(given.get(name, default.strip("'")), kind)
    return options


def _parse(text: str, kind: str) -> Any:
    text = text.strip()
    if text == "None":
        return None
    if kind.startswith("boolean"):
        return text.lower() in ("true", "1")
    if kind.startswith(("int", "long")):
        return int(text.removesuffix("L"))
    if kind.startswith(("float", "double")):
        return float(text)
    if kind.startswith("Shape"):
        return tuple(None if n == "None" else int(n) for n in re.findall(r"None|-?\d+", text))
    return text
