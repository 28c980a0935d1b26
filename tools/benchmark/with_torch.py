"""The jobs in PyTorch, eager or compiled."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

import torch
from torch.nn import functional

from . import jobs
from .jobs import MARGIN, SCALE, Case, NumpyArray

VERSION = f"PyTorch {torch.__version__}"


def _arcface(x: Any, w: Any, y: Any) -> Any:
    logits = functional.linear(SCALE * functional.normalize(x), functional.normalize(w)).float()
    target = logits.gather(1, y[:, None])
    with_margin = SCALE * torch.cos(torch.acos(target / SCALE) + MARGIN)
    return functional.cross_entropy(logits.scatter(1, y[:, None], with_margin), y, reduction="none")


def _topk(x: Any, w: Any) -> Any:
    # Dividing the products in place is faster than making a normalised copy of the centres.
    cosines = functional.linear(functional.normalize(x), w).div_(torch.linalg.vector_norm(w, dim=1))
    return tuple(cosines.topk(jobs.TOP_K))


def _matmul(a: Any, b: Any, flags: tuple[str, ...]) -> Any:
    return (a.mT if "transa" in flags else a) @ (b.mT if "transb" in flags else b)


def _lstsq_by_qr(a: Any, b: Any) -> Any:
    if a.shape[-2] >= a.shape[-1]:
        q, r = torch.linalg.qr(a)
        return torch.linalg.solve_triangular(r, q.mT @ b, upper=True)
    q, r = torch.linalg.qr(a.mT)
    return q @ torch.linalg.solve_triangular(r.mT, b, upper=False)


def _as_matrices(a: Any, b: Any) -> Any:
    """PyTorch would take a b with one axis fewer than a for vectors."""
    return b[(None,) * (a.ndim - b.ndim)]


JOBS: dict[str, Callable[..., Any]] = {
    "arcface": _arcface,
    "topk": _topk,
    "qr": torch.linalg.qr,
    "inv": torch.linalg.inv,
    "solve": lambda a, b: torch.linalg.solve(a, _as_matrices(a, b)),
    "lstsq": _lstsq_by_qr,
    "matmul": _matmul,
    "norm": lambda x: (x * x).sum(dim=1),
}


def to_numpy(array: Any) -> NumpyArray:
    """Returns one of a step's results as a NumPy array."""
    return array.detach().cpu().numpy()


def _make_partial_fc_step(case: Case) -> Callable[[], list[Any]]:
    """Gathers the sampled centres and their momentum, updates them, and writes them back."""
    data, weight, label = map(torch.from_numpy, (*case.inputs(), *case.constants()))
    data.requires_grad_()
    momentum, label = torch.zeros_like(weight), label.long()

    def step() -> list[Any]:
        keys = torch.rand(len(weight))
        keys[label] = 2
        rows = keys.topk(round(jobs.SAMPLE_RATE * len(weight)), sorted=False).indices.sort().values
        centres = weight.index_select(0, rows).requires_grad_()
        loss = _arcface(data, centres, torch.searchsorted(rows, label))
        _, grad = torch.autograd.grad(loss.mean(), [data, centres])
        with torch.no_grad():
            velocity = momentum.index_select(0, rows).mul_(jobs.MOMENTUM)
            velocity.add_(grad.add_(centres, alpha=jobs.WEIGHT_DECAY))
            momentum.index_copy_(0, rows, velocity)
            weight.index_copy_(0, rows, centres.sub_(velocity, alpha=jobs.LEARNING_RATES[case.job]))
        return [loss]

    return step


def _make_training_step(contender: str, case: Case) -> Callable[[], list[Any]]:
    """With a fused optimiser, which is PyTorch's fastest."""
    data, weight = (torch.tensor(array, requires_grad=True) for array in case.inputs())
    label, batch = torch.tensor(case.constants()[0]).long(), len(data)
    function = torch.compile(_arcface, dynamic=False) if "compiled" in contender else _arcface
    # The gradient is that of the losses' sum, as ours is. Adam's rate does not depend on that.
    rate, decay = jobs.LEARNING_RATES[case.job], jobs.WEIGHT_DECAY * batch
    if case.job == "adam":
        optimizer = torch.optim.Adam([weight], rate, weight_decay=decay, fused=True)
    else:
        optimizer = torch.optim.SGD(
            [weight], rate / batch, jobs.MOMENTUM, weight_decay=decay, fused=True
        )

    def differentiate() -> Any:
        data.grad = weight.grad = None
        loss = function(data, weight, label)
        loss.sum().backward()
        return loss

    def step() -> list[Any]:
        results = [differentiate(), data.grad, weight.grad] if case.job == "train" else [weight]
        optimizer.step()
        return results

    differentiate()
    return step


def _make_critic_step(case: Case) -> Callable[[], list[Any]]:
    parameters = [torch.tensor(array, requires_grad=True) for array in case.inputs()]
    real, fake, shares = map(torch.from_numpy, case.constants())

    def critic(x: Any) -> Any:
        for weight, bias in zip(parameters[::2], parameters[1::2]):
            x = functional.leaky_relu(functional.conv2d(x, weight, bias, 2, 1), jobs.LEAK)
        return functional.linear(x.flatten(1), parameters[-1])

    def step() -> list[Any]:
        between = (real + shares * (fake - real)).requires_grad_()
        [gradient] = torch.autograd.grad(critic(between).sum(), [between], create_graph=True)
        penalty = ((gradient.flatten(1).norm(dim=1) - 1) ** 2).mean()
        loss = jobs.PENALTY_WEIGHT * penalty + (critic(fake) - critic(real)).mean()
        return [loss, *torch.autograd.grad(loss, parameters)]

    return step


def make_step(contender: str, case: Case, device: str = "cpu") -> Callable[[], list[Any]]:
    """Returns a function that runs one step and returns the outputs and the gradients."""
    if case.variant == "partial_fc":
        return _make_partial_fc_step(case)
    if case.job in jobs.LEARNING_RATES:
        return _make_training_step(contender, case)
    if case.job == "critic":
        return _make_critic_step(case)
    trains = case.job != "topk"
    inputs = [torch.tensor(array, device=device, requires_grad=trains) for array in case.inputs()]
    constants = [torch.tensor(array, device=device).long() for array in case.constants()]
    output_grads = [torch.tensor(array, device=device) for array in case.output_grads()]
    function = JOBS[case.job]
    if case.job == "matmul":
        function = functools.partial(function, flags=case.flags)
    if contender == "PyTorch compiled":
        function = torch.compile(function, dynamic=False)

    def step() -> list[Any]:
        rounds = case.variant == "bfloat16"
        with torch.autocast(device, torch.bfloat16) if rounds else contextlib.nullcontext():
            result = function(*inputs, *constants)
        outputs = list(result) if isinstance(result, tuple) else [result]
        return outputs + list(torch.autograd.grad(outputs, inputs, output_grads) if trains else ())

    return step
