"""What a program on several MPI ranks needs if it trains without ``mxop_ext.gluon.Trainer``."""

from .errors import RankError
from .training.replicas import broadcast_parameters, sum_gradients

__all__ = ["RankError", "broadcast_parameters", "sum_gradients"]
