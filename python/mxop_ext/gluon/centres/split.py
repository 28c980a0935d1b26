"""Centres in shards, on the devices of one or more ranks.

Every shard runs all rows against its own classes, and sums up each row in a few numbers. A row's
owner merges those into its loss, and is the only one to know its margin. All steps are operators
with gradients, or exchanges with them, so autograd makes the backward pass.
"""

from __future__ import annotations

import functools
import numbers
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from numpy.typing import NDArray as NumpyArray

from ..._mxnet.operators import invoke, options_for
from ..._mxnet.parameters import is_deferred
from ...ops.arrays import of_kind, scaled_cosines
from ...ops.margin import new_seed, split_margins
from ..margins.base import Batch, describe
from ..objective import Objective
from .layout import Layout
from .passes import JointBackward, SinglePass
from .summaries import Summarizer
from .whole_batch import WholeBatch


class SplitCentres:
    """With devices, their arguments and results are lists, with an array for each part."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._title = f"head {layout.exchange.aside().tag}"  # Tells it from others on these ranks.
        self._summarizers = [Summarizer(layout, shard) for shard in layout.shards]
        self._last_backward = JointBackward(layout.owner, 0)
        self._single_pass = SinglePass(layout)

    def losses(self, objective: Objective, data: Any, label: Any, weights: Any, _: Any) -> Any:
        """`weights` are the samples'."""
        layout, ignore_label = self._layout, objective.options["ignore_label"]
        self._last_backward.require_finished()
        same = {"scale": float(objective.options["scale"]), "margin": describe(objective.margin)}
        whole = self._join("calling", data, label, weights, ignore_label, check=lambda: same)
        others = {  # A subclass's parameter without a value is none of the margin's.
            name: param.data(whole.lead).as_nd_ndarray()
            for name, param in objective.parameters.items()
            if param not in layout.weights and not is_deferred(param)
        }
        angles = functools.partial(self._target_angles, whole, ignore_label)
        batch = Batch(
            mx.nd, whole.data, whole.label, layout.loss_type, others, ignore_label, angles
        )
        with whole.lead:
            options, penalty = objective.apply_margin(batch)
            loss, pred = self._own_losses(whole, options)
        parts = whole.deal(loss if penalty is None else loss + whole.own(penalty))
        parts = [objective.weigh(batch, *pair) for pair in zip(parts, whole.sample_weights)]
        is_reduced = objective.options["reduction"] != "none"
        losses = whole.sums(parts) if is_reduced else whole.as_given(parts)
        if len(parts) > 1 and mx.autograd.is_recording():
            self._last_backward = JointBackward(layout.owner, len(losses))
            losses = self._last_backward.attach(losses)
        return losses if pred is None else (losses, whole.as_given(whole.deal(pred)))

    def logits(self, objective: Objective, data: Any) -> Any:
        """Returns those of this rank's rows, for the classes of all shards."""
        layout, scale, each = self._layout, objective.options["scale"], self._layout.sub_centers
        if isinstance(data, mx.sym.Symbol):
            return self._graph_of_logits(data, scale)
        whole, padded = self._join("logits of", data, check=lambda: {"scale": float(scale)}), []
        with self._layout.exchange.together("computing logits"):
            for shard in layout.shards:
                part = scaled_cosines(mx.nd, *whole.inputs_of(shard), shard.weight, scale, each)
                if missing := max(layout.sizes) - len(shard.classes):
                    zeros = mx.nd.zeros((len(part), missing), part.ctx, part.dtype)
                    part = mx.nd.concat(part, zeros)
                padded.append(part)
            stacked = whole.stack(padded)
        by_shard = whole.hand_back(stacked)
        if by_shard.shape[1]:
            parts = [by_shard[index, :, :size] for index, size in enumerate(layout.sizes)]
            logits = mx.nd.concat(*parts, dim=1)
        else:  # MXNet cannot slice that. The rank must still get its backward pass.
            shape = (0, layout.num_classes)
            logits = mx.npx.reshape(by_shard.as_np_ndarray(), shape).as_nd_ndarray()
        return whole.as_given(whole.deal(logits))

    def topk(self, objective: Objective, data: Any, k: int) -> tuple[Any, Any]:
        """Returns the best cosines and classes of this rank's rows."""
        whole = self._join("topk of", data, check=lambda: {"k": require_k(self._layout, k)})
        options, found = options_for("_mxop_top_classes", objective.options), []
        with self._layout.exchange.together("searching"):
            for shard in self._layout.shards:
                inputs = dict(zip(("data", "weight"), whole.inputs_of(shard)))
                options.update(k=k, first_class=shard.classes.start)
                found.append(invoke("_mxop_top_classes", inputs, None, **options))
            stacks = [whole.stack(part) for part in zip(*found)]
        cosines, classes = (whole.as_given(whole.deal(a)) for a in _merge_best(whole, stacks))
        return cosines, classes

    def angles(
        self, objective: Objective, data: Any, label: Any
    ) -> tuple[NumpyArray[np.int64], NumpyArray[Any]]:
        """Returns this rank's labels, -1 if ignored, and their angles to each sub-centre."""
        ignored = objective.options["ignore_label"]
        whole = self._join("outliers of", data, label, None, ignored)
        labels = whole.own(whole.label).asnumpy().astype(np.int64)
        angles = [
            whole.own(self._target_angles(whole, ignored, centre)).asnumpy()
            for centre in range(self._layout.sub_centers)
        ]
        return np.where(labels != ignored, labels, -1), np.stack(angles, 1)

    def _join(self, call: str, data: Any, *others: Any, check: Any = dict) -> WholeBatch:
        if isinstance(data, mx.sym.Symbol):
            raise TypeError(
                f"{self._layout.owner}: with sample_rate, devices or comm, a head takes arrays "
                "and no symbols. Hybridize the backbone, and not a block around both"
            )
        whole = WholeBatch(self._layout, f"{call} {self._title}", data, *others, check=check)
        whole.data = self._single_pass.mark(whole.data, whole.contexts)
        return whole

    def _own_losses(self, whole: WholeBatch, options: dict[str, Any]) -> tuple[NDArray, Any]:
        """Returns those of this rank's rows, and their best classes or None.

        `options` are those of ``margin_softmax_loss``. Arrays among them have all rows.
        """
        with self._layout.exchange.together("summarizing") as agreement:
            # One seed serves all shards, since the draws go by each centre's place among all.
            seed = None if options["gradient_samples"] is None else new_seed(whole.data)
            found = [summarize(whole, options, seed) for summarize in self._summarizers]
            sums = whole.stack([summary.sums for summary in found])
            agreement.mine = sum(summary.classes_in_use for summary in found)
        arrays, margins = split_margins(options["m2"], options["m3"])
        inputs = {"sums": whole.hand_back(sums), "label": whole.own(whole.label)}
        inputs.update({name: whole.own(array).astype("float64") for name, array in arrays.items()})
        settings = options_for("_mxop_merge_shards", {**options, "m2": 0, "m3": 0, **margins})
        settings["classes_in_use"] = sum(agreement.all)
        loss = invoke("_mxop_merge_shards", inputs, None, **settings).astype(self._layout.loss_type)
        if not options["return_pred"]:
            return loss, None
        with mx.autograd.pause():
            stacks = [whole.stack(part) for part in zip(*(summary.best for summary in found))]
            pred = mx.nd.squeeze(_merge_best(whole, stacks)[1], axis=1).astype(whole.label_type)
            if np.issubdtype(whole.label_type, np.floating):
                pred = mx.nd.where(pred >= 0, pred, pred * np.nan)
        return loss, pred

    def _target_angles(self, whole: WholeBatch, ignored: int, centre: int | None = None) -> NDArray:
        """Returns all rows' angles to their classes, or to that one of their classes' centres."""
        label, each, parts = whole.label, self._layout.sub_centers, []
        with mx.autograd.pause(), self._layout.exchange.together("measuring angles"):
            if centre is not None:  # Takes each centre for a class. A negative label is no shard's.
                label = label.astype("float64")
                label = mx.nd.where(label == ignored, label * 0 - 1, label * each + centre)
                each, ignored = 1, -1
            for shard in self._layout.shards:
                context = whole.context_of(shard)
                data, own = (array.as_in_context(context) for array in (whole.data, label))
                inputs = {"data": data, "weight": shard.centres(context), "label": own}
                first = shard.classes.start * self._layout.sub_centers // each
                options = {"first_class": first, "sub_centers": each, "ignore_label": ignored}
                parts.append(invoke("_mxop_target_angle", inputs, None, **options))
            angles = mx.nd.sum(whole.stack(parts), axis=0)
            if self._layout.exchange.size == 1:
                return angles
            values = angles.asnumpy()
        self._layout.exchange.sum(values)
        return mx.nd.array(values, whole.lead, values.dtype)

    def _graph_of_logits(self, data: mx.sym.Symbol, scale: float) -> mx.sym.Symbol:
        layout, rows = self._layout, data.as_nd_ndarray()
        if self._layout.exchange.size > 1:
            raise TypeError(
                f"{layout.owner}: a graph of the logits needs all classes in one process. Load "
                "the head's checkpoint into one without comm, and export that"
            )
        parts = [
            scaled_cosines(mx.sym, rows, w.var().as_nd_ndarray(), w, scale, layout.sub_centers)
            for w in layout.weights
        ]
        return of_kind(mx.sym.concat(*parts, dim=1), data)


def require_k(layout: Layout, k: Any) -> int:
    """Returns `k` if ``topk`` can give so many classes."""
    if not isinstance(k, numbers.Integral) or not 1 <= int(k) <= layout.num_classes:
        raise ValueError(
            f"{layout.owner}: k must be an integer in [1, {layout.num_classes}], got {k!r}"
        )
    return int(k)


def _merge_best(whole: WholeBatch, stacks: list[NDArray]) -> Any:
    cosines, classes = (whole.hand_back(stack, recorded=False) for stack in stacks)
    return invoke("_mxop_merge_top_classes", {"cosines": cosines, "classes": classes}, None)
