"""Kills a save at each of its steps in turn, and prints what can be loaded afterwards."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import mxnet as mx

from mxop_ext import gluon, load_checkpoint, save_checkpoint

CHANGES = {"mkdir", "open", "write", "flush", "fsync", "replace", "unlink", "rmdir"}
first, folder = Path(sys.argv[1]) / "first", Path(sys.argv[1]) / "killed"
head = gluon.ArcFace(5, in_units=3)
head.initialize()


def save(target, step):
    head.weight.data()[:] = step
    save_checkpoint(target, head, None, step=step, extra=bytes([step]))


def save_and_die(point):
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in CHANGES and next(calls) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    save(folder, 2)
    os._exit(0)


save(first, 1)
for point in itertools.count():
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(first, folder)
    mx.nd.waitall()
    child = os.fork()
    if child == 0:
        save_and_die(point)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == 0:
        break
    assert status == -signal.SIGKILL
    found = load_checkpoint(folder, head)
    assert found.extra == bytes([found.step])
    assert (head.weight.data().asnumpy() == found.step).all()
    print(found.step, end="", flush=True)
    save(folder, 3)
    assert len(os.listdir(folder)) == 2  # The next save clears away what the kill left.
