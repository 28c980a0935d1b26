"""The scores of verification: do distances tell whether two images show one person?"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._thresholds import checked_rate, share_accepted, threshold_above, threshold_for
from .errors import DataError

_FOLDS = 10
# InsightFace tries these, so with them the accuracy is comparable with its published ones.
_THRESHOLDS = np.arange(0, 4, 0.01)


class Verification:
    """How well distances tell the pairs that show one person from those that show two.

    :func:`verify` returns one. You can also make one of your own pairs.

    Args:
        distances: For each pair, the squared distance of its embeddings at length 1, from 0 to 4.
        same: For each pair, whether it shows one person.
        far: The false-accept rate of ``tar``.

    Attributes:
        distances: As given.
        cosines: ``1 - distances / 2``. A threshold accepts the pairs from its own value up.
        same: As given.
        far: As given.

    Example:
        >>> result = mxop_ext.data.Verification([0.4, 1.8] * 9 + [1.9, 1.8], [1, 0] * 10, far=0.1)
        >>> print(f"{result.accuracy:.2f} {result.accuracy_std:.2f} {result.tar:.2f}")
        0.95 0.15 0.90
        >>> print(f"{result.threshold:.2f}")
        0.45
    """

    def __init__(self, distances: ArrayLike, same: ArrayLike, far: float = 1e-3) -> None:
        self.distances, self.same = np.asarray(distances, np.float64), np.asarray(same, bool)
        self.far = checked_rate("Verification", far)
        if self.distances.ndim != 1 or self.distances.shape != self.same.shape:
            raise ValueError(
                "Verification: distances and same must have one shape (pairs,), got "
                f"{self.distances.shape} and {self.same.shape}"
            )
        if not np.isfinite(self.distances).all():
            raise DataError("the embeddings are not finite, so their distances mean nothing")
        require_both_kinds("Verification: same", self.same)
        self.cosines: NDArray[np.float64] = 1 - self.distances / 2
        self._all, self._genuine, self._impostor = (
            np.sort(self.cosines[kind]) for kind in (slice(None), self.same, ~self.same)
        )

    @functools.cached_property
    def fold_accuracies(self) -> NDArray[np.float64]:
        """For each tenth of the pairs in turn, its accuracy at the others' best threshold.

        The thresholds are InsightFace's: 0, 0.01 and so on, of the squared distance. If a tenth
        would hold only one kind of pair, each gets its share of both instead.
        """
        require_folds("Verification: same", self.same)
        folds = _folds(self.same)
        right = np.array([_right_answers(self.distances[fold], self.same[fold]) for fold in folds])
        best = (right.sum(axis=0) - right).argmax(axis=1)
        return right[np.arange(_FOLDS), best] / np.array([len(fold) for fold in folds])

    @property
    def accuracy(self) -> float:
        """The mean of :attr:`fold_accuracies`."""
        return float(self.fold_accuracies.mean())

    @property
    def accuracy_std(self) -> float:
        """Their standard deviation."""
        return float(self.fold_accuracies.std())

    @property
    def threshold(self) -> float:
        """The cosine that decides the most pairs rightly. Of equally good ones, the highest."""
        rejected = np.append(np.unique(self.cosines)[::-1], -np.inf)
        genuine = np.searchsorted(self._genuine, rejected, "right")
        impostor = np.searchsorted(self._impostor, rejected, "right")
        return threshold_above(rejected[np.argmax(impostor - genuine)], self._all)

    @property
    def tar(self) -> float:
        """The true-accept rate at the false-accept rate ``far``."""
        return self.tar_at(self.far)

    def tar_at(self, far: float) -> float:
        """Returns the share of one person's pairs that is accepted if at most `far` of the rest is.

        It is NaN where :meth:`threshold_at` is.

        Example:
            >>> result = mxop_ext.data.Verification([1, 3, 2, 4], [True, True, False, False])
            >>> result.tar_at(0), result.tar_at(0.1), result.tar_at(0.5)
            (0.5, nan, 1.0)
        """
        threshold = self.threshold_at(checked_rate("tar_at", far))
        return share_accepted(self._genuine, threshold)

    def threshold_at(self, far: float) -> float:
        """Returns the cosine from which to accept pairs, for the rate that :meth:`tar_at` gives.

        It is NaN if `far` is above 0, and a single pair of two people would exceed it.

        Example:
            >>> result = mxop_ext.data.Verification([1, 3, 2, 4], [True, True, False, False])
            >>> result.threshold_at(0), result.threshold_at(0.5)
            (0.25, -0.75)
        """
        return threshold_for(checked_rate("threshold_at", far), self._all, self._impostor)

    @property
    def auc(self) -> float:
        """The chance that a pair of one person is nearer than a pair of two. A tie counts half."""
        genuine, impostor = self.distances[self.same], np.sort(self.distances[~self.same])
        below = np.searchsorted(impostor, genuine, "left")
        up_to = np.searchsorted(impostor, genuine, "right")
        return float(1 - np.mean([below, up_to]) / len(impostor))

    def __repr__(self) -> str:
        folds = len(self.same) >= _FOLDS
        accuracy = f"accuracy {self.accuracy:.4f} ± {self.accuracy_std:.4f}, " if folds else ""
        tar = "too few pairs for a TAR" if math.isnan(self.tar) else f"TAR {self.tar:.4f}"
        return f"{accuracy}{tar} at FAR {self.far:g}, on {len(self.same)} pairs"


def _folds(same: NDArray[np.bool_]) -> list[NDArray[np.intp]]:
    """Returns the pairs of each fold: a tenth in order, as in LFW's protocol and InsightFace."""
    folds = np.array_split(np.arange(len(same)), _FOLDS)
    if all(0 < np.sum(same[fold]) < len(fold) for fold in folds):
        return folds
    # A fold of one kind is scored at a threshold that leans to the other, so each gets its share.
    progress = np.empty(len(same))
    for kind in (same, ~same):
        progress[kind] = (np.arange(np.sum(kind)) + 0.5) / np.sum(kind)
    return np.array_split(np.argsort(progress, kind="stable"), _FOLDS)


def _right_answers(distances: NDArray[np.float64], same: NDArray[np.bool_]) -> NDArray[Any]:
    """Counts them for each threshold. A pair below the threshold is accepted."""
    genuine, impostor = np.sort(distances[same]), np.sort(distances[~same])
    rejected = len(impostor) - np.searchsorted(impostor, _THRESHOLDS)
    return np.searchsorted(genuine, _THRESHOLDS) + rejected


def require_folds(name: object, same: NDArray[np.bool_]) -> None:
    """Raises DataError if the pairs are too few for an accuracy."""
    if len(same) < _FOLDS:
        raise DataError(f"{name} must have a pair for each of {_FOLDS} folds, got {len(same)}")


def require_both_kinds(name: object, same: NDArray[np.bool_]) -> None:
    """Raises DataError if the pairs are all of one kind."""
    if same.all() or not same.any():
        raise DataError(f"{name} must have both pairs of one person and pairs of two")
