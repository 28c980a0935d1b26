"""The head with several centres for each class, and the cleaning of noisy labels with it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from ..._checks import require_number
from ..head import MarginSoftmaxLoss
from .base import FixedMargin


class SubCenterArcFace(MarginSoftmaxLoss):
    """ArcFace with the angle to the nearest of a class's centres (Deng et al., ECCV 2020).

    Wrongly labelled samples gather at the spare centres, where :meth:`outliers` finds them. Other
    arguments are those of :class:`MarginSoftmaxLoss`.

    Example:
        >>> mxop_ext.gluon.SubCenterArcFace(1000, in_units=512).weight.shape
        (3000, 512)
    """

    def __init__(
        self, num_classes: int, *, margin: float = 0.5, sub_centers: int = 3, **kwargs: Any
    ) -> None:
        super().__init__(
            num_classes, margin=FixedMargin(m2=margin), m2=None, sub_centers=sub_centers, **kwargs
        )

    def outliers(
        self, batches: Iterable[tuple[mx.nd.NDArray, mx.nd.NDArray]], *, degrees: float = 75.0
    ) -> NDArray[np.int64]:
        """Returns the indices of the samples that are far from their class's dominant centre.

        The dominant centre is the one that is nearest to most of the class's samples, in all
        batches together; of equal ones it is the first. Ignored rows are never listed, and rows
        that are not finite always are. With ``comm``, every rank passes equally many batches of its
        own samples and gets indices into those, and all ranks' samples vote.

        Args:
            batches: Pairs of embeddings and labels. They are read once, and only the label and
                the angles of each sample are kept. Indices count through all of them.
            degrees: A sample at a larger angle is listed.

        Example:
            >>> head = mxop_ext.gluon.SubCenterArcFace(1, sub_centers=2, in_units=2)
            >>> head.initialize(mx.init.Constant(mx.nd.eye(2)))
            >>> data = mx.nd.array([[0.1, 1], [1, 0.1], [0, 1]])
            >>> head.outliers([(data, mx.nd.zeros(3))])
            array([1])
        """
        require_number(type(self).__name__, "degrees", degrees, least=0, most=180)
        with mx.autograd.pause():
            measured = [self._measure(batch) for batch in batches]
        with self._layout.exchange.together("counting votes"):
            pass  # A rank with more batches than the others is found here.
        if not measured:
            return np.empty(0, np.int64)
        labels, angles = map(np.concatenate, zip(*measured))
        counted = labels >= 0
        voters = counted & ~np.isnan(angles).any(axis=1)
        votes = np.zeros((self.num_classes, angles.shape[1]), np.int64)
        np.add.at(votes, (labels[voters], angles[voters].argmin(axis=1)), 1)
        self._layout.exchange.sum(votes)
        to_dominant = angles[np.arange(len(labels)), votes.argmax(axis=1)[labels]]
        return np.flatnonzero(counted & ~(to_dominant <= degrees))

    def _measure(self, batch: Any) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Returns the labels, -1 if ignored, and the (N, K) angles to each label's centres."""
        kinds = (mx.nd.NDArray, list) if self._layout.devices else mx.nd.NDArray
        is_pair = isinstance(batch, (tuple, list)) and len(batch) == 2
        if not is_pair or not all(isinstance(part, kinds) for part in batch):
            raise TypeError(
                f"{self._layout.owner}: batches must yield pairs of MXNet arrays, "
                f"(embeddings, labels), got a {type(batch).__name__} that is no such pair"
            )
        labels, angles = self._centres.angles(self._objective, *batch)
        return labels, np.degrees(angles, dtype=float)
