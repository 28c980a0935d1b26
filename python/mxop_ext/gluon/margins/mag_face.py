"""The head that makes an embedding's length a score of its image's quality."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ..._checks import require_angle, require_number
from ..._mxnet.operators import Array
from ..head import MarginSoftmaxLoss
from .base import Batch, Margin, Terms


@dataclasses.dataclass
class _ByMagnitude(Margin):
    l_a: float
    u_a: float
    l_m: float
    u_m: float
    lambda_g: float

    def check(self, owner: str) -> None:
        self.l_a = require_number(owner, "l_a", self.l_a)
        self.u_a = require_number(owner, "u_a", self.u_a)
        self.l_m = require_angle(owner, "l_m", self.l_m)
        self.u_m = require_angle(owner, "u_m", self.u_m, least=self.l_m)
        self.lambda_g = require_number(owner, "lambda_g", self.lambda_g, least=0)
        if not 0 < self.l_a < self.u_a:
            raise ValueError(
                f"{owner}: l_a and u_a must satisfy 0 < l_a < u_a, "
                f"got {self.l_a:g} and {self.u_a:g}"
            )

    @property
    def size(self) -> Any:
        return np.array([self.l_m, self.u_m])

    def resized(self, size: Any) -> Margin:
        if np.shape(size) not in ((), (2,)):
            raise ValueError(f"MagFace: margin must be (l_m, u_m) or one number, got {size!r}")
        l_m, u_m = np.broadcast_to(size, 2).tolist()
        return dataclasses.replace(self, l_m=l_m, u_m=u_m)

    def terms(self, batch: Batch[Array]) -> Terms:
        # F.clip would round its bounds to float32.
        a = batch.F.minimum(batch.F.maximum(batch.lengths(), self.l_a), self.u_a)
        slope = (self.u_m - self.l_m) / (self.u_a - self.l_a)
        penalty = (1 / a + a / self.u_a**2) * self.lambda_g
        return Terms(m2=(a - self.l_a) * slope + self.l_m, penalty=penalty)


class MagFace(MarginSoftmaxLoss):
    """An angular margin that grows with the embedding's length (Meng et al., arXiv 2103.06627).

    With ``a`` the length clipped to [l_a, u_a], the margin runs linearly from ``l_m`` to ``u_m``,
    and each loss gains ``lambda_g * (1 / a + a / u_a**2)``. Both carry a gradient, which makes the
    embeddings of easy images long. ``head.margin`` is the array ``(l_m, u_m)``, and one number sets
    both.

    Outside the bounds the length gets no gradient, so set them around your embeddings' lengths. A
    final BatchNorm starts those near the root of their width.

    Args:
        num_classes: The number of classes.
        l_a: The lower bound of the length.
        u_a: The upper bound of the length.
        l_m: The margin at ``l_a``, in radians.
        u_m: The margin at ``u_a``, in radians.
        lambda_g: The weight of the regulariser.
        **kwargs: Those of :class:`MarginSoftmaxLoss`, except ``m2``.

    Example:
        >>> mxop_ext.gluon.MagFace(10)
        MagFace(None -> 10, scale=64.0, l_a=10.0, u_a=110.0, l_m=0.45, u_m=0.8, lambda_g=35.0)
    """

    def __init__(
        self,
        num_classes: int,
        *,
        l_a: float = 10.0,
        u_a: float = 110.0,
        l_m: float = 0.45,
        u_m: float = 0.8,
        lambda_g: float = 35.0,
        **kwargs: Any,
    ) -> None:
        margin = _ByMagnitude(l_a, u_a, l_m, u_m, lambda_g)
        super().__init__(num_classes, margin=margin, m2=None, **kwargs)
