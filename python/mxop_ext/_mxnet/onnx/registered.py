"""Runs the translations in MXNet's registry: its own, and those that a program has added."""

from __future__ import annotations

import importlib
import re
import types
from typing import Any

import numpy as np
import onnx
from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph
from mxnet.onnx.mx2onnx._op_translations import _op_translations_opset12, _op_translations_opset13
from onnx import numpy_helper

from .node import Node, type_code

_TYPES = ["bool", *(f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (16, 32, 64))]
# Sets the names that a translation derives from its node's apart from those of its inputs.
_MARK = "\N{REPLACEMENT CHARACTER}"


def _add_constant(values: Any, name: str, initializer: list[Any], dtype: Any = "int64") -> None:
    initializer.append(numpy_helper.from_array(np.array(values, dtype), name))


def _add_typed_constant(name: str, value: Any, context: dict[str, Any]) -> None:
    _add_constant(value, name, context["initializer"], value.dtype)


def _mend_mxnets_modules() -> None:
    codes = {np.dtype(name): type_code(name) for name in [*_TYPES, "int8", "uint8"]}
    tables = types.SimpleNamespace(  # They read these from a module that newer versions lack.
        NP_TYPE_TO_TENSOR_TYPE=codes,
        TENSOR_TYPE_TO_NP_TYPE={code: dtype for dtype, code in codes.items()},
    )
    vars(onnx).setdefault("mapping", tables)
    for module in (_op_translations_opset12, _op_translations_opset13):
        if module.onnx is None:  # onnx was installed after MXNet's import, which registered none.
            importlib.reload(module)
        # Theirs hand ONNX the bits of a float16 as an integer, which it takes for the value.
        module.create_tensor = _add_constant
        module.create_const_scalar_node = module.create_const_node = _add_typed_constant


_mend_mxnets_modules()


def registered(opset: int) -> dict[str, Any]:
    """Returns the registry's translation of each operator, for an operator set."""
    versions = [version for version in sorted(MXNetGraph.registry_) if version <= max(opset, 12)]
    return {name: f for version in versions for name, f in MXNetGraph.registry_[version].items()}


def opsets_of_programs(operators: set[str]) -> list[int]:
    """Returns the operator sets for which a program has registered one of these operators."""
    return [
        version
        for version, table in MXNetGraph.registry_.items()
        if any(not is_mxnets(table[name]) for name in operators & table.keys())
    ]


def is_mxnets(translation: Any) -> bool:
    """Tells MXNet's own translations from a program's."""
    return getattr(translation, "__module__", "").startswith("mxnet.")


def run_registered(node: Node, **changed_options: Any) -> list[str]:
    """Translates a node with the registry's function, and returns the names of its outputs."""
    draft, name = node.draft, node.name + _MARK
    translation, source = registered(draft.opset)[node.operator], {**node.source, "name": name}
    if is_mxnets(translation):  # They know one spelling of each value, and guess at the defaults.
        options = {**node.options, **changed_options}
        source["attrs"] = {key: str(v) for key, v in options.items() if v not in (None, ())}
    known = len(draft.constants)
    made = translation(
        source,
        is_input=False,
        mx_graph=draft.graph.nodes,
        weights=draft.weights,
        proc_nodes=draft.nodes,
        initializer=draft.constants,
        outputs_lookup=draft.graph.outputs,
        idx=node.place,
        opset_version=draft.opset,
    )
    made = [m for m in (made if isinstance(made, list) else made[0]) if hasattr(m, "op_type")]
    constants, draft.constants[known:] = draft.constants[known:], []

    new_names: dict[str, str] = {}
    for constant in constants:
        new_names[constant.name] = constant.name = node.new_name()
        node.constants.append(constant)
    for step in made:
        step.input[:] = [new_names.get(old, old) for old in step.input]
        new_names.update({old: node.new_name() for old in step.output if old})
        step.output[:] = [new_names.get(old, old) for old in step.output]
        step.name = node.new_name()
        node.made.append(step)
    # The outputs have the node's name, with a number if there are several.
    numbered = re.compile(re.escape(name) + r"\d*")
    outputs = sorted(filter(numbered.fullmatch, new_names), key=lambda old: (len(old), old))
    return [new_names[old] for old in outputs] or list(made[-1].output)
