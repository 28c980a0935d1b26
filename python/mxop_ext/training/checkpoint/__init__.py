"""Checkpoints. docs/checkpoints.md says what they hold, and checkpoint-format.md how."""
