import os

import controls
import mxnet as mx
import pytest

from mxop_ext._mxnet import value_errors

# Otherwise AmSoftmax and LSoftmax multiply in TF32, as MXNet's own layers do.
os.environ.setdefault("MXNET_CUDA_ALLOW_TENSOR_CORE", "0")


@pytest.fixture(params=controls.GPUS, ids=lambda gpu: f"gpu{gpu.device_id}")
def gpu(request):
    """Makes each GPU the default in turn, and checks that the plugin worked on it alone."""
    chosen, others = request.param, set(controls.GPUS) - {request.param}
    with chosen, controls.counting([chosen]) as here, controls.counting(others) as away:
        yield chosen
    assert here["launches"] + here["products"] > 0
    assert not away


@pytest.fixture(autouse=True)
def _settled():
    value_errors._qr_is_recorded.clear()  # What a step waits for must not depend on other tests.
    yield
    mx.nd.waitall()  # An error that a test left in the engine is that test's.
