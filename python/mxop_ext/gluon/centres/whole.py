"""Centres in one weight, which go into one graph with the fused loss."""

from __future__ import annotations

import functools
from typing import Any, Callable

import mxnet as mx

from ..._mxnet.labels import read_labels
from ..._mxnet.operators import Array, describe_kind, invoke, kind_of, options_for
from ...errors import BatchError
from ...ops.arrays import of_kind, scaled_cosines, total
from ...ops.margin import margin_softmax_loss, top_classes
from ..margins.base import Batch
from ..objective import Objective, check_sample_weight
from .layout import Layout
from .sampling import adds_to_sparse_gradient
from .split import SplitCentres, require_k


class WholeCentres:
    """They take symbols too. A step that samples them treats them as a single shard."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._as_shard = layout, SplitCentres(layout)
        self.angles = self._as_shard.angles

    def losses(
        self, objective: Objective, data: Any, label: Any, weights: Any, graph: Callable[..., Any]
    ) -> Any:
        """`weights` are the samples'. `graph` runs :func:`fused_losses`, perhaps hybridized."""
        layout, is_symbol = self._layout, isinstance(data, mx.sym.Symbol)
        samples = layout.sample_rate < 1 if is_symbol else layout.gathers_now
        if samples or (not is_symbol and adds_to_sparse_gradient(layout.weights[0])):
            return self._as_shard.losses(objective, data, label, weights, graph)
        if kind_of(data) is None or kind_of(label) is not kind_of(data):
            raise BatchError(
                f"{layout.owner}: data and label must be MXNet arrays of one kind, got "
                f"{describe_kind(data)} and {describe_kind(label)}"
            )
        if not is_symbol:
            layout.check_batch(data, label)
            if weights is not None:  # A graph would broadcast.
                check_sample_weight(layout.owner, weights, len(data), data.dtype)
        return graph(data, label, weights)

    def logits(self, objective: Objective, data: Any) -> Any:
        """Returns those of all classes."""
        layout, scale, (F, weight) = self._layout, objective.options["scale"], self._weight(data)
        rows, each = data.as_nd_ndarray(), layout.sub_centers
        return of_kind(scaled_cosines(F, rows, weight, layout.weights[0], scale, each), data)

    def topk(self, objective: Objective, data: Any, k: int) -> tuple[Any, Any]:
        """Returns the best cosines and their classes."""
        require_k(self._layout, k)
        weight = self._weight(data)[1]
        options = options_for("mxop_top_classes", objective.options)
        results = top_classes(
            data.as_nd_ndarray(), weight, k, num_classes=self._layout.num_classes, **options
        )
        return of_kind(results[0], data), of_kind(results[1], data)

    def _weight(self, data: Any) -> tuple[Any, Any]:
        """Returns F, and the weight in the form that goes with the embeddings."""
        layout = self._layout
        if isinstance(data, mx.sym.Symbol):
            return mx.sym, layout.weights[0].var().as_nd_ndarray()
        if not isinstance(data, mx.nd.NDArray):
            got = describe_kind(data)
            raise BatchError(f"{layout.owner}: data must be an MXNet array, got {got}")
        layout.check_batch(data)
        layout.finish_deferred(data.shape[1])
        return mx.nd, layout.shards[0].centres(data.ctx)


def fused_losses(
    layout: Layout, objective: Objective, F: Any, arrays: dict[str, Array], weights: Array | None
) -> Array | tuple[Array, Array]:
    """Returns a head's result. `arrays` are the data, the label and its parameters, by name."""
    like, own = arrays["data"], objective.options
    others = {name: array.as_nd_ndarray() for name, array in arrays.items()}
    inputs = {name: others.pop(name) for name in ("data", "weight", "label")}
    if F is mx.nd and own["check"]:  # Before a margin moves its statistics, as a graph does.
        read_labels(layout.owner, inputs["label"], layout.num_classes, own["ignore_label"])
    measure = "_mxop_target_angle"
    angles = functools.partial(invoke, measure, inputs, None, **options_for(measure, own))
    batch = Batch(
        F, inputs["data"], inputs["label"], layout.loss_type, others, own["ignore_label"], angles
    )
    options, penalty = objective.apply_margin(batch)
    options["check"] = own["check"] and F is mx.sym
    result = margin_softmax_loss(**inputs, num_classes=layout.num_classes, name="fwd", **options)
    loss, *pred = result if isinstance(result, tuple) else [result]
    loss = objective.weigh(batch, loss if penalty is None else loss + penalty, weights)
    loss = of_kind(loss, like) if own["reduction"] == "none" else total(loss, like)
    return (loss, of_kind(pred[0], like)) if pred else loss
