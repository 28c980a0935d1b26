"""The work that the checks do: the records' examples, and a small model."""

from __future__ import annotations

import contextlib
import functools
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

import mxnet as mx
import numpy as np

import checks
import modes
import mxop_ext
from records import RECORDS

NumpyArray = np.ndarray[Any, Any]

HEADS: dict[str, Callable[..., mx.gluon.Block]] = {
    "plain": mxop_ext.gluon.ArcFace,
    "sampled": functools.partial(mxop_ext.gluon.PartialFC, sample_rate=0.5, m2=0.5),
    "split": functools.partial(
        mxop_ext.gluon.ElasticFace, sample_rate=0.5, devices=[mx.cpu(0), mx.cpu(1)]
    ),
    "with a sampled gradient": functools.partial(mxop_ext.gluon.CosFace, gradient_samples=2),
    "with statistics": mxop_ext.gluon.CurricularFace,
}


def examples(large: bool = False) -> list[tuple[Any, Any]]:
    """Returns each record with each of its small examples, and with the large ones if asked."""
    cases = [(r, example) for r in RECORDS for example in r.examples + r.narrow_examples]
    return [(record, example) for record, example in cases if large or not example.large]


def verify(record: Any, example: Any = None, mode: str = "imperative") -> None:
    """Compares values and gradients with the reference, by default on the first example."""
    example = example or record.examples[0]
    inputs, epsilons = record.inputs(example, "float32"), example.gradient_epsilons
    checks.check(record, inputs, example.options, mode, gradient_epsilons=epsilons)


def memory_in_use() -> tuple[int, int]:
    """Returns the bytes of this process's address space, and those that are resident."""
    size, resident = map(int, Path("/proc/self/statm").read_text().split()[:2])
    return size * resource.getpagesize(), resident * resource.getpagesize()


@contextlib.contextmanager
def memory_cap(spare_bytes: int) -> Iterator[None]:
    """Lets the address space grow by only so much, as ``ulimit -v`` would."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory_in_use()[0] + spare_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def with_rows(inputs: list[NumpyArray], rows: int) -> list[mx.nd.NDArray]:
    """Repeats or drops rows of the inputs whose first axis is as long as the first input's."""
    chosen = np.arange(rows) % len(inputs[0])
    first, *others = [a[chosen] if len(a) == len(inputs[0]) else a for a in inputs]
    # Equal rows would make a matrix singular.
    first *= np.random.default_rng(rows).uniform(0.9, 1, first.shape)
    return [modes.to_nd(array) for array in (first, *others)]


def forward_and_backward(function: Callable[..., Any], arrays: list[mx.nd.NDArray]) -> None:
    """Waits for the gradient of the first output by the first input."""
    arrays[0].attach_grad()
    with mx.autograd.record():
        output = modes.as_list(function(*arrays))[0]
    output.backward()
    arrays[0].grad.wait_to_read()


@contextlib.contextmanager
def outcome() -> Iterator[list[str]]:
    """Waits for the work in its block. The list then holds MXNet's error, if there was one."""
    errors: list[str] = []
    try:
        yield errors
    except mx.MXNetError as error:
        errors.append(str(error))
    try:
        mx.nd.waitall()  # Also clears the error from every other array that it has reached.
    except mx.MXNetError as error:
        errors.append(str(error))


class Model:
    """An orthogonal layer under one of HEADS, with the same initial weights every time."""

    WIDTH, CLASSES = 12, 10
    VARIANTS: tuple[dict[str, Any], ...] = (
        {"active": False},
        {},
        {"static_alloc": True},
        {"head": "sampled"},
        {"head": "split"},
    )

    def __init__(
        self, devices: list[mx.Context] | None = None, head: str = "plain", **hybridize: Any
    ) -> None:
        self.layer = mxop_ext.gluon.OrthogonalDense(8, in_units=self.WIDTH)
        self.head = HEADS[head](self.CLASSES, in_units=8, scale=8.0)
        self.parameters, rng = [], np.random.default_rng(0)
        for block in (self.layer, self.head):
            block.initialize(ctx=devices)
            block.hybridize(**hybridize)
            self.parameters += block.collect_params().values()
        for parameter in self.parameters:
            parameter.set_data(mx.nd.array(rng.standard_normal(parameter.shape)))
        self.trainer = mxop_ext.gluon.Trainer(
            self.parameters, "sgd", {"learning_rate": 0.05, "momentum": 0.9}
        )

    @classmethod
    def batch(cls, rows: int, seed: int = 0) -> tuple[mx.nd.NDArray, mx.nd.NDArray]:
        """Returns data and labels."""
        rng = np.random.default_rng(seed)
        data, label = rng.standard_normal((rows, cls.WIDTH)), rng.integers(cls.CLASSES, size=rows)
        return mx.nd.array(data), mx.nd.array(label)

    def step(self, *batches: tuple[mx.nd.NDArray, mx.nd.NDArray]) -> None:
        """Queues one update, from one batch for each device."""
        with mx.autograd.record():
            losses = [self.head(self.layer(data), label) for data, label in batches]
        mx.autograd.backward(losses)
        self.trainer.step(sum(len(data) for data, _ in batches))

    def weights(self) -> NumpyArray:
        """Returns all parameters, as one vector."""
        return np.concatenate([p.list_data()[0].asnumpy().ravel() for p in self.parameters])
