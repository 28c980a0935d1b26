"""Reads a node's options as MXNet does, from the types and defaults that its operator declares.

A graph stores the text that its author wrote: ``1`` or ``True``, ``3`` or ``[3]``, or nothing.
"""

from __future__ import annotations

import ctypes
import functools
import re
from typing import Any

from mxnet.base import _LIB, check_call


@functools.cache
def _declared(operator: str) -> dict[str, str]:
    """Returns each argument's description, such as ``int or None, optional, default='-1'``."""
    handle, count = ctypes.c_void_p(), ctypes.c_uint()
    names, types, texts = (ctypes.POINTER(ctypes.c_char_p)() for _ in range(3))
    unused = [ctypes.c_char_p() for _ in range(4)]
    check_call(_LIB.NNGetOpHandle(operator.encode(), ctypes.byref(handle)))
    results = (*unused[:2], count, names, types, texts, *unused[2:])
    check_call(_LIB.MXSymbolGetAtomicSymbolInfo(handle, *map(ctypes.byref, results)))
    return {names[i].decode(): types[i].decode() for i in range(count.value)}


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


def options_of(operator: str, attributes: dict[str, str]) -> dict[str, Any]:
    """Returns the value of each of the operator's options, whether given or not."""
    options = {}
    for name, declaration in _declared(operator).items():
        kind, has_default, default = declaration.partition("default=")
        if name in attributes or has_default:
            options[name] = _parse(attributes.get(name, default.strip("'")), kind)
    return options
