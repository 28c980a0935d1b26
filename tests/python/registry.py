"""What MXNet's registry says about the plugin's operators, the internal ones included."""

from __future__ import annotations

import ctypes

from mxnet.base import _LIB, OpHandle, c_str, check_call

from records import RECORDS


def operators() -> list[str]:
    """Returns the names of the forward and the backward operators."""
    count, names = ctypes.c_uint(), ctypes.POINTER(ctypes.c_char_p)()
    public = [record.operator for record in RECORDS if record.function]  # Loads the plugin.
    check_call(_LIB.MXListAllOpNames(ctypes.byref(count), ctypes.byref(names)))
    found = (name.decode() for name in names[: count.value])
    return sorted(n for n in found if "mxop_" in n or n.removeprefix("_backward_") in public)


def arguments(operator: str) -> tuple[list[str], dict[str, str]]:
    """Returns the names of the inputs, and each option's type as the documentation gives it."""
    handle, count, unused = OpHandle(), ctypes.c_uint(), ctypes.byref(ctypes.c_char_p())
    names, types, docs = (ctypes.POINTER(ctypes.c_char_p)() for _ in range(3))
    check_call(_LIB.NNGetOpHandle(c_str(operator), ctypes.byref(handle)))
    results = map(ctypes.byref, (count, names, types, docs))
    check_call(_LIB.MXSymbolGetAtomicSymbolInfo(handle, unused, unused, *results, unused, unused))
    listed = {names[i].decode(): types[i].decode() for i in range(count.value)}
    inputs = [name for name, kind in listed.items() if kind.startswith("NDArray")]
    return inputs, {name: kind for name, kind in listed.items() if name not in inputs}
