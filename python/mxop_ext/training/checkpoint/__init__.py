"""Checkpoints. docs/checkpoints.md says what they hold, and file-formats.md how."""
