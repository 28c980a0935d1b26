"""One contender in a process of its own. It answers a line of JSON with a line of JSON."""

from __future__ import annotations

import gc
import importlib
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from .jobs import Case, NumpyArray

# Next to a step this long, a cold start does not count.
_LONG_STEP_SECONDS = 0.4
_MODULES = {"mxop_ext": "mxnet", "PyTorch": "torch"}  # The others are their names in lower case.


def resident_bytes(field: str) -> int:
    """Returns this process's VmRSS, or its peak VmHWM."""
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def _sample(array: NumpyArray) -> list[float]:
    """Some elements from everywhere, and the root mean square of all."""
    flat = array.reshape(-1)
    picks = flat[np.random.default_rng(3).integers(flat.size, size=2000)]
    squares = np.einsum("i,i", flat, flat, dtype=np.float64)
    return [*picks.tolist(), float(np.sqrt(squares / flat.size))]


def _sketch(array: NumpyArray) -> list[float]:
    """Sums of all rows with random signs. Two arrays differ by about the share that theirs do.

    Samples would miss the few large rows of a weight's gradient.
    """
    if array.ndim != 2:
        return array.reshape(-1).tolist()
    signs = np.random.default_rng(5).choice(np.array([-1, 1], array.dtype), (8, len(array)))
    return (signs @ array).reshape(-1).tolist()


class Worker:
    """The commands that the driver can send."""

    def __init__(self, contender: str) -> None:
        self._contender, self._last_seconds = contender, 0.0
        library = contender.split()[0]
        module = _MODULES.get(library, library.lower())
        self._library = importlib.import_module(f".with_{module}", __package__)

    def prepare(self, **fields: Any) -> dict[str, Any]:
        """Sets a case up. Returns samples of its results, and the peak memory that it adds."""
        self._step = None
        gc.collect()
        before = resident_bytes("VmRSS")
        tuples = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        case = Case(**{**fields, **tuples})
        self._step = step = self._library.make_step(self._contender, case)
        sketches = bool(case.variant) or case.job == "train"
        summaries = [self._summarize(array, sketches) for array in step()]
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        # The allocator keeps some freed outputs, which shows only after a few steps.
        for _ in range(3 if self._contender.startswith("mxop_ext") else 1):
            start = time.perf_counter()
            step()
            self._last_seconds = time.perf_counter() - start
        peak = resident_bytes("VmHWM") - before
        return {
            "samples": [sample for sample, _ in summaries],
            "sketches": [sketch for _, sketch in summaries],
            "peak_bytes": peak,
            "version": self._library.VERSION,
        }

    def _summarize(self, result: Any, sketches: bool) -> tuple[list[float], list[float]]:
        array = self._library.to_numpy(result)
        return _sample(array), _sketch(array) if sketches else []

    def time(self, seconds: float) -> float:
        """Runs steps for about this long, and returns the median time of one."""
        assert self._step
        if self._last_seconds < _LONG_STEP_SECONDS:
            self._step()  # Wakes the threads and refills the caches after the others' turns.
        times: list[float] = []
        while sum(times) < seconds:
            start = time.perf_counter()
            self._step()
            times.append(time.perf_counter() - start)
        self._last_seconds = float(np.median(times))
        return self._last_seconds


def main() -> None:
    """Serves the contender that the command line names."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints stays out of the replies.
    worker = Worker(sys.argv[1])
    for line in sys.stdin:
        command, arguments = json.loads(line)
        print(json.dumps(getattr(worker, command)(**arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main()
