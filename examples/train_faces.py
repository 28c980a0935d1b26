"""Trains a small CNN with a margin head, and verifies pairs of people that it has never seen.

The default data are the ORL faces, by AT&T Laboratories Cambridge. Under mpiexec, the processes
share the work.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

from tqdm import tqdm

import face_heads
import mxop_ext
from face_data import DataError, Faces, TrainingSet, read_faces, read_orl
from face_model import BATCH_SIZE, Model, Settings
from face_records import holds_records, read_records
from mxop_ext.distributed import CheckpointError, RankError, broadcast_parameters
from old_checkpoint import is_old, restore_old
from ranks import LaunchError, Ranks
from verification import MOST_IMAGES, PairAngles, draw


def parse(arguments: list[str] | None) -> argparse.Namespace:
    """Reads and checks the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="a subfolder for each person, or train.rec")
    add("--output", type=Path, metavar="DIR", default=Path("output"))
    add("--head", choices=face_heads.NAMES, default="arcface", metavar="NAME", help="%(choices)s")
    add("--sample-rate", type=float, default=1.0, help="the share of the classes in each step")
    add("--gradient-samples", type=int, metavar="K", help="other classes in a row's gradient")
    add("--steps", type=int, default=1000, help=f"batches of {BATCH_SIZE} in each process")
    add("--seed", type=int, default=0)
    add("--checkpoint-every", type=int, default=200, metavar="STEPS")
    add("--resume", action="store_true", help="go on from the checkpoint in the output folder")
    args = parser.parse_args(arguments)
    if args.steps < 1 or args.checkpoint_every < 1 or not 0 <= args.seed < 2**31:
        parser.error("--steps and --checkpoint-every must be at least 1, and --seed in [0, 2**31)")
    if not 0 < args.sample_rate <= 1:
        parser.error(f"--sample-rate must be in (0, 1], got {args.sample_rate}")
    if args.gradient_samples is not None and args.gradient_samples < 1:
        parser.error(f"--gradient-samples must be at least 1, got {args.gradient_samples}")
    return args


def load(folder: Path | None) -> tuple[TrainingSet, Faces]:
    """Returns the people to train on, and the last ones to test on."""
    training: TrainingSet
    if folder and holds_records(folder):
        training, test = read_records(folder)
    else:
        faces = read_faces(folder) if folder else read_orl()
        training, test = faces.split(test_people=max(2, faces.people // 4))
        test = Faces(test.images[:MOST_IMAGES], test.labels[:MOST_IMAGES])
    if test.people < 2 or test.counts().max() < 2:
        raise DataError(
            "the test takes the last people, in the order of their folders' names or their labels, "
            "and needs two images of one of them and an image of another"
        )
    return training, test


def resume(folder: Path, model: Model) -> int:
    """Loads the checkpoint of this same run, and returns how many steps it has done."""
    if is_old(folder):
        step, saved = restore_old(folder, model)
    else:
        found = mxop_ext.load_checkpoint(folder, model.head, model.trainer, backbone=model.backbone)
        try:
            step, saved = found.step, dict(json.loads(found.extra))
        except (TypeError, ValueError):
            raise CheckpointError(f"{folder} was not saved by this example") from None
    for text, value in model.identity().items():
        if saved.get(text) != value:
            raise CheckpointError(
                f"{folder} is of a run with {text.format(saved.get(text))}, "
                f"but this one has {text.format(value)}"
            )
    return step


def train(model: Model, args: argparse.Namespace) -> None:
    """Trains from the start or from the checkpoint, and saves one now and then and at the end."""
    folder, done = args.output / "checkpoint", 0
    if args.resume:
        done = resume(folder, model)
        if done > args.steps:
            raise CheckpointError(f"{folder} has done {done} steps, more than --steps {args.steps}")
        print(f"Resuming after step {done}.")
    steps = range(done, args.steps)
    with tqdm(steps, "training", args.steps, initial=done, unit="step", mininterval=0.5) as bar:
        for step in bar:
            loss, accuracy = model.train_step(step, args.steps)
            bar.set_postfix_str(f"loss {loss:.3f}, accuracy {accuracy:.0%}", False)
            if (step + 1) % args.checkpoint_every == 0 or step + 1 == args.steps:
                mxop_ext.save_checkpoint(
                    folder,
                    model.head,
                    model.trainer,
                    backbone=model.backbone,
                    step=step + 1,
                    extra=json.dumps(model.identity()).encode(),
                )


def verify_and_export(model: Model, test: Faces, output: Path) -> None:
    """Prints the AUC, and saves the picture and the backbone."""
    learned = PairAngles.of(model.embed(test.images), test.labels)
    # Without the mean face, which all images share, the pixels make a fair baseline.
    pixels = PairAngles.of(test.images - model.faces.mean_face(), test.labels)
    pairs = len(learned.within) + len(learned.between)
    print(f"Verifying {pairs} pairs of {test.people} unseen people:")
    print(f"  AUC {learned.auc():.3f} with the embeddings, {pixels.auc():.3f} with raw pixels")
    draw(learned, pixels, output / "verification.png")
    model.backbone.export(str(output / "backbone"))
    print(f"Saved verification.png, backbone-symbol.json and backbone-0000.params in {output}")


def run(args: argparse.Namespace, ranks: Ranks) -> None:
    """Does this rank's part."""
    if ranks.connect() is not None:
        broadcast_parameters([])  # From this first exchange on, a rank that exits ends the others.
    training, test = load(args.data)
    args.output.mkdir(parents=True, exist_ok=True)
    if args.data is None:
        print("The ORL faces, by AT&T Laboratories Cambridge.")
    processes = f", in {ranks.count} processes" if ranks.count > 1 else ""
    print(f"Training on {len(training)} images of {training.people} people{processes}.")
    settings = Settings(args.head, args.sample_rate, args.seed, args.gradient_samples)
    model = Model(training, settings, ranks)
    train(model, args)
    if ranks.mine == 0:
        verify_and_export(model, test, args.output)


def main(arguments: list[str] | None = None) -> None:
    """Trains, verifies, draws and exports."""
    ranks, args = Ranks.from_environment(), parse(arguments)
    try:
        with contextlib.ExitStack() as quiet:
            if ranks.mine:
                nowhere = quiet.enter_context(open(os.devnull, "w"))
                quiet.enter_context(contextlib.redirect_stdout(nowhere))
                quiet.enter_context(contextlib.redirect_stderr(nowhere))
            run(args, ranks)
    except (DataError, CheckpointError, LaunchError, RankError, OSError) as error:
        sys.exit(f"error{f' on rank {ranks.mine}' if ranks.count > 1 else ''}: {error}")


if __name__ == "__main__":
    main()
