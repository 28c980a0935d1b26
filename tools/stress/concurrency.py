"""The operators among threads, devices, forked workers and MXNet's other engines."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np

import mxop_ext
import registry
from records import RECORDS

from .workload import Model, examples, verify


def every_example() -> str:
    """Checks each example against its reference, under whatever settings the process has."""
    cases = examples(large=True)
    for record, example in cases:
        for mode in ("imperative", "static_alloc", "executor"):
            verify(record, example, mode)
    return f"{len(cases)} examples in 3 modes, with {mxop_ext.runtime_info().threads} threads"


def python_threads(count: int = 4) -> str:
    """Each thread checks every example, in an order of its own."""
    cases = examples(large=True)

    def work(seed: int) -> None:
        for index in np.random.default_rng(seed).permutation(len(cases)):
            for mode in ("imperative", "cached"):
                verify(*cases[int(index)], mode)

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, range(count)))
    return f"{count} threads, each with {len(cases)} examples in 2 modes"


def two_contexts(steps: int = 200) -> str:
    """Training on cpu(0) and cpu(1) must follow training on one device."""
    devices = [mx.cpu(0), mx.cpu(1)]
    with devices[1]:
        for record in RECORDS:
            verify(record)
    single, double = Model(), Model(devices, static_alloc=True)
    for seed in range(steps):
        batch = Model.batch(16, seed % 4)
        single.step(batch)
        double.step(*zip(*(mx.gluon.utils.split_and_load(array, devices) for array in batch)))
    difference = np.abs(single.weights() - double.weights()).max()
    # The sums are in another order: a rounding at each step, in weights of about 1.
    assert difference < 10 * steps * np.finfo("float32").eps, difference
    return f"after {steps} steps the weights differ from one device's by {difference:.0e}"


class _Verifying(mx.gluon.data.Dataset):
    """Runs an example for each item, and gives a sample for the model."""

    def __init__(self) -> None:
        self._cases = examples(large=True)

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, index: int) -> tuple[mx.nd.NDArray, float]:
        verify(*self._cases[index])
        data, label = Model.batch(1, index)
        return data[0], label.asscalar()


def forking_loader(epochs: int = 2) -> str:
    """Workers use the operators after a fork from a parent whose OpenMP threads have run."""
    model, dataset = Model(), _Verifying()
    for index in range(len(dataset)):
        dataset[index]
    for _ in range(epochs):
        for data, label in mx.gluon.data.DataLoader(dataset, batch_size=8, num_workers=2):
            model.step((data.as_in_context(mx.cpu()), label.as_in_context(mx.cpu())))
    assert np.isfinite(model.weights()).all()
    return f"{epochs} epochs in which 2 workers check {len(dataset)} examples as the parent trains"


def profiler() -> str:
    """Each operator, and its backward pass if it has one, must appear under its name."""
    with tempfile.TemporaryDirectory() as folder:
        mx.profiler.set_config(profile_all=True, aggregate_stats=True, filename=f"{folder}/trace")
        mx.profiler.set_state("run")
        for record in RECORDS:
            verify(record)
        mx.nd.waitall()
        mx.profiler.set_state("stop")
        listed = set(mx.profiler.dumps().split())
        mx.profiler.dump()
    names = {prefix + record.operator for record in RECORDS for prefix in ("", "_backward_")}
    names &= set(registry.operators())
    assert names <= listed, f"missing: {names - listed}"
    return f"all {len(names)} passes are listed by name"


def exit_with_work_pending(runs: int = 5) -> str:
    """A program that ends without waiting must end silently, and with its own exit status."""
    code = (
        "from stress.workload import Model; model = Model(static_alloc=True)\n"
        "for _ in range(20): model.step(Model.batch(20000))\n"
    )
    for ending, status in [("", 0), ("raise SystemExit(3)", 3)] * runs:
        result = subprocess.run([sys.executable, "-c", code + ending], capture_output=True)
        assert (result.returncode, result.stderr) == (status, b""), result
    return f"{2 * runs} processes ended with steps queued, silently and with their own status"
