"""Each precision on ranks, and across a checkpoint. Takes a folder."""

import os
import sys
import warnings
from pathlib import Path

import mxnet as mx
import numpy as np

import mxop_ext
from mpi.common import RANK, SIZE, own, own_centres, problem, sharded, to_nd

MINE = own([4] * SIZE)
DATA, WEIGHT, LABEL = problem(4 * SIZE, classes=40, dtype="float32")
ROUNDED = {"bfloat16", "float16", "tf32"} if "MXOP_EMULATE_GPU" in os.environ else {"bfloat16"}


def passes(head, rows):
    data = to_nd(DATA[rows])
    data.attach_grad()
    with mx.autograd.record():
        loss = head(data, to_nd(LABEL[rows]))
    loss.backward()
    return loss.asnumpy(), data.grad.asnumpy()


def check_the_ranks_round_as_one_process_does(precision):
    split = sharded(WEIGHT, m2=0.5, precision=precision)
    whole, exact = (sharded(WEIGHT, m2=0.5, precision=p, comm=None) for p in (precision, "float32"))
    (loss, grad), wanted, unrounded = (
        passes(head, rows) for head, rows in ((split, MINE), (whole, ...), (exact, ...))
    )
    np.testing.assert_allclose(loss, wanted[0][MINE], rtol=1e-6)
    assert np.array_equal(wanted[0], unrounded[0]) == (precision not in ROUNDED)
    # A shard may scale its operands otherwise, and so round them otherwise.
    one_rounding = 2.0**-8 if precision == "bfloat16" else 2.0**-11
    centres = whole.weight.grad().asnumpy()[own_centres(split)]
    for got, expected in ((grad, wanted[1][MINE]), (split.weight.grad().asnumpy(), centres)):
        assert np.linalg.norm(got - expected) <= one_rounding * np.linalg.norm(expected)


def check_a_resumed_job_has_the_same_bits(precision, folder, **options):
    def job(precision):
        head = sharded(WEIGHT, m2=0.5, precision=precision, **options)
        return head, mx.gluon.Trainer(head.collect_params(), "sgd", {"momentum": 0.9})

    def train(head, trainer, seed):
        mx.random.seed(seed + RANK)
        passes(head, MINE)
        trainer.step(len(DATA))
        return head.weight.data().asnumpy()

    unbroken, resumed, exact = job(precision), job(precision), job("float32")
    saved = train(*unbroken, 0)
    mxop_ext.save_checkpoint(folder, *unbroken)
    mxop_ext.load_checkpoint(folder, *resumed)
    np.testing.assert_array_equal(train(*resumed, 10), train(*unbroken, 10))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was saved with other settings")
        mxop_ext.load_checkpoint(folder, *exact)
    np.testing.assert_array_equal(exact[0].weight.data().asnumpy(), saved)


for precision in ("bfloat16", "float16", "tf32"):
    check_the_ranks_round_as_one_process_does(precision)
    check_a_resumed_job_has_the_same_bits(precision, Path(sys.argv[1], precision), sample_rate=0.5)
check_a_resumed_job_has_the_same_bits("int8", Path(sys.argv[1], "int8"), gradient_samples=8)
