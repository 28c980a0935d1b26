"""Backward passes: one that is written in Python, and a watch on those that MXNet runs."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import traceback
import weakref
from collections.abc import Sequence
from typing import Any, Callable

import mxnet as mx
from mxnet.base import _LIB, MXCallbackList, NDArrayHandle, c_array, c_handle_array, check_call

#: From the output's gradient to those of the first inputs.
Backward = Callable[[mx.nd.NDArray], Sequence[mx.nd.NDArray]]

_NULL, _ADD = 0, 3  # Of MXNet's OpReqType.
_keys = itertools.count(1)
# Until MXNet frees the node: its two functions, and the list that MXNet points to.
_recorded: dict[int, tuple[Backward, Callable[[], None] | None, Any]] = {}


#: Each has a context manager named ``watch``, within which every backward pass is queued.
WATCHERS: weakref.WeakSet[Any] = weakref.WeakSet()


def watch_pass(backward: Any, *arguments: Any) -> int:
    """MXNet tells nobody when one pass overwrites the gradient of another."""
    with contextlib.ExitStack() as stack:
        for watcher in list(WATCHERS):
            stack.enter_context(watcher.watch())
        return backward(*arguments)


def new_leaf(context: mx.Context, dtype: Any) -> mx.nd.NDArray:
    """Returns a zero that wants a gradient."""
    leaf = mx.nd.zeros(1, context, dtype)
    leaf.attach_grad()
    return leaf


def was_reached(leaf: mx.nd.NDArray) -> bool:
    """Returns whether a backward pass has come to the leaf since the last such question."""
    reached, leaf._fresh_grad = leaf._fresh_grad, False
    return bool(reached)


def expect_gradient(leaf: mx.nd.NDArray) -> None:
    """Tells trainers of a gradient that the backward pass will write by way of another leaf."""
    leaf._fresh_grad = True


def record(
    inputs: Sequence[mx.nd.NDArray],
    output: mx.nd.NDArray,
    backward: Backward,
    when_freed: Callable[[], None] | None = None,
) -> None:
    """Tells autograd that `output` came from `inputs`.

    ``mx.autograd.Function`` would do, but on MXNet 1.9.1 it silently drops a gradient whose request
    is "add", and every gradient after one whose request is "null".

    MXNet calls `backward` on a thread of its own, while the caller's thread goes on. It must read
    no array that the caller may meanwhile have queued a write to, since that write waits for it.
    """
    key = next(_keys)
    contexts = c_array(ctypes.c_void_p, [key] * len(_CALLBACKS))
    callbacks = MXCallbackList(len(_CALLBACKS), _CALLBACKS, contexts)
    _recorded[key] = backward, when_freed, callbacks
    check_call(
        _LIB.MXCustomFunctionRecord(
            len(inputs),
            c_handle_array(inputs),
            1,
            c_handle_array([output]),
            ctypes.byref(callbacks),
        )
    )


def _run(outputs: int, inputs: int, handles: Any, requests: Any, _is_train: int, key: int) -> bool:
    try:
        output_grad, *targets = (
            mx.nd.NDArray(ctypes.cast(handle, NDArrayHandle))
            for handle in handles[: outputs + inputs]
        )
        # The switch is per thread, and a rank may have no rows.
        with mx.np_shape(), mx.autograd.pause():
            grads = _recorded[key][0](output_grad)
            for target, grad, request in zip(targets, grads, requests[:inputs]):
                if request == _ADD:
                    target += grad
                elif request != _NULL:
                    grad.copyto(target)
    except Exception:
        traceback.print_exc()  # MXNet raises an error of its own at the next wait, without a cause.
        return False
    return True


def _forget(key: int, recorded: dict[int, Any] = _recorded) -> bool:
    if when_freed := recorded.pop(key)[1]:
        when_freed()
    return True


_FUNCTIONS = [mx.autograd.Function._bwd_functype(_run), mx.autograd.Function._del_functype(_forget)]
_CALLBACKS = c_array(
    ctypes.CFUNCTYPE(ctypes.c_int),
    [ctypes.cast(function, ctypes.CFUNCTYPE(ctypes.c_int)) for function in _FUNCTIONS],
)
# As Python shuts down, it may free a recorded array after this module.
ctypes.pythonapi.Py_IncRef(ctypes.py_object((tuple(_FUNCTIONS), _CALLBACKS, _recorded)))
