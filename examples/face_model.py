"""A backbone, its head, and one step of their training."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Callable

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from face_backbones import (
    BackboneError,
    cause_of,
    fingerprint,
    keep_dropout_off_cudnn,
    make_backbone,
)
from face_data import Faces, TrainingSet
from mxop_ext import gluon
from ranks import Ranks

HEADS: dict[str, Callable[..., gluon.MarginSoftmaxLoss]] = {
    "softmax": gluon.MarginSoftmaxLoss,
    "arcface": gluon.ArcFace,
    "cosface": gluon.CosFace,
    "sphereface": gluon.SphereFace,
    "amsoftmax": gluon.AmSoftmax,
    "subcenter": gluon.SubCenterArcFace,
    "adaface": gluon.AdaFace,
    "magface": gluon.MagFace,
    "curricularface": gluon.CurricularFace,
    "elasticface": gluon.ElasticFace,
    "elasticface-cos": functools.partial(gluon.ElasticFace, form="cos"),
    "classmargin": gluon.ClassMarginFace,
}


class DivergedError(Exception):
    """The training has left the finite numbers."""


@dataclass(frozen=True)
class Settings:
    """The command line's choices that define a run."""

    head: str = "arcface"
    backbone: str | None = None
    scale: float = 16.0  # With few classes, the papers' 64 saturates the softmax.
    batch_size: int = 32
    learning_rate: float = 0.01
    sample_rate: float = 1.0
    gradient_samples: int | None = None
    seed: int = 0


def augment(images: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Mirrors and shifts each image at random."""
    shift, (height, width) = 3, images.shape[2:]
    padded = np.pad(images, [(0, 0), (0, 0), (shift, shift), (shift, shift)], mode="edge")
    result = np.empty_like(images)
    for index, image in enumerate(padded):
        top, left = rng.integers(2 * shift + 1, size=2)
        direction = rng.choice([1, -1])
        result[index] = image[:, top : top + height, left : left + width][..., ::direction]
    return result


class Model:
    """Each device of each process has a copy of the backbone, and a share of the head's classes."""

    def __init__(
        self, faces: TrainingSet, settings: Settings, ranks: Ranks, devices: list[mx.Context]
    ) -> None:
        self.faces, self.settings, self.ranks, self.devices = faces, settings, ranks, devices
        mx.random.seed(settings.seed)
        self.backbone = make_backbone(settings.backbone, devices)
        classes: Any = faces.people
        if settings.head == "classmargin":  # A data set's labels may skip a class.
            classes = gluon.margins_from_counts(np.maximum(faces.counts(), 1))
        self.head = HEADS[settings.head](
            classes,
            in_units=self._embedding_width(),
            return_pred=True,
            sample_rate=settings.sample_rate,
            gradient_samples=settings.gradient_samples,
            devices=devices if len(devices) > 1 else None,
            comm=ranks.connect(),
        )
        self.head.scale = settings.scale
        self.head.initialize(mx.init.Xavier(), devices[0])
        for block in (self.backbone, self.head):
            block.hybridize(static_alloc=True, static_shape=True)
        self._fingerprint = fingerprint(self.backbone)  # Of the graph as it was given.
        keep_dropout_off_cudnn(self.backbone)
        parameters = {**self.backbone.collect_params(), **self.head.collect_params()}
        sgd = {"momentum": 0.9, "wd": 5e-4}
        self.trainer = gluon.Trainer(parameters, "sgd", sgd, comm=ranks.connect())

    def _embedding_width(self) -> int:
        """This first call also makes the deferred parameters."""
        shape = self.faces.sample(1, np.random.default_rng(0)).images.shape
        try:
            return int(self.backbone(mx.nd.zeros(shape, self.devices[0])).asnumpy().shape[1])
        except (mx.MXNetError, ValueError) as error:
            raise BackboneError(
                f"the backbone cannot take images of shape {shape[1:]}: {cause_of(error)}"
            ) from None

    def identity(self) -> dict[str, object]:
        """Returns what a resumed run must share with the saved one, each under its wording."""
        chosen = {"--backbone {}": self._fingerprint} if self.settings.backbone else {}
        return {
            **chosen,
            "--head {}": self.settings.head,
            "--sample-rate {}": self.settings.sample_rate,
            "--seed {}": self.settings.seed,
            "{} people to train on": self.faces.people,
            "{} images to train on": len(self.faces),
        }

    def batch(self, step: int) -> tuple[int, Faces]:
        """Returns a step's seed and this process's images, which depend on no earlier step."""
        rng = np.random.default_rng([self.settings.seed, step, self.ranks.mine])
        seed, faces = int(rng.integers(2**31)), self.faces.sample(self.settings.batch_size, rng)
        return seed, Faces(augment(faces.images, rng), faces.labels)

    def train_step(self, batch: tuple[int, Faces], progress: float) -> tuple[float, float]:
        """Learns from a batch, at `progress` from 0 to 1. Returns its mean loss and accuracy."""
        seed, faces = batch
        mx.random.seed(seed)  # MXNet cannot save its generator, so each step seeds it anew.
        images, labels = (
            mx.gluon.utils.split_and_load(mx.nd.array(array, dtype=dtype), self.devices, 0, False)
            for array, dtype in ((faces.images, "float32"), (faces.labels, "int32"))
        )
        with mx.autograd.record():
            embeddings = [self.backbone(part) for part in images]
            if len(self.devices) > 1:
                losses, preds = self.head(embeddings, labels)
            else:
                losses, preds = ([result] for result in self.head(embeddings[0], labels[0]))
        mx.autograd.backward(losses)
        decay = (1 + math.cos(math.pi * progress)) / 2
        self.trainer.set_learning_rate(self.settings.learning_rate * decay)
        self.trainer.step(len(faces) * self.ranks.count)
        loss, pred = (np.concatenate([a.asnumpy() for a in parts]) for parts in (losses, preds))
        return loss.mean(), np.mean(pred == faces.labels)

    def embed(self, images: NDArray[np.uint8]) -> NDArray[Any]:
        """Returns, for each image, the sum of its embedding and its mirror image's."""
        net, size = self.backbone, self.settings.batch_size
        starts = range(0, len(images), size)
        batches = (mx.nd.array(images[i : i + size], self.devices[0]) for i in starts)
        return np.concatenate([(net(x) + net(x.flip(axis=3))).asnumpy() for x in batches])
