"""One shard's part of the loss: it sums up each row over its classes, or over a sample of them."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.ndarray import NDArray

from ..._mxnet.operators import operator_function, options_for
from .layout import Layout, Shard
from .sampling import gather, require_sparse_gradient, sample_size, select_classes
from .whole_batch import WholeBatch


class Summary(NamedTuple):
    """With ``return_pred``, `best` is each row's best cosine and class, of shape (N, 1)."""

    classes_in_use: int
    sums: NDArray
    best: list[NDArray]


@dataclasses.dataclass
class Summarizer:
    """Runs the gathering, if there are rows to gather, and the shard's operator in static memory.

    Otherwise each step would allocate the sample, its gradient and the kept cosines anew, and their
    page faults take a third of its time.
    """

    layout: Layout
    shard: Shard
    #: The last graph that ran, with the names of its inputs, by what it was made for.
    graphs: dict[str, tuple[mx.nd.CachedOp, list[str]]] = dataclasses.field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "graphs": {}}  # A copy must not free the original's graphs.

    def __call__(self, whole: WholeBatch, options: dict[str, Any], seed: NDArray | None) -> Summary:
        """Takes the options of ``margin_softmax_loss``, and the seed of its draws if it has any."""
        layout, classes = self.layout, self.shard.classes
        settings = {**options_for("_mxop_shard", options), "first_class": classes.start}
        inputs, in_use = {"label": whole.label}, len(classes)
        for name in ("hard_above", "hard_shift"):
            if (array := settings.pop(name)) is not None:
                inputs[name], settings["use_hard_negatives"] = array.detach(), True
        if seed is not None:  # Very many labels make a sample larger, which biases no draw.
            sizes = (sample_size(size, layout.sample_rate) for size in layout.sizes)
            inputs["seed"], settings["classes_in_use"] = seed, sum(sizes)
            settings["draw_stream"] = classes.start if layout.gathers_now else 0
        if layout.gathers_now:
            require_sparse_gradient(layout.owner, self.shard.weight)
            inputs["rows"], inputs["label"] = select_classes(
                whole.label_values,
                classes,
                total_classes=layout.num_classes,
                sample_rate=layout.sample_rate if mx.autograd.is_training() else 1,
                sub_centers=layout.sub_centers,
                ignore_label=options["ignore_label"],
            )
            in_use = len(inputs["rows"]) // layout.sub_centers
            settings.update(ignore_label=-1, first_class=0)
        with mx.autograd.pause():
            context = whole.context_of(self.shard)
            inputs = {name: array.as_in_context(context) for name, array in inputs.items()}
        inputs["data"], inputs["weight"] = whole.inputs_of(self.shard)
        sums, *best = self._run(inputs, settings)
        with mx.autograd.pause():
            if best and "rows" in inputs:  # A NaN's -1 is clipped: the merge goes by its cosine.
                rows = mx.nd.take(inputs["rows"], best[1] * layout.sub_centers)
                best[1] = rows / layout.sub_centers + classes.start
            return Summary(in_use, sums, [mx.nd.expand_dims(array, axis=1) for array in best])

    def _run(self, inputs: dict[str, NDArray], settings: dict[str, Any]) -> list[NDArray]:
        key = repr((list(inputs), settings, inputs["weight"].dtype))
        if key not in self.graphs:
            variables = {name: mx.sym.var(name) for name in inputs}
            if (rows := variables.pop("rows", None)) is not None:
                variables["weight"] = gather(variables["weight"], rows, inputs["weight"])
            summarize = operator_function("_mxop_shard", mx.sym.Symbol)
            outputs = summarize(**variables, **settings, name="shard")
            wanted = ["sums", "best_cosine", "pred"] if settings["return_pred"] else ["sums"]
            symbol = mx.sym.Group([outputs[f"shard_{name}"] for name in wanted])
            graph = mx.nd.CachedOp(symbol, [("static_alloc", True)])
            self.graphs = {key: (graph, symbol.list_inputs())}
        graph, names = self.graphs[key]
        results = graph(*(inputs[name] for name in names))
        return results if isinstance(results, list) else [results]
