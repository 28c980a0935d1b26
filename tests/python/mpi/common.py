"""What the rank scripts share. Every rank knows the whole problem, and checks its own part."""

import contextlib
import re

import mxnet as mx
import numpy as np
from mpi4py import MPI

from mxop_ext.gluon import MarginSoftmaxLoss

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST = SIZE - 1
CLASSES, DIM = 11, 5


def to_nd(array):
    return mx.nd.array(array, dtype=array.dtype)


def own(counts, rank=RANK):
    return slice(sum(counts[:rank]), sum(counts[: rank + 1]))


def own_centres(head):
    each = head.weight.shape[0] // len(head.classes)
    return slice(head.classes.start * each, head.classes.stop * each)


def problem(rows, classes=CLASSES, dtype="float64", sub_centers=1, seed=0):
    rng = np.random.default_rng(seed)
    data, weight = (rng.standard_normal((n, DIM)) for n in (rows, classes * sub_centers))
    return data.astype(dtype), weight.astype(dtype), rng.integers(classes, size=rows, dtype="int32")


def sharded(weight, **options):
    classes = len(weight) // options.get("sub_centers", 1)
    head = MarginSoftmaxLoss(
        classes, in_units=DIM, dtype=weight.dtype.name, **{"comm": WORLD, **options}
    )
    head.initialize()
    centres = to_nd(weight[own_centres(head)])
    head.weight.set_data(centres.as_np_ndarray() if mx.is_np_array() else centres)
    return head


@contextlib.contextmanager
def raises(kind, text):
    """`...` in the text stands for anything."""
    try:
        yield
    except kind as error:
        message = str(error)
    else:
        raise AssertionError(f"rank {RANK} got no error for {text!r}")
    pattern = ".*".join(map(re.escape, text.split("...")))
    assert re.search(pattern, message, re.DOTALL), f"rank {RANK} got {message!r}, not {text!r}"
