"""Starts scripts on real ranks."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# Only ends a test that would hang. It is far shorter than the head's own default.
PATIENCE = 240


def environment(**more):
    path = [str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1", **more}


@contextlib.contextmanager
def started(command, stdin=subprocess.DEVNULL):
    with subprocess.Popen(
        [str(word) for word in command],
        env=environment(HYDRA_IFACE="lo", UCX_TLS="self,sm"),
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # Unlike a kill, this lets mpiexec end its ranks.


def run(command):
    """Returns the exit status, and all that was printed."""
    with started(command) as process:
        output, _ = process.communicate(timeout=PATIENCE)
    return process.returncode, output


def on_ranks(ranks, *arguments, options=()):
    """Returns the command that runs Python with the arguments. `options` are mpiexec's."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    return [mpiexec, *options, "-n", ranks, sys.executable, *arguments]


def launch(ranks, *arguments, options=()):
    return run(on_ranks(ranks, *arguments, options=options))
