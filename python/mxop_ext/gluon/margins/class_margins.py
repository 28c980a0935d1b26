"""A margin for each class, for long-tailed data."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._checks import require_number
from ..._mxnet.operators import Array
from ..._mxnet.parameters import copies_of
from ...ops.arrays import without_amp
from ..head import MarginSoftmaxLoss
from .base import Batch, Form, Margin, Terms, frozen, option_of, require_margin


def _one_for_each_class(owner: str, name: str, values: Any) -> NDArray[np.float64]:
    rule = f"{owner}: {name} must hold one finite number for each class, got"
    try:
        array = np.array(values.asnumpy() if isinstance(values, mx.nd.NDArray) else values, float)
    except (TypeError, ValueError):
        raise ValueError(f"{rule} a {type(values).__name__} that is no array of numbers") from None
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{rule} shape {array.shape}")
    if (bad := np.flatnonzero(~np.isfinite(array))).size:
        raise ValueError(f"{rule} {array[bad[0]]} for class {bad[0]}")
    return array


def margins_from_counts(
    counts: ArrayLike, *, smallest: float = 0.05, largest: float = 0.5, power: float = 0.25
) -> NDArray[np.float64]:
    """Returns margins that fall with the size of the class, for :class:`ClassMarginFace`.

    They have the form ``a * count**-power + b`` (Ha et al., arXiv 2010.05350). The rarest class
    gets ``largest``, and ever larger ones approach ``smallest``. Classes of about the same size
    therefore get about the same margin.

    Args:
        counts: The number of samples in each class.
        smallest: The margin of an infinitely large class.
        largest: The margin of the rarest class.
        power: How fast the margin falls.

    Example:
        >>> print(mxop_ext.gluon.margins_from_counts([2, 32, 20000]))
        [0.5   0.275 0.095]
    """
    owner = "margins_from_counts"
    sizes = _one_for_each_class(owner, "counts", counts)
    if sizes.min() <= 0:
        raise ValueError(
            f"{owner}: counts must be > 0, got {sizes.min():g} for class {sizes.argmin()}"
        )
    require_number(owner, "smallest", smallest)
    require_number(owner, "largest", largest, least=smallest)
    require_number(owner, "power", power, least=0)
    return smallest + (largest - smallest) * (sizes.min() / sizes) ** power


class _ByClass(Margin):
    def __init__(self, form: Form, first: NDArray[np.float64]) -> None:
        self.form, self._first = form, first

    def check(self, owner: str) -> None:
        require_margin(
            owner, "each margin", max(self._first.max(), self._first.min(), key=abs), self.form
        )

    def resized(self, size: Any) -> Margin:
        return _ByClass(self.form, size)

    def state(self) -> dict[str, Any]:
        return {"margins": self._first}

    def terms(self, batch: Batch[Array]) -> Terms:
        # Clipping is for ignored rows. The loss reports any other label that is out of range.
        taken = without_amp(batch.F, "take")(batch.read("margins"), batch.label, mode="clip")
        return Terms.of(self.form, batch.F.BlockGrad(taken))


class ClassMarginFace(MarginSoftmaxLoss):
    """A fixed margin for each class, so that rare classes can have larger ones.

    Args:
        margins: One for each class, as from :func:`margins_from_counts`.
        form: "arc" adds the margin to the angle, and "cos" subtracts it from the cosine.
        **kwargs: Those of :class:`MarginSoftmaxLoss`, except the margin that is looked up.

    Attributes:
        margins: A parameter that is saved with the weight, and never trained.

    Example:
        >>> margins = mxop_ext.gluon.margins_from_counts([2, 32, 20000])
        >>> mxop_ext.gluon.ClassMarginFace(margins, in_units=512)
        ClassMarginFace(512 -> 3, scale=64.0, form='arc')
    """

    def __init__(self, margins: ArrayLike, *, form: Form = "arc", **kwargs: Any) -> None:
        values = _one_for_each_class(type(self).__name__, "margins", margins)
        looked_up: dict[str, Any] = {option_of(type(self).__name__, form): None}
        super().__init__(len(values), margin=_ByClass(form, values), **looked_up, **kwargs)

    @property
    def margin(self) -> Any:
        """Each class's margin. Assign such an array, or one number for all.

        They are a parameter, so that takes effect inside a parent's cached graph too.
        """
        return frozen(
            (copies_of(self.margins) or [self.margins.value])[0].asnumpy().astype(np.float64)
        )

    @margin.setter
    def margin(self, size: Any) -> None:
        owner, classes = type(self).__name__, self.num_classes
        values = _one_for_each_class(
            owner, "margin", [size] * classes if np.isscalar(size) else size
        )
        if len(values) != classes:
            raise ValueError(f"{owner}: margin must have {classes} numbers, got {len(values)}")
        self._objective.margin.resized(values).check(owner)
        with mx.autograd.pause():
            for array in (self.margins.value, *copies_of(self.margins)):
                array.as_nd_ndarray().detach()[:] = values
