"""The head that takes an embedding's length for the quality of its image."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..._checks import require_angle, require_number
from ..._mxnet.operators import Array
from ..head import MarginSoftmaxLoss
from .base import Batch, Margin, Terms


@dataclasses.dataclass
class _Adaptive(Margin):
    margin: float
    h: float
    rate: float
    max_length: float | None

    def check(self, owner: str) -> None:
        self.margin = require_angle(owner, "margin", self.margin)
        self.h = require_number(owner, "h", self.h)
        self.rate = require_number(owner, "rate", self.rate, least=0, most=1)
        if self.max_length is not None:
            self.max_length = require_number(owner, "max_length", self.max_length, least=0.001)

    def state(self) -> dict[str, Any]:
        return {"running_mean": 20.0, "running_std": 100.0}

    def terms(self, batch: Batch[Array]) -> Terms:
        F = batch.F
        lengths = F.BlockGrad(batch.lengths())
        if self.max_length is not None:  # The product keeps an overflow from passing for a length.
            lengths = F.minimum(lengths, self.max_length) + lengths * 0
        batch_mean = batch.mean(lengths)
        squares = batch.sum(F.square(F.broadcast_sub(lengths, batch_mean)))
        # Too few rows give 0 / 0, which moves nothing.
        batch_std = F.sqrt(squares / F.relu(batch.sum(batch.counted) - 1))
        mean = batch.follow("running_mean", batch_mean, self.rate)
        std = batch.follow("running_std", batch_std, self.rate)
        q = F.broadcast_div(F.broadcast_sub(lengths, mean), std + 0.001) * self.h
        q = F.BlockGrad(F.clip(q, -1, 1))
        return Terms(m2=q * -self.margin, m3=(1 + q) * self.margin)


class AdaFace(MarginSoftmaxLoss):
    """A margin that adapts to the image's quality (Kim et al., arXiv 2204.00964).

    The target is ``cos(theta - margin * q) - margin * (1 + q)``, with the angle clipped to
    [0.001, pi - 0.001]. The quality ``q = h * (|x| - mean) / (std + 0.001)`` is clipped to [-1, 1]
    and carries no gradient.

    In training mode, each call first moves ``mean`` and ``std`` towards those of the batch's
    lengths. Ignored rows do not count, a batch with a length that is not finite moves neither, and
    a single row moves only the mean. The starting deviation takes about 460 steps to fade to a
    hundredth, and while it dominates the head acts as CosFace.

    Args:
        num_classes: The number of classes.
        margin: In radians, and in units of the cosine.
        h: The quality of an embedding that is one standard deviation longer than the mean. A
            negative one takes short embeddings for the good ones.
        rate: The batch's share in the running statistics.
        max_length: A longer embedding counts as this long. The paper's authors use 100.
        **kwargs: Those of :class:`MarginSoftmaxLoss`, except ``m2``, ``m3`` and ``fallback``.

    Attributes:
        running_mean: Of the lengths. It starts at 20.
        running_std: Of the lengths. It starts at 100.

    Example:
        >>> head = mxop_ext.gluon.AdaFace(10)
        >>> head.initialize()
        >>> with mx.autograd.record():
        ...     loss = head(5 * mx.nd.ones((2, 4)), mx.nd.arange(2))
        >>> print(f"{head.running_mean.data().asscalar():.1f}")
        19.9
    """

    def __init__(
        self,
        num_classes: int,
        *,
        margin: float = 0.4,
        h: float = 0.333,
        rate: float = 0.01,
        max_length: float | None = None,
        **kwargs: Any,
    ) -> None:
        adaptive = _Adaptive(margin, h, rate, max_length)
        super().__init__(num_classes, margin=adaptive, m2=None, m3=None, fallback="clip", **kwargs)
