"""Class centres split over MPI ranks, and checkpoints that load on any number of them.

MPI is started when it is first needed, so importing this package does not need mpi4py.
"""

from ..training.replicas import broadcast_parameters, sum_gradients
from .checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from .errors import CheckpointError, RankError
from .head import ShardedMarginSoftmax

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "RankError",
    "ShardedMarginSoftmax",
    "broadcast_parameters",
    "load_checkpoint",
    "save_checkpoint",
    "sum_gradients",
]
