"""The errors of this package."""

from ..errors import CheckpointError, RankError

__all__ = ["CheckpointError", "RankError"]
