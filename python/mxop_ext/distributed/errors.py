"""The errors of this package."""

from .._mpi.errors import CheckpointError, RankError

__all__ = ["CheckpointError", "RankError"]
