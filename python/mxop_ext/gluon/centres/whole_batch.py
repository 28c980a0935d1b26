"""Joins the parts of a batch, from all devices and ranks, and deals results back out to them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Callable

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..._mpi.rows import RowTraffic
from ..._mxnet.labels import read_labels
from ..._mxnet.operators import describe_kind
from ...errors import BatchError
from ...ops.arrays import of_kind, read_joined, total, without_bfloat16
from ..objective import check_sample_weight
from .layout import Layout, Shard


def _slice(array: NDArray, start: int, stop: int) -> NDArray:
    if stop - start == len(array):
        return array
    if start == stop:  # MXNet's slices cannot be empty. A leaf keeps the result fit for backward.
        empty = mx.nd.zeros((0, *array.shape[1:]), array.ctx, array.dtype)
        empty.attach_grad()
        return mx.nd.identity(empty)
    return mx.nd.slice_axis(array, axis=0, begin=start, end=stop)


def _join(parts: Sequence[NDArray], context: mx.Context) -> NDArray:
    moved = [part.as_in_context(context) for part in parts if len(part)] or [parts[0]]
    return moved[0].as_in_context(context) if len(moved) == 1 else mx.nd.concat(*moved, dim=0)


class WholeBatch:
    """The rows of one call. Making it checks them, and with ranks waits for all to have done so.

    Args:
        layout: That of the centres that the rows will meet.
        stage: Names the call, so that ranks that make different ones can tell.
        data: The embeddings: an array, or with devices a list of them.
        label: Their labels likewise, if there are any.
        sample_weight: Likewise.
        ignore_label: The label that is no class. None if the call has no labels.
        check: Further checks. It returns what must be the same on all ranks.

    Attributes:
        lead: The context of all that belongs to no shard.
        contexts: Those of the parts.
        data: All rows, on the lead.
        label: A checked copy of their labels, which the caller's next batch cannot overwrite.
        label_values: The same as a NumPy array.
        sample_weights: One array or None for each part.
    """

    def __init__(
        self,
        layout: Layout,
        stage: str,
        data: Any,
        label: Any = None,
        sample_weight: Any = None,
        ignore_label: int | None = None,
        *,
        check: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self._layout, self._owner, exchange = layout, layout.owner, layout.exchange
        self._is_list = layout.devices is not None and isinstance(data, (list, tuple))
        with exchange.together(stage) as agreement:
            self._parts = self._arrays("data", data, data)
            labels = [] if ignore_label is None else self._arrays("label", label, data)
            self.sample_weights: list[Any] = [None] * len(self._parts)
            if sample_weight is not None:
                self.sample_weights = self._arrays("sample_weight", sample_weight, data)
            self._check_parts(labels)
            self.contexts = [part.ctx for part in self._parts]
            self.lead = (layout.devices or self.contexts)[0]
            # Without the identity, a copy to another device would overwrite a gradient to add to.
            rows = [without_bfloat16(part.as_nd_ndarray()) for part in self._parts]
            rows = [row if row.ctx == self.lead else mx.nd.identity(row) for row in rows]
            own = _join(rows, self.lead)
            if ignore_label is not None:
                self.label_type = labels[0].dtype
                label_values = self._read_labels(labels, ignore_label)
            if exchange.link:
                self._require_one_context()
                own.wait_to_read()  # A backbone's error comes out here, where all ranks hear of it.
            agreement.mine = len(own)
            agreement.same = {
                "data's type": np.dtype(own.dtype).name,
                "in_units": own.shape[1],
                "autograd.is_recording()": bool(mx.autograd.is_recording()),
                "autograd.is_training()": bool(mx.autograd.is_training()),
                **check(),
            }
        self._first = sum(agreement.all[: exchange.rank])
        self._traffic = RowTraffic(exchange, agreement.all)
        self.data = self._traffic.gather(own)
        if labels:
            self.label_values = values = exchange.gather(label_values, agreement.all)
            with mx.autograd.pause():  # By way of the CPU, so that Python does not wait for it.
                self.label = mx.nd.array(values, mx.cpu(), values.dtype).as_in_context(self.lead)
        self._copies: dict[mx.Context, NDArray] = {}

    def context_of(self, shard: Shard) -> mx.Context:
        """Returns where a shard computes."""
        return shard.device or self.lead

    def inputs_of(self, shard: Shard) -> tuple[NDArray, NDArray]:
        """Returns all rows on a shard's device, and its centres."""
        context = self.context_of(shard)
        if context not in self._copies:
            self._copies[context] = self.data.as_in_context(context)
        return self._copies[context], shard.centres(context)

    def own(self, values: NDArray) -> NDArray:
        """Returns this rank's rows of an array that has all."""
        return _slice(values, self._first, self._first + sum(map(len, self._parts)))

    def stack(self, findings: Sequence[NDArray]) -> NDArray:
        """Stacks the results of this rank's shards, on the lead."""
        stacked = mx.nd.stack(*(finding.as_in_context(self.lead) for finding in findings))
        if self._layout.exchange.link:
            stacked.wait_to_read()  # An error comes out in this stage, where all ranks hear of it.
        return stacked

    def hand_back(self, stacked: NDArray, *, recorded: bool = True) -> NDArray:
        """Returns, from each rank's :meth:`stack`, all shards' results for this rank's rows."""
        return self._traffic.hand_back(stacked, recorded=recorded)

    def deal(self, values: NDArray) -> list[NDArray]:
        """Cuts an array over this rank's rows into the parts, each on its own device."""
        bounds = list(itertools.accumulate(map(len, self._parts), initial=0))
        return [
            _slice(values, start, stop).as_in_context(part.ctx)
            for part, start, stop in zip(self._parts, bounds, bounds[1:])
        ]

    def as_given(self, parts: Sequence[NDArray]) -> Any:
        """Returns one result for each part in the embeddings' form: their kind, a list or not."""
        return self._as_list_or_one(list(map(of_kind, parts, self._parts)))

    def sums(self, parts: Sequence[NDArray]) -> Any:
        """Returns each part's sum likewise. On every rank they add up to the sum of all ranks.

        For that, the first also holds the other ranks' sums, as a constant.
        """
        sums, exchange = list(map(total, parts, self._parts)), self._layout.exchange
        if exchange.size > 1:
            values = [float(value.asnumpy().item()) for value in sums]
            whole = np.array([sum(values)])
            exchange.sum(whole)
            sums[0] = sums[0] - values[0] + float(whole[0] - sum(values[1:]))
        return self._as_list_or_one(sums)

    def _as_list_or_one(self, results: list[NDArray]) -> Any:
        return results if self._is_list else results[0]

    def _arrays(self, name: str, given: Any, data: Any) -> list[NDArray]:
        if self._is_list and not (isinstance(given, (list, tuple)) and 0 < len(given) == len(data)):
            got = len(given) if isinstance(given, (list, tuple)) else f"a {type(given).__name__}"
            raise BatchError(
                f"{self._owner}: {name} must be a list with an array for each part of the batch "
                f"({len(data) or 'at least one'}), got {got}"
            )
        arrays = list(given) if self._is_list else [given]
        for array in arrays:
            if not isinstance(array, NDArray) or array.stype != "default":
                raise BatchError(
                    f"{self._owner}: {name} must be a dense NDArray or an mx.np.ndarray, "
                    f"got {describe_kind(array)}"
                )
        if len({np.dtype(array.dtype) for array in arrays}) > 1:
            types = ", ".join(np.dtype(array.dtype).name for array in arrays)
            raise BatchError(f"{self._owner}: all parts of {name} must have one type, got {types}")
        return arrays

    def _check_parts(self, labels: list[NDArray]) -> None:
        layout = self._layout
        for part, label, weights in itertools.zip_longest(self._parts, labels, self.sample_weights):
            layout.check_batch(part, label)
            if weights is not None:
                check_sample_weight(self._owner, weights, len(part), part.dtype)
            layout.finish_deferred(part.shape[1])

    def _require_one_context(self) -> None:
        for shard in self._layout.shards:
            if len(shard.weight.list_ctx()) != 1:
                raise ValueError(
                    f"{self._owner}: weight must be on one context in each rank, got "
                    f"{shard.weight.list_ctx()}; pass them as devices instead"
                )

    def _read_labels(self, parts: list[NDArray], ignore_label: int) -> np.ndarray[Any, Any]:
        values = read_joined([part.as_nd_ndarray() for part in parts])
        values = read_labels(self._owner, values, self._layout.num_classes, ignore_label)
        # The ranks' labels may differ in type.
        return values.astype(np.int64) if self._layout.exchange.link else values
