"""Times every operator beside eager PyTorch at the same precision, and compares their results."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import time
from collections.abc import Iterator
from typing import Any, Callable

import numpy as np
import torch

from benchmark import with_torch
from benchmark.jobs import LINEAR_ALGEBRA, MARGIN, SCALE, TOP_K, Case, NumpyArray

from .standalone import Library, Node

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")

#: The most telling first, and the slowest last.
CASES = [
    *(Case("arcface", (n, 512, c)) for n, c in [(128, 85742), (512, 85742), (128, 10572)]),
    Case("arcface", (100, 500, 85742)),
    Case("topk", (256, 512, 500_000)),
    Case("am_softmax", (128, 512, 85742)),
    Case("am_softmax", (128, 512, 85742), variant="l_softmax"),
    Case("norm", (256, 65536)),
    Case("norm", (65536, 128)),
    *LINEAR_ALGEBRA,
    Case("qr", (64, 512, 512)),
    Case("inv", (64, 512, 512)),
    Case("solve", (64, 512, 512), right=(64, 512, 16)),
    # The most matrices that go to cuSOLVER, and one more. Their times show if the switch is right.
    *(Case("qr", (batch, 4096, 128)) for batch in (4, 5)),
    *(Case("inv", (batch, 1024, 1024)) for batch in (2, 3)),
    Case("arcface", (512, 512, 1_000_000)),
]


def _layer(x: Any, w: Any, y: Any, multiplies: bool) -> Any:
    """AmSoftmax or LSoftmax, with their default options."""
    logits = torch.nn.functional.linear(x, w)
    z = logits.gather(1, y[:, None])
    if multiplies:
        lengths = (x.norm(dim=1) * w[y].norm(dim=1))[:, None]
        double_angle = 2 * (z / lengths) ** 2 - 1
        target = (lengths * torch.where(z > 0, double_angle, -double_angle - 2) + z) / 2
    else:
        with_margin = z * math.cos(MARGIN) - math.sin(MARGIN) * (SCALE**2 - z**2).sqrt()
        target = torch.where(z >= 0, with_margin, z)
    return logits.scatter(1, y[:, None], target)


def _operator(case: Case, precision: str) -> tuple[str, dict[str, Any]]:
    if case.job == "am_softmax":
        return "LSoftmax" if case.variant else "AmSoftmax", {"num_hidden": case.shape[2]}
    others: dict[str, tuple[str, dict[str, Any]]] = {
        "arcface": (
            "mxop_margin_softmax_loss",
            {"scale": SCALE, "m2": MARGIN, "precision": precision},
        ),
        "topk": ("mxop_top_classes", {"k": TOP_K, "precision": precision}),
        "norm": ("mxop_batch_l2_norm_squared", {}),
    }
    return others.get(case.job, (f"mxop_{case.job}", {}))


def _function(case: Case) -> Callable[..., Any]:
    if case.job == "am_softmax":
        return functools.partial(_layer, multiplies=bool(case.variant))
    function = with_torch.JOBS[case.job]
    return functools.partial(function, flags=case.flags) if case.job == "matmul" else function


class Comparison:
    """One case's arrays, for both libraries."""

    def __init__(self, case: Case, device: str) -> None:
        self.case, self._device, self.function = case, device, _function(case)
        self._inputs, self._constants = list(case.inputs()), case.constants()
        self._trains = case.job != "topk"
        self._output_grads = list(case.output_grads()) * self._trains
        self._tensors = [self._tensor(a).requires_grad_(self._trains) for a in self._inputs]
        self._labels = [self._tensor(array).long() for array in self._constants]
        self._tensor_grads = list(map(self._tensor, self._output_grads))

    def _tensor(self, array: NumpyArray) -> Any:
        return torch.from_numpy(array).to(self._device)

    def node(self, library: Library, precision: str) -> Node:
        """Returns our operator, ready for both passes."""
        node = Node(library, *_operator(self.case, precision), self._inputs + self._constants)
        for index, array in enumerate(self._inputs * self._trains):
            node.set_input_grad(index, array, "write")
        for index, grad in enumerate(self._output_grads):
            node.set_output_grad(index, grad)
        return node

    def ours(self, node: Node) -> None:
        """Runs one step, and waits for it."""
        node.run(backward=False)
        if self._trains:
            node.run(backward=True)

    def results(self, node: Node) -> list[Any]:
        """Returns the outputs and the gradients of that step."""
        grads = [node.input_grad(index) for index in range(len(self._inputs) * self._trains)]
        return list(map(self._tensor, node.outputs() + grads))

    def theirs(self, precision: str) -> list[Any]:
        """Runs PyTorch's step, waits for it, and returns the same. It takes "float64" too."""
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        narrow = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(precision)
        inputs = [t.double() if precision == "float64" else t for t in self._tensors]
        with torch.autocast(self._device, narrow, enabled=narrow is not None):
            result = self.function(*inputs, *self._labels)
        results = list(result) if isinstance(result, tuple) else [result]
        if self._trains:
            results += torch.autograd.grad(results, self._tensors, self._tensor_grads)
        if self._device == "cuda":
            torch.cuda.synchronize()
        return [tensor.detach() for tensor in results]


def _median_seconds(steps: list[Callable[[], Any]]) -> list[float]:
    """Runs the steps in turn, for 25 rounds or about a second."""
    rounds: list[list[float]] = []
    while len(rounds) < 4 or (len(rounds) < 25 and np.sum(rounds[1:]) < 1):
        rounds.append([])
        for step in steps:
            start = time.perf_counter()
            step()
            rounds[-1].append(time.perf_counter() - start)
    return list(np.median(rounds[1:], axis=0))  # The first warms up.


def _errors(results: list[Any], expected: list[Any]) -> list[float]:
    return [float((got - value).norm() / value.norm()) for got, value in zip(results, expected)]


def _agree(results: list[Any], expected: list[Any], precision: str) -> bool:
    """A head within rounding of zero may give one matrix of a large batch the other sign."""
    tolerance = 1e-3 if precision == "float32" else 2e-2
    return all(
        ((got - value).abs() <= tolerance * value.abs().max()).float().mean() >= 0.999
        for got, value in zip(results, expected)
        if value.is_floating_point() or precision == "float32"  # Rounding reorders near ties.
    )


def _rows(library: Library, case: Case, device: str) -> Iterator[tuple[str, bool]]:
    both = Comparison(case, device)
    expected = both.theirs("float64" if case.job == "arcface" else "float32")
    precisions = {"arcface": PRECISIONS, "topk": PRECISIONS[:3], "am_softmax": ("tf32",)}
    for precision in precisions.get(case.job, ("float32",)):
        node = both.node(library, precision)
        ours, theirs = _median_seconds(
            [functools.partial(both.ours, node), functools.partial(both.theirs, precision)]
        )
        results = both.results(node)
        agree = _agree(results, expected, precision)
        cells = [case.title, precision, f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}"]
        cells.append(f"{theirs / ours:.2f}" if agree else "RESULTS DIFFER")
        for arrays in (results, both.theirs(precision)) if case.job == "arcface" else ():
            cells.append(" / ".join(f"{error:.0e}" for error in _errors(arrays, expected)))
        yield f"| {' | '.join(cells)} |", agree


def report(library: Library, emulated: bool) -> bool:
    """Prints a table of forward + backward times. Returns whether all results agreed."""
    device, all_agree = "cpu" if emulated else "cuda", True
    os.environ.pop("MXNET_CUDA_ALLOW_TENSOR_CORE", None)
    if emulated:
        print("On the emulator, at small sizes: these times only show that the script works.")
    else:
        print(f"{torch.cuda.get_device_name()}, {with_torch.VERSION} (eager)")
    print("The errors are those of the loss / the data's gradient / the weight's, against float64.")
    print("| Case | Precision | mxop_ext ms | PyTorch ms | Ratio | Our errors | PyTorch's |")
    print("|---|---|--:|--:|--:|---|---|")
    for case in CASES:
        if emulated:
            shape, right = (tuple(min(n, 12) for n in sizes) for sizes in (case.shape, case.right))
            case = dataclasses.replace(case, shape=shape, right=right)
        for row, agree in _rows(library, case, device):
            print(row, flush=True)
            all_agree &= agree
    return all_agree
