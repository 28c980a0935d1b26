"""The options of a training."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
import os
from pathlib import Path
from typing import Any, Callable

from ... import gluon
from .. import arguments
from ..errors import CommandError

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
#: The share of the learning rate, from the share of the steps after the warm-up that are done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "poly": lambda done: (1 - done) ** 2,
    "step": lambda done: 0.1 ** sum(done >= mark for mark in (0.5, 0.75, 0.9)),
    "constant": lambda _: 1.0,
}


@dataclasses.dataclass(frozen=True)
class Options:
    """Those that a checkpoint remembers. None leaves the choice to the data or to other options."""

    data: str
    pairs: list[str] | None = None
    hold_out: int | None = None
    size: list[int] | None = None
    max_damaged: int | None = None
    backbone: str | None = None
    freeze_backbone: bool = False
    head: str = "arcface"
    scale: float = 16.0  # With few classes, the papers' 64 saturates the softmax.
    sample_rate: float = 1.0
    gradient_samples: int | None = None
    steps: int = 1000
    batch_size: int = 32
    learning_rate: float = 0.01
    schedule: str = "cosine"
    warmup: int | None = None
    weight_decay: float = 5e-4  # These two are InsightFace's.
    max_norm: float = 5.0
    precision: str = "mixed"
    seed: int = 0
    checkpoint_every: int = 200
    verify_every: int | None = None

    @classmethod
    def of(cls, args: argparse.Namespace, earlier: dict[str, Any]) -> Options:
        """Takes each from the command line, or else from an earlier run, or else its default."""
        names = [field.name for field in dataclasses.fields(cls)]
        known = {**earlier, **vars(args)}
        if "data" not in known:
            raise CommandError("--data is needed: a subfolder for each person, or train.rec", 2)
        options = cls(**{name: known[name] for name in names if name in known})
        if options.warmup is None:
            options = dataclasses.replace(options, warmup=options.steps // 50)
        elif options.warmup >= options.steps:
            raise CommandError(
                f"--warmup {options.warmup} must be below --steps {options.steps}", 2
            )
        if options.hold_out == 1:
            raise CommandError("--hold-out must be 0, or at least 2 people to tell apart", 2)
        return options

    def rate_at(self, step: int) -> float:
        """Returns the learning rate of a step, counted from 0."""
        warmup = self.warmup or 0
        if step < warmup:
            return self.learning_rate * (step + 1) / warmup
        done = (step - warmup) / (self.steps - warmup)
        return self.learning_rate * SCHEDULES[self.schedule](done)

    def verifies_after(self, steps: int) -> bool:
        """By default ten times in a run, but at least as often as InsightFace's scripts do."""
        every = self.verify_every or min(math.ceil(self.steps / 10), 2000)
        return steps % every == 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describes the command line. An option that is not given is missing from the result."""

    def add(flag: str, kind: Any, metavar: str, about: str, **more: Any) -> None:
        default = getattr(Options, flag[2:].replace("-", "_"), more.get("default"))
        about += f" (default: {default})" if default else ""
        parser.add_argument(flag, type=kind, metavar=metavar, help=about, **more)

    parser.argument_default = argparse.SUPPRESS
    whole, count, path = arguments.whole, arguments.count, os.path.abspath
    add("--data", path, "DIR", "a subfolder for each person, or train.rec")
    add("--output", Path, "DIR", "for the checkpoint and the model", default=Path("output"))
    add("--pairs", path, "FILE", "to verify on; by default the .bin files in --data", nargs="+")
    about = (
        "the last ones, to verify on with up to 5,000 images; by default a quarter if there are no "
        "pairs, but at most 250 of data that stay on disk, and none that --start-from has seen"
    )
    add("--hold-out", whole, "PEOPLE", about)
    about = "of the images; by default the model's, or the data's up to 512 pixels"
    add("--size", arguments.size, "HxW", about)
    about = "images that may be skipped; by default about 1%%, or any of those held in memory"
    add("--max-damaged", whole, "N", about)
    add(
        "--backbone",
        str,
        "MODEL",
        "an exported model, or a name such as resnet50_v2; by default a small CNN",
    )
    add("--start-from", Path, "PATH", "a run, or a file with fc7_weight", default=None)
    about = "train the head alone; the running statistics stay too"
    parser.add_argument("--freeze-backbone", action=argparse.BooleanOptionalAction, help=about)
    add("--head", str.lower, "NAME", "%(choices)s", choices=HEADS)
    add("--scale", arguments.positive, "S", "of the cosines; 64 suits thousands of people")
    add("--sample-rate", arguments.share, "R", "the share of the classes in each step")
    add("--gradient-samples", count, "K", "other classes in an image's gradient")
    add("--steps", count, "N", "of the whole run")
    add("--batch-size", count, "N", "images in each step of each process")
    add("--learning-rate", arguments.positive, "R", "after the warm-up")
    about = "%(choices)s; poly falls along a square, and step to a tenth after 50, 75 and 90%%"
    add("--schedule", str.lower, "NAME", about, choices=SCHEDULES)
    add("--warmup", whole, "STEPS", "in which the rate rises; by default 2%% of all")
    add("--weight-decay", arguments.not_negative, "D", "of all parameters")
    add("--max-norm", arguments.not_negative, "N", "of the gradient; 0 clips nothing")
    add("--precision", str.lower, "NAME", "on GPUs: %(choices)s", choices=("mixed", "float32"))
    add("--seed", whole, "N", "fixes the initial weights and all draws (default: 0)")
    add("--checkpoint-every", count, "STEPS", "between saves; the last step saves too")
    add("--verify-every", count, "STEPS", "by default a tenth of all, and at most 2000")
    add("--gpus", arguments.gpus, "0,1", "by default the CPU", default=[])
    about = "processes that read images, or 0 for the main one; by default one a core, up to 16"
    add("--workers", whole, "N", about, default=None)
    either = parser.add_mutually_exclusive_group().add_argument
    either("--resume", action="store_true", default=False, help="go on with the run in --output")
    either("--overwrite", action="store_true", default=False, help="replace the run in --output")
