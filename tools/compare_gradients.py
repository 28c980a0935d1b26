"""Makes the training table of docs/performance.md: each gradient on many synthetic people."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

import mxop_ext

TRAITS, NUISANCES, FEATURES, EMBEDDING = 24, 24, 96, 64
BATCH, UNSEEN_PEOPLE, VIEWS_EACH = 256, 1000, 4
FALSE_ACCEPT_RATE = 1e-4


class People:
    """A person is a vector of traits. A view mixes them with noise and stronger nuisances."""

    def __init__(self, count: int) -> None:
        rng = np.random.default_rng(0)
        self._traits = rng.standard_normal((count, TRAITS))
        self._mixing = rng.standard_normal((TRAITS + NUISANCES, FEATURES)) / 5

    def views(self, labels: NDArray[Any], rng: np.random.Generator) -> mx.nd.NDArray:
        """Returns one new view for each label."""
        traits = self._traits[labels] + 0.45 * rng.standard_normal((len(labels), TRAITS))
        nuisances = 1.5 * rng.standard_normal((len(labels), NUISANCES))
        return mx.nd.array(np.tanh(np.hstack([traits, nuisances]) @ self._mixing))


def true_accept_rate(embeddings: NDArray[Any], labels: NDArray[Any]) -> float:
    """Returns the share of a person's pairs that pass the threshold for FALSE_ACCEPT_RATE."""
    directions = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    first, second = np.triu_indices(len(labels), 1)
    cosines, same = (directions @ directions.T)[first, second], labels[first] == labels[second]
    return float(np.mean(cosines[same] > np.quantile(cosines[~same], 1 - FALSE_ACCEPT_RATE)))


def train(classes: int, steps: int, seed: int, **options: Any) -> float:
    """Returns the true-accept rate on unseen people."""
    people, rng = People(classes + UNSEEN_PEOPLE), np.random.default_rng([1, seed])
    mx.random.seed(seed)
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Dense(256, "relu"), mx.gluon.nn.Dense(EMBEDDING))
    head = mxop_ext.gluon.CosFace(classes, scale=32.0, margin=0.2, **options)
    net.initialize(mx.init.Xavier())
    head.initialize(mx.init.Normal(0.01))
    for block in (net, head):
        block.hybridize(static_alloc=True, static_shape=True)
    schedule = mx.lr_scheduler.CosineScheduler(steps, base_lr=0.1, warmup_steps=steps // 10)
    trainer = mxop_ext.gluon.Trainer(
        {**net.collect_params(), **head.collect_params()},
        "sgd",
        {"lr_scheduler": schedule, "learning_rate": 0.1, "momentum": 0.9, "wd": 5e-4},
    )
    for _ in range(steps):
        labels = rng.integers(classes, size=BATCH)
        views = people.views(labels, rng)
        with mx.autograd.record():
            loss = head(net(views), mx.nd.array(labels, dtype="int32"))
        loss.backward()
        trainer.step(BATCH)
        mx.nd.waitall()  # Or the queued steps would pile up.
    unseen = np.arange(classes, classes + UNSEEN_PEOPLE).repeat(VIEWS_EACH)
    embeddings = net(people.views(unseen, np.random.default_rng(2))).asnumpy()
    return true_accept_rate(embeddings, unseen)


def table(results: dict[str, list[float]]) -> str:
    """Returns Markdown. Each gradient is compared with the first, seed by seed."""
    lines = [
        "| Gradient | Accepted, % | Lowest | Highest | Gain ± standard error |",
        "|---|--:|--:|--:|--:|",
    ]
    exact = next(iter(results.values()))
    for name, rates in results.items():
        gains = 100 * np.subtract(rates, exact)
        gain = f"{gains.mean():+.2f} ± {gains.std(ddof=1) / np.sqrt(len(gains)):.2f}"
        cells = [f"{100 * summary(rates):.1f}" for summary in (np.mean, np.min, np.max)]
        cells.append("" if rates is exact else gain)
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=50_000)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    if args.seeds < 2 or args.steps < 10 or args.classes < 2:
        parser.error("--seeds and --classes must be at least 2, and --steps at least 10")
    choices: list[dict[str, Any]] = [
        {},
        {"gradient_samples": 4096},
        *({"gradient_samples": k, "precision": "int8"} for k in (4096, 1024, 256)),
        {"sample_rate": 0.1},
    ]
    results: dict[str, list[float]] = {}
    for seed in range(args.seeds):
        for options in choices:
            name = (
                ", ".join(f"`{key}={json.dumps(value)}`" for key, value in options.items())
                or "Exact"
            )
            result = train(args.classes, args.steps, seed, **options)
            results.setdefault(name, []).append(result)
            print(f"seed {seed}, {name}: {result:.4f}", file=sys.stderr)
    print(table(results))


if __name__ == "__main__":
    main()
