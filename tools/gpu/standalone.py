"""Runs the CUDA kernels through standalone.cc, with NumPy arrays and without MXNet."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

NumpyArray = np.ndarray[Any, Any]

# In the order of the enumerators in src/kernel/types.h.
_TYPES = ["float32", "float64", "float16", "uint8", "int32", "int8", "int64"]
_REQUESTS = ["null", "write", "add"]
_MOST_ARRAYS = 8


class OperatorError(Exception):
    """What MXNet would raise as an MXNetError."""


class _Array(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int),
        ("request", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("sizes", ctypes.c_int64 * 8),
    )


class _Node(ctypes.Structure):
    _fields_ = (
        ("op", ctypes.c_char_p),
        ("attributes", ctypes.POINTER(ctypes.c_char_p)),
        ("inputs", ctypes.POINTER(_Array)),
        ("outputs", ctypes.POINTER(_Array)),
        ("input_grads", ctypes.POINTER(_Array)),
        ("output_grads", ctypes.POINTER(_Array)),
        ("output_count", ctypes.c_int),
        ("visible_count", ctypes.c_int),
    )


class Library:
    """The shared library that build.py makes."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))

    def call(self, name: str, *arguments: Any) -> None:
        """Calls one of its functions."""
        function = getattr(self._library, f"mxop_{name}")
        function.restype = ctypes.c_char_p
        if error := function(*arguments):
            raise OperatorError(error.decode())


class Node:
    """One operator, with all its arrays on the device."""

    def __init__(
        self,
        library: Library,
        operator: str,
        options: dict[str, Any],
        inputs: list[NumpyArray],
        slots: Sequence[int] = (),
    ) -> None:
        """`slots` are the inputs' places among all of the operator's, if some are left out."""
        self._library, self._slots = library, slots or range(len(inputs))
        words = [str(word).encode() for item in options.items() for word in item]
        lists = [(_Array * _MOST_ARRAYS)(*[_Array(type=-1)] * _MOST_ARRAYS) for _ in range(4)]
        self._node = _Node(operator.encode(), (ctypes.c_char_p * (len(words) + 1))(*words), *lists)
        for slot, array in zip(self._slots, inputs):
            self._upload(self._node.inputs[slot], array)
        library.call("infer", ctypes.byref(self._node))
        for index in range(self._node.output_count):
            output = self._node.outputs[index]
            # Not zeros, so that an element that no kernel writes shows.
            self._upload(output, np.full(output.sizes[: output.rank], 99, _TYPES[output.type]))

    def _upload(self, target: _Array, array: NumpyArray, request: str = "write") -> None:
        memory, size = ctypes.c_void_p(), ctypes.c_size_t(array.nbytes)
        self._library.call("allocate", ctypes.byref(memory), size)
        weakref.finalize(self, self._library.call, "free", memory)
        if array.size:
            self._library.call("copy", memory, np.ascontiguousarray(array).ctypes, size, 1)
        target.data, target.rank = memory, array.ndim
        target.type, target.request = _TYPES.index(array.dtype.name), _REQUESTS.index(request)
        target.sizes[: array.ndim] = array.shape

    def _download(self, source: _Array) -> NumpyArray:
        array = np.empty(source.sizes[: source.rank], _TYPES[source.type])
        if array.size:
            memory, size = ctypes.c_void_p(source.data), ctypes.c_size_t(array.nbytes)
            self._library.call("copy", array.ctypes, memory, size, 0)
        return array

    def set_input_grad(self, index: int, initial: NumpyArray, request: str) -> None:
        """Gives an input a gradient buffer."""
        self._upload(self._node.input_grads[self._slots[index]], initial, request)

    def set_output_grad(self, index: int, grad: NumpyArray) -> None:
        """Gives an output its gradient."""
        self._upload(self._node.output_grads[index], grad)

    def run(self, backward: bool) -> None:
        """Runs one pass, and waits for it."""
        self._library.call("run", ctypes.byref(self._node), int(backward))

    def outputs(self) -> list[NumpyArray]:
        """Returns the visible outputs."""
        return [self._download(self._node.outputs[i]) for i in range(self._node.visible_count)]

    def input_grad(self, index: int) -> NumpyArray:
        """Returns an input's gradient buffer."""
        return self._download(self._node.input_grads[self._slots[index]])
