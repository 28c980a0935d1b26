"""Makes graphs with the plugin's operators raise their errors at the call: see value_errors.py.

That covers hybridized blocks, imported ones, and the executors under ``Module``.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import mxnet as mx

from .labels import LABEL_TYPES
from .value_errors import (
    CAN_FAIL,
    INVERTING,
    LABELLED,
    QR,
    check_labels,
    is_on,
    named_classes,
    note_checked_qr,
    reads_labels,
)

# These hand on their first input's values.
_KEEP_VALUES = {
    *("Reshape", "Flatten", "squeeze", "expand_dims", "BlockGrad", "_copy"),
    *("_np_reshape", "_npx_reshape", "_np_squeeze", "_np_copy"),
}
Node = dict[str, Any]


class _Checks:
    """What must be done around each run of one graph."""

    def __init__(self, symbol: mx.sym.Symbol) -> None:
        #: Operators whose labels are among the inputs, with the options, the names of the weight
        #: and the labels, and the labels' casts.
        self._before: list[tuple[str, dict[str, str], str, str, list[str]]] = []
        self._others: set[str] = set()
        text = symbol.tojson()
        if not any(f'"{operator}"' in text for operator in CAN_FAIL):
            return
        nodes = json.loads(text)["nodes"]
        for node in filter(_is_checked, nodes):
            options = node.get("attrs", {})
            if node["op"] in LABELLED:
                weight, label = (nodes[entry[0]] for entry in node["inputs"][1:3])
                label, casts = _source_of(label, nodes)
                if label["op"] == "null" and (weight["op"] == "null" or named_classes(options)):
                    self._before.append((node["op"], options, weight["name"], label["name"], casts))
                    continue
            self._others.add(node["op"])
        self._others.update(node["op"] for node in _in_bodies(nodes) if _is_checked(node))

    def __bool__(self) -> bool:
        return bool(self._before or self._others)

    def before(self, inputs: Mapping[str, Any], training: bool) -> None:
        """Raises the error of a bad label among the graph's inputs."""
        for operator, options, weight, label, casts in self._before:
            if reads_labels(operator, training):
                check_labels(operator, options, inputs.get(weight), inputs.get(label), casts)
        if QR in self._others:
            note_checked_qr()

    def after(self, outputs: Any, training: bool) -> None:
        """Waits for the graph, if it can fail in any other way."""
        if not any(
            operator in INVERTING or (operator in LABELLED and reads_labels(operator, training))
            for operator in self._others
        ):
            return
        errors = []
        for output in outputs if isinstance(outputs, (list, tuple)) else [outputs]:
            try:
                output.wait_to_read()
            except mx.MXNetError as error:  # The other outputs may have errors of their own.
                errors.append(error)
        if errors:
            del errors[1:]
            raise errors.pop()


def _is_checked(node: Node) -> bool:
    return node["op"] in CAN_FAIL and is_on(node.get("attrs", {}), "check", True)


def _source_of(label: Node, nodes: list[Node]) -> tuple[Node, list[str]]:
    """Returns the node before all that only reshape or cast the labels, and those casts."""
    casts: list[str] = []
    while True:
        if label["op"] in ("Cast", "cast") and label["attrs"]["dtype"] in LABEL_TYPES:
            casts.insert(0, label["attrs"]["dtype"])
        elif label["op"] not in _KEEP_VALUES:
            return label, casts
        label = nodes[label["inputs"][0][0]]


def _in_bodies(nodes: list[Node]) -> Iterator[Node]:
    """Yields the nodes within loops, branches and partitions."""
    for node in nodes:
        for body in node.get("subgraphs", []):
            yield from body["nodes"]
            yield from _in_bodies(body["nodes"])


class _CheckedGraph:
    """Stands in for the ``CachedOp`` of a hybridized or imported block."""

    def __init__(self, graph: mx.nd.CachedOp, names: list[str], checks: _Checks) -> None:
        self._graph, self._names, self._checks = graph, names, checks
        self._register_op_hook = graph._register_op_hook

    def __call__(self, *inputs: Any) -> Any:
        training = mx.autograd.is_training()
        self._checks.before(dict(zip(self._names, inputs)), training)
        outputs = self._graph(*inputs)
        self._checks.after(outputs, training)
        return outputs


def build_checked(build: Any, block: Any, *inputs: Any) -> None:
    """Puts the checks around a block's graph, if it needs them."""
    build(block, *inputs)
    symbol = block._cached_graph[1]
    if checks := _Checks(symbol):
        block._cached_op = _CheckedGraph(block._cached_op, symbol.list_inputs(), checks)


def forward_checked(forward: Any, executor: Any, /, is_train: bool = False, **inputs: Any) -> Any:
    """Puts them around an executor's."""
    if "_mxop_checks" not in vars(executor):
        executor._mxop_checks = _Checks(executor._symbol)
    if not (checks := executor._mxop_checks):
        return forward(executor, is_train, **inputs)
    checks.before({**executor.arg_dict, **inputs}, is_train)
    outputs = forward(executor, is_train, **inputs)
    checks.after(outputs, is_train)
    return outputs
