"""A small CNN, its head, and one step of their training."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import nn
from numpy.typing import NDArray

from face_data import HEIGHT, WIDTH, TrainingSet
from face_heads import EMBEDDING_SIZE, make_head
from mxop_ext import distributed
from ranks import Ranks

BATCH_SIZE = 32


def make_backbone() -> nn.HybridSequential:
    """Maps grey levels from 0 to 255 to embeddings, with MXNet's own operators only."""
    net = nn.HybridSequential(prefix="backbone_")
    with net.name_scope():
        net.add(nn.HybridLambda(lambda _, pixels: pixels / 127.5 - 1))
        for channels in (16, 32, 64):
            net.add(nn.Conv2D(channels, 3, padding=1, use_bias=False), nn.BatchNorm())
            net.add(nn.Activation("relu"), nn.MaxPool2D())
        net.add(nn.Dropout(0.2), nn.Dense(EMBEDDING_SIZE, use_bias=False), nn.BatchNorm())
    return net


def augment(images: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.float32]:
    """Mirrors and shifts each image at random."""
    shift = 3
    padded = np.pad(images, [(0, 0), (0, 0), (shift, shift), (shift, shift)], mode="edge")
    result = np.empty(images.shape, np.float32)
    for index, image in enumerate(padded):
        top, left = rng.integers(2 * shift + 1, size=2)
        result[index] = image[:, top : top + HEIGHT, left : left + WIDTH][
            ..., :: rng.choice([1, -1])
        ]
    return result


@dataclass(frozen=True)
class Settings:
    """The command line's choices that define a run."""

    head: str = "arcface"
    sample_rate: float = 1.0
    seed: int = 0
    gradient_samples: int | None = None


class Model:
    """The backbone, the head and their trainer. The head is needed only while training.

    Each rank has a copy of the backbone, and a shard of the head.
    """

    def __init__(self, faces: TrainingSet, settings: Settings, ranks: Ranks) -> None:
        self.faces, self.settings, self.ranks = faces, settings, ranks
        mx.random.seed(settings.seed)  # Makes the ranks' copies start out equal.
        self.backbone = make_backbone()
        self.backbone.initialize(mx.init.Xavier())
        self.backbone(mx.nd.zeros((1, 1, HEIGHT, WIDTH)))  # Makes the deferred parameters.
        self.head = make_head(
            settings.head,
            faces,
            sample_rate=settings.sample_rate,
            gradient_samples=settings.gradient_samples,
            comm=ranks.connect(),
        )
        self.head.initialize(mx.init.Xavier())
        for block in (self.backbone, self.head):
            block.hybridize(static_alloc=True, static_shape=True)
        parameters = {**self.backbone.collect_params(), **self.head.collect_params()}
        self.trainer = mx.gluon.Trainer(parameters, "sgd", {"momentum": 0.9, "wd": 5e-4})

    def identity(self) -> dict[str, object]:
        """Returns what a resumed run must share with the saved one, each under its wording."""
        settings = asdict(self.settings)
        del settings["gradient_samples"]  # The loss is the same with any.
        return {
            **{f"--{key.replace('_', '-')} {{}}": value for key, value in settings.items()},
            "{} people to train on": self.faces.people,
            "{} images to train on": len(self.faces),
        }

    def train_step(self, step: int, steps: int) -> tuple[float, float]:
        """Learns from a batch on each rank. Returns the mean loss and accuracy of this rank's."""
        # MXNet cannot save its generator, so a resumed run must be able to seed each step anew.
        rng = np.random.default_rng([self.settings.seed, step, self.ranks.mine])
        mx.random.seed(int(rng.integers(2**31)))
        batch = self.faces.sample(BATCH_SIZE, rng)
        images = mx.nd.array(augment(batch.images, rng))
        with mx.autograd.record():
            loss, pred = self.head(self.backbone(images), mx.nd.array(batch.labels, dtype="int32"))
        loss.backward()
        if self.ranks.count > 1:
            distributed.sum_gradients(self.backbone.collect_params())
        self.trainer.set_learning_rate(0.01 * (1 + math.cos(math.pi * step / steps)) / 2)
        self.trainer.step(BATCH_SIZE * self.ranks.count)
        return loss.asnumpy().mean(), np.mean(pred.asnumpy() == batch.labels)

    def embed(self, images: NDArray[np.uint8]) -> NDArray[Any]:
        """Returns, for each image, the sum of its embedding and its mirror image's."""
        net = self.backbone
        batches = (mx.nd.array(images[i : i + 256]) for i in range(0, len(images), 256))
        return np.concatenate([(net(x) + net(x.flip(axis=3))).asnumpy() for x in batches])
