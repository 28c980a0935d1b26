"""The emulator catches planted faults, and passes the same kernels once they are mended."""

import functools
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
ASAN, TSAN = "address,undefined", "thread"
FAULTS = [
    ("global_overflow", ASAN, "heap-buffer-overflow"),
    ("shared_overflow", ASAN, "heap-buffer-overflow"),
    ("misaligned_load", ASAN, "misaligned address"),
    ("missing_block_barrier", TSAN, "data race"),
    ("missing_warp_barrier", TSAN, "data race"),
    ("missing_atomic", TSAN, "data race"),
    ("divergent_barrier", ASAN, "deadlock"),
    ("too_much_shared_memory", ASAN, "invalid configuration"),
    ("host_reads_device_memory", ASAN, "SEGV"),
    ("wrong_leading_dimension", ASAN, "cuBLAS status 7"),
    ("swapped_transpose", ASAN, "wrong product"),
    ("grid_without_a_loop", ASAN, "items were left out"),
    ("default_stream", ASAN, "the stream is not one of the host's"),
    ("other_device_is_current", ASAN, "the stream's device is not the current one"),
    ("other_threads_stream", ASAN, "the stream is another thread's"),
    ("kernel_on_other_memory", ASAN, "DEADLYSIGNAL"),  # Near a stack, ASan names an overflow.
    ("memset_on_other_memory", ASAN, "the memory is not the current device's"),
    ("other_devices_handle", ASAN, "the cuBLAS handle is not the current device's"),
    ("handle_without_stream", ASAN, "the stream is not one of the host's"),
    ("product_of_host_memory", ASAN, "the memory is not the current device's"),
    ("other_devices_solver", ASAN, "the cuSOLVER handle is not the current device's"),
    ("solver_without_stream", ASAN, "the stream is not one of the host's"),
    ("short_solver_workspace", ASAN, "cuSOLVER status 3"),
]


@pytest.fixture(scope="module")
def program():
    """From the two builds that `tools/run test-cuda` has made by now."""

    @functools.cache
    def build_for(sanitizer):
        folder = ROOT / {ASAN: "build/sanitized", TSAN: "build/check_gpu/tsan"}[sanitizer]
        subprocess.run(["cmake", "--build", folder, "--target", "planted_faults"], check=True)
        return folder / "tests/cuda/planted_faults"

    return build_for


@pytest.mark.parametrize("order", [{}, {"MXOP_EMULATOR_REVERSE": "1"}], ids=["forward", "reverse"])
@pytest.mark.parametrize(("fault", "sanitizer", "message"), FAULTS)
def test_planted_fault(program, fault, sanitizer, message, order):
    def run(*arguments):
        return subprocess.run(
            ["setarch", os.uname().machine, "-R", program(sanitizer), *arguments],
            env={**os.environ, **order, "TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0"},
            capture_output=True,
            text=True,
        )

    faulty, mended = run(fault), run(fault, "fixed")
    assert faulty.returncode != 0
    assert message in faulty.stderr
    assert mended.returncode == 0, mended.stderr
