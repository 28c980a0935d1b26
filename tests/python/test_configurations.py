"""Runs the kernel tests again with each instruction set, on one thread.

The suite itself has a thread for each core, and `tools/run test-sanitized` three at each width.
"""

import os
import subprocess
import sys
from pathlib import Path

import mxnet as mx
import pytest

import mxop_ext

ISAS = ["baseline", "avx2", "avx512", "avx512vnni", "avx512bf16"]

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("isa", ISAS)
def test_kernels(isa):
    widest = mxop_ext.runtime_info().isa
    if ISAS.index(isa) > ISAS.index(widest):
        pytest.skip(f"this CPU cannot run {isa}")
    # The suite itself gives the widest set the other tests, unless it runs on a GPU.
    covered = isa == widest and mx.current_context() == mx.cpu()
    tests = "kernel and contract" if covered else "kernel"
    # Collecting the other files would take as long as running these.
    files = [p for p in Path(__file__).parent.glob("test_*.py") if "mark.kernel" in p.read_text()]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-m", tests, *files],
        env={**os.environ, "MXOP_MAX_ISA": isa, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
