"""The head with a random margin."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..._mxnet.operators import Array
from ..head import MarginSoftmaxLoss
from .base import Batch, Form, Margin, Terms, option_of, require_margin


@dataclasses.dataclass
class _Gaussian(Margin):
    form: Form
    margin: float
    std: float

    def check(self, owner: str) -> None:
        self.margin = require_margin(owner, "margin", self.margin, self.form)
        self.std = require_margin(owner, "std", self.std, self.form, least=0)

    def terms(self, batch: Batch[Array]) -> Terms:
        return Terms.of(self.form, batch.noise() * self.std + self.margin)


class ElasticFace(MarginSoftmaxLoss):
    """A Gaussian margin, drawn anew for each sample (Boutros et al., arXiv 2109.09416).

    The draws follow ``mx.random.seed``. Outside training mode, every sample gets the mean. The
    paper's "+" forms, which sort the draws by the samples' difficulty, are not offered.

    Args:
        num_classes: The number of classes.
        form: "arc" adds the margin to the angle, and "cos" subtracts it from the cosine.
        margin: The mean. By default 0.5 for "arc" and 0.35 for "cos".
        std: The standard deviation.
        **kwargs: Those of :class:`MarginSoftmaxLoss`, except the margin that is drawn.

    Example:
        >>> mxop_ext.gluon.ElasticFace(1000, form="cos")
        ElasticFace(None -> 1000, scale=64.0, form='cos', margin=0.35, std=0.05)
    """

    def __init__(
        self,
        num_classes: int,
        *,
        form: Form = "arc",
        margin: float | None = None,
        std: float = 0.05,
        **kwargs: Any,
    ) -> None:
        if margin is None:
            margin = 0.5 if form == "arc" else 0.35
        drawn: dict[str, Any] = {option_of(type(self).__name__, form): None}
        super().__init__(num_classes, margin=_Gaussian(form, margin, std), **drawn, **kwargs)
