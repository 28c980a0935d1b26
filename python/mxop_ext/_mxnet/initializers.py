"""Starts parameters from random numbers that are the same on all ranks, or surely not the same."""

from __future__ import annotations

import mxnet as mx
import numpy as np


class OwnStream(mx.init.Initializer):
    """Runs an initializer on the random stream of a seed and a number.

    Without a seed it draws one. Ranks that share a seed share a stream again afterwards, however
    many numbers the initializer took on each, and those that do not stay apart.
    """

    def __init__(
        self, initializer: str | mx.init.Initializer | None, stream: int, seed: int | None = None
    ) -> None:
        super().__init__()
        self._initializer = None if initializer is None else mx.init.create(initializer)
        self._stream, self._seed = stream, seed

    def _init_weight(self, name: mx.init.InitDesc, array: mx.nd.NDArray) -> None:
        drawn = draw_seed(array.ctx)
        seed = drawn if self._seed is None else self._seed
        mx.random.seed(_mix(seed, 1 + self._stream), array.ctx)
        try:
            (self._initializer or name.global_init)._init_weight(name, array)
        finally:
            mx.random.seed(_mix(drawn, 0), array.ctx)


def draw_seed(context: mx.Context) -> int:
    """Returns the next number of a device's generator."""
    return int(mx.nd.random.randint(0, 2**31 - 1, (1,), ctx=context).asscalar())


def seed_deferred(param: mx.gluon.Parameter, stream: int, seed: int) -> None:
    """Decides the first values of a parameter that waits for its shape."""
    initializer, *rest = param._deferred_init
    param._deferred_init = (OwnStream(initializer, stream, seed), *rest)


def _mix(seed: int, stream: int) -> int:
    return int(np.random.SeedSequence([seed, stream]).generate_state(1)[0]) >> 1
