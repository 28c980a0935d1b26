"""Checkpoints. docs/checkpoints.md says what they hold, and specifies their files."""
