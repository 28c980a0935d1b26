"""The training step, and what it is made of: sums over copies, clipping and checkpoints."""
