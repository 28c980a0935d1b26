"""Long runs, threads, errors, memory limits and fuzzing. docs/testing.md has the results.

The checks take their operators from tests/python/records and from MXNet's registry.
"""
