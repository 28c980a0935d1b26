"""A long run with shapes that change at every step."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
from typing import Any, Callable

import mxnet as mx
import numpy as np

import modes

from .workload import Model, examples, forward_and_backward, memory_in_use, outcome, with_rows

STEPS = 100_000
WARM_UP = STEPS // 5
MOST_ROWS = 200
# Under 32 bytes a step, which is the least that malloc hands out.
MOST_GROWTH = 2 << 20
HYBRIDIZE = [{"active": False}, {"active": True}, {"static_alloc": True}]


def _operator_step(record: Any, example: Any, flags: dict[str, Any]) -> Callable[[int], None]:
    block = modes.Block(functools.partial(record.function, **example.options))
    block.hybridize(inline_limit=0, **flags)
    inputs = record.inputs(example, "float32")
    return lambda rows: forward_and_backward(block, with_rows(inputs, rows))


def _training_step(variant: dict[str, Any]) -> Callable[[int], None]:
    model = Model(**variant)
    return lambda rows: model.step(Model.batch(rows, seed=rows))


def _takes_any_batch(step: Callable[[int], None]) -> bool:
    """In some examples the first axis is no batch axis."""
    with outcome() as errors:
        step(MOST_ROWS)
    return not errors


class _MallocInfo(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def _allocated_bytes() -> int:
    """The resident size would also count the free gaps between them, which settle only slowly."""
    mx.nd.waitall()
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    _, _, _, _, mapped, _, _, in_heaps, _, _ = mallinfo2().counts
    return mapped + in_heaps


def memory_stays_flat() -> str:
    """Steps through all operators and a training loop, forward and backward."""
    variants = [*Model.VARIANTS, *({"head": "with statistics", **flags} for flags in HYBRIDIZE)]
    jobs = list(map(_training_step, variants))
    for record, example in examples():
        if _takes_any_batch(_operator_step(record, example, HYBRIDIZE[0])):
            jobs += [_operator_step(record, example, flags) for flags in HYBRIDIZE]
        else:
            assert example is not record.examples[0], f"{record.operator} would be left out"
    rows, allocated = np.random.default_rng(0).integers(1, MOST_ROWS + 1, STEPS), []
    for index, job in zip(range(STEPS), itertools.cycle(jobs)):
        job(int(rows[index]))
        if (index + 1) % WARM_UP == 0:
            allocated.append(_allocated_bytes())
    sizes = ", ".join(f"{size / 2**20:.1f}" for size in allocated)
    report = (
        f"{STEPS:,} steps over {len(jobs)} cases; MiB allocated after each {WARM_UP:,}: {sizes}; "
        f"{memory_in_use()[1] >> 20} resident"
    )
    assert allocated[-1] - allocated[0] < MOST_GROWTH, report
    return report
