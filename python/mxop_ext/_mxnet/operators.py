"""Finds the plugin's operators, and calls one on any of MXNet's four kinds of array."""

from __future__ import annotations

import ctypes
import functools
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable, TypeVar

import mxnet as mx
from mxnet.base import _LIB, NDArrayHandle, OpHandle, c_str, check_call
from mxnet.ndarray.register import _make_ndarray_function
from mxnet.symbol.numpy import _Symbol as NumpySymbol
from mxnet.symbol.register import _make_symbol_function

from .array_calls import with_checks

#: An NDArray, a Symbol, an ``mx.np.ndarray`` or its symbol.
Array = TypeVar("Array", mx.nd.NDArray, mx.sym.Symbol)

# Subclasses first.
_KINDS = {
    mx.np.ndarray: "an mx.np.ndarray",
    mx.nd.NDArray: "an NDArray",
    NumpySymbol: "an mx.np symbol",
    mx.sym.Symbol: "a Symbol",
}


def library_path() -> str:
    """Returns the absolute path of the plugin, for ``mx.library.load`` in other programs.

    The environment variable ``MXOP_LIBRARY`` selects another build.

    Example:
        >>> mx.library.load(mxop_ext.library_path(), verbose=False)
        >>> callable(mx.sym.AmSoftmax)
        True
    """
    installed = Path(__file__).parents[1] / "libmxop_ext.so"
    return str(Path(os.environ.get("MXOP_LIBRARY") or installed).absolute())


def registered_operators() -> list[str]:
    """Returns the names that the plugin's public operators have in saved graphs."""
    names = {n for n in dir(mx.nd) if n.startswith("mxop_") or n in ("AmSoftmax", "LSoftmax")}
    return sorted(names - {"mxop_patch_second_order"})  # A check, which no graph holds.


def kind_of(value: object) -> type | None:
    """Returns which of the four kinds of array the value is, if any."""
    return next((kind for kind in _KINDS if isinstance(value, kind)), None)


def is_numpy(value: object) -> bool:
    """Returns whether the value is an ``mx.np.ndarray`` or its symbol."""
    return isinstance(value, (mx.np.ndarray, NumpySymbol))


def operator_handle(operator: str) -> ctypes.c_void_p:
    """Returns MXNet's handle of a registered operator."""
    handle = OpHandle()
    check_call(_LIB.NNGetOpHandle(c_str(operator), ctypes.byref(handle)))
    return handle


def second_handle(handle: ctypes.c_void_p) -> ctypes.c_void_p:
    """Returns another handle of the same array, at the same place in the graph."""
    copy = NDArrayHandle()
    check_call(_LIB.MXShallowCopyNDArray(handle, ctypes.byref(copy)))
    return copy


@functools.cache
def operator_function(operator: str, kind: type) -> Callable[..., Any]:
    """Returns MXNet's generated function for the operator, for one kind of array."""
    # The generators tell from this prefix alone that a function deals in mx.np arrays.
    prefix = "_npx_" if kind in (mx.np.ndarray, NumpySymbol) else ""
    names = operator_handle(operator), prefix + operator, operator
    if issubclass(kind, mx.sym.Symbol):
        return _make_symbol_function(*names)
    return with_checks(operator, _make_ndarray_function(*names))


def options_for(operator: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of the options that the operator has."""
    return {name: value for name, value in options.items() if name in _arguments_of(operator)}


@functools.cache
def _arguments_of(operator: str) -> frozenset[str]:
    return frozenset(inspect.signature(operator_function(operator, mx.sym.Symbol)).parameters)


def invoke(operator: str, inputs: dict[str, Any], name: str | None, **options: object) -> Any:
    """Applies the operator, which checks its own shapes, types and options.

    After the first, the inputs of a symbol may be None: MXNet then makes variables for them.
    Several outputs come back as a tuple.
    """
    (first_name, first), *others = inputs.items()
    kind = kind_of(first)
    if kind is None:
        raise TypeError(
            f"{operator}: {first_name} must be an NDArray, a Symbol or an mx.np array, "
            f"got {describe_kind(first)}"
        )
    symbolic = issubclass(kind, mx.sym.Symbol)
    for input_name, value in others:
        if kind_of(value) is not kind and not (symbolic and value is None):
            raise TypeError(
                f"{operator}: {input_name} must be {_KINDS[kind]} like {first_name}, "
                f"got {describe_kind(value)}"
            )
    result = operator_function(operator, kind)(**inputs, **options, name=name)
    # A legacy symbol holds all its outputs. The other kinds come as a list.
    several = isinstance(result, list) or (kind is mx.sym.Symbol and len(result) > 1)
    return tuple(result) if several else result


def describe_kind(value: object) -> str:
    """Says what a value is, for a message."""
    kind = kind_of(value)
    return _KINDS[kind] if kind else f"{type(value).__module__}.{type(value).__qualname__}"
