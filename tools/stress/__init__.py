"""Long runs, threads, errors, memory limits and fuzzing. docs/dev/testing.md lists them.

The checks take their operators from tests/python/records and from MXNet's registry.
"""
