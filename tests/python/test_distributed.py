"""Faults that end all ranks, or that keep a head from connecting."""

import sys

import pytest
from mpi4py import MPI

from mpi.launch import HERE, launch, run
from mxop_ext import load_checkpoint
from mxop_ext.gluon import ArcFace, MarginSoftmaxLoss


def read_logs(folder):
    return "".join(log.read_text() for log in folder.glob("*.log"))


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ("label", "or ignore_label (-1), got 99 at row 1 (on rank 1)"),
        ("exit", "MarginSoftmaxLoss: rank 1 has exited"),
        ("silent", "Rank 0 ends the job: MarginSoftmaxLoss: no answer from rank 1 within 1 s"),
    ],
)
def test_a_failure_ends_the_job(way, message, tmp_path):
    status, output = launch(2, HERE / "failing.py", way, tmp_path)
    assert status != 0, output
    assert message in read_logs(tmp_path)
    assert "finished the step" not in read_logs(tmp_path)


def test_a_rank_killed_while_saving_ends_the_job_and_spares_the_last_save(tmp_path):
    status, output = launch(2, HERE / "failing.py", "killed", tmp_path)
    assert status != 0, output
    assert (tmp_path / "save-000002" / "shard-00001.bin").exists()
    head = ArcFace(11, margin=0.0, dtype="float64")
    assert load_checkpoint(tmp_path, head).step == 1
    assert head.weight.data().asnumpy().all()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"timeout": 0}, ValueError, "timeout must be a number of seconds > 0, got 0"),
        ({"comm": "world"}, TypeError, "comm must be an mpi4py intracommunicator, got 'world'"),
    ],
)
def test_bad_connection(options, kind, message):
    with pytest.raises(kind, match=f"MarginSoftmaxLoss: {message}"):
        MarginSoftmaxLoss(4, **{"comm": MPI.COMM_WORLD, **options})


WITHOUT_MPI = """
import sys
sys.modules["mpi4py"] = None
from mxop_ext import distributed, gluon, load_checkpoint, save_checkpoint
head = gluon.ArcFace(4, in_units=2)
head.initialize()
save_checkpoint(sys.argv[1], head, None, step=3)
print("step", load_checkpoint(sys.argv[1], head).step)
try:
    distributed.sum_gradients([])
except ImportError as error:
    print(error)

del sys.modules["mpi4py"]
import mpi4py
mpi4py.rc.thread_level = "funneled"
distributed.sum_gradients([])
"""


def test_without_mpi_or_its_threads(tmp_path):
    _, output = run([sys.executable, "-c", WITHOUT_MPI, tmp_path])
    assert "step 3" in output
    assert "`pip install mpi4py`" in output
    assert "sum_gradients: MPI must have the thread level 'multiple'" in output
