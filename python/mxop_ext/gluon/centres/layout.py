"""Which weights hold a head's centres: one, or a shard on each device of each rank."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
import zlib
from collections.abc import Iterable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..._checks import require_sample_rate, require_size
from ..._mpi.exchange import Exchange
from ..._mxnet.initializers import OwnStream
from ..._mxnet.optimizer_state import set_values
from ..._mxnet.parameters import (
    OVER_RANKS,
    adopt,
    copy_first_rows,
    finish_deferred,
    has_values,
    is_deferred,
)
from ...errors import BatchError
from ...ops.arrays import loss_type, without_bfloat16
from .sampling import accumulating, adds_to_sparse_gradient

_MOST_ELEMENTS = 2**31 - 1  # In one array of MXNet 1.9.1.
# Of a centre's length. It changes a cosine by little, and float16 still resolves it.
_SUB_CENTRE_SPREAD = 0.01


@dataclasses.dataclass
class Shard:
    """Some adjacent classes, or all of them."""

    classes: range
    weight: mx.gluon.Parameter
    device: mx.Context | None  # None if the weight is wherever the user initialises it.

    def centres(self, context: mx.Context) -> NDArray:
        """Returns the weight's value as a legacy array, for a call that may be recorded."""
        if adds_to_sparse_gradient(self.weight):
            return accumulating(self.weight, context)
        return self.weight.data(context).as_nd_ndarray()


class Layout:
    """Makes the weights among `params`. `exchange` has a link if the ranks split the classes."""

    def __init__(
        self,
        params: mx.gluon.ParameterDict,
        exchange: Exchange,
        *,
        num_classes: int,
        in_units: int,
        sub_centers: int,
        sample_rate: float,
        devices: Any,
        shard_sizes: Any,
        dtype: str,
        initializer: str | mx.init.Initializer | None,
    ) -> None:
        self.exchange, self.owner = exchange, exchange.caller
        self.devices = None if devices is None else _as_contexts(self.owner, devices)
        places = self.devices or [None]
        require_size(self.owner, "in_units", in_units, least=0)
        require_size(self.owner, "num_classes", num_classes, least=exchange.size * len(places))
        require_size(self.owner, "sub_centers", sub_centers)
        self.num_classes, self.sub_centers = int(num_classes), int(sub_centers)
        self.sample_rate = require_sample_rate(self.owner, sample_rate)
        #: Of all ranks' shards.
        self.sizes = self._sizes(shard_sizes, exchange.size * len(places))
        self._check_fit(in_units)
        bounds = list(itertools.accumulate(self.sizes, initial=0))[exchange.rank * len(places) :]
        self.shards: list[Shard] = []
        for index, device in enumerate(places):
            classes = range(bounds[index], bounds[index + 1])
            weight = params.get(
                self.weight_name(index),
                shape=(len(classes) * sub_centers, in_units or (-1 if mx.is_np_shape() else 0)),
                dtype=dtype,
                init=None if exchange.link else initializer,
                allow_deferred_init=True,
                grad_stype="row_sparse" if sample_rate < 1 else "default",
            )
            adopt(weight, device)
            weight.is_centres = True
            if exchange.link and not isinstance(weight.init, OwnStream):  # Unless it is shared.
                # Ranks with one seed would start with the same centres for different classes.
                weight.init, weight.ranks = OwnStream(initializer, classes.start), exchange
                OVER_RANKS.add(weight)
            if exchange.size > 1:
                weight.class_range = [bounds[0], bounds[len(places)], self.num_classes]
            self.shards.append(Shard(classes, weight, device))
        #: Those of this process's shards.
        self.classes = range(bounds[0], bounds[len(places)])
        self.weights = [shard.weight for shard in self.shards]

    def weight_name(self, index: int) -> str:
        """Returns the name of a shard's parameter, and of the head's attribute for it."""
        return "weight" if self.devices is None else f"shard{index}_weight"

    def identity(self) -> dict[str, Any]:
        """Returns what must be the same on all ranks."""
        sizes = self.sizes
        return {
            "num_classes": self.num_classes,
            "in_units": self.width,
            "sample_rate": self.sample_rate,
            "the number of devices": len(self.shards),
            "shard_sizes": sizes if len(sizes) <= 16 else zlib.crc32(repr(sizes).encode()),
            "dtype": np.dtype(self.weights[0].dtype).name,
        }

    @property
    def gathers_now(self) -> bool:
        """Whether a call now gathers its centres: a sample, or all for a row-sparse gradient."""
        return self.sample_rate < 1 and bool(
            mx.autograd.is_training() or mx.autograd.is_recording()
        )

    @property
    def width(self) -> int | None:
        """That of the embeddings, once it is known."""
        width = self.weights[0].shape[1]
        return int(width) if width > 0 else None

    @property
    def loss_type(self) -> str:
        """The type of the loss, and of all that the margins compute."""
        return loss_type(self.weights[0].dtype)

    def check_batch(self, data: NDArray, label: NDArray | None = None) -> None:
        """Raises BatchError unless the shapes suit these centres."""
        if data.ndim != 2 or data.shape[1] != (self.width or data.shape[1]):
            rule = f"(batch, {self.width or 'dim'})"
            raise BatchError(f"{self.owner}: data must have shape {rule}, got {data.shape}")
        if label is not None and label.shape != data.shape[:1]:
            raise BatchError(
                f"{self.owner}: label must have shape (batch,) = {data.shape[:1]}, "
                f"got {label.shape}"
            )

    def finish_deferred(self, width: int) -> None:
        """Gives the weights that wait for it their width."""
        for weight in filter(is_deferred, self.weights):
            self._check_fit(width)
            finish_deferred(weight, (weight.shape[0], width))

    def assign(self, matrix: Any) -> None:
        """Sets the first classes of the whole weight. Each shard reads only its own of them."""
        matrix, each = self._as_matrix(matrix)
        if not all(has_values(weight) or is_deferred(weight) for weight in self.weights):
            raise RuntimeError(f"{self.owner}: call initialize() before set_centres")
        self._check_fit(matrix.shape[1])
        with mx.autograd.pause():
            for shard in self.shards:
                start, stop = shard.classes.start * each, shard.classes.stop * each
                if start < len(matrix):
                    rows = matrix[start : min(stop, len(matrix))]
                    rows = rows if each == self.sub_centers else self._fanned_out(rows)
                    self._assign_rows(shard.weight, rows)
        self.finish_deferred(matrix.shape[1])

    def _fanned_out(self, rows: Any) -> Any:
        """Returns each row and near copies of it. Of equal centres only one would get samples."""
        rows = np.asarray(rows.asnumpy() if isinstance(rows, NDArray) else rows, self.loss_type)
        # The same for every class, so that it does not matter how they are split.
        steps = np.random.default_rng(0).standard_normal((self.sub_centers, rows.shape[1]))
        steps *= _SUB_CENTRE_SPREAD / np.linalg.norm(steps, axis=1, keepdims=True)
        steps[0] = 0
        lengths = np.hypot.reduce(rows, axis=1, initial=0)[:, None, None]
        return (rows[:, None] + lengths * steps.astype(rows.dtype)).reshape(-1, rows.shape[1])

    def _assign_rows(self, weight: mx.gluon.Parameter, rows: Any) -> None:
        if not isinstance(rows, NDArray):
            rows = mx.nd.array(rows, mx.cpu(), self.loss_type)
        if len(rows) < weight.shape[0]:
            self.finish_deferred(rows.shape[1])
            value = weight.list_data()[0].as_nd_ndarray().copy()
        else:  # A deferred weight then needs no random start.
            value = mx.nd.empty(rows.shape, weight.list_ctx()[0], weight.dtype)
        copy_first_rows(rows, value)
        set_values(weight, [value], exact=rows)

    def _as_matrix(self, matrix: Any) -> tuple[Any, int]:
        """Returns it with two axes, and how many rows it has for each class."""
        rule = f"{self.owner}: the centres must be"
        if isinstance(matrix, NDArray):
            matrix = matrix.as_nd_ndarray() if matrix.stype == "default" else matrix.todense()
            matrix = without_bfloat16(matrix.detach())
        elif (matrix := np.asanyarray(matrix)).dtype.kind not in "fiu":
            raise TypeError(f"{rule} an array of real numbers, got one of {matrix.dtype}")
        each, shape = None, matrix.shape
        if (
            len(shape) == 3
            and shape[1] in (1, self.sub_centers)
            and 0 < shape[0] <= self.num_classes
        ):
            each, shape = shape[1], (shape[0] * shape[1], shape[2])
        most = self.num_classes * self.sub_centers
        if len(shape) != 2 or 0 in shape or shape[0] > most or shape[1] != (self.width or shape[1]):
            wanted = f"(1 to {most}, {self.width or 'dim'})"
            raise ValueError(f"{rule} of shape {wanted}, got {matrix.shape}")
        return matrix.reshape(shape), each or self._rows_for_each_class(shape[0])

    def _rows_for_each_class(self, rows: int) -> int:
        classes, each = self.num_classes, self.sub_centers
        if each == 1 or rows == classes or (rows < classes and rows % each):
            return 1
        if rows % each:
            raise ValueError(
                f"{self.owner}: the centres must be one row for each class, or whole classes of "
                f"sub_centers = {each} rows, got {rows} for {classes} classes"
            )
        if rows < classes:
            raise ValueError(
                f"{self.owner}: the centres must tell their classes, but {rows} rows may be those "
                f"of {rows} or of {rows // each}. Reshape them to ({rows}, 1, dim) or to "
                f"({rows // each}, {each}, dim)"
            )
        return each

    def _sizes(self, shard_sizes: Any, count: int) -> list[int]:
        if shard_sizes is None:
            each, larger = divmod(self.num_classes, count)
            return [each + (index < larger) for index in range(count)]
        sizes = list(shard_sizes) if isinstance(shard_sizes, Iterable) else []
        if (
            len(sizes) != count
            or not all(isinstance(size, numbers.Integral) and int(size) >= 1 for size in sizes)
            or sum(sizes) != self.num_classes
        ):
            raise ValueError(
                f"{self.owner}: shard_sizes must be {count} integers >= 1, one for each "
                f"{'device' if self.devices else 'rank'}, that add up to num_classes "
                f"({self.num_classes}), got {shard_sizes!r}"
            )
        return [int(size) for size in sizes]

    def _check_fit(self, width: int) -> None:
        most = _MOST_ELEMENTS // (max(int(width), 1) * self.sub_centers)
        if max(self.sizes) > most:
            raise ValueError(
                f"{self.owner}: a shard must have at most {most} classes, since an MXNet array "
                f"holds fewer than 2^31 elements, got {max(self.sizes)}; use more ranks or "
                "devices, and name a device twice if need be"
            )


def _as_contexts(owner: str, devices: Any) -> list[mx.Context]:
    contexts = list(devices) if isinstance(devices, Iterable) else []
    if not contexts or not all(isinstance(context, mx.Context) for context in contexts):
        raise TypeError(
            f"{owner}: devices must be a list of contexts, such as [mx.gpu(0), mx.gpu(1)], "
            f"got {devices!r}"
        )
    return contexts
