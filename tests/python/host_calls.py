"""Counts what Python asks of MXNet, and holds a backbone back to see what waits for it."""

import collections
import contextlib
import ctypes
import threading
from unittest import mock

import mxnet as mx
from mxnet.base import _LIB

KINDS = {
    "waits": (
        "MXNDArraySyncCopyToCPU MXNDArraySyncCopyFromNDArray MXNDArraySyncCopyFromCPU "
        "MXNDArrayWaitToRead MXNDArrayWaitToWrite MXNDArrayWaitAll"
    ),
    "operators": "MXImperativeInvokeEx MXInvokeCachedOpEx MXAutogradBackwardEx",
    "sums": "MXKVStorePushPull MXKVStorePush",
}


def _fills_host_array(name, arguments):
    """As mx.nd.array does with a new one, which waits for nothing."""
    if name != "MXNDArraySyncCopyFromCPU":
        return False
    kind, number = ctypes.c_int(), ctypes.c_int()
    _LIB.MXNDArrayGetContext(arguments[0], ctypes.byref(kind), ctypes.byref(number))
    return (kind.value, number.value) == (mx.cpu().device_typeid, 0)


@contextlib.contextmanager
def counting():
    """Gives a Counter of the KINDS of calls within the block."""
    counts = collections.Counter()

    def counted(kind, name, function):
        def call(*arguments):
            counts[kind] += not _fills_host_array(name, arguments)
            return function(*arguments)

        return call

    with contextlib.ExitStack() as stack:
        for kind, names in KINDS.items():
            for name in names.split():
                stand_in = counted(kind, name, getattr(_LIB, name))
                stack.enter_context(mock.patch.object(_LIB, name, stand_in))
        yield counts


_gate, _gave_up = threading.Event(), threading.Event()


@mx.operator.register("gate")
class _Gate(mx.operator.CustomOpProp):
    class Operator(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            if not _gate.wait(30):  # Only a test that fails gets here. It would hang otherwise.
                _gave_up.set()
                _gate.set()
            in_data[0].copyto(out_data[0])

    def create_operator(self, *_):
        return self.Operator()


@contextlib.contextmanager
def unfinished(array):
    """Gives its values, as those of a backbone that cannot finish before the block ends.

    Like a convolution, it holds its device's scratch space, of which a CPU has four.
    """
    _gate.clear()
    _gave_up.clear()
    held = mx.nd.Custom(array, op_type="gate")
    for _ in range(4):
        held = mx.nd.concat(held[:1], held[1:], dim=0)
    try:
        yield held
    finally:
        _gate.set()
    assert not _gave_up.is_set(), "something waited for the backbone"
