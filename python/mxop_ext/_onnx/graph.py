"""Checks an MXNet graph, and adds what the translations to ONNX need to know of it."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

import mxnet as mx

#: The attribute that tells a translation how many axes each of a node's inputs has.
RANKS = "__input_ranks__"
_NEED_RANKS = ("mxop_matmul", "L2Normalization", "LeakyReLU")
# MXNet's defaults, where its exporter assumes others.
_DEFAULTS = {"FullyConnected": {"flatten": "True"}, "LRN": {"knorm": "2"}}
# The place of the input that each of these reads in training only.
_LABEL_PLACES = {"AmSoftmax": 2, "LSoftmax": 2, "SoftmaxOutput": 1}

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
    "_mxop_top_classes": "In place of head.topk, export head.logits and MXNet's topk of them.",
    "mxop_margin_softmax_loss": _OF_A_HEAD,
}


def is_set(attributes: dict[str, str], flag: str, default: bool = False) -> bool:
    """Reads a flag of a node, as MXNet does."""
    return attributes.get(flag, str(default)).lower() in ("true", "1")


def axes_of(attributes: dict[str, str]) -> list[int]:
    """Reads a node's ``axis``, which is a number or a list."""
    return [int(axis) for axis in re.findall(r"-?\d+", attributes.get("axis", ""))]


class Graph:
    """A symbol and its parameters, on their way to ONNX. `known` names what can be translated.

    Attributes:
        params: The parameters by their plain names.
        labels: The inputs that only training reads.
    """

    def __init__(self, symbol: mx.sym.Symbol, params: dict[str, Any], known: set[str]) -> None:
        self._json = json.loads(symbol.tojson())
        self._nodes = self._json["nodes"]
        self._make_names_unique()
        _require_known({node["op"] for node in self._nodes} - known)
        self.params = {
            name.removeprefix("arg:").removeprefix("aux:"): value for name, value in params.items()
        }
        self._inputs = [name for name in self.symbol().list_inputs() if name not in self.params]
        read = [
            self._nodes[source[0]]["name"]
            for node in self._nodes
            for place, source in enumerate(node["inputs"])
            if place != _LABEL_PLACES.get(node["op"])
        ]
        self.labels = set(self._inputs) - {*read, *symbol.list_outputs()}

    def _make_names_unique(self) -> None:
        """ONNX knows a value by its name alone, and a layer that runs twice repeats its names."""
        nodes, heads = self._nodes, self._json["heads"]
        variables: dict[str, int] = {}
        for source in [*(source for node in nodes for source in node["inputs"]), *heads]:
            if nodes[source[0]]["op"] == "null":  # Two of one name are one parameter.
                source[0] = variables.setdefault(nodes[source[0]]["name"], source[0])
        taken = set(variables)
        for place in dict.fromkeys([*(head[0] for head in heads), *range(len(nodes))]):
            if nodes[place]["op"] != "null":
                if nodes[place]["name"] in taken:
                    nodes[place]["name"] += f"~{place}"
                taken.add(nodes[place]["name"])

    def place_of_output(self, name: str) -> int:
        """Returns where the symbol has an output. The exporter lists them as it meets them."""
        heads = [(self._nodes[head[0]]["name"], head[1]) for head in self._json["heads"]]
        names = [node for node, _ in heads]
        return (names if name in names else [f"{node}{i}" for node, i in heads]).index(name)

    def inputs_for(self, shapes: Sequence[Any]) -> list[str]:
        """Returns the inputs that the caller's shapes describe. The labels' may be left out."""
        data = [name for name in self._inputs if name not in self.labels]
        if len(shapes) not in (len(self._inputs), len(data)):
            raise ValueError(
                f"export_model: in_shapes must have a shape for each of {data}, got {len(shapes)}. "
                "Any of those that is a parameter is missing from params"
            )
        return self._inputs if len(shapes) == len(self._inputs) else data

    def prepare(self, shapes: dict[str, Any]) -> None:
        """Makes constants of the labels, and spells out the defaults that the exporter misses."""
        for node in self._nodes:
            node["attrs"] = {**_DEFAULTS.get(node["op"], {}), **node.get("attrs", {})}
            if node["op"] == "BatchNorm" and is_set(node["attrs"], "fix_gamma", True):
                # MXNet ignores this gamma, which weight decay has often shrunk.
                gamma = self._nodes[node["inputs"][1][0]]["name"]
                self.params[gamma] = self.params[gamma].as_nd_ndarray().ones_like()
        curious = [
            n for n in self._nodes if n["op"] in _NEED_RANKS or is_set(n["attrs"], "exclude")
        ]
        sources = [source for node in curious for source in node["inputs"]]
        everything = self.symbol(heads=sources + self._json["heads"])
        known = {**{name: value.shape for name, value in self.params.items()}, **shapes}
        arguments, outputs, _ = everything.infer_shape(
            **{name: tuple(known[name]) for name in everything.list_inputs() if name in known}
        )
        if outputs is None:
            raise ValueError(f"export_model: in_shapes leave some shapes unknown, got {shapes}")
        ranks = (len(shape) for shape in outputs)
        for node in curious:
            attributes, own = node["attrs"], [next(ranks) for _ in node["inputs"]]
            attributes[RANKS] = json.dumps(own)
            if is_set(attributes, "exclude"):  # Of a reduction. The exporter would ignore it.
                others = set(range(own[0])) - {axis % own[0] for axis in axes_of(attributes)}
                attributes.update(exclude="False", axis=str(sorted(others)))
        for name, shape in zip(everything.list_arguments(), arguments):
            if name in self.labels:
                self.params[name] = mx.nd.zeros(shape, mx.cpu())

    def symbol(self, **changes: Any) -> mx.sym.Symbol:
        """Returns the graph as it is now."""
        return mx.sym.load_json(json.dumps({**self._json, **changes}))


def _require_known(missing: set[str]) -> None:
    for operator in reversed(_ADVICE):  # A loss brings other operators, which would only confuse.
        if operator in missing:
            raise NotImplementedError(f"ONNX has nothing like {operator}. {_ADVICE[operator]}")
    if missing:
        raise NotImplementedError(
            f"MXNet cannot translate {', '.join(sorted(missing))} to ONNX. Write that part with "
            "the operators that mx.onnx.get_operator_support() lists, or leave it out of the graph."
        )
