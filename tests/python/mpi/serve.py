"""Runs the checks that standard input names, one to a line. A failure ends all ranks."""

import importlib
import sys
import tempfile
from pathlib import Path

from mpi.common import RANK, WORLD

while line := WORLD.bcast(None if RANK else sys.stdin.readline()):
    module, name = line.strip().split(".")
    check = getattr(importlib.import_module(f"mpi.{module}"), f"check_{name}")
    if module == "checkpoints":
        check(Path(WORLD.bcast(None if RANK else tempfile.mkdtemp(dir=sys.argv[1]))) / "new")
    else:
        check()
    sys.stderr.flush()
    WORLD.barrier()
    if RANK == 0:
        print(f"passed {line}", end="", flush=True)
