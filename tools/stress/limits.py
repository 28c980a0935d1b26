"""Sizes past a stated limit, and sizes that do not fit into memory."""

from __future__ import annotations

import collections
import functools
from typing import Any, Callable

import mxnet as mx
import pytest

import modes
import mxop_ext
from records import RECORDS

from .workload import Model, forward_and_backward, memory_cap, outcome, verify, with_rows

MIB = 1 << 20


def past_stated_limits() -> str:
    """The refusals come under a tight cap, which shows that nothing was allocated first."""
    column = mx.nd.ones((50_000, 1))
    calls: list[Callable[[], object]] = [  # Small inputs, and an output of 2.5e9 elements.
        lambda: mxop_ext.matmul(column, column, transb=True),
        lambda: mxop_ext.qr(column, mode="complete"),
        lambda: mxop_ext.am_softmax(column, column, column[:, 0], num_hidden=len(column)),
    ]
    for record in RECORDS:
        verify(record)  # Starts the threads.
        inputs = record.inputs(record.examples[0])
        if inputs[0].ndim == 1:  # MXNet itself keeps a single axis within the limit.
            continue
        variables = [mx.sym.var(f"x{i}") for i in range(len(inputs))]
        result = record.function(*variables, **record.examples[0].options)
        symbol = modes.as_list(result)[0]
        shapes = {
            variable.name: (2**31 - 2, *a.shape[1:]) if len(a) == len(inputs[0]) else a.shape
            for variable, a in zip(variables, inputs)
        }
        calls.append(functools.partial(symbol.simple_bind, mx.cpu(), **shapes))
    for call in calls:
        # simple_bind turns an MXNetError into its base class.
        with pytest.raises(RuntimeError, match="must have fewer than"), memory_cap(64 * MIB):
            call()
    return f"{len(calls)} arrays of 2^31 elements or more were refused before any allocation"


def _kind_of_refusal(error: str) -> str:
    if "the scratch space must fit" in error:
        return "scratch space"
    if "the process is out of memory" in error:
        return "a kernel's own allocation"
    assert "Failed to allocate CPU Memory" in error, error
    return "an array"


def under_memory_cap() -> str:
    """Runs each operator with more and more room, until it succeeds."""
    jobs: list[tuple[Any, Callable[..., Any], list[mx.nd.NDArray]]] = []
    for record in RECORDS:
        for example in record.examples:
            verify(record, example)  # Starts the threads, and gives them scratch space to lose.
        example = record.examples[0]
        inputs = record.inputs(example, "float32")
        arrays = with_rows(inputs, 16 * MIB // inputs[0][0].nbytes)
        jobs.append((record, functools.partial(record.function, **example.options), arrays))
    # The scratch space never shrinks, so this comes first. It needs that of a whole matrix.
    qr = next(record for record in RECORDS if record.operator == "mxop_qr")
    jobs.insert(0, (qr, mxop_ext.qr, [mx.nd.random.normal(shape=(1 << 17, 32))]))
    model = Model()
    model.step(Model.batch(8))
    weights, large_batch = model.weights(), Model.batch(1 << 20)

    refusals: collections.Counter[str] = collections.Counter()
    for record, function, arrays in jobs:
        for spare in range(4 * MIB, 2048 * MIB, 8 * MIB):
            mx.nd.waitall()
            with memory_cap(spare), outcome() as errors:
                forward_and_backward(function, arrays)
            verify(record)
            if not errors:
                break
            refusals[_kind_of_refusal(errors[0])] += 1
        assert not errors, errors
    assert {"scratch space", "an array"} <= set(refusals), refusals

    with memory_cap(8 * MIB), outcome() as errors:
        model.step(large_batch)
    refusals[_kind_of_refusal(errors[0])] += 1
    assert (model.weights() == weights).all()
    model.step(Model.batch(8))
    assert (model.weights() != weights).any()
    counts = ", ".join(f"{count} of {kind}" for kind, count in sorted(refusals.items()))
    return f"the next call worked after each refusal: {counts}"
