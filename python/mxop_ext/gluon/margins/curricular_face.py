"""The head that turns to the hard classes as training goes on."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..._checks import require_angle, require_number
from ..._mxnet.operators import Array
from ...ops.margin import Fallback
from ..head import MarginSoftmaxLoss
from .base import Batch, Margin, Terms


@dataclasses.dataclass
class _Curriculum(Margin):
    margin: float
    rate: float

    def check(self, owner: str) -> None:
        self.margin = require_angle(owner, "margin", self.margin)
        self.rate = require_number(owner, "rate", self.rate, least=0, most=1)

    def state(self) -> dict[str, Any]:
        return {"t": 0.0}

    def terms(self, batch: Batch[Array]) -> Terms:
        F, angles = batch.F, batch.angles()
        t = batch.follow("t", batch.mean(F.cos(angles)), self.rate)
        return Terms(
            m2=self.margin,
            hard_above=F.cos(angles + self.margin),
            hard_shift=F.broadcast_add(F.zeros_like(angles), t),
        )


class CurricularFace(MarginSoftmaxLoss):
    """ArcFace with a weight on the classes that beat the target (Huang et al., arXiv 2004.00288).

    Another class's cosine ``c`` above ``cos(theta + margin)`` becomes ``c * (t + c)``. In training
    mode, each call first moves ``t`` towards the batch's mean target cosine. Ignored rows do not
    count, and a batch with a cosine that is not finite does not move it.

    Args:
        num_classes: The number of classes.
        margin: Added to the target's angle, in radians.
        rate: The batch's share in ``t``.
        fallback: How the target's logit goes on where the margin would carry its angle past pi.
        **kwargs: Those of :class:`MarginSoftmaxLoss`, except ``m1``, ``m2`` and ``m3``.

    Attributes:
        t: It starts at 0, is saved among the parameters, and has no gradient.

    Example:
        >>> head = mxop_ext.gluon.CurricularFace(2)
        >>> head.initialize(mx.init.Constant(mx.nd.eye(2)))
        >>> with mx.autograd.record():
        ...     loss = head(mx.nd.array([[0.6, 0.8]]), mx.nd.array([0]))
        >>> print(f"{loss.asscalar():.2f} {head.t.data().asscalar():.3f}")
        32.11 0.006
    """

    def __init__(
        self,
        num_classes: int,
        *,
        margin: float = 0.5,
        rate: float = 0.01,
        fallback: Fallback = "linear",
        **kwargs: Any,
    ) -> None:
        own: dict[str, Any] = {"margin": _Curriculum(margin, rate), "fallback": fallback}
        super().__init__(num_classes, m1=None, m2=None, m3=None, **own, **kwargs)
