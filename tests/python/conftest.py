import gc
import os

import mxnet as mx
import pytest
from hypothesis import settings

import mxop_ext
from mxop_ext._mxnet import value_errors

# Otherwise AmSoftmax and LSoftmax may multiply in TF32 on a GPU, as MXNet's own layers do.
os.environ.setdefault("MXNET_CUDA_ALLOW_TENSOR_CORE", "0")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "sweep: many or large sizes, too slow for the emulator in CI"
    )
    config.addinivalue_line("markers", "contract: what every operator does")
    config.addinivalue_line(
        "markers", "kernel: runs again for each instruction set and thread count, and sanitized"
    )
    config.addinivalue_line("markers", "once: would prove nothing more on the emulator")
    config.addinivalue_line("markers", "slow: left to `tools/run test-slow`")


def pytest_sessionstart():
    """A run that asks for an instruction set must not pass on another one."""
    if isa := os.environ.get("MXOP_MAX_ISA"):
        info = mxop_ext.runtime_info()
        threads = int(os.environ.get("OMP_NUM_THREADS", info.threads))
        if (info.isa, info.threads) != (isa, threads):
            raise pytest.UsageError(f"asked for {isa} and {threads} threads, but this is {info}")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and the test cases last to the end, so no search for garbage need visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _device():
    """A GPU if MXNet sees one and the plugin has kernels for it, unless an ISA is asked for."""
    usable = mx.context.num_gpus() > 0 and mxop_ext.runtime_info().cuda
    return mx.gpu() if usable and "MXOP_MAX_ISA" not in os.environ else mx.cpu()


def pytest_report_header():
    return f"mxop_ext: {mxop_ext.runtime_info()} on {_device()}"


@pytest.fixture(autouse=True)
def _seeded_and_settled():
    mx.random.seed(0)
    value_errors._qr_is_recorded.clear()  # Where an error appears must not depend on other tests.
    with _device():
        yield
    mx.nd.waitall()  # An error that a test left in the engine is that test's.
