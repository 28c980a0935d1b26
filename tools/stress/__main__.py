"""Runs each check in a process of its own, which must end in time and with exit status 0."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_GRACE_SECONDS = 300
# Otherwise malloc holds address space in reserve, which a cap on it would not reach.
_ONE_HEAP = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}


@dataclass(frozen=True)
class Check:
    """A function in this package that returns what it found, and the settings that it needs."""

    function: str
    settings: dict[str, str] = field(default_factory=dict)


CHECKS = {
    "memory": Check("endurance.memory_stays_flat", {"PYTHONMALLOC": "malloc"}),
    "threads": Check("concurrency.python_threads", {"MXNET_CPU_WORKER_NTHREADS": "3"}),
    "contexts": Check("concurrency.two_contexts"),
    "fork": Check("concurrency.forking_loader"),
    "naive": Check("concurrency.every_example", {"MXNET_ENGINE_TYPE": "NaiveEngine"}),
    "oversubscribed": Check(
        "concurrency.every_example", {"OMP_NUM_THREADS": str(8 * (os.cpu_count() or 1) + 1)}
    ),
    "profiler": Check("concurrency.profiler"),
    "exit": Check("concurrency.exit_with_work_pending"),
    "errors": Check("recovery.after_errors"),
    "limits": Check("limits.past_stated_limits"),
    "memory-cap": Check("limits.under_memory_cap", _ONE_HEAP),
    "fuzz-calls": Check("fuzz.calls"),
    "fuzz-json": Check("fuzz.saved_graphs"),
    "fuzz-records": Check("fuzz_data.records"),
    "fuzz-bin": Check("fuzz_data.pickles"),
    "fuzz-pairs-txt": Check("fuzz_data.lists"),
}


def _sanitizer_settings(library: Path) -> dict[str, str]:
    """Python is not instrumented, so the runtime must be loaded first. It also leaks by design."""
    runtime = [
        subprocess.check_output([os.environ.get("CXX", "c++"), f"-print-file-name={n}"], text=True)
        for n in ("libasan.so", "libstdc++.so")
    ]
    return {
        "MXOP_LIBRARY": str(library.resolve()),
        "LD_PRELOAD": " ".join(path.strip() for path in runtime),
        # ASan cannot run under a limit on the address space, so it caps each allocation instead.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=64",
    }


def _run(name: str, options: argparse.Namespace) -> bool:
    check, arguments, seconds = CHECKS[name], "", _GRACE_SECONDS
    module = check.function.split(".")[0]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tools"), str(ROOT / "tests/python"), *sys.path]),
        "OMP_NUM_THREADS": "2",
        "OMP_WAIT_POLICY": "passive",  # Threads that outnumber the cores must not spin.
        "MXNET_SUBGRAPH_VERBOSE": "0",
        **check.settings,
    }
    if module.startswith("fuzz"):
        arguments, seconds = f"{options.seconds}, {options.seed}", seconds + options.seconds
        if options.sanitized and module == "fuzz":  # The readers run none of the library.
            environment.update(_sanitizer_settings(options.sanitized))
    code = f"from stress import {module}; print({check.function}({arguments}))"
    process = subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", code],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,  # So that a loader's workers can be ended with it.
    )
    try:
        output, errors = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        output, errors = "", f"It did not end within {seconds} s."
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    # A fuzzer prints each case before it runs, so the last line is the result or the culprit.
    last_line = (output.splitlines() or [""])[-1]
    if process.wait() == 0:
        print(f"{name:16}ok: {last_line}", flush=True)
    else:
        errors = re.sub(r"(?m)^(\[[\d:]+\] |Extension modules).*\n", "", errors)  # Noise.
        errors = "\n".join(line[:200] for line in errors.splitlines())  # C++ names are long.
        print(f"{name:16}FAILED with status {process.returncode}: {last_line}\n{errors[-20000:]}")
    return process.returncode == 0


def main() -> int:
    """Returns 1 if a check failed."""
    parser = argparse.ArgumentParser(prog="tools/run stress", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    parser.add_argument("--seconds", type=int, default=60, help="for each fuzzer (default: 60)")
    parser.add_argument("--seed", type=int, default=0, help="of the fuzzers")
    parser.add_argument("--sanitized", type=Path, help="a library built with ASan, to be fuzzed")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"a check must be one of {', '.join(CHECKS)}, got {min(unknown)}")
    passed = [_run(name, options) for name in options.checks or CHECKS]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
