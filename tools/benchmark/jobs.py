"""What is timed: each job's data and its least work, independent of any library."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[int, ...]
NumpyArray = np.ndarray[Any, Any]

SCALE, MARGIN = 64.0, 0.5
#: For the job "train", whose step ends with SGD on the centres, and for "sgd" and "adam", whose
#: step is that update alone.
SAMPLE_RATE, MOMENTUM, WEIGHT_DECAY = 0.1, 0.9, 5e-4
LEARNING_RATES = {"train": 0.1, "sgd": 0.1, "adam": 1e-4}

#: The variants that estimate the gradient, as options of the loss.
ESTIMATES: dict[str, dict[str, Any]] = {
    "sampled": {"gradient_samples": 4096},
    "int8": {"gradient_samples": 4096, "precision": "int8"},
    "int8_1024": {"gradient_samples": 1024, "precision": "int8"},
    "int8_256": {"gradient_samples": 256, "precision": "int8"},
}

#: For the job "topk", whose step is a forward pass alone.
TOP_K = 5

#: For the job "critic": the loss of examples/wgan_gp.py, and its gradients.
LEAK, PENALTY_WEIGHT = 0.2, 10

_LABELLED = ("arcface", "am_softmax", *LEARNING_RATES)


@dataclass(frozen=True)
class Case:
    """One job at one size. A step is a forward and a backward pass."""

    job: str
    shape: Shape
    dtype: str = "float32"
    #: An option of the loss. Such a case is also timed against the plugin without it.
    variant: str = ""
    #: The shape of the second operand of matmul, solve or lstsq.
    right: Shape = ()
    #: Those of matmul's options that are set.
    flags: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        """Such as ``arcface 128, 512, 10572``."""
        if self.right not in ((), self.shape) or self.flags:
            return " ".join([self.job, f"{self.shape}, {self.right}", *self.flags])
        return f"{self.variant or self.job} {', '.join(map(str, self.shape))}"

    def _matrices(self) -> tuple[Shape, Shape, Shape]:
        """Returns the broadcast batch axes, and the last axes of each operand after any flag."""
        a, b = (
            shape[-2:][:: -1 if flag in self.flags else 1]
            for shape, flag in ((self.shape, "transa"), (self.right, "transb"))
        )
        return np.broadcast_shapes(self.shape[:-2], self.right[:-2]), a, b

    def shapes(self) -> tuple[list[Shape], list[Shape]]:
        """Returns the shapes of the inputs that get gradients, and of the outputs."""
        if self.job == "topk":
            batch, dim, classes = self.shape
            return [(batch, dim), (classes, dim)], [(batch, TOP_K)] * 2
        if self.job in _LABELLED:
            batch, dim, classes = self.shape
            output = (batch, classes) if self.job == "am_softmax" else (batch,)
            return [(batch, dim), (classes, dim)], [output]
        if self.job == "critic":  # Three convolutions with biases, and a dense layer without.
            _, height, width, c = self.shape
            kernels = [(c, 1, 4, 4), (2 * c, c, 4, 4), (4 * c, 2 * c, 4, 4)]
            layers = [shape for kernel in kernels for shape in (kernel, kernel[:1])]
            return [*layers, (1, 4 * c * (height // 8) * (width // 8))], [(1,)]
        if self.job == "qr":
            *axes, m, n = self.shape
            return [self.shape], [(*axes, m, min(m, n)), (*axes, min(m, n), n)]
        if self.job == "norm":
            return [self.shape], [self.shape[:1]]
        if self.job == "inv":
            return [self.shape], [self.shape]
        broadcast, a, b = self._matrices()
        rows = a[:-1] if self.job == "matmul" else a[1:]
        return [self.shape, self.right], [(*broadcast, *rows, *b[1:])]

    def flops(self) -> float:
        """Returns the arithmetic of the usual algorithm for one step."""
        elements = float(np.prod(self.shape, dtype=float))
        if self.job == "qr":
            m, n = self.shape[-2:]
            batch, k = elements / (m * n), min(m, n)
            # R, then Q; backward, Q^T dQ, R dR^T, the product with Q and a triangular solve.
            forward = 2 * max(m, n) * k**2 + 2 * m * k**2 - 4 * k**3 / 3
            return batch * (forward + k**2 * (2 * m + 2 * n + 2 * m * n / k + m))
        if self.job == "inv":
            return 3 * 2 * elements * self.shape[-1]
        if self.right:  # The factorisation, and then as much as three products.
            broadcast, a, b = self._matrices()
            passes = {"matmul": 0, "solve": 2 / 3, "lstsq": 2}[self.job]
            return passes * elements * min(a) + 3 * 2 * math.prod((*broadcast, *a, *b[1:]))
        if self.job == "topk":
            return 2 * elements
        return 3 * elements if self.job == "norm" else 3 * 2 * elements

    def array_bytes(self) -> tuple[int, int]:
        """Returns the size of the inputs and that of the outputs."""
        inputs, outputs = (
            sum(int(np.prod(shape)) for shape in shapes) * np.dtype(self.dtype).itemsize
            for shapes in self.shapes()
        )
        return inputs, outputs

    def traffic(self) -> int:
        """Returns the bytes moved if each pass touches each array that it needs once."""
        inputs, outputs = self.array_bytes()
        return inputs + outputs if self.job == "topk" else 3 * inputs + 2 * outputs

    def given_bytes(self) -> int:
        """Returns the size of the inputs, the outputs and any gradients of both."""
        return (1 if self.job == "topk" else 2) * sum(self.array_bytes())

    def _random(self, shapes: list[Shape], seed: int) -> Iterator[NumpyArray]:
        generator = np.random.default_rng(seed)
        for shape in shapes:
            yield generator.standard_normal(shape, dtype=np.dtype(self.dtype))

    def inputs(self) -> Iterator[NumpyArray]:
        """Yields the inputs that get gradients."""
        for index, array in enumerate(self._random(self.shapes()[0], seed=0)):
            if self.job == "am_softmax":
                array *= (SCALE, 1)[index] / np.linalg.norm(array, axis=1, keepdims=True)
            if self.job == "critic":
                array /= np.sqrt(array[0].size)
            if self.job in ("qr", "inv", "solve", "lstsq") and index == 0:
                # A large entry in each leading column, off the diagonal so that pivoting has work
                # to do, keeps the problem well conditioned: the libraries can then be compared.
                matrices, k = array.reshape(-1, *self.shape[-2:]), min(self.shape[-2:])
                rows = np.random.default_rng(4).permuted(
                    np.tile(np.arange(k), (len(matrices), 1)), axis=1
                )
                matrices[np.arange(len(rows))[:, None], rows, np.arange(k)] += 4 + 3 * np.sqrt(k)
            yield array

    def constants(self) -> list[NumpyArray]:
        """Returns the inputs that get no gradient."""
        if self.job == "critic":  # Real images, made ones, and where to look between each two.
            batch, height, width, _ = self.shape
            shares = np.linspace(0, 1, batch, dtype=self.dtype).reshape(-1, 1, 1, 1)
            return [*self._random([(batch, 1, height, width)] * 2, seed=1), shares]
        if self.job not in _LABELLED:
            return []
        batch, _, classes = self.shape
        return [np.random.default_rng(1).integers(classes, size=batch, dtype=np.int32)]

    def output_grads(self) -> Iterator[NumpyArray]:
        """Yields a gradient for each output."""
        return self._random(self.shapes()[1], seed=2)


#: The job "train" is timed with each of ESTIMATES too.
STEPS = [
    *(Case("train", (batch, 512, 85742)) for batch in (128, 512)),
    *(Case(job, (128, 512, 85742)) for job in ("sgd", "adam")),
]

TABLE = [
    Case("arcface", (128, 512, 10572)),
    Case("arcface", (128, 512, 85742)),
    Case("arcface", (512, 512, 85742)),
    Case("arcface", (100, 500, 10572)),
    Case("arcface", (100, 500, 85742)),
    Case("topk", (256, 512, 500_000)),
    Case("am_softmax", (128, 512, 10572)),
    Case("am_softmax", (128, 512, 85742)),
    Case("norm", (256, 65536)),
    Case("norm", (65536, 128)),
]

LINEAR_ALGEBRA = [
    Case("qr", (10000, 4, 6)),
    Case("qr", (4096, 8, 8)),
    Case("qr", (1024, 16, 32)),
    Case("qr", (64, 64, 128)),
    Case("qr", (1, 512, 1024)),
    Case("qr", (1, 4096, 128)),
    Case("qr", (1, 100_000, 16)),
    Case("inv", (10000, 4, 4)),
    Case("inv", (1024, 16, 16)),
    Case("inv", (64, 128, 128)),
    Case("inv", (1, 1024, 1024)),
    Case("solve", (10000, 4, 4), right=(10000, 4, 1)),
    Case("solve", (1024, 16, 16), right=(1024, 16, 4)),
    Case("solve", (1024, 1024), right=(1024, 16)),
    Case("lstsq", (10000, 8, 4), right=(10000, 8, 1)),
    Case("lstsq", (256, 200, 20), right=(256, 200, 1)),
    Case("lstsq", (4096, 128), right=(4096, 8)),
    *(Case("matmul", s, right=s) for s in [(10000, 4, 4), (1024, 16, 16), (64, 128, 128)]),
    Case("matmul", (3, 3), right=(100_000, 3, 1)),
    Case("matmul", (128, 128), right=(20000, 128, 1)),
    Case("matmul", (32, 128, 512), right=(512, 512)),
]

#: Without peers. The first is too large for them, since they hold several copies of the logits. The
#: others have ten times the batch of a row above, to show how time and memory grow.
ALONE = [
    Case("arcface", (512, 512, 1_000_000)),
    Case("qr", (10240, 16, 32)),
    Case("qr", (640, 64, 128)),
    Case("inv", (10240, 16, 16)),
    Case("inv", (640, 128, 128)),
    Case("matmul", (640, 128, 128), right=(640, 128, 128)),
]

#: With sub-centres, the last size is that of the weight.
VARIANTS = [
    *(
        Case("arcface", (128, 512, 85743), variant=name)
        for name in ("label_smoothing", "sub_centers", "sample_margins")
    ),
    Case("arcface", (128, 512, 85743), variant="negative_rules"),
    Case("arcface", (128, 512, 85742), variant="float16"),
    Case("arcface", (128, 512, 85742), variant="bfloat16"),
    Case("arcface", (512, 512, 85742), variant="bfloat16"),
    Case("train", (128, 512, 85742), variant="two_shards"),
]

#: The gradients that are not exact.
SAMPLED = [
    *(
        Case("arcface", shape, variant=variant)
        for variant in ("sampled", "int8")
        for shape in ((128, 512, 85742), (512, 512, 85742), (512, 512, 1_000_000))
    ),
    Case("train", (512, 512, 85742), variant="partial_fc"),
    *(Case("train", (128, 512, 1_000_000), variant=name) for name in ("int8", "partial_fc")),
]

#: The example's critic, and one of DCGAN's size. The last number is the first layer's channels.
SECOND_ORDER = [Case("critic", (32, 56, 48, 16)), Case("critic", (64, 64, 64, 64))]

#: Square matrices, in batches of 2^18 elements: powers of two, and awkward sizes between them.
SWEEP = [
    Case(job, shape, dtype, right=shape if job == "matmul" else ())
    for job in ("qr", "inv", "matmul")
    for dtype in ("float32", "float64")
    for n in (2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64, 91, 128, 181, 256, 362, 512)
    for shape in [(max(1, 2**18 // n**2), n, n)]
]
