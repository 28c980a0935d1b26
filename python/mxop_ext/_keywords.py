"""Makes ``mx.nd.mxop_margin_softmax_loss`` check the names of its optional inputs.

MXNet's generated functions pass on only the arrays that were given, in order and without their
names. So the library cannot tell ``sample_m3=a`` from ``sample_m2=a``: only Python can.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import mxnet as mx

CHECKED_OPERATOR = "mxop_margin_softmax_loss"
_FLAGS = {
    "sample_m2": "use_sample_m2",
    "sample_m3": "use_sample_m3",
    "hard_above": "use_hard_negatives",
    "hard_shift": "use_hard_negatives",
}


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*inputs: Any, **keywords: Any) -> Any:
        for name, flag in _FLAGS.items():
            value = keywords.get(flag, False)
            if keywords.get(name) is not None and str(value) not in ("True", "true", "1"):
                raise mx.MXNetError(
                    f"{CHECKED_OPERATOR}: {flag} must be True with {name}, got {value}"
                )
        return function(*inputs, **keywords)

    return checked


@functools.cache
def check_keywords_from_now_on() -> None:
    """Wraps the function each time that ``mx.library.load`` makes it, which is at every load."""
    generate = mx.library._make_ndarray_function

    def generate_checked(handle: Any, name: str, function_name: str) -> Any:
        function = generate(handle, name, function_name)
        return _checked(function) if name == CHECKED_OPERATOR else function

    mx.library._make_ndarray_function = generate_checked
