"""Checks the formulas of docs/devices.md against runs of the sharded head, on Linux.

    python tools/measure_shards.py [--classes 600000] [--dim 512] [--batch 192]

It counts the bytes that the last rank hands to MPI in a step, and reads the growth of that rank's
peak resident memory over a few steps. The exit status is 1 if a formula is off.
"""

from __future__ import annotations

import argparse
import json
import math
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmark.worker import resident_bytes

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/python"))

from mpi.traffic import NOTES_PER_PEER, SUMMARY, CountingComm

MIB = 1 << 20
STATES = {"sgd": 1, "adam": 2}
STEPS = 3
MEMORY_TOLERANCE = 0.1


@dataclass(frozen=True)
class Job:
    """One run, in float32, with equal shards and batches."""

    ranks: int
    classes: int
    dim: int
    batch: int
    sample_rate: float
    optimizer: str

    def traffic(self) -> int:
        """Returns the bytes of arrays that a rank sends in a step."""
        own = self.batch // self.ranks
        to_all = (self.ranks - 1) * own * (4 * self.dim + 8 + 8 * SUMMARY)
        return to_all + (self.batch - own) * (4 * self.dim + 8 * SUMMARY)

    def memory(self) -> int:
        """Returns the bytes that a rank needs."""
        centres = self.classes // self.ranks
        used = math.ceil(self.sample_rate * centres)
        copies = 1 if self.sample_rate == 1 else 4
        rows = (1 + STATES[self.optimizer]) * centres + copies * used + 8 * self.batch
        return 4 * self.dim * rows + min(192 * MIB, 4 * self.batch * used)


def run_rank(job: Job) -> None:
    """Trains for a few steps. The last rank prints what it measured."""
    import mxnet as mx
    from mpi4py import MPI

    from mxop_ext.gluon import ArcFace

    def train(classes: int) -> tuple[Any, CountingComm]:
        head = ArcFace(classes, in_units=job.dim, sample_rate=job.sample_rate, comm=MPI.COMM_WORLD)
        head.initialize()
        settings = {"momentum": 0.9} if job.optimizer == "sgd" else {}
        trainer = mx.gluon.Trainer(head.collect_params(), job.optimizer, settings)
        link: Any = head.weight.ranks.link
        real, link.comm = link.comm, CountingComm(link.comm)
        for _ in range(STEPS):
            data = mx.nd.random.normal(shape=(job.batch // job.ranks, job.dim))
            data.attach_grad()
            with mx.autograd.record():
                loss = head(data, mx.nd.random.randint(0, classes, (len(data),)))
            loss.backward()
            trainer.step(job.batch)
        mx.nd.waitall()
        counted, link.comm = link.comm, real
        return link.rank, counted

    train(job.ranks)  # Loads the code and starts the threads, which the formula leaves out.
    before = resident_bytes("VmRSS")
    rank, counted = train(job.classes)
    if rank == job.ranks - 1:
        growth = resident_bytes("VmHWM") - before
        print(json.dumps([counted.array_bytes // STEPS, counted.note_bytes // STEPS, growth]))


def check(job: Job) -> bool:
    """Runs the job, prints a row of the table, and returns whether the formulas held."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    command = [sys.executable, __file__, "--rank-of", json.dumps(asdict(job))]
    output = subprocess.check_output([mpiexec, "-n", str(job.ranks), *command], text=True)
    arrays, notes, memory = json.loads(output.splitlines()[-1])
    print(
        f"| {job.ranks} | {job.sample_rate:g} | {job.optimizer} | {job.traffic():,} | {arrays:,} | "
        f"{notes:,} | {job.memory() / MIB:,.0f} | {memory / MIB:,.0f} |",
        flush=True,
    )
    return bool(
        arrays == job.traffic()
        and notes <= NOTES_PER_PEER * (job.ranks - 1)
        and math.isclose(memory, job.memory(), rel_tol=MEMORY_TOLERANCE)
    )


def main() -> int:
    """Measures every job."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--classes", type=int, default=600_000)
    parser.add_argument("--dim", type=int, default=512)
    parser.add_argument("--batch", type=int, default=192, help="of all ranks; a multiple of 6")
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank_of:
        run_rank(Job(**json.loads(arguments.rank_of)))
        return 0
    if arguments.batch < 6 or arguments.batch % 6:
        parser.error(f"--batch must be a positive multiple of 6, got {arguments.batch}")
    print(
        "| Ranks | Rate | Optimiser | Bytes sent: formula | counted | Control bytes "
        "| Memory in MiB: formula | measured |\n" + "|---" * 8 + "|"
    )
    sizes = arguments.classes, arguments.dim, arguments.batch
    runs = [(2, 1.0, "sgd"), (3, 1.0, "sgd"), (2, 0.1, "sgd"), (3, 0.1, "adam")]
    held = [check(Job(ranks, *sizes, rate, optimizer)) for ranks, rate, optimizer in runs]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
