"""Times training with MXNet's own layers, with the plugin loaded and without it.

Run it as ``python tools/benchmark/first_order.py``. The two kinds of process take turns.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import json
import subprocess
import sys
import time
from typing import Any, Callable

import mxnet as mx
from mxnet.gluon import nn


def _stack(*make_layers: Callable[[], Any]) -> Any:
    network = nn.HybridSequential()
    network.add(*(make() for _ in range(20) for make in make_layers))
    return network


def _divide_by_norm(F: Any, x: Any) -> Any:
    return F.broadcast_div(x, x.norm(axis=1, keepdims=True))


def _seconds_of_step(network: Any, shape: tuple[int, ...], hybridize: bool) -> float:
    device = mx.gpu() if mx.context.num_gpus() else mx.cpu()
    network.initialize(mx.init.Xavier(), device)
    network.hybridize(hybridize)
    batch = mx.nd.random.normal(shape=shape, ctx=device)
    times: list[float] = []
    while len(times) < 5 or sum(times[1:]) < 1:
        start = time.perf_counter()
        with mx.autograd.record():
            loss = network(batch) ** 2
        loss.backward()
        mx.nd.waitall()
        times.append(time.perf_counter() - start)
    return min(times)


def _time_networks() -> dict[str, float]:
    dense = functools.partial(nn.Dense, 64, "tanh")
    networks = {
        "20 small layers with BatchNorm": (lambda: _stack(dense, nn.BatchNorm), (32, 64)),
        "20 small layers with norm": (
            lambda: _stack(dense, lambda: nn.HybridLambda(_divide_by_norm)),
            (32, 64),
        ),
        "ResNet-18": (mx.gluon.model_zoo.vision.resnet18_v1, (8, 3, 64, 64)),
    }
    return {
        name + ", hybridized" * hybridize: _seconds_of_step(make(), shape, hybridize)
        for name, (make, shape) in networks.items()
        for hybridize in (False, True)
    }


def main() -> None:
    """Prints each network's shortest step in both kinds of process."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="processes of each kind")
    parser.add_argument("--worker", choices=["stock", "plugin"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")
    if args.worker:
        if args.worker == "plugin":
            importlib.import_module("mxop_ext")
        print(json.dumps(_time_networks()))
        return
    runs: dict[str, list[dict[str, float]]] = {"stock": [], "plugin": []}
    for kind in [*runs] * args.rounds:
        output = subprocess.check_output([sys.executable, __file__, "--worker", kind])
        runs[kind].append(json.loads(output))
    print("| Network | Without, ms | With the plugin, ms | Ratio |\n|---|--:|--:|--:|")
    for name in runs["stock"][0]:
        stock, plugin = (1000 * min(run[name] for run in runs[kind]) for kind in runs)
        print(f"| {name} | {stock:.2f} | {plugin:.2f} | {plugin / stock:.2f} |")


if __name__ == "__main__":
    main()
