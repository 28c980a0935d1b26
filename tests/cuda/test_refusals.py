"""Calls that must fail with a clear message, and leave MXNet and the runtime in order."""

import contextlib
import os
import re
import subprocess
import sys

import controls
import mxnet as mx
import numpy as np
import pytest
from controls import GPUS

import modes
import mxop_ext
from records import RECORDS

# Statuses of CUDA's, cuBLAS's and cuSOLVER's.
OUT_OF_MEMORY, INSUFFICIENT_DRIVER, NO_KERNEL_IMAGE = 2, 35, 209
BLAS_NOT_INITIALIZED, BLAS_ALLOC_FAILED = 1, 3
SOLVER_ALLOC_FAILED, SOLVER_EXECUTION_FAILED, SOLVER_INTERNAL_ERROR = 2, 6, 7


def twice(device):
    return mx.nd.array(2 * np.eye(3), device)


def assert_still_works(device=GPUS[0]):
    np.testing.assert_array_equal(mxop_ext.inv(twice(device)).asnumpy(), np.eye(3) / 2)


def multiply_with_cublas(device):
    ones = mx.nd.array(np.ones((64, 64)), device)
    with controls.counting() as counts:
        assert (mxop_ext.matmul(ones, ones).asnumpy() == 64).all()
    assert counts["products"] == 1


def factorise_with_cusolver(device):
    with controls.counting() as counts:
        q, _ = mxop_ext.qr(mx.nd.array(np.eye(1000, 10), device))
        np.testing.assert_array_equal(q.asnumpy(), np.eye(1000, 10))
    assert counts["factorisations"] == 2


@contextlib.contextmanager
def refused_before_any_call(pattern):
    with controls.counting() as counts, pytest.raises(mx.MXNetError, match=pattern):
        yield
    assert not counts


def python(code, *removed):
    environment = {name: value for name, value in os.environ.items() if name not in removed}
    command = [sys.executable, "-c", code]
    here = os.path.dirname(__file__)
    return subprocess.run(command, env=environment, cwd=here, capture_output=True, text=True)


def each_later_input():
    cases = [
        pytest.param(record, place, id=f"{record.name}-{place}")
        for record in RECORDS
        for place in range(1, len(record.inputs(record.examples[0])))
    ]
    return pytest.mark.parametrize(("record", "place"), cases)


@each_later_input()
def test_an_input_on_another_gpu_is_refused(record, place):
    inputs = record.inputs(record.examples[0], "float32")
    arrays = [mx.nd.array(a, GPUS[index == place], a.dtype) for index, a in enumerate(inputs)]
    rule = r"\w+ must be on the device of \w+, gpu\(0\), got gpu\(1\)"
    with refused_before_any_call(f"{record.operator}: {rule}"):
        modes.as_list(record.function(*arrays, **record.examples[0].options))[0].wait_to_read()


def test_the_refusal_names_both_arguments():
    data, weight, label = twice(GPUS[1]), twice(GPUS[0]), mx.nd.zeros(3, GPUS[1])
    message = "weight must be on the device of data, gpu(1), got gpu(0). Move it with as_in_context"
    with refused_before_any_call(re.escape(f"mxop_margin_softmax_loss: {message}")):
        mxop_ext.margin_softmax_loss(data, weight, label).wait_to_read()
    assert_still_works(GPUS[1])


@pytest.mark.parametrize(
    ("given", "wanted", "message"),
    [
        (GPUS[0], GPUS[1], "gpu(0), got gpu(1)"),
        (GPUS[0], mx.cpu(), "gpu(0), got the CPU"),
        (mx.cpu(), GPUS[1], "the CPU, got gpu(1)"),
    ],
    ids=str,
)
def test_an_output_on_another_device_is_refused(given, wanted, message):
    with refused_before_any_call(rf"output must be on the device of \w+, {re.escape(message)}"):
        mx.nd.mxop_inv(twice(given), out=twice(wanted)).wait_to_read()


def test_an_outputs_gradient_on_another_gpu_is_refused():
    matrix = twice(GPUS[0])
    matrix.attach_grad()
    with mx.autograd.record():
        squares = mxop_ext.batch_l2_norm_squared(matrix)

    def differentiate():  # After a QR, the backward pass itself waits.
        squares.backward(mx.nd.zeros(3, GPUS[1]))
        matrix.grad.wait_to_read()

    with pytest.raises(mx.MXNetError, match=r"output_grad must be on .* gpu\(0\), got gpu\(1\)"):
        differentiate()


def test_mxnet_itself_refuses_inputs_on_the_cpu_and_a_gpu():
    with refused_before_any_call(r"mxop_matmul .* on gpu\(0\) while the 2-th argument is on cpu"):
        mxop_ext.matmul(twice(GPUS[0]), twice(mx.cpu()))


def test_the_cpus_contexts_still_mix():
    for other in (mx.cpu(1), mx.cpu_pinned(1), mx.Context("cpu_shared")):
        product = mxop_ext.matmul(twice(mx.cpu()), twice(other))
        np.testing.assert_array_equal(product.asnumpy(), 4 * np.eye(3))


def test_an_error_that_was_left_in_the_runtime_is_not_taken_for_ours():
    matrix = twice(GPUS[0])
    controls.exchange_last_error(OUT_OF_MEMORY)
    try:
        inverse = mxop_ext.inv(matrix)
        inverse.wait_to_read()
    finally:
        left = controls.exchange_last_error(0)
    assert left == OUT_OF_MEMORY
    np.testing.assert_array_equal(inverse.asnumpy(), np.eye(3) / 2)


@pytest.mark.parametrize("event", ["selections", "launches", "memsets", "copies", "waits"])
def test_our_error_is_reported_and_not_left_in_the_runtime(event):
    controls.fail_next(event, OUT_OF_MEMORY)
    with pytest.raises(mx.MXNetError, match=r"mxop_inv: CUDA failed while [\w ]+: out of memory$"):
        mxop_ext.inv(twice(GPUS[0])).wait_to_read()
    assert controls.exchange_last_error(0) == 0
    assert_still_works()


@pytest.mark.parametrize(
    ("event", "status", "cause"),
    [
        ("selections", INSUFFICIENT_DRIVER, "driver version is insufficient"),
        ("launches", NO_KERNEL_IMAGE, "no kernel image is available"),
    ],
)
def test_a_build_for_another_gpu_or_driver_names_the_cure(event, status, cause):
    controls.fail_next(event, status)
    cure = r"built with CUDA 11\.7\. Rebuild it .* driver 580.* V100 .*CUDAARCHS"
    with pytest.raises(mx.MXNetError, match=f"{cause}.*{cure}"):
        mxop_ext.inv(twice(GPUS[0])).wait_to_read()


def test_a_library_that_cannot_start_is_explained():
    """In a process of its own, which has no handle yet."""
    result = python(f"""
import controls, mxnet as mx, mxop_ext, numpy
def attempt(event, status, function, shape):
    controls.fail_next(event, status)
    try:
        print(abs(function(mx.nd.array(numpy.ones(shape), mx.gpu(1))).asnumpy()).max())
    except mx.MXNetError as error:
        print(str(error).splitlines()[-1])
for status in ({BLAS_ALLOC_FAILED}, {BLAS_NOT_INITIALIZED}, 0):
    attempt("handles", status, lambda a: mxop_ext.matmul(a, a), (64, 64))
for status in ({SOLVER_ALLOC_FAILED}, 0):
    attempt("solver_handles", status, lambda a: mxop_ext.qr(a)[1][0, 0], (1024, 10))
""")
    assert result.returncode == 0, result.stderr
    no_memory, not_initialized, product, no_solver, length = result.stdout.splitlines()
    for message in (no_memory, not_initialized):
        assert "mxop_matmul: cuBLAS failed while starting: the GPU is out of memory" in message
        assert "empty_cache()" in message
    assert "If memory is free, this cuBLAS does not support the GPU" in not_initialized
    assert "mxop_qr: cuSOLVER failed while starting: the GPU is out of memory" in no_solver
    assert (product, length) == ("64.0", "32.0")


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("qr", SOLVER_EXECUTION_FAILED, "its kernel did not run"),
        ("inv", SOLVER_INTERNAL_ERROR, "it refused the call with status 7"),
    ],
)
def test_a_failure_in_cusolver_is_reported(name, status, cause):
    matrix = mx.nd.array(np.eye(256), GPUS[0])
    controls.fail_next("factorisations", status)
    message = f"mxop_{name}: cuSOLVER failed while factorising: {cause}"
    with pytest.raises(mx.MXNetError, match=message):
        modes.as_list(getattr(mxop_ext, name)(matrix))[0].wait_to_read()
    factorise_with_cusolver(GPUS[0])


def test_forks_do_not_add_handles():
    """MXNet ends its workers at each fork, such as a DataLoader's, and starts new ones."""
    workers = int(os.environ.get("MXNET_GPU_WORKER_NTHREADS", 2))
    for _ in range(workers + 2):
        for gpu in GPUS:
            multiply_with_cublas(gpu)
            factorise_with_cusolver(gpu)
        if (child := os.fork()) == 0:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    for gpu in GPUS:
        assert 1 <= controls.totals([gpu])["handles"] <= workers
        assert 1 <= controls.totals([gpu])["solver_handles"] <= workers


def test_the_default_build_says_how_to_get_cuda_kernels():
    code = """
import mxnet as mx, mxop_ext
from mxop_ext.__main__ import main
assert not mxop_ext.runtime_info().cuda and main() == 0
mxop_ext.inv(mx.nd.zeros((2, 2), mx.gpu(1))).wait_to_read()
"""
    result = python(code, "MXOP_LIBRARY")
    assert result.returncode == 1
    assert (
        "mxop_inv: the arrays must be on the CPU, since this build has no CUDA kernels, got gpu(1)."
        " To rebuild, run `pip install .` in the mxop_ext sources. It needs nvcc"
    ) in result.stderr
    assert "mxop_ext runs on the CPU only.\n  The CUDA kernels need nvcc" in result.stdout
