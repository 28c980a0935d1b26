"""What a head minimises, wherever its centres are: the loss's options, and a margin."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import mxnet as mx
import numpy as np

from .._mxnet.operators import Array
from ..errors import BatchError
from ..ops.arrays import loss_type
from ..ops.margin import LOSS_OPTIONS, margin_softmax_loss
from .margins.base import NEUTRAL, Batch, FixedMargin, Margin, as_number, describe, settings_of


@dataclasses.dataclass(frozen=True)
class Objective:
    """Making one checks it.

    Attributes:
        owner: The head's class, for messages.
        options: All of ``LOSS_OPTIONS``.
        margin: Its terms come on top of the options m1, m2 and m3.
        parameters: The head's, by the names of its attributes.
    """

    owner: str
    options: Mapping[str, Any]
    margin: Margin
    parameters: Mapping[str, mx.gluon.Parameter]

    def __post_init__(self) -> None:
        self.margin.check(self.owner)
        FixedMargin(m2=self.options["m2"]).check(self.owner)
        margin_softmax_loss(mx.sym.var("data"), name="check", **self.options)

    @classmethod
    def of(cls, owner: str, given: dict[str, Any], margin: Any, parameters: Any) -> Objective:
        """Takes a head's arguments. Without a margin, m1, m2 or m3 becomes the one to assign."""
        named = {name: given[name] for name in NEUTRAL if given.get(name) is not None}
        fixed = {name: as_number(owner, name, value) for name, value in named.items()}
        if margin is None:  # The one that is in use, or else the one that was named, or else m2.
            names = [n for n in fixed if fixed[n] != NEUTRAL[n]] or list(fixed) or ["m2"]
            names = names if len(names) == 1 else list(NEUTRAL)
            margin = FixedMargin(**{name: fixed.pop(name, NEUTRAL[name]) for name in names})
        if not isinstance(margin, Margin):
            raise TypeError(
                f"{owner}: margin must be a Margin, since a number goes to m1, m2 or m3, "
                f"got {margin!r}"
            )
        return cls(owner, {**LOSS_OPTIONS, **given, **NEUTRAL, **fixed}, margin, parameters)

    def apply_margin(self, batch: Batch[Array]) -> tuple[dict[str, Any], Array | None]:
        """Returns the options for this batch's unreduced loss, and the penalty."""
        terms, own = batch.terms_of(self.margin), self.options
        options = {**own, "reduction": "none", "m1": own["m1"] * terms.m1}
        for name, term in (("m2", terms.m2), ("m3", terms.m3)):
            options[name] = term + own[name] if own[name] else term
        options.update(hard_above=terms.hard_above, hard_shift=terms.hard_shift)
        return options, None if terms.penalty is None else batch.only_counted(terms.penalty)

    def weigh(self, batch: Batch[Array], loss: Array, sample_weight: Array | None) -> Array:
        """Returns the losses of some of the batch's rows, times their shares in the result."""
        F = batch.F

        def beside_loss(array: Array) -> Array:
            return array if F is mx.sym else array.as_in_context(loss.ctx)

        if sample_weight is not None:  # Flat, because a column would broadcast to (N, N).
            weights = F.cast(sample_weight.as_nd_ndarray().reshape((-1,)), dtype=batch.dtype)
            loss = F.broadcast_mul(loss, beside_loss(weights))
        if self.options["reduction"] != "mean":
            return loss
        return F.broadcast_div(loss, beside_loss(F.maximum(batch.sum(batch.counted), 1)))

    def identity(self) -> dict[str, Any]:
        """Returns what must be the same on all ranks."""
        starts = (np.array(start, float).tobytes() for start in self.margin.state().values())
        return {
            "the kind of margin": type(self.margin).__name__,
            **{name: str(value) for name, value in self.options.items()},
            **describe(self.margin),
            "the margin's first state": list(map(zlib.crc32, starts)),
        }

    def shown(self) -> dict[str, Any]:
        """Returns the scale, the margin, and the other options that are not at their defaults."""
        is_fixed = isinstance(self.margin, FixedMargin)
        always = ["scale", *NEUTRAL, "fallback"] if is_fixed else ["scale"]
        others = [n for n in LOSS_OPTIONS if n != "fallback" and self.options[n] != LOSS_OPTIONS[n]]
        first, last = ({name: self.options[name] for name in names} for names in (always, others))
        return {**first, **settings_of(self.margin), **last}


def check_sample_weight(owner: str, sample_weight: object, rows: int, dtype: Any) -> None:
    """Raises an error unless it suits a batch of this size and type."""
    if not isinstance(sample_weight, mx.nd.NDArray):
        raise BatchError(
            f"{owner}: sample_weight must be an MXNet array, got {type(sample_weight).__name__}"
        )
    types = ["float64"] if loss_type(dtype) == "float64" else ["float16", "float32"]
    shapes = ((rows,), (rows, 1))
    given = np.dtype(sample_weight.dtype).name
    if given not in types or not (sample_weight.size == 1 or sample_weight.shape in shapes):
        raise BatchError(
            f"{owner}: sample_weight must be {' or '.join(types)} of shape {shapes[0]} or "
            f"{shapes[1]}, got {given} of shape {sample_weight.shape}"
        )
