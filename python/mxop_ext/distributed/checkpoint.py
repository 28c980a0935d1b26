"""Checkpoints, under the names that they also have at the top of the package."""

from ..training.checkpoint.load import Checkpoint, load_checkpoint
from ..training.checkpoint.save import save_checkpoint

__all__ = ["Checkpoint", "load_checkpoint", "save_checkpoint"]
