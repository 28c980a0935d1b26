"""The last rank fails in the way that is named. The job must end, with an error."""

import dataclasses
import os
import signal
import sys
import threading

import mxnet as mx

from mpi.common import LAST, RANK, WORLD, problem, sharded, to_nd
from mxop_ext import save_checkpoint
from mxop_ext.distributed import RankError

way, folder = sys.argv[1:]
# Not through mpiexec, which drops what it has not forwarded when the job is aborted.
sys.stdout = sys.stderr = open(f"{folder}/{RANK}.log", "w", buffering=1)  # noqa: SIM115
data, weight, label = problem(2)
head = sharded(weight)
if way == "silent":  # Only now, so that a rank that is slow to start is not taken for a silent one.
    head._layout.exchange = dataclasses.replace(head._layout.exchange, timeout=1)


def fails(name):
    return way == name and RANK == LAST


if way == "killed":
    save_checkpoint(folder, head, None, step=1)
    head.weight.data()[:] = 0
    if RANK == LAST:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    save_checkpoint(folder, head, None, step=2)
if fails("label"):
    label[1] = 99
if fails("silent"):
    threading.Event().wait()

try:
    with mx.autograd.record():
        loss = head(to_nd(data), to_nd(label))
except ValueError:
    if RANK == LAST:
        raise
    WORLD.Barrier()  # No timeout covers this wait: only the other rank's abort can end it.
except RankError:
    sys.exit()  # Even a rank that swallows the error must not leave the others waiting.
if fails("exit"):
    sys.exit()
loss.backward()
head.weight.grad().wait_to_read()
print("finished the step")
