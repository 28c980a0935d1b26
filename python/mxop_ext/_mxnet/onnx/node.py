"""What a translation works with: one of MXNet's nodes, and the ONNX nodes that it becomes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Callable, Union

import numpy as np
from onnx import helper, numpy_helper

from .graph import Graph, claim, options_of

#: For a slice: beyond the end of any axis.
END = 2**63 - 1


def type_code(dtype: Any) -> int:
    """Returns ONNX's number for a NumPy type."""
    return numpy_helper.from_array(np.zeros(1, dtype)).data_type


class Draft:
    """An ONNX graph under construction. With `dynamic` it must serve other shapes too."""

    def __init__(self, graph: Graph, opset: int, dynamic: bool) -> None:
        self.graph, self.opset, self.dynamic = graph, opset, dynamic
        self.names = set(graph.values)
        self.nodes: list[Any] = []
        self.weights = {name: value.asnumpy() for name, value in graph.params.items()}
        self.constants = [numpy_helper.from_array(v, name) for name, v in self.weights.items()]


class Node:
    """One of MXNet's nodes. Its methods add to the translation, and return the new value's name.

    Attributes:
        options: Each of the operator's options, by name.
        inputs: The inputs' names, as `shapes`, `ranks` and `dtypes` are their properties.
        outputs: The outputs that the graph uses, by their place.
        dtype: The type of the first of those.
    """

    def __init__(self, draft: Draft, place: int) -> None:
        self.draft, self.place, self.source = draft, place, draft.graph.nodes[place]
        self.name: str = self.source["name"]
        self.operator: str = self.source["op"]
        self.options = options_of(self.source)
        operands = [draft.graph.outputs[s[0]][s[1]] for s in self.source["inputs"]]
        self.inputs = [value.name for value in operands]
        self.shapes = [value.shape for value in operands]
        self.ranks = [len(shape) for shape in self.shapes]
        self.dtypes = [value.dtype for value in operands]
        self.outputs = draft.graph.outputs[place]
        self.dtype = self.outputs[min(self.outputs)].dtype
        self.made: list[Any] = []
        self.constants: list[Any] = []

    def new_name(self) -> str:
        """Returns a name that no value has."""
        return claim(f"{self.name}/{len(self.made) + len(self.constants)}", self.draft.names)

    def add_many(self, count: int, operator: str, *inputs: str, **attributes: Any) -> list[str]:
        """Adds an ONNX node with `count` outputs."""
        outputs = [self.new_name() for _ in range(count)]
        self.made.append(helper.make_node(operator, inputs, outputs, outputs[0], **attributes))
        return outputs

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Adds an ONNX node."""
        return self.add_many(1, operator, *inputs, **attributes)[0]

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        """Adds a constant."""
        name = self.new_name()
        self.constants.append(numpy_helper.from_array(np.array(value).astype(dtype), name))
        return name

    def number(self, value: float) -> str:
        """Adds a constant of the result's type."""
        return self.constant(value, self.dtype)

    def cast(self, value: str, dtype: Any, of: Any = None) -> str:
        """Adds a conversion, unless the value is `of` that type already."""
        if of is not None and of == dtype:
            return value
        return self.add("Cast", value, to=type_code(dtype))

    def along(self, operator: str, value: str, axes: Iterable[int], **attributes: Any) -> str:
        """Adds a reduction, ``Squeeze`` or ``Unsqueeze``. ONNX would take no axes for all."""
        if not (axes := list(axes)):
            return value
        as_input_from = 13 if operator in ("Squeeze", "Unsqueeze", "ReduceSum") else 18
        if self.draft.opset >= as_input_from:
            return self.add(operator, value, self.constant(axes), **attributes)
        return self.add(operator, value, axes=axes, **attributes)

    def reshape(self, value: str, *sizes: int | str) -> str:
        """Adds a ``Reshape``. Each of `sizes` is a number, or the name of a vector of them."""
        return self.add("Reshape", value, self.vector(*sizes))

    def vector(self, *parts: int | str) -> str:
        """Joins numbers and vectors of integers."""
        if all(isinstance(part, int) for part in parts):
            return self.constant(parts)
        vectors = (p if isinstance(p, str) else self.constant([p]) for p in parts)
        return self.add("Concat", *vectors, axis=0)

    def sizes(self, value: str, axes: Iterable[int]) -> str:
        """Adds the vector of some axes' sizes, as they are when the model runs."""
        return self.add("Gather", self.add("Shape", value), self.constant(list(axes)))

    def positions(self, value: str, axis: int) -> str:
        """Adds the integers from 0 to the last place on an axis."""
        size = self.add("Gather", self.add("Shape", value), self.constant(axis))
        return self.add("Range", self.constant(0), size, self.constant(1))

    def part(self, value: str, axis: int, begin: int, end: int) -> str:
        """Adds a slice along one axis."""
        return self.add("Slice", value, *(self.constant([n]) for n in (begin, end, axis)))

    def transpose(self, value: str, order: Sequence[int]) -> str:
        """Adds a ``Transpose``, unless it would change nothing."""
        return value if list(order) == sorted(order) else self.add("Transpose", value, perm=order)

    def swap(self, value: str, rank: int, first: int = -2, second: int = -1) -> str:
        """Exchanges two axes, by default those of each matrix."""
        order = list(range(rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(value, order)

    def refuse(self, *options: str) -> None:
        """Refuses the node if one of these options is set."""
        for name in options:
            if (value := self.options[name]) not in (None, ()) and value is not False:
                raise NotImplementedError(f"there is no translation for {name}={value}")


#: Adds a node's ONNX nodes, and returns the name of its output, or those of several.
Translation = Callable[[Node], Union[str, Sequence[str]]]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*operators: str) -> Callable[[Translation], Translation]:
    """Makes a function the translation of MXNet's operators."""

    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(operators, translation))
        return translation

    return register
