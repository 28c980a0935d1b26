"""Which of the plugin's operators can fail on the values that they meet, and how that is found.

MXNet's engine keeps such an error until a result is read. Meanwhile it skips whatever shares an
array, scratch memory or a random generator with the failed work, even the freeing of memory. Once
the error is read, work that is still queued runs on arrays that were never written. So a call must
raise before anything else is queued. Bad labels are found on the host, before the operator is
queued at all. For a singular matrix, the call waits.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB

from .labels import read_labels

LOSS, QR = "mxop_margin_softmax_loss", "mxop_qr"
#: Their inputs begin with data, weight and label.
LABELLED = (LOSS, "AmSoftmax", "LSoftmax")
#: With the number of their outputs, hidden ones included.
INVERTING = {"mxop_inv": 1, "mxop_solve": 3, "mxop_lstsq": 4}
CAN_FAIL = (*LABELLED, *INVERTING, QR)

# The places of some arguments of MXAutogradBackwardEx.
_VARIABLE_COUNT, _GRADIENTS = 3, 8
_qr_is_recorded = threading.Event()


def is_on(options: Mapping[str, Any], flag: str, default: bool) -> bool:
    """Reads a flag as an operator does, from a value or from its text."""
    return str(options.get(flag, default)) in ("True", "true", "1")


def reads_labels(operator: str, training: bool) -> bool:
    """Returns whether one of LABELLED does so. The layers need none for a prediction."""
    return training or operator == LOSS


def check_labels(
    operator: str, options: Mapping[str, Any], weight: Any, label: Any, casts: Sequence[str] = ()
) -> None:
    """Raises the error that one of LABELLED would. `weight` may be None if an option counts."""
    try:
        classes = named_classes(options) or weight.shape[0] / int(options.get("sub_centers", 1))
        ignore_label = int(options.get("ignore_label", -1)) if operator == LOSS else None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError):
        return  # The operator refuses such options and arrays at once, in its own words.
    if classes > 0 and classes % 1 == 0 and isinstance(label, (mx.nd.NDArray, np.ndarray)):
        read_labels(operator, label, int(classes), ignore_label, casts)


def named_classes(options: Mapping[str, Any]) -> int | None:
    """Returns the number of classes, if the options of one of LABELLED have it."""
    count = options.get("num_hidden", options.get("num_classes"))
    return None if str(count) == "None" else int(count)


def note_checked_qr() -> None:
    """Has backward passes raise at their call from now on: any of them may reach this QR."""
    if mx.autograd.is_recording():
        _qr_is_recorded.set()


def raise_at_backward(original: Any, *arguments: Any) -> int:
    """Has ``backward`` and ``autograd.grad`` raise the error of a QR's gradient at their call."""
    status = original(*arguments)
    # Nothing tells which arrays the pass writes, so this waits for all. Another thread may be one
    # of the engine's, in a custom operator, and would wait for itself.
    if (
        status
        or not _qr_is_recorded.is_set()
        or threading.current_thread() is not threading.main_thread()
    ):
        return status
    try:
        mx.nd.waitall()
    except mx.MXNetError:
        for place in range(arguments[_VARIABLE_COUNT]):  # Those that autograd.grad would return.
            _LIB.MXNDArrayFree(ctypes.c_void_p(arguments[_GRADIENTS]._obj[place]))
        raise
    return status
