"""The heads with one margin for all samples."""

from __future__ import annotations

from typing import Any

from ..head import MarginSoftmaxLoss
from .base import FixedMargin


class ArcFace(MarginSoftmaxLoss):
    """The additive angular margin, ``cos(theta + margin)`` (Deng et al., arXiv 1801.07698).

    Other arguments are those of :class:`MarginSoftmaxLoss`.

    Example:
        >>> mxop_ext.gluon.ArcFace(1000, in_units=512)
        ArcFace(512 -> 1000, scale=64.0, m1=1.0, m2=0.5, m3=0.0, fallback='monotone')
    """

    def __init__(self, num_classes: int, *, margin: float = 0.5, **kwargs: Any) -> None:
        super().__init__(num_classes, margin=FixedMargin(m2=margin), m2=None, **kwargs)


class CosFace(MarginSoftmaxLoss):
    """The additive cosine margin, ``cos(theta) - margin`` (Wang et al., arXiv 1801.09414).

    Other arguments are those of :class:`MarginSoftmaxLoss`.

    Example:
        >>> mxop_ext.gluon.CosFace(1000, scale=30.0)
        CosFace(None -> 1000, scale=30.0, m1=1.0, m2=0.0, m3=0.35, fallback='monotone')
    """

    def __init__(self, num_classes: int, *, margin: float = 0.35, **kwargs: Any) -> None:
        super().__init__(num_classes, margin=FixedMargin(m3=margin), m3=None, **kwargs)


class SphereFace(MarginSoftmaxLoss):
    """The multiplicative angular margin, ``cos(margin * theta)`` (Liu et al., arXiv 1704.08063).

    This is the form with normalised embeddings and no annealing, for which the ArcFace paper gives
    the margin 1.35. Other arguments are those of :class:`MarginSoftmaxLoss`.

    Example:
        >>> mxop_ext.gluon.SphereFace(1000)
        SphereFace(None -> 1000, scale=64.0, m1=1.35, m2=0.0, m3=0.0, fallback='monotone')
    """

    def __init__(self, num_classes: int, *, margin: float = 1.35, **kwargs: Any) -> None:
        super().__init__(num_classes, margin=FixedMargin(m1=margin), m1=None, **kwargs)


class AmSoftmax(MarginSoftmaxLoss):
    """InsightFace's whole ``AmSoftmax`` head, under its own argument names.

    The loss is that of normalising the embeddings to length ``s`` and the weight to length 1,
    applying :func:`mxop_ext.am_softmax` in training mode and taking the softmax cross-entropy.
    Other arguments are those of :class:`MarginSoftmaxLoss`.

    Example:
        >>> mxop_ext.gluon.AmSoftmax(1000, s=32.0)
        AmSoftmax(None -> 1000, scale=32.0, m1=1.0, m2=0.5, m3=0.0, fallback='easy')
    """

    def __init__(
        self, num_hidden: int, *, margin: float = 0.5, s: float = 64.0, **kwargs: Any
    ) -> None:
        super().__init__(
            num_hidden, scale=s, margin=FixedMargin(m2=margin), m2=None, fallback="easy", **kwargs
        )

    #: The scale, under the argument's name.
    s = MarginSoftmaxLoss.scale


class PartialFC(MarginSoftmaxLoss):
    """The general head, trained on a sample of its classes (An et al., arXiv 2010.05222).

    Every head takes ``sample_rate``. Other arguments are those of :class:`MarginSoftmaxLoss`.

    Example:
        >>> mxop_ext.gluon.PartialFC(1000, 0.1, 512, m2=0.5).weight.shape
        (1000, 512)
    """

    def __init__(
        self, num_classes: int, sample_rate: float = 0.1, in_units: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, sample_rate=sample_rate, in_units=in_units, **kwargs)
