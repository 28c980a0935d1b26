"""Runs the contenders side by side."""

from __future__ import annotations

import json
import os
import platform
import re
import select
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import mxop_ext

from .jobs import ALONE, ESTIMATES, Case

OURS = "mxop_ext"
PLAIN = "mxop_ext plain"  # Without the case's variant.
_GENERAL_PEERS = ("MXNet", "PyTorch", "PyTorch compiled", "JAX")
PEERS = (*_GENERAL_PEERS, "FAISS")

_PEERS_OF_JOB = {
    "train": _GENERAL_PEERS,
    "sgd": ("PyTorch",),
    "adam": ("PyTorch",),
    "arcface": _GENERAL_PEERS,
    "topk": (*_GENERAL_PEERS, "FAISS"),
    "am_softmax": ("MXNet",),  # A plain FullyConnected.
    "qr": ("PyTorch", "JAX"),
    "inv": ("MXNet", "PyTorch", "JAX"),
    "solve": ("PyTorch", "JAX"),
    "lstsq": ("PyTorch", "JAX"),
    "matmul": ("MXNet", "PyTorch", "JAX"),
    "norm": _GENERAL_PEERS,
    "critic": ("PyTorch",),  # Compiled, it has no second order.
}
# What holds the peers to AVX2 when the plugin is held to it.
_AVX2_SETTINGS = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "DNNL_MAX_CPU_ISA": "AVX2",
    "FAISS_OPT_LEVEL": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    # Kernels that were compiled without the cap must not be reused.
    "TORCHINDUCTOR_CACHE_DIR": str(Path(__file__).parents[2] / "build/inductor-avx2"),
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
_PEERS_OF_VARIANT = {"bfloat16": _GENERAL_PEERS, "partial_fc": ("PyTorch",)}


@dataclass(frozen=True)
class Machine:
    """The limits of the hardware, as measured."""

    cpu: str
    threads: int
    float32_flops: float
    bandwidth: float


def _capped_at_avx2() -> bool:
    return os.environ.get("MXOP_MAX_ISA") == "avx2"


def measure_machine(threads: int) -> Machine:
    """Compiles and runs machine.cc."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("machine.cc"), f"{folder}/machine"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        flags += ["-mno-avx512f"] * _capped_at_avx2()
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        output = subprocess.check_output(program, env={"OMP_NUM_THREADS": str(threads)})
    cpuinfo = Path("/proc/cpuinfo").read_text()
    found = re.search(r"cpu family\s*: (.*)\nmodel\s*: (.*)\nmodel name\s*: (.*)", cpuinfo)
    cpu = f"{found[3]} (family {found[1]}, model {found[2]})" if found else platform.machine()
    flops, bandwidth = map(float, output.split())
    return Machine(cpu, threads, flops, bandwidth)


@dataclass
class Timing:
    """One contender's results for one case."""

    version: str
    peak_bytes: int
    samples: list[list[float]]  # Of each result, and last its root mean square.
    sketches: list[list[float]]  # Of each result of a variant or a whole step.
    rounds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        """In seconds."""
        return float(np.median(self.rounds))

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        low, high = np.percentile(self.rounds, [25, 75])
        return float(high - low) / 2 / self.median


@dataclass(frozen=True)
class Row:
    """All contenders' results for one case."""

    case: Case
    timings: dict[str, Timing]

    def ratio(self, name: str = OURS) -> float | None:
        """Returns the fastest peer's time over that contender's."""
        peers = [timing.median for peer, timing in self.timings.items() if peer in PEERS]
        return min(peers) / self.timings[name].median if peers else None


class SilentError(SystemExit):
    """A contender died or hung."""

    def __init__(self, contender: str, activity: str) -> None:
        super().__init__(f"benchmark: {contender} died or hung in {activity}")
        self.contender = contender


class Arena:
    """The worker processes. Only one of them computes at any time."""

    def __init__(self, peer_python: str, threads: int) -> None:
        self.patience_seconds = 600
        self._peer_python, self._threads = peer_python, threads
        self._workers: dict[str, subprocess.Popen[str]] = {}

    def _start(self, contender: str) -> subprocess.Popen[str]:
        environment = {**os.environ, "OMP_NUM_THREADS": str(self._threads), "JAX_PLATFORMS": "cpu"}
        python = sys.executable
        if not contender.startswith((OURS, "MXNet")):
            python = self._peer_python
            # Settings for MXNet's old OpenBLAS, which would slow a current one.
            for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
                environment.pop(name, None)
        if contender == "FAISS":
            # Its own OpenBLAS is old too: on a CPU that it does not know, such as a Zen 5, it takes
            # kernels that are five times as slow.
            has_avx512 = mxop_ext.runtime_info().isa.startswith("avx512")
            environment["OPENBLAS_CORETYPE"] = "SkylakeX" if has_avx512 else "Haswell"
        if _capped_at_avx2():
            environment.update(_AVX2_SETTINGS)
        return subprocess.Popen(
            [python, "-m", "benchmark.worker", contender],
            cwd=Path(__file__).parents[1],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def _ask(self, contender: str, command: str, **arguments: Any) -> Any:
        if contender not in self._workers:
            self._workers[contender] = self._start(contender)
        worker = self._workers[contender]
        assert worker.stdin
        assert worker.stdout
        print(json.dumps([command, arguments]), file=worker.stdin, flush=True)
        if not select.select([worker.stdout], [], [], self.patience_seconds)[0]:
            worker.kill()
        reply = worker.stdout.readline()
        if not reply:
            del self._workers[contender]
            raise SilentError(contender, f"{command} {arguments}")
        return json.loads(reply)

    def stop_workers(self) -> None:
        """Makes the next case start in new processes, so that its memory is its own."""
        while self._workers:
            self._workers.popitem()[1].communicate()

    def run(self, case: Case, rounds: int, seconds: float, without: str = "") -> Row:
        """Checks that all agree, and then gives each `rounds` turns of `seconds`."""
        peers = tuple(name for name in _peers_of(case) if name != without)
        names = [OURS, PLAIN, *peers] if case.variant else [OURS, *peers]
        if case.job == "train" and not case.variant:
            names += [f"{OURS} {variant}" for variant in ESTIMATES]
        prepared = {name: self._ask(name, "prepare", **asdict(case)) for name in names}
        for name in peers:
            _require_agreement(case, name, prepared[OURS]["samples"], prepared[name]["samples"])
        timings = {name: Timing(**p) for name, p in prepared.items()}
        for turn in range(rounds):
            for name in np.roll(names, turn):
                time.sleep(0.12)  # Idle OpenBLAS threads spin for about 0.1 s.
                timings[name].rounds.append(self._ask(name, "time", seconds=seconds))
        return Row(case, timings)


def _peers_of(case: Case) -> tuple[str, ...]:
    if case.variant == "bfloat16" and not mxop_ext.runtime_info().isa.startswith("avx512"):
        return ()  # There MXNet refuses the type, and PyTorch emulates it fifty times as slowly.
    if case.variant or case in ALONE:
        return _PEERS_OF_VARIANT.get(case.variant, ())
    if case.job == "matmul" and (
        len(case.shape) < 2 or case.shape[:-2] != case.right[:-2] or len(case.right) < 2
    ):
        return ("PyTorch", "JAX")  # MXNet's products take no vectors, and do not broadcast.
    return _PEERS_OF_JOB[case.job]


def _require_agreement(
    case: Case, peer: str, ours: list[list[float]], theirs: list[list[float]]
) -> None:
    tolerance = 1e-3 if case.dtype == "float32" else 1e-9
    if case.variant == "bfloat16":
        tolerance = 0.25  # The peers round the logits too, which reach 16, to 8 bits.
    if case.variant == "partial_fc":
        tolerance = 0.03  # Each draws its own classes, and only the loss is compared.
    for index, (mine, other) in enumerate(zip(ours, theirs)):
        errors = np.abs(np.subtract(mine, other)) / (np.abs(other) + other[-1])
        # FullyConnected has no margin. That changes few logits, but all of the gradients a little.
        if case.job == "am_softmax":
            errors = np.quantile(errors, 0.99) if index == 0 else 0
        # Rounding moves a few activations across LeakyReLU's kink, which changes their filters'
        # gradients by up to 2%, in PyTorch's float32 against its float64 too.
        if case.job == "critic":
            errors = np.median(errors)
        if not np.max(errors) <= tolerance:
            raise SystemExit(
                f"benchmark: result {index} of {case.title} differs from {peer}'s by "
                f"{np.max(errors):.2g} of its size"
            )
