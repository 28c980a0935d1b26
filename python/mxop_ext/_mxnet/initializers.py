"""Gives each shard its own random numbers."""

from __future__ import annotations

import mxnet as mx
import numpy as np


class ShardInitializer(mx.init.Initializer):
    """Runs an initializer on a random stream that depends on the seed and on the shard.

    Ranks that share a seed would otherwise start with the same centres for different classes.
    Afterwards such ranks share a stream again, however unequal their shards.
    """

    def __init__(self, initializer: str | mx.init.Initializer | None, first_class: int) -> None:
        super().__init__()
        self._initializer = None if initializer is None else mx.init.create(initializer)
        self._first_class = first_class

    def _init_weight(self, name: mx.init.InitDesc, array: mx.nd.NDArray) -> None:
        drawn = int(mx.nd.random.randint(0, 2**31 - 1, (1,), ctx=array.ctx).asscalar())
        mx.random.seed(_mix(drawn, 1 + self._first_class), array.ctx)
        try:
            (self._initializer or name.global_init)._init_weight(name, array)
        finally:
            mx.random.seed(_mix(drawn, 0), array.ctx)


def _mix(seed: int, stream: int) -> int:
    return int(np.random.SeedSequence([seed, stream]).generate_state(1)[0]) >> 1
