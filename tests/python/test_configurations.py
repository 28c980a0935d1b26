"""Runs the kernel tests again for each instruction set and thread count."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import mxnet as mx
import pytest

import mxop_ext

ISAS = ["baseline", "avx2", "avx512", "avx512vnni", "avx512bf16"]

pytestmark = pytest.mark.slow


# The last three sets differ in the products of bytes and bfloat16 only, so each takes one count.
@pytest.mark.parametrize(
    ("isa", "threads"), [*itertools.product(ISAS[:2], [1, 2]), *zip(ISAS[2:], [2, 1, 2])]
)
def test_kernels(isa, threads):
    info = mxop_ext.runtime_info()
    if ISAS.index(isa) > ISAS.index(info.isa):
        pytest.skip(f"this CPU cannot run {isa}")
    if (isa, threads) == (info.isa, info.threads) and mx.current_context() == mx.cpu():
        pytest.skip("the suite itself runs in this configuration")
    tests = "kernel" if threads == 2 else "kernel and contract"
    # Collecting the other files would take as long as running these.
    files = [p for p in Path(__file__).parent.glob("test_*.py") if "mark.kernel" in p.read_text()]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-m", tests, *files],
        env={**os.environ, "MXOP_MAX_ISA": isa, "OMP_NUM_THREADS": str(threads)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
