"""Reads the counters of the emulator under the plugin, and makes its calls fail."""

import collections
import contextlib
import ctypes

import mxnet as mx

import mxop_ext

GPUS = [mx.gpu(0), mx.gpu(1)]
# In the order of Event in emulator/devices.h.
EVENTS = [
    "selections",  # cudaSetDevice
    "launches",
    "products",  # Calls of cuBLAS, each with any number of matrices.
    "tensor_core_products",
    "unaligned_products",  # Those of them that miss the alignment for full speed.
    "memsets",
    "copies",
    "waits",  # cudaStreamSynchronize
    "handles",  # cublasCreate
    "factorisations",  # cuSOLVER's geqrf, orgqr and getrf, each for one matrix.
    "solver_handles",  # cusolverDnCreate
]

# The plugin is linked to the emulator, so its handle finds these functions.
_emulator = ctypes.CDLL(mxop_ext.library_path())
if not hasattr(_emulator, "mxop_emulator_count") or mx.context.num_gpus() != len(GPUS):
    raise ImportError("these tests need the emulator and the stubs: run `tools/run test-stubs`")
_emulator.mxop_emulator_count.restype = ctypes.c_long


def totals(gpus=GPUS):
    """The plugin's calls since the process began. MXNet's own are not counted."""
    mx.nd.waitall()
    return collections.Counter(
        {
            name: sum(_emulator.mxop_emulator_count(gpu.device_id, event) for gpu in gpus)
            for event, name in enumerate(EVENTS)
        }
    )


@contextlib.contextmanager
def counting(gpus=GPUS):
    """Gives a Counter, which holds the block's calls once it has ended."""
    counts, before = collections.Counter(), totals(gpus)
    yield counts
    counts.update(totals(gpus) - before)


@contextlib.contextmanager
def only_counting():
    """As counting(), but kernels and products do not run, so large sizes take no time."""
    with counting() as counts:
        _emulator.mxop_emulator_skip_work(True)
        try:
            yield counts
            mx.nd.waitall()
        finally:
            _emulator.mxop_emulator_skip_work(False)


def fail_next(event, status):
    """Makes the next such call return a status of CUDA's, cuBLAS's or cuSOLVER's."""
    mx.nd.waitall()
    _emulator.mxop_emulator_fail_next(EVENTS.index(event), status)


def exchange_last_error(status):
    """Returns what cudaGetLastError would, and leaves `status` in its place."""
    mx.nd.waitall()
    return _emulator.mxop_emulator_exchange_last_error(status)
