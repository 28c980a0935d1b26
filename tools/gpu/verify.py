"""Checks the kernels against the float64 references of the test records."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import Any, Callable

import numpy as np

from records import RECORDS
from records.compare import INITIAL_GRAD, STEPS, compare

from .standalone import Library, Node, NumpyArray, OperatorError


def _in_operators_order(record: Any, items: list[Any]) -> list[Any]:
    plain, arrays = record.split(items)
    return plain + arrays


def _make_node(library: Library, record: Any, options: dict[str, Any], inputs: list[Any]) -> Node:
    ordered = _in_operators_order(record, inputs)
    return Node(library, record.operator, {**options, **record.flags}, ordered, record.input_slots)


def _check_example(library: Library, record: Any, example: Any, dtype: str, quick: bool) -> None:
    def run_steps(
        inputs: list[NumpyArray], requests: list[str], output_grads: list[NumpyArray | None]
    ) -> tuple[list[NumpyArray], list[NumpyArray]]:
        node = _make_node(library, record, example.options, inputs)
        places = np.argsort(_in_operators_order(record, list(range(len(inputs)))))
        for index, (place, array, request) in enumerate(zip(places, inputs, requests)):
            # MXNet makes a constant's zero gradient, which no kernel writes.
            zeroed = index in record.constants and request == "write"
            node.set_input_grad(place, np.full_like(array, 0 if zeroed else INITIAL_GRAD), request)
        counted = record.outputs or range(len(output_grads))
        for index, grad in zip(counted, output_grads):
            if grad is not None:
                node.set_output_grad(index, grad)
        for _ in range(1 if quick else STEPS):
            node.run(backward=False)
            if len(record.constants) < record.differentiable:
                node.run(backward=True)
        outputs = node.outputs()
        return [outputs[index] for index in counted], [node.input_grad(place) for place in places]

    results = [
        compare(
            record,
            record.inputs(example, dtype),
            example.options,
            run_steps,
            [request] * record.differentiable,
            epsilons=example.epsilons,
            gradient_epsilons=example.gradient_epsilons,
        )
        for request in (["write"] if quick else ["add", "write", "write"])
    ]
    if not quick:  # The same input gives the same bits.
        for first, second in zip(*(outputs + grads for outputs, grads in results[1:])):
            np.testing.assert_array_equal(first, second)


def _check_bad_call(library: Library, record: Any, call: Any) -> None:
    try:
        _make_node(library, record, call.options, call.inputs).run(backward=False)
    except OperatorError as error:
        if str(error).startswith(call.message):
            return
        raise
    raise AssertionError(f"expected the error '{call.message}'")


def _checks(library: Library, quick: bool) -> Iterator[tuple[str, Callable[[], None]]]:
    for record in RECORDS:
        for call in record.bad_calls:
            yield (
                f"{record.operator} error",
                functools.partial(_check_bad_call, library, record, call),
            )
        wide = record.examples + record.empty_examples + record.huge_examples * (not quick)
        for dtype, examples in {
            "float32": wide + record.narrow_examples,
            "float64": wide * (not quick),
        }.items():
            for example in examples:
                check = functools.partial(_check_example, library, record, example, dtype, quick)
                yield f"{record.name} {example.name} {dtype}", check


def verify(library: Library, quick: bool) -> bool:
    """Prints each failure and a count. `quick` does less, for the slow sanitizers."""
    passed = failed = 0
    os.environ["MXNET_CUDA_ALLOW_TENSOR_CORE"] = "0"  # The layers' records are for float32.
    for name, check in _checks(library, quick):
        try:
            check()
            passed += 1
        except (AssertionError, OperatorError) as error:
            print(f"FAILED {name}: {error}", flush=True)
            failed += 1
    print(f"{passed} passed, {failed} failed", flush=True)
    return failed == 0
