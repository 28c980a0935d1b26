"""Trains a face model with a margin head, and verifies pairs of people that it has never seen.

The default data are the ORL faces, by AT&T Laboratories Cambridge. Under mpiexec, the processes
share the work.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import operator
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import mxnet as mx
from tqdm import tqdm

import face_data
import face_results
import mxop_ext
import output_folder
from face_backbones import BackboneError, takes_colour
from face_model import HEADS, DivergedError, Model, Settings
from mxop_ext import CheckpointError
from mxop_ext.data import DataError
from mxop_ext.distributed import RankError, broadcast_parameters
from old_checkpoint import is_old, restore_old
from ranks import LaunchError, Ranks

STEPS = 1000
#: The errors whose message says all.
EXPLAINED = (
    BackboneError,
    CheckpointError,
    DataError,
    DivergedError,
    FloatingPointError,
    LaunchError,
    OSError,
    RankError,
)


def gpu_numbers(text: str) -> list[int]:
    """Reads a list such as 0,1."""
    return [int(number) for number in text.split(",")]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    """Reads and checks the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="a subfolder for each person, or train.rec")
    add("--output", type=Path, metavar="DIR", default=Path("output"))
    add("--backbone", metavar="MODEL", help="an exported model, or a name such as resnet50_v2")
    add("--head", choices=HEADS, metavar="NAME", help="%(choices)s")
    add("--scale", type=float, help="of the cosines: %(default)s, and 64 for thousands of people")
    add("--batch-size", type=int, metavar="N", help="images in each step of each process")
    add("--learning-rate", type=float, help="at the start; it falls to zero")
    add("--gpus", type=gpu_numbers, default=[], metavar="0,1", help="by default the CPU")
    add("--workers", type=int, default=0, metavar="N", help="processes that decode the images")
    add("--max-damaged", type=int, metavar="N", help="images that may be skipped")
    add("--sample-rate", type=float, help="the share of the classes in each step")
    add("--gradient-samples", type=int, metavar="K", help="other classes in an image's gradient")
    add("--steps", type=int, default=STEPS)
    add("--seed", type=int)
    add("--checkpoint-every", type=int, default=200, metavar="STEPS")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="go on from the checkpoint in the output folder")
    add("--overwrite", action="store_true", help="replace the run in the output folder")
    parser.set_defaults(**dataclasses.asdict(Settings()))
    args = parser.parse_args(arguments)
    least_batch = 2 * max(1, len(args.gpus))  # BatchNorm learns nothing from a single image.
    for name, holds, rule in [
        ("scale", 0 < args.scale <= 1e30, "in (0, 1e30]"),
        ("batch_size", args.batch_size >= least_batch, f"at least {least_batch}"),
        ("learning_rate", 0 < args.learning_rate < float("inf"), "above 0"),
        ("workers", args.workers >= 0, "at least 0"),
        ("max_damaged", (args.max_damaged or 0) >= 0, "at least 0"),
        ("sample_rate", 0 < args.sample_rate <= 1, "in (0, 1]"),
        ("gradient_samples", args.gradient_samples is None or args.gradient_samples > 0, "above 0"),
        ("steps", args.steps >= 1, "at least 1"),
        ("seed", 0 <= args.seed < 2**31, "in [0, 2**31)"),
        ("checkpoint_every", args.checkpoint_every >= 1, "at least 1"),
    ]:
        if not holds:
            parser.error(f"--{name.replace('_', '-')} must be {rule}, got {getattr(args, name)}")
    return args


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the options that decide what a run learns."""
    chosen = {name: getattr(args, name) for name in (*vars(Settings()), "steps")}
    return {**chosen, "data": args.data and str(args.data.resolve())}


def resume(folder: Path, model: Model, options: dict[str, Any]) -> int:
    """Loads the checkpoint of this same run, and returns how many steps it has done."""
    if is_old(folder):
        step, saved = restore_old(folder, model)
    else:
        with warnings.catch_warnings():
            # Each step sets the learning rate anew, so it is the options that are compared.
            warnings.filterwarnings("ignore", ".* was saved with other settings")
            job = (folder, model.head, model.trainer)
            found = mxop_ext.load_checkpoint(*job, backbone=model.backbone)
        try:
            step, saved = found.step, dict(json.loads(found.extra))
        except (TypeError, ValueError):
            raise CheckpointError(f"{folder} was not saved by this example") from None
    identity, saved_options = model.identity(), saved.pop("options", {})
    for text in {**identity, **saved}:
        if saved.get(text) != (value := identity.get(text)):
            raise CheckpointError(
                f"{folder} is of a run with {text.format(saved.get(text))}, "
                f"but this one has {text.format(value)}"
            )
    for name, value in options.items():
        if (before := saved_options.get(name, value)) != value:
            print(f"--{name.replace('_', '-')} was {before} until step {step}, and is {value} now.")
    return step


def train(model: Model, args: argparse.Namespace) -> None:
    """Trains from the start or from the checkpoint, and saves one now and then and at the end."""
    folder, options, done = args.output / "checkpoint", options_of(args), 0
    overwrite = not args.resume  # Then the folder was free, or the user has given it up.
    if args.resume:
        done = resume(folder, model, options)
        if done > args.steps:
            raise CheckpointError(f"{folder} has done {done} steps, more than --steps {args.steps}")
        print(f"Resuming after step {done}.")
    batches = mx.gluon.data.DataLoader(
        mx.gluon.data.SimpleDataset(range(done, args.steps)).transform(model.batch),
        batch_size=1,  # Each item is a whole batch already.
        batchify_fn=operator.itemgetter(0),
        num_workers=args.workers,
    )
    with tqdm(batches, "training", args.steps, initial=done, unit="step", mininterval=0.5) as bar:
        for step, batch in enumerate(bar, done):
            loss, accuracy = model.train_step(batch, step / args.steps)
            bar.set_postfix_str(f"loss {loss:.3f}, accuracy {accuracy:.0%}", False)
            if (step + 1) % args.checkpoint_every == 0 or step + 1 == args.steps:
                mxop_ext.save_checkpoint(
                    folder,
                    model.head,
                    model.trainer,
                    backbone=model.backbone,
                    step=step + 1,
                    extra=json.dumps({**model.identity(), "options": options}).encode(),
                    overwrite=overwrite,
                )
                overwrite = False


def run(args: argparse.Namespace, ranks: Ranks) -> None:
    """Does this process's part."""
    if ranks.connect() is not None:
        broadcast_parameters([])  # From this first exchange on, a rank that exits ends the others.
    devices = ranks.devices(args.gpus)
    if not (args.resume or args.overwrite):
        # The default run takes a minute, so it may replace itself.
        default = options_of(parse([]))
        output_folder.require_free(args.output, default if options_of(args) == default else None)
    colour = takes_colour(args.backbone, face_data.SMALL)
    training, test = face_data.load(args.data, colour, args.max_damaged)
    args.output.mkdir(parents=True, exist_ok=True)
    if args.data is None:
        print("The ORL faces, by AT&T Laboratories Cambridge.")
    processes = f", in {ranks.count} processes" if ranks.count > 1 else ""
    print(f"Training on {len(training)} images of {training.people} people{processes}.")
    settings = Settings(**{name: getattr(args, name) for name in vars(Settings())})
    model = Model(training, settings, ranks, devices)
    train(model, args)
    if ranks.mine == 0:
        face_results.report(model, test, args.output)
        if args.data is not None:
            face_results.score_pair_files(model, args.data, test.images.shape[1:])


def main(arguments: list[str] | None = None) -> None:
    """Trains, verifies, exports and draws."""
    ranks, args = Ranks.from_environment(), parse(arguments)
    console = sys.stderr  # Each rank meets its own damaged images, so each may give notice.
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.showwarning = lambda message, *_, **__: tqdm.write(str(message), console)
            if ranks.mine:
                nowhere = stack.enter_context(open(os.devnull, "w"))
                stack.enter_context(contextlib.redirect_stdout(nowhere))
                stack.enter_context(contextlib.redirect_stderr(nowhere))
            run(args, ranks)
    except EXPLAINED as error:
        sys.exit(f"error{f' on rank {ranks.mine}' if ranks.count > 1 else ''}: {error}")


if __name__ == "__main__":
    main()
