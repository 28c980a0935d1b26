"""The loss and the best classes of a whole batch, over centres that are sampled or split.

Every shard runs all rows against its own classes, and sums up each row in a few numbers. A row's
owner merges those into its loss, and is the only one to know its margin. All steps are operators
with gradients, or exchanges with them, so autograd makes the backward pass.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..._checks import require_sparse_gradient
from ..._mxnet.operators import invoke, operator_function
from ...ops.arrays import scaled_cosines
from ...ops.margin import new_seed, split_margins
from .layout import Centres, Shard
from .sampling import gather, sample_size, select_classes
from .whole_batch import WholeBatch

_SHARD_OPTIONS = ("scale", "sub_centers", "precision", "interclass_threshold", "return_pred")
_MERGE_OPTIONS = (
    "scale",
    "m1",
    "fallback",
    "margin_gradient",
    "label_smoothing",
    "ignore_label",
    "gradient_samples",
)
_BEST_COSINE, _PRED, _SUMS = 0, 1, 6  # Among the outputs of _mxop_shard.


@dataclasses.dataclass(frozen=True)
class _Findings:
    """One shard's. The last two are there with ``return_pred``, of shape (N, 1)."""

    classes_in_use: int
    sums: NDArray
    best_cosine: Any = None
    best_class: Any = None


def target_angles(
    centres: Centres, batch: WholeBatch, ignore_label: int, centre: int | None = None
) -> NDArray:
    """Returns all rows' angles to their classes, or to that one of their classes' centres."""
    label, each, parts = batch.label, centres.sub_centers, []
    with mx.autograd.pause(), centres.exchange.together("measuring angles"):
        if centre is not None:  # Takes each centre for a class. A negative label is no shard's.
            label = label.astype("float64")
            label = mx.nd.where(label == ignore_label, label * 0 - 1, label * each + centre)
            each, ignore_label = 1, -1
        for shard in centres.shards:
            context = batch.context_of(shard)
            inputs = {
                "data": batch.data.as_in_context(context),
                "weight": shard.centres(context),
                "label": label.as_in_context(context),
            }
            first = centres.rows_of(shard).start // each
            options = {"first_class": first, "sub_centers": each, "ignore_label": ignore_label}
            parts.append(invoke("_mxop_target_angle", inputs, None, **options))
        angles = mx.nd.sum(batch.stack(parts), axis=0)
        if centres.exchange.size == 1:
            return angles
        values = angles.asnumpy()
    centres.exchange.sum(values)
    return mx.nd.array(values, batch.lead, values.dtype)


def losses(
    centres: Centres, batch: WholeBatch, options: dict[str, Any]
) -> tuple[NDArray, NDArray | None]:
    """Returns the losses of this rank's rows, and with ``return_pred`` their best classes.

    `options` are those of ``margin_softmax_loss``. Arrays among them have all rows.
    """
    with centres.exchange.together("summarizing") as agreement:
        # One seed serves all shards, since the draws go by each centre's place among all.
        seed = None if options["gradient_samples"] is None else new_seed(batch.data)
        found = [_summarize(centres, shard, batch, options, seed) for shard in centres.shards]
        sums = batch.stack([findings.sums for findings in found])
        if centres.exchange.link:
            sums.wait_to_read()
        agreement.mine = sum(findings.classes_in_use for findings in found)
    arrays, margins = split_margins(options["m2"], options["m3"])
    inputs = {"sums": batch.hand_back(sums), "label": batch.own(batch.label)}
    inputs.update({name: batch.own(array).astype("float64") for name, array in arrays.items()})
    loss = invoke(
        "_mxop_merge_shards",
        inputs,
        None,
        classes_in_use=sum(agreement.all),
        **{name: options[name] for name in _MERGE_OPTIONS},
        **margins,
    ).astype(centres.loss_type)
    if not options["return_pred"]:
        return loss, None
    with mx.autograd.pause():
        _, best = _merge_best(batch, [(f.best_cosine, f.best_class) for f in found])
        pred = mx.nd.squeeze(best, axis=1).astype(batch.label_type)
        if np.issubdtype(batch.label_type, np.floating):
            pred = mx.nd.where(pred >= 0, pred, pred * np.nan)
    return loss, pred


def top_classes(
    centres: Centres, batch: WholeBatch, options: dict[str, Any]
) -> tuple[NDArray, NDArray]:
    """Returns the best cosines and classes of this rank's rows, for the operator's options."""
    with centres.exchange.together("searching"):
        found = [
            invoke(
                "_mxop_top_classes",
                {"data": batch.data_for(shard), "weight": shard.centres(batch.context_of(shard))},
                None,
                first_class=shard.classes.start,
                **options,
            )
            for shard in centres.shards
        ]
        for cosines, _ in found if centres.exchange.link else []:
            cosines.wait_to_read()
    return _merge_best(batch, found)


def logits(centres: Centres, batch: WholeBatch, scale: float) -> NDArray:
    """Returns the logits of this rank's rows, for the classes of all shards."""
    widest, padded = max(centres.sizes), []
    with centres.exchange.together("computing logits"):
        for shard in centres.shards:
            rows, weight = batch.data_for(shard), shard.centres(batch.context_of(shard))
            part = scaled_cosines(mx.nd, rows, weight, shard.weight, scale, centres.sub_centers)
            if missing := widest - len(shard.classes):
                part = mx.nd.concat(part, mx.nd.zeros((len(part), missing), part.ctx, part.dtype))
            padded.append(part)
        stacked = batch.stack(padded)
        if centres.exchange.link:
            stacked.wait_to_read()
    by_shard = batch.hand_back(stacked)
    if (
        by_shard.shape[1] == 0
    ):  # MXNet cannot slice that. The rank must still get its backward pass.
        return mx.npx.reshape(by_shard.as_np_ndarray(), (0, centres.num_classes)).as_nd_ndarray()
    parts = [by_shard[index, :, :size] for index, size in enumerate(centres.sizes)]
    return mx.nd.concat(*parts, dim=1)


def _merge_best(batch: WholeBatch, found: list[tuple[NDArray, NDArray]]) -> Any:
    cosines, classes = (batch.hand_back(batch.stack(part), recorded=False) for part in zip(*found))
    return invoke("_mxop_merge_top_classes", {"cosines": cosines, "classes": classes}, None)


def _summarize(
    centres: Centres, shard: Shard, batch: WholeBatch, options: dict[str, Any], seed: NDArray | None
) -> _Findings:
    context, classes_in_use = batch.context_of(shard), len(shard.classes)
    settings = {name: options[name] for name in _SHARD_OPTIONS}
    settings.update(ignore_label=options["ignore_label"], first_class=shard.classes.start)
    inputs = {"label": batch.label}
    if options["hard_above"] is not None:
        inputs.update({name: options[name].detach() for name in ("hard_above", "hard_shift")})
        settings["use_hard_negatives"] = True
    if seed is not None:
        inputs["seed"] = seed
        settings.update(_draw_settings(centres, shard, options))
    if centres.gathers_now:
        require_sparse_gradient(centres.owner, shard.weight, mx.autograd.is_recording())
        inputs["rows"], inputs["label"] = select_classes(
            batch.label,
            shard.classes,
            total_classes=centres.num_classes,
            sample_rate=centres.sample_rate if mx.autograd.is_training() else 1,
            sub_centers=centres.sub_centers,
            ignore_label=options["ignore_label"],
        )
        classes_in_use = len(inputs["rows"]) // centres.sub_centers
        settings.update(ignore_label=-1, first_class=0)
    with mx.autograd.pause():
        inputs = {name: array.as_in_context(context) for name, array in inputs.items()}
    inputs.update(data=batch.data_for(shard), weight=shard.centres(context))
    sums, *best = _run_graph(shard, inputs, settings)
    if not best:
        return _Findings(classes_in_use, sums)
    with mx.autograd.pause():
        cosine, pred = best
        if "rows" in inputs:  # A NaN's -1 is clipped, and the merge tells it by its cosine.
            rows = mx.nd.take(inputs["rows"], pred * centres.sub_centers)
            pred = rows / centres.sub_centers + shard.classes.start
        columns = [mx.nd.expand_dims(array, axis=1) for array in (cosine, pred)]
    return _Findings(classes_in_use, sums, *columns)


def _draw_settings(centres: Centres, shard: Shard, options: dict[str, Any]) -> dict[str, Any]:
    # A batch with very many labels makes a sample larger, which biases no draw.
    in_use = sum(sample_size(size, centres.sample_rate) for size in centres.sizes)
    return {
        **{name: options[name] for name in ("gradient_samples", "label_smoothing")},
        "classes_in_use": in_use,
        "draw_stream": shard.classes.start if centres.gathers_now else 0,
    }


def _run_graph(shard: Shard, inputs: dict[str, NDArray], settings: dict[str, Any]) -> list[NDArray]:
    """Runs the gathering, if there are rows to gather, and the shard's operator in static memory.

    Otherwise each step would allocate the sample, its gradient and the kept cosines anew, and their
    page faults take a third of its time.
    """
    key = repr((list(inputs), settings, inputs["weight"].dtype))
    if key not in shard.graphs:
        symbol = _shard_symbol(inputs, settings)
        graph = mx.nd.CachedOp(symbol, [("static_alloc", True)])
        shard.graphs = {key: (graph, symbol.list_inputs())}
    graph, names = shard.graphs[key]
    results = graph(*(inputs[name] for name in names))
    return results if isinstance(results, list) else [results]


def _shard_symbol(inputs: dict[str, NDArray], settings: dict[str, Any]) -> mx.sym.Symbol:
    variables = {name: mx.sym.var(name) for name in inputs}
    rows = variables.pop("rows", None)
    if rows is not None:
        variables["weight"] = gather(variables["weight"], rows, inputs["weight"])
    outputs = operator_function("_mxop_shard", mx.sym.Symbol)(**variables, **settings, name="shard")
    wanted = [_SUMS, _BEST_COSINE, _PRED] if settings["return_pred"] else [_SUMS]
    return mx.sym.Group([outputs[index] for index in wanted])
