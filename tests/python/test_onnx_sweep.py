"""Each operator's random options in onnxruntime, against MXNet. MXOP_ONNX_SEEDS asks for more."""

import json
import os

import mxnet as mx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from onnx_cases import CASES, Use, session_of

SEEDS = int(os.environ.get("MXOP_ONNX_SEEDS", 12))


def compare(name, seed, path):
    """Returns whether the model ran. It is exported for one shape, or for any."""
    use, dynamic = Use(name, seed), seed % 2 == 0
    try:
        use.export(path, dynamic=dynamic)
        session = session_of(path)
    except NotImplementedError as error:
        refusal = str(error)
    except NoKernel:  # The model is valid, but onnxruntime has many operators only in float32.
        assert any(array.dtype != "float32" for array in use.inputs.values()) or name == "Cast"
        return False
    else:
        use.assert_same_in(session)
        if dynamic:
            Use(name, seed, variant=1).assert_same_in(session)
        return True
    assert use.may_be_refused, refusal
    assert name in refusal
    return False


@pytest.mark.parametrize("name", CASES)
def test_right_or_refused_by_name(name, tmp_path):
    ran = 0
    for seed in range(SEEDS):
        try:
            ran += compare(name, seed, str(tmp_path / "model.onnx"))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {Use(name, seed).symbol.tojson()}") from error
    assert ran >= SEEDS / 3


def test_the_sweep_has_each_of_mxnets_operators_that_can_be_exported():
    graphs = (json.loads(Use(name, 0).symbol.tojson()) for name in CASES)
    swept = {node["op"] for graph in graphs for node in graph["nodes"]}
    ours = {"mxop_matmul", "mxop_batch_l2_norm_squared", "AmSoftmax", "LSoftmax"}
    random = {"_random_normal", "_random_uniform", "_random_uniform_like", "_sample_multinomial"}
    aliases = {"identity", "sum_axis"}
    assert set(mx.onnx.get_operator_support()) - swept == ours | random | aliases
