"""Makes the table and the plot of docs/heads.md: trains the face example with each head."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from mxop_ext import gluon

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples"))

from face_data import Faces, TrainingSet, load  # noqa: E402
from face_model import HEADS, Model, Settings  # noqa: E402
from face_results import all_pairs  # noqa: E402
from ranks import Ranks  # noqa: E402

DEGREES = np.linspace(0, 180, 721)


def target_logits(head: mx.gluon.Block, length: float = 1.0) -> NDArray[np.float64]:
    """Returns the target's logit at each of DEGREES, read off the loss of a head of scale 1.

    The other class is at a right angle to every row, so the loss is log(1 + exp(-logit)).
    """
    head.initialize()
    head.weight.set_data(mx.nd.array([[1, 0, 0], [0, 0, 1]]))
    theta = np.radians(DEGREES)
    data = length * np.stack([np.cos(theta), np.sin(theta), 0 * theta], axis=1)
    loss = head(mx.nd.array(data), mx.nd.zeros(len(data))).asnumpy().astype(np.float64)
    return -np.log(np.expm1(loss))


def draw(path: Path) -> None:
    """Plots each head's target logit, with its default margin."""
    common = {"in_units": 3, "scale": 1.0}
    panels = {
        "One margin for all samples": [
            ("ArcFace, SubCenterArcFace", gluon.ArcFace(2, **common), 1, "-"),
            ("CosFace", gluon.CosFace(2, **common), 1, "-"),
            ("SphereFace", gluon.SphereFace(2, **common), 1, "-"),
            ("AmSoftmax", gluon.AmSoftmax(2, in_units=3, s=1.0), 1, "--"),
        ],
        "A margin from the embedding's length": [
            ("AdaFace, short (q = -1)", gluon.AdaFace(2, h=100, **common), 1, "-"),
            ("AdaFace, average (q = 0)", gluon.AdaFace(2, **common), 20, "-"),
            ("AdaFace, long (q = 1)", gluon.AdaFace(2, h=100, **common), 100, "-"),
            ("MagFace, length 10", gluon.MagFace(2, lambda_g=0, **common), 10, "--"),
            ("MagFace, length 110", gluon.MagFace(2, lambda_g=0, **common), 110, "--"),
        ],
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, 2, sharey=True), panels.items()):
        axes.plot(DEGREES, np.cos(np.radians(DEGREES)), "k:", label="no margin")
        for label, head, length, style in curves:
            axes.plot(DEGREES, target_logits(head, length), style, label=label)
        axes.set(title=title, xlabel="θ, degrees", xticks=range(0, 181, 30))
        axes.legend(loc="upper right", fontsize="small")
    figure.axes[0].set_ylabel("the target's logit over scale")
    figure.savefig(path, dpi=110)


def measure(data: tuple[TrainingSet, Faces], head: str, seed: int, steps: int) -> float:
    """Returns the AUC that train_faces.py prints for these arguments."""
    training, test = data
    model = Model(training, Settings(head, seed=seed), Ranks(), [mx.cpu()])
    for step in range(steps):
        model.train_step(model.batch(step), step / steps)
    return all_pairs(model.embed(test.images), test.labels).auc


def table(aucs: dict[str, list[float]]) -> str:
    """Returns Markdown. Heads are compared with the first, seed by seed."""
    first, baseline = next(iter(aucs.items()))
    lines = [
        f"| `--head` | Mean AUC | Lowest | Highest | Gain over `{first}` ± standard error |",
        "|---|---|---|---|---|",
    ]
    for head, values in aucs.items():
        gains = np.subtract(values, baseline)
        gain = f"{gains.mean():+.3f} ± {gains.std(ddof=1) / np.sqrt(len(gains)):.3f}"
        cells = [f"{summary(values):.3f}" for summary in (np.mean, np.min, np.max)]
        lines.append(f"| `{head}` | {' | '.join(cells)} | {gain if head != first else ''} |")
    return "\n".join(lines)


def main() -> None:
    """Prints the table, or draws the plot."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draws, and trains nothing")
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS), metavar="NAME")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=450)
    parser.add_argument(
        "--results", type=Path, metavar="FILE", help="keeps each run's AUC, and skips those it has"
    )
    args = parser.parse_args()
    if args.seeds < 2 or args.steps < 1:
        parser.error("--seeds must be at least 2, and --steps at least 1")
    if args.plot:
        draw(args.plot)
        return
    data = load(None)
    done = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    aucs: dict[str, list[float]] = {head: [] for head in args.heads}
    for seed in range(args.seeds):
        for head, values in aucs.items():
            run = f"--head {head} --steps {args.steps} --seed {seed}"
            if run not in done:
                done[run] = measure(data, head, seed, args.steps)
                print(f"{run}: AUC {done[run]:.3f}", file=sys.stderr)
                if args.results:
                    args.results.write_text(json.dumps(done, indent=1))
            values.append(done[run])
    print(table(aucs))


if __name__ == "__main__":
    main()
