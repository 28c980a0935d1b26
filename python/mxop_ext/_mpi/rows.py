"""Sends a batch's rows to all ranks and each rank's findings back, as steps that autograd records.

Each step's backward pass is the same exchange in the other direction.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from .._mxnet import autograd
from ..errors import RankError
from .exchange import Exchange

NumpyArray = np.ndarray[Any, Any]


def _to_mxnet(array: NumpyArray, context: mx.Context) -> NDArray:
    with mx.autograd.pause():
        return mx.nd.array(array, context, array.dtype)


class RowTraffic:
    """The exchanges of one call. With a single rank they return what they are given.

    Args:
        exchange: The main thread's conversation.
        counts: Each rank's number of rows.
    """

    def __init__(self, exchange: Exchange, counts: Sequence[int]) -> None:
        self._exchange, self._counts = exchange, counts
        # The two backward exchanges have a conversation each: with retain_graph, the first of one
        # pass may run beside the second of the pass before.
        recording = mx.autograd.is_recording()
        self._dealing, self._summing = (
            exchange.aside() if recording else exchange for _ in range(2)
        )
        self._passes_dealt = self._passes_summed = 0

    def gather(self, rows: NDArray) -> NDArray:
        """Returns all ranks' rows in order."""
        if self._exchange.size == 1:
            return rows
        result = _to_mxnet(self._exchange.gather(rows.asnumpy(), self._counts), rows.ctx)
        if mx.autograd.is_recording():
            # The other ranks need this one's part of their gradients, even if its own rows want
            # none. An input that always wants one makes MXNet run the pass.
            always = autograd.new_leaf(rows.ctx, "float32")
            autograd.record([rows, always], result, self._sum_gradients, self._confess)
        return result

    def hand_back(self, findings: NDArray, *, recorded: bool = True) -> NDArray:
        """Turns (own shards, all rows, ...) into (all shards, own rows, ...)."""
        if self._exchange.size == 1:
            return findings
        by_rank = self._exchange.hand_back(findings.asnumpy().swapaxes(0, 1), self._counts)
        by_shard = np.concatenate(by_rank.swapaxes(1, 2))
        result = _to_mxnet(by_shard, findings.ctx)
        if recorded and mx.autograd.is_recording():
            autograd.record([findings], result, self._deal_gradients)
        return result

    def _deal_gradients(self, grad: NDArray) -> list[NDArray]:
        with self._dealing.together("backward"):
            by_rank = np.stack(np.split(grad.asnumpy(), self._dealing.size)).swapaxes(1, 2)
        rows = self._dealing.deal(list(np.ascontiguousarray(by_rank)), self._counts)
        self._passes_dealt += 1
        return [_to_mxnet(rows.swapaxes(0, 1), grad.ctx)]

    def _sum_gradients(self, grad: NDArray) -> list[NDArray]:
        self._passes_summed += 1
        with self._summing.together("gradients"):
            part = grad.asnumpy()
        total = self._summing.hand_back(part, self._counts).sum(axis=0, dtype=np.float64)
        return [_to_mxnet(total.astype(part.dtype), grad.ctx)]

    def _confess(self) -> None:
        """Tells the waiting ranks if MXNet dropped the last exchange, as it does after an error."""

        def tell() -> None:
            with contextlib.suppress(RankError), self._summing.together("gradients"):
                raise RuntimeError("the backward pass stopped before the embeddings' gradient")

        if self._passes_dealt > self._passes_summed:  # This thread may be the engine's: no waiting.
            threading.Thread(target=tell, daemon=False).start()
