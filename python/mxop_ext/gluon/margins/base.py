"""What a margin is: a function from a batch to the terms that change its targets' logits."""

from __future__ import annotations

import copy
import dataclasses
import functools
import numbers
import re
import zlib
from collections.abc import Mapping
from typing import Any, Callable, Generic, Literal

import mxnet as mx
import numpy as np

from ..._checks import require_angle, require_number
from ..._mxnet.operators import Array, invoke
from ...ops.arrays import without_amp
from ...ops.linalg import batch_l2_norm_squared
from ...ops.margin import margin_softmax_loss

#: Whether a margin is added to the angle or subtracted from the cosine.
Form = Literal["arc", "cos"]
#: The loss's three margins, with the values at which they do nothing.
NEUTRAL = {"m1": 1.0, "m2": 0.0, "m3": 0.0}


def option_of(owner: str, form: object) -> str:
    """Returns which of the loss's margins is of the given form."""
    if form not in ("arc", "cos"):
        raise ValueError(f"{owner}: form must be 'arc' or 'cos', got {form!r}")
    return "m2" if form == "arc" else "m3"


def require_margin(owner: str, name: str, value: object, form: Form, **bounds: float) -> float:
    """Returns the value if it can be a margin of the given form."""
    return (require_angle if form == "arc" else require_number)(owner, name, value, **bounds)


@dataclasses.dataclass(frozen=True)
class Terms:
    """What a :class:`Margin` makes of a batch. Arrays have shape (N,) and the batch's ``dtype``.

    Attributes:
        m1: A number that multiplies the target's angle.
        m2: A number or an array that is added to the target's angle, in radians.
        m3: A number or an array that is subtracted from the target's cosine.
        penalty: An array that is added to the losses. Ignored rows get none of it.
        hard_above: With ``hard_shift``, as in :func:`mxop_ext.margin_softmax_loss`.
        hard_shift: Likewise.

    Example:
        >>> mxop_ext.gluon.Terms(m2=0.5).m3
        0.0
    """

    m1: float = 1.0
    m2: Any = 0.0
    m3: Any = 0.0
    penalty: Any = None
    hard_above: Any = None
    hard_shift: Any = None

    @classmethod
    def of(cls, form: Form, margin: Any) -> Terms:
        """Returns the terms of a margin on the angle ("arc") or on the cosine ("cos")."""
        return cls(**{option_of(cls.__name__, form): margin})


@dataclasses.dataclass(frozen=True)
class Batch(Generic[Array]):
    """What a :class:`Margin` may depend on: the rows of all devices and ranks, as legacy arrays.

    Attributes:
        F: ``mx.nd`` or ``mx.sym``, as in ``hybrid_forward``.
        data: The embeddings, of shape (N, D).
        dtype: The loss's type.
        parameters: The head's parameters other than the centres, by the names of its attributes.

    Example:
        >>> class ByLength(mxop_ext.gluon.Margin):
        ...     def terms(self, batch):
        ...         return mxop_ext.gluon.Terms(m3=0.01 * batch.lengths())
        >>> head = mxop_ext.gluon.MarginSoftmaxLoss(10, margin=ByLength())
    """

    F: Any
    data: Array
    _label: Array
    dtype: str
    parameters: Mapping[str, Array]
    _ignore_label: int
    _measure_angles: Callable[[], Array]
    _latest: dict[str, Array] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def label(self) -> Array:
        """The labels, of shape (N,). They are a copy, which a backward pass may still read."""
        return without_amp(self.F, "_copy")(self._label)

    @functools.cached_property
    def counted(self) -> Array:
        """0 for an ignored row and 1 for any other."""
        cast, differs = (without_amp(self.F, name) for name in ("Cast", "_not_equal_scalar"))
        counted = differs(cast(self._label, dtype="float64"), scalar=float(self._ignore_label))
        return self.F.BlockGrad(cast(counted, dtype=self.dtype))

    def only_counted(self, values: Array) -> Array:
        """Returns the values, with zeros in the ignored rows whatever those hold."""
        return self.F.where(self.counted, values, self.F.zeros_like(values))

    def lengths(self) -> Array:
        """Returns the embeddings' lengths. An ignored row is taken for a zero row."""
        rows = self.only_counted(self.F.cast(self.data, dtype=self.dtype))
        # The floor keeps a zero row's gradient from being 0 / 0.
        return self.F.sqrt(self.F.maximum(batch_l2_norm_squared(rows), 1e-30))

    def angles(self) -> Array:
        """Returns each row's angle to its class, without a gradient. An ignored row's is 0."""
        return self._measure_angles()

    def sum(self, values: Array) -> Array:
        """Returns the sum of (N,) values without the ignored rows, of shape (1,)."""
        return self.F.sum(self.only_counted(values), axis=0, keepdims=True)

    def mean(self, values: Array) -> Array:
        """Returns their mean likewise. It is NaN if no row counts."""
        return self.sum(values) / self.sum(self.counted)

    def noise(self) -> Array:
        """Returns a standard normal number for each row in training mode, and zeros outside it."""
        draws = self.F.random.normal_like(self.counted)
        return invoke("_mxop_in_training", {"like": self.counted, "values": draws}, None)

    def follow(self, name: str, value: Array, rate: float) -> Array:
        """Returns one of :meth:`Margin.state`, without a gradient.

        In training mode it first moves that by `rate` towards `value`, unless this is not finite.
        """
        value = self.F.BlockGrad(value)
        if name in self._latest:  # A graph runs in the order of its edges alone.
            value = value + self._latest[name] * 0
        inputs = {"state": self.parameters[name], "value": value}
        self._latest[name] = invoke("_mxop_follow", inputs, None, rate=rate, use_value=True)
        return self._latest[name]

    def read(self, name: str) -> Array:
        """Returns one of :meth:`Margin.state` as it is. No optimiser touches it after export."""
        if name not in self._latest:
            self._latest[name] = invoke("_mxop_follow", {"state": self.parameters[name]}, None)
        return self._latest[name]

    def terms_of(self, margin: Margin) -> Terms:
        """Returns a margin's terms for this batch, checked."""
        owner, terms = type(margin).__name__, margin.terms(self)
        if not isinstance(terms, Terms):
            raise TypeError(f"{owner}: terms must return a Terms, got {type(terms).__name__}")
        if (terms.hard_above is None) != (terms.hard_shift is None):
            raise TypeError(f"{owner}: hard_above and hard_shift go together, got one")
        for name, term in vars(terms).items():
            if isinstance(term, mx.nd.NDArray) and term.shape != self._label.shape:
                raise ValueError(
                    f"{owner}: {name} must have shape (batch,) = {self._label.shape}, "
                    f"got {term.shape}"
                )
        return self._with_unused_states(terms)

    def _with_unused_states(self, terms: Terms) -> Terms:
        """Adds a zero to the penalty for each state that the terms' graph would leave out."""
        if self.F is not mx.sym or not self._latest:
            return terms
        symbols: list[Any] = [
            term for term in vars(terms).values() if isinstance(term, mx.sym.Symbol)
        ]
        nodes = mx.sym.Group([self.counted, *symbols]).get_internals().list_outputs()
        for state in self._latest.values():
            if state.list_outputs()[0] not in nodes:
                penalty = self.counted * 0 if terms.penalty is None else terms.penalty
                penalty = mx.sym.broadcast_add(
                    penalty, mx.sym.sum(state * 0, axis=0, keepdims=True)
                )
                terms = dataclasses.replace(terms, penalty=penalty)
        return terms


class Margin:
    """The base of all margins. Pass one as ``margin`` to :class:`MarginSoftmaxLoss`.

    A subclass overrides :meth:`terms`. Its attributes are its settings, and the one named
    ``margin`` is what ``head.margin`` reads and assigns. The head prints them, and ranks check that
    theirs agree. The head's own m1 multiplies that of the terms, and its m2 and m3 are added.

    :meth:`Batch.noise` and :meth:`Batch.follow` also work in an exported graph, in a ``foreach``
    loop and under ``MXNET_BACKWARD_DO_MIRROR``. Like ``Dropout``, they fail in a ``foreach`` under
    ``Module``, which never tells the loop's body that it is training.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass
        ... class Both(mxop_ext.gluon.Margin):
        ...     margin: float = 0.2
        ...
        ...     def terms(self, batch):
        ...         return mxop_ext.gluon.Terms(m2=self.margin, m3=self.margin)
        >>> mxop_ext.gluon.MarginSoftmaxLoss(10, margin=Both(), sample_rate=0.5).margin
        0.2
    """

    def terms(self, batch: Batch[Array]) -> Terms:
        """Returns the batch's terms, computed with the operators of ``batch.F``."""
        raise NotImplementedError

    def state(self) -> Mapping[str, Any]:
        """Returns the names and first values, numbers or vectors, of what the head must save.

        Each becomes a parameter of the head that is never trained.
        """
        return {}

    def check(self, owner: str) -> None:
        """Raises an error that starts with `owner` if a setting is bad."""

    @property
    def size(self) -> Any:
        """What ``head.margin`` reads."""
        return getattr(self, "margin")  # noqa: B009  Only some subclasses have it.

    def resized(self, size: Any) -> Margin:
        """Returns the margin that ``head.margin = size`` stands for."""
        if not hasattr(self, "margin"):
            raise AttributeError(f"{type(self).__name__} has no attribute named margin to assign")
        return self._with(margin=size)

    def _with(self, **settings: Any) -> Margin:
        changed = copy.copy(self)
        for name, value in settings.items():
            object.__setattr__(changed, name, value)  # A dataclass may be frozen.
        return changed


def settings_of(margin: Margin) -> dict[str, Any]:
    """Returns a margin's fields, or its public attributes."""
    if dataclasses.is_dataclass(margin):
        return {field.name: getattr(margin, field.name) for field in dataclasses.fields(margin)}
    return {name: value for name, value in vars(margin).items() if not name.startswith("_")}


def describe(margin: Margin) -> dict[str, str]:
    """Returns the settings in a form that is the same in every process that has them."""

    def text(value: Any) -> str:
        if isinstance(value, numbers.Real):
            return repr(float(value))
        if isinstance(value, np.ndarray):
            return f"an array with checksum {zlib.crc32(value.astype(float).tobytes()):08x}"
        return re.sub(" at 0x[0-9a-f]+", "", repr(value))

    return {name: text(value) for name, value in settings_of(margin).items()}


def frozen(size: Any) -> Any:
    """Returns an array as a copy that refuses changes in place, of which no graph would hear."""
    if not isinstance(size, np.ndarray):
        return size
    size = size.copy()
    size.flags.writeable = False
    return size


def as_number(owner: str, name: str, value: Any) -> float:
    """Returns a fixed margin as a float."""
    try:
        if np.ndim(value) == 0:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{owner}: {name} must be a number, got {type(value).__name__}")


class FixedMargin(Margin):
    """The same margin for all samples: one of m1, m2 and m3, or all three."""

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def terms(self, batch: Batch[Array]) -> Terms:
        """Returns its numbers."""
        return Terms(**{name: float(value) for name, value in vars(self).items()})

    def check(self, owner: str) -> None:
        """Has the operator check them."""
        numbers: Any = {name: as_number(owner, name, value) for name, value in vars(self).items()}
        margin_softmax_loss(mx.sym.var("data"), name="check", **numbers)
        require_angle(owner, "an angular margin", numbers.get("m2", 0))

    @property
    def size(self) -> Any:
        """The one number, or an array of the three."""
        values = list(vars(self).values())
        return values[0] if len(values) == 1 else np.array(values, float)

    def resized(self, size: Any) -> Margin:
        """Takes what :attr:`size` gives."""
        if len(vars(self)) == 1:
            return self._with(**dict.fromkeys(vars(self), size))
        if np.shape(size) != (3,):
            raise ValueError(f"margin must be (m1, m2, m3) for a mix of margins, got {size!r}")
        return self._with(**dict(zip(NEUTRAL, size)))
