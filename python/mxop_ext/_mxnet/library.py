"""Finds and loads libmxop_ext.so, and asks it how it runs."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from . import host  # noqa: F401  It must run before MXNet is imported.

# isort: split
import mxnet as mx

from . import patches
from .operators import library_path, operator_function
from .trainers import OverflowTest
from .value_errors import CAN_FAIL

try:
    VERSION = importlib.metadata.version("mxop_ext")
except importlib.metadata.PackageNotFoundError:  # A source tree beside a plain CMake build.
    VERSION = "unknown"


@contextlib.contextmanager
def _only_adding() -> Iterator[None]:
    """Afterwards puts back every attribute that MXNet's modules had, and keeps the new ones.

    ``mx.library.load`` makes the functions of all operators anew, in some twenty modules. That
    drops whatever wrapped them, such as the casts of ``amp.init``. It also copies all of
    ``mx.nd.op`` over ``mx.nd``, down to ``__name__``, and likewise for ``mx.sym``.
    """
    modules = [m for name, m in sys.modules.copy().items() if m and name.startswith("mxnet.")]
    before = [(vars(m), dict(vars(m)), list(vars(m).get("__all__", ()))) for m in modules]
    try:
        yield
    finally:
        for attributes, old, listed in before:
            for operator in CAN_FAIL:  # A load of the bare library left them unchecked.
                old.pop(operator, None)
            attributes.update(old)
            # Each load appends all names again.
            if names := list(old.get("__all__", ()))[len(listed) :]:
                known = set(listed)
                old["__all__"][len(listed) :] = [name for name in names if name not in known]


def load(has_overflow: OverflowTest) -> None:
    """Registers the operators, adds them to ``mx.nd`` and ``mx.sym``, and mends MXNet's own."""
    path = library_path()
    if not os.path.isfile(path):
        raise ImportError(
            f"mxop_ext: {path} does not exist. Run `pip install .` in the sources, or "
            "set MXOP_LIBRARY to a libmxop_ext.so that CMake built."
        )
    patches.apply(has_overflow)
    try:
        with _only_adding():
            mx.library.load(path, verbose=False)
    except mx.MXNetError as error:
        # The loader refuses a plugin for another MXNet or toolkit before the plugin can say so.
        cure = ""
        if "cannot open shared object" in str(error) or "undefined symbol" in str(error):
            cure = "\nTo rebuild it for this MXNet, run `pip install .` in the mxop_ext sources."
        raise ImportError(f"MXNet could not load {path}: {error}{cure}") from None
    # MXNet 2.0 closes a library at exit through libdl.so, and prints a traceback where glibc no
    # longer has that file. The plugin stays loaded anyway, so its handle is never let go.
    for handle in getattr(mx.library, "loaded_libs", [])[-1:]:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))


@dataclass(frozen=True)
class RuntimeInfo:
    """How the plugin runs in this process.

    Attributes:
        version: The version of the loaded library.
        isa: The instruction set of the CPU kernels: "baseline", "avx2", "avx512", "avx512vnni" or
            "avx512bf16".
        threads: The number of threads that MXNet gives a CPU operator.
        cuda: Whether the library has CUDA kernels.
    """

    version: str
    isa: str
    threads: int
    cuda: bool


def runtime_info() -> RuntimeInfo:
    """Returns the instruction set, thread count and CUDA support in use.

    Example:
        >>> mxop_ext.runtime_info().isa.startswith(("baseline", "avx2", "avx512"))
        True
    """
    with mx.cpu():
        text = operator_function("_mxop_runtime_info", mx.nd.NDArray)()
    return RuntimeInfo(**json.loads(text.asnumpy().tobytes()))
