"""Partial FC: a margin softmax over a sample of the classes."""

from __future__ import annotations

from typing import Any

from .head import MarginSoftmaxLoss


class PartialFC(MarginSoftmaxLoss):
    """The general head, trained on a sample of its classes (An et al., arXiv 2010.05222).

    In training mode a step uses the batch's own classes, and others drawn uniformly until
    ``sample_rate`` of all are in use. The weight's gradient is row-sparse, so SGD and Adam leave
    the other centres and their state untouched. Outside training it is the full head.

    Every head takes ``sample_rate``. Other arguments are those of :class:`MarginSoftmaxLoss`.

    Example:
        >>> head = mxop_ext.gluon.PartialFC(1000, sample_rate=0.1, in_units=8, m2=0.5)
        >>> head.initialize()
        >>> with mx.autograd.record():
        ...     loss = head(mx.nd.ones((4, 8)), mx.nd.arange(4))
        >>> loss.backward()
        >>> head.weight.grad().data.shape
        (100, 8)
    """

    _runs_as_graph = False

    def __init__(
        self, num_classes: int, sample_rate: float = 0.1, in_units: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, sample_rate=sample_rate, in_units=in_units, **kwargs)
