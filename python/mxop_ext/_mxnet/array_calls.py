"""Makes the plugin's operators on arrays raise their errors at the call: see value_errors.py."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable

import mxnet as mx
from mxnet.ndarray.ndarray import _new_empty_handle

from .value_errors import (
    CAN_FAIL,
    INVERTING,
    LOSS,
    QR,
    check_labels,
    is_on,
    note_checked_qr,
    reads_labels,
)

_FLAGS = {
    "sample_m2": "use_sample_m2",
    "sample_m3": "use_sample_m3",
    "hard_above": "use_hard_negatives",
    "hard_shift": "use_hard_negatives",
}


def with_checks(operator: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns MXNet's generated function for arrays, with the checks that its operator needs."""
    if operator not in CAN_FAIL:
        return function

    @functools.wraps(function)
    def checked(*inputs: Any, **keywords: Any) -> Any:
        if operator == LOSS:
            _require_flags(keywords)
        elif operator == "LSoftmax":
            _refuse_schedule(keywords)
        if not is_on(keywords, "check", True):
            return function(*inputs, **keywords)
        if operator in INVERTING:
            return _call_and_wait(function, INVERTING[operator], inputs, keywords)
        if operator == QR:
            note_checked_qr()
        elif reads_labels(operator, mx.autograd.is_training()):
            given = {**dict(zip(("data", "weight", "label"), inputs)), **keywords}
            check_labels(operator, keywords, given.get("weight"), given.get("label"))
        return function(*inputs, **keywords)

    return checked


def _call_and_wait(
    function: Callable[..., Any], outputs: int, inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    first = inputs[0] if inputs else keywords.get("a")
    if keywords.get("out") is None and outputs > 1:
        # MXNet would drop the hidden outputs while the error is pending, and so never free them.
        kind = mx.np.ndarray if isinstance(first, mx.np.ndarray) else mx.nd.NDArray
        keywords["out"] = [kind(_new_empty_handle()) for _ in range(outputs)]
        result = function(*inputs, **keywords)[0]
    else:
        result = function(*inputs, **keywords)
    (result[0] if isinstance(result, (list, tuple)) else result).wait_to_read()
    return result


def _require_flags(keywords: dict[str, Any]) -> None:
    """MXNet passes on only the arrays that were given, in order and without their names.

    So the library cannot tell ``sample_m3=a`` from ``sample_m2=a``: only Python can.
    """
    for name, flag in _FLAGS.items():
        if keywords.get(name) is not None and not is_on(keywords, flag, False):
            got = keywords.get(flag, False)
            raise mx.MXNetError(f"{LOSS}: {flag} must be True with {name}, got {got}")


def _refuse_schedule(keywords: dict[str, Any]) -> None:
    """A call on arrays leaves no node behind that could remember beta."""
    try:
        scale, beta, least = (
            float(keywords.get(name, default))
            for name, default in (("scale", 1), ("beta", 1), ("beta_min", 0))
        )
    except (TypeError, ValueError):
        return  # The operator says what is wrong with them.
    if 0 <= scale < 1 and beta > least and mx.autograd.is_training() and not os.environ.get("BETA"):
        raise mx.MXNetError(
            f"LSoftmax: scale must be 1 in a call on arrays, which cannot remember beta, got "
            f"{scale:g}. Hybridize the block, or leave scale out and pass each step's "
            "beta=max(beta * scale**step, beta_min)"
        )


def generate_checked(generate: Any, handle: Any, name: str, function_name: str) -> Any:
    """Wraps the functions in ``mx.nd`` each time that ``mx.library.load`` makes them anew."""
    return with_checks(name, generate(handle, name, function_name))
