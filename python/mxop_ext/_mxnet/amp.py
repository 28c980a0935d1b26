"""Has ``amp.convert_symbol`` keep the plugin's operators in float32.

``convert_model`` and ``convert_hybrid_block`` go through it. It takes an operator that is in none
of its lists to accept 16 bits: it fails on those that do not, and narrows the loss's centres.

The names cannot go into AMP's own list. A caller's ``fp32_ops`` replaces that, and ``amp.init``
reads it too and would put ``amp_cast``, which fails on a CPU for int64 and float64, before every
input of ``mx.sym.AmSoftmax``. So they join the list where it is handed to MXNet's library.
"""

from __future__ import annotations

import functools
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, c_str_array, mx_uint

# The places of the float32 operators among the arguments of MXReducePrecisionSymbol.
_COUNT, _NAMES = 9, 15
# It only ever meets the loss's type. And once the conversion knows the type of its output, it asks
# ClassMarginFace's `take` for one, which fails while that of the labels is unknown.
_LEFT_OUT = "_mxop_follow"


@functools.cache
def convert_in_float32(*operators: str) -> None:
    """Adds the operators to the float32 ones of every conversion from now on."""
    if not mx.__version__.startswith("1."):  # The places are those of MXNet 1.
        return
    convert = _LIB.MXReducePrecisionSymbol
    added = [operator for operator in operators if operator != _LEFT_OUT]

    def convert_with_operators(*given: Any) -> int:
        arguments = list(given)
        names = [*(name.decode() for name in arguments[_NAMES]), *added]
        arguments[_COUNT], arguments[_NAMES] = mx_uint(len(names)), c_str_array(names)
        return convert(*arguments)

    _LIB.MXReducePrecisionSymbol = convert_with_operators
