"""Sends the calls of MXNet's ONNX exporter to the mended one, which is imported on first use."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import mxnet as mx


@functools.cache
def patch_onnx() -> None:
    """Mends ``mx.onnx.export_model``. ``import mxop_ext`` calls this, and later calls do nothing.

    The exporter gains ``matmul``, ``batch_l2_norm_squared``, ``AmSoftmax`` and ``LSoftmax`` at
    inference, the heads' ``logits``, and more of MXNet's own operators and options. What it cannot
    translate rightly raises ``NotImplementedError``, with the operator's name.
    ``mx.onnx.get_operator_support()`` lists the operators.

    A model uses ONNX's operator set 13, or the first later one that has all that it needs. AMP's
    casts are left out. Give no shape for ``AmSoftmax``'s label, and the model has no such input.

    Example:
        >>> import tempfile, onnx
        >>> lengths = mxop_ext.batch_l2_norm_squared(mx.sym.var("x"))
        >>> with tempfile.NamedTemporaryFile() as file:
        ...     path = mx.onnx.export_model(lengths, {}, [(2, 3)], onnx_file_path=file.name)
        ...     print([node.op_type for node in onnx.load(path).graph.node])
        ['Flatten', 'ReduceSumSquare']
    """
    if mx.__version__.startswith("1.9."):  # Other versions have other exporters.
        for name in ("export_model", "get_operator_support"):
            # The function keeps its identity, since other modules may have imported it already.
            function = getattr(mx.onnx.mx2onnx._export_model, name)
            function.__signature__ = inspect.signature(function)
            function.__code__, function.__defaults__ = _forward.__code__, None
            function.__kwdefaults__ = {"_name": name}


def _forward(*arguments: Any, _name: str, **options: Any) -> Any:
    """Runs with the globals of MXNet's module, so its import is absolute."""
    from mxop_ext._mxnet.onnx import export

    return getattr(export, _name)(*arguments, **options)
