"""Runs every check that the ranks survive, in one launch. A failure ends it, with a traceback."""

import sys
from pathlib import Path

from mpi import checkpoints, gradients, margins, training
from mpi.common import RANK

for name, check in vars(checkpoints).items():
    if name.startswith("check_"):
        check(Path(sys.argv[1]) / name)
for name, check in {**vars(training), **vars(margins), **vars(gradients)}.items():
    if name.startswith("check_"):
        check()
print(f"rank {RANK} passed\n", end="", flush=True)
