"""The sizes, contexts and stored checkpoint that the tests of checkpoints share."""

from pathlib import Path

import mxnet as mx

CLASSES, DIM = 7, 3
# Written by two ranks, and never to be written again: later releases must go on opening it.
FORMAT_1 = Path(__file__).parent / "mpi" / "checkpoint-format-1"
TWO = [mx.cpu(0), mx.cpu(1)]
