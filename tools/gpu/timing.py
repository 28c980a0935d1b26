"""Times the kernels beside PyTorch's, on the benchmark's jobs."""

from __future__ import annotations

import dataclasses
import time
from typing import Any, Callable

import numpy as np
import torch

from benchmark import with_torch
from benchmark.jobs import LINEAR_ALGEBRA, MARGIN, SCALE, TABLE, TOP_K, Case

from .standalone import Library, Node

_OPERATORS: dict[str, tuple[str, dict[str, Any]]] = {
    "arcface": ("mxop_margin_softmax_loss", {"scale": SCALE, "m2": MARGIN}),
    "topk": ("_mxop_top_classes", {"k": TOP_K}),
    "qr": ("mxop_qr", {}),
    "inv": ("mxop_inv", {}),
    "solve": ("mxop_solve", {}),
    "lstsq": ("mxop_lstsq", {}),
    "matmul": ("mxop_matmul", {}),
    "norm": ("mxop_batch_l2_norm_squared", {}),
}


def _median_seconds(steps: list[Callable[[], Any]]) -> list[float]:
    """Runs the steps in turn, for 25 rounds or about 3 seconds."""
    rounds: list[list[float]] = []
    while len(rounds) < 3 or (len(rounds) < 25 and np.sum(rounds) < 3):
        rounds.append([])
        for step in steps:
            start = time.perf_counter()
            step()
            rounds[-1].append(time.perf_counter() - start)
    return list(np.median(rounds[1:], axis=0))  # The first warms up.


def _compare(library: Library, case: Case, device: str) -> tuple[float, float, bool]:
    inputs = list(case.inputs())
    node = Node(library, *_OPERATORS[case.job], inputs + case.constants())
    trained = [] if case.job == "topk" else inputs
    for index, array in enumerate(trained):
        node.set_input_grad(index, array, "write")
    for index, grad in enumerate(case.output_grads()):
        node.set_output_grad(index, grad)
    torch_step = with_torch.make_step("PyTorch", case, device)

    def ours() -> None:
        node.run(backward=False)
        if trained:
            node.run(backward=True)

    def theirs() -> None:
        torch_step()
        if device == "cuda":
            torch.cuda.synchronize()

    our_seconds, their_seconds = _median_seconds([ours, theirs])
    results = node.outputs() + [node.input_grad(index) for index in range(len(trained))]
    # A head within rounding of zero may give one matrix of a large batch the other sign.
    agree = all(
        np.mean(np.abs(got - expected) <= 1e-3 * np.abs(expected).max()) >= 0.999
        for got, expected in zip(results, map(with_torch.to_numpy, torch_step()))
    )
    return our_seconds, their_seconds, agree


def report(library: Library, emulated: bool) -> bool:
    """Prints a table of forward + backward times. Returns whether all results agreed."""
    device, all_agree = "cpu" if emulated else "cuda", True
    torch.backends.cuda.matmul.allow_tf32 = False
    if emulated:
        print("On the emulator, at small sizes: these times only show that the script works.")
    else:
        print(f"{torch.cuda.get_device_name()}, {with_torch.VERSION} (eager), float32 without TF32")
    print("| Job | mxop_ext ms | PyTorch ms | Ratio |\n|---|--:|--:|--:|")
    for case in (case for case in TABLE + LINEAR_ALGEBRA if case.job in _OPERATORS):
        if emulated:
            shape, right = (tuple(min(n, 12) for n in sizes) for sizes in (case.shape, case.right))
            case = dataclasses.replace(case, shape=shape, right=right)
        ours, theirs, agree = _compare(library, case, device)
        all_agree &= agree
        ratio = f"{theirs / ours:.2f}" if agree else "RESULTS DIFFER"
        print(f"| {case.title} | {ours * 1e3:.3f} | {theirs * 1e3:.3f} | {ratio} |", flush=True)
    return all_agree
