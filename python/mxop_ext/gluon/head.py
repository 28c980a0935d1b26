"""The one margin-softmax head: the loss's options, a margin and the class centres."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from .._mpi.exchange import Exchange
from .._mpi.link import DEFAULT_TIMEOUT
from .._mxnet import blocks
from .._mxnet.operators import Array
from .._mxnet.parameters import adopt
from ..ops.arrays import loss_type, of_kind
from ..ops.margin import LOSS_OPTIONS
from .centres import centres_of
from .centres.layout import Layout
from .centres.whole import fused_losses
from .margins.base import Margin, as_number, frozen
from .objective import Objective


class MarginSoftmaxLoss(mx.gluon.HybridBlock):
    """The general head: :func:`mxop_ext.margin_softmax_loss` with class centres of its own.

    Every other head is this one with a certain margin, and takes its arguments.

    ``head(data, label, sample_weight=None)`` returns each sample's loss, of shape (N,), or the loss
    and the predicted class with ``return_pred``. ``sample_weight`` has shape (N,) or (N, 1), or
    one element. A hybridized head must always get as many arguments as in its first call. The loss
    is float32, or float64 for float64 embeddings and ``head.cast("float64")``. Otherwise the
    embeddings, the weight and ``sample_weight`` may each be float32 or float16.

    Running statistics are auxiliary states of an exported graph. Within a ``foreach`` loop they are
    imported as ordinary parameters, which no optimiser may get. A head that is copied to several
    contexts keeps them on each, and a split one takes them over the whole batch.

    A subclass must not use the names ``margin``, ``scale`` and ``weights`` for anything of its own.

    Args:
        num_classes: The number of classes, on all devices and ranks together.
        in_units: The width of the embeddings. 0 takes it from the first batch.
        margin: A :class:`Margin`, whose terms come on top of the options m1, m2 and m3.
        sample_rate: Below 1, a training step uses the batch's own classes, and others drawn
            uniformly up to this share of each shard. The weight's gradient is then row-sparse.
            With ``grad_req="add"`` it holds the rows of all steps since ``zero_grad``.
        devices: Contexts of this process over which the classes are split. One may be named twice.
            The arguments of a call and its results are then lists, with an array for each part of
            the batch. :class:`Trainer` updates such a head. The lists may have any length, and a
            single array gives a single result. With ``reduction``, the entries add up to the
            result. The losses share one backward pass, which runs at the last one's ``backward``.
            The parameters stay on their devices, whatever ``ctx`` they are initialized or loaded
            with, and running statistics on the first.
        comm: An mpi4py communicator over whose ranks the classes are split. Every rank must make
            the head, call it with its own rows and run the backward pass, in the same order.
            So they must for ``topk`` and ``logits``.
            All name equally many ``devices``. A rank may have no rows under ``mx.np_shape()``;
            otherwise give it one with ``ignore_label``. ``initialize`` reseeds MXNet's generator
            from its next number, so that shards differ under one seed. Messages go over a duplicate
            of the communicator, and need the thread level "multiple", mpi4py's default. The first
            call sets a ``sys.excepthook`` that aborts all ranks.
        shard_sizes: The number of classes on each device of each rank. By default they differ by at
            most one. Initializers and optimisers that look at a whole parameter, such as Xavier,
            LAMB and LARS, see a shard. With "int8", each shard draws its share of
            ``gradient_samples``, which adds noise if similar people have neighbouring classes.
        timeout: How many seconds to wait for another rank.
        dtype: The type of the weight.
        weight_initializer: By default, the one that is passed to ``initialize``.
        **kwargs: ``prefix`` and ``params``, as for any block, and the options of
            :func:`mxop_ext.margin_softmax_loss` that are not arrays, such as ``scale`` and ``m2``.
            ``reduction`` is of the weighted losses, over all devices and ranks. A step that samples
            or splits the classes checks its labels, whatever ``check`` says.

    Attributes:
        weight: This process's centres, of shape (len(classes) * sub_centers, in_units). Those of
            one class are adjacent. A head with ``devices`` has only ``weights``.
        classes: The range of this process's classes.
        num_classes: The number of all classes.

    Example:
        >>> head = mxop_ext.gluon.MarginSoftmaxLoss(10, m2=0.3, m3=0.2)
        >>> head.initialize()
        >>> head(mx.nd.ones((4, 8)), mx.nd.arange(4)).shape, head.weight.shape
        ((4,), (10, 8))
    """

    def __init__(
        self,
        num_classes: int,
        *,
        in_units: int = 0,
        margin: Margin | None = None,
        sample_rate: float = 1.0,
        devices: Sequence[mx.Context] | None = None,
        comm: Any = None,
        shard_sizes: Sequence[int] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        dtype: str = "float32",
        weight_initializer: str | mx.init.Initializer | None = None,
        **kwargs: Any,
    ) -> None:
        options = {name: kwargs.pop(name) for name in LOSS_OPTIONS if name in kwargs}
        super().__init__(**kwargs)
        owner = type(self).__name__
        exchange = Exchange(owner) if comm is None else Exchange.over(comm, owner, timeout)
        with exchange.together("making a head") as agreement:
            self._layout = Layout(
                self.params,
                exchange,
                num_classes=num_classes,
                in_units=in_units,
                sub_centers=(LOSS_OPTIONS | options)["sub_centers"],
                sample_rate=sample_rate,
                devices=devices,
                shard_sizes=shard_sizes,
                dtype=dtype,
                initializer=weight_initializer,
            )
            self._objective = Objective.of(owner, options, margin, blocks.attributes_of(self))
            self._register_parameters()
            agreement.same = self._layout.identity() | self._objective.identity()
        self._centres = centres_of(self._layout)
        self.num_classes, self.classes = self._layout.num_classes, self._layout.classes

    def _register_parameters(self) -> None:
        layout = self._layout
        for index, weight in enumerate(layout.weights):
            setattr(self, layout.weight_name(index), weight)
        for name, start in self._objective.margin.state().items():
            if np.ndim(start):  # An initializer's values would be written into every symbol file.
                array = mx.np.array if mx.is_np_array() else mx.nd.array
                # On the CPU, where MXNet initialises: a copy from a GPU cannot change the type.
                values = array(start, dtype="float64", ctx=mx.cpu())
                parameter = self.params.get_constant(name, values)
            else:
                fixed = {"differentiable": False, "lr_mult": 0.0, "init": mx.init.Constant(start)}
                parameter = self.params.get(name, shape=(1,), dtype=layout.loss_type, **fixed)
            parameter.cast(layout.loss_type)
            setattr(self, name, parameter)

    def __setattr__(self, name: str, value: Any) -> None:
        # With devices, all that is no shard lies on the first one: a subclass's parameters too.
        if isinstance(value, mx.gluon.Parameter):
            adopt(value, self._layout.shards[0].device)
        super().__setattr__(name, value)

    @property
    def weights(self) -> list[mx.gluon.Parameter]:
        """The centres on each device, in the order of the classes."""
        return list(self._layout.weights)

    @property
    def scale(self) -> float:
        """Multiplies the cosines. It can be assigned, as :attr:`margin` can."""
        return self._objective.options["scale"]

    @scale.setter
    def scale(self, scale: float) -> None:
        if (scale := as_number(self._layout.owner, "scale", scale)) != self.scale:
            self._change(options={**self._objective.options, "scale": scale})

    @property
    def margin(self) -> Any:
        """The size of the margin. An assignment takes effect at the next call, of a parent too.

        For this class it is the one of m1, m2 and m3 that is in use or was passed, by default m2,
        and for a mix the array of all three. A symbol keeps the values that it was made with.

        Example:
            >>> head = mxop_ext.gluon.ArcFace(2, margin=0.0)
            >>> head.initialize()
            >>> head.set_centres(mx.nd.eye(2))
            >>> data, label = mx.nd.array([[0.6, 0.8]]), mx.nd.array([0])
            >>> for head.margin in (0.0, 0.5):
            ...     print(f"{head(data, label).asscalar():.4f}")
            12.8000
            42.0474
        """
        return frozen(self._objective.margin.size)

    @margin.setter
    def margin(self, size: Any) -> None:
        margin = self._objective.margin.resized(size)
        if not np.array_equal(margin.size, self._objective.margin.size):
            self._change(margin=margin)

    def _change(self, **parts: Any) -> None:
        self._objective = dataclasses.replace(self._objective, **parts)
        blocks.drop_graphs(self)

    def forward(self, data: Any, label: Any, sample_weight: Any = None) -> Any:
        """Returns the losses, and the predicted classes with ``return_pred``."""
        blocks.note_use(self)
        if label is None and isinstance(data, mx.sym.Symbol):  # As MXNet makes one for an operator.
            label = of_kind(mx.sym.var(f"{self.prefix}fwd_label"), data)
        return self._centres.losses(self._objective, data, label, sample_weight, super().forward)

    def hybrid_forward(
        self, F: Any, data: Array, label: Array, sample_weight: Array | None = None, **values: Array
    ) -> Array | tuple[Array, Array]:
        """Returns the same from one graph, for a call that uses all centres in one weight."""
        arrays = {**values, "data": data, "label": label}
        return fused_losses(self._layout, self._objective, F, arrays, sample_weight)

    def cast(self, dtype: Any) -> None:
        """Casts the weight. Margins and statistics take the loss's type, never float16.

        Example:
            >>> head = mxop_ext.gluon.AdaFace(10)
            >>> head.cast("float16")
            >>> head.weight.dtype, head.running_mean.dtype
            ('float16', 'float32')
        """
        blocks.drop_graphs(self)
        for child in blocks.children_of(self):
            child.cast(dtype)
        for parameter in self.params.values():
            parameter.cast(dtype if parameter in self.weights else loss_type(dtype))

    def set_centres(self, array: Any) -> None:
        """Sets the centres from the whole matrix, such as InsightFace's ``fc7_weight``.

        Each shard keeps its own rows, so every rank passes the same matrix. With fewer classes than
        the head has, the first are set and the others stay as they are.

        With ``sub_centers``, it may have one row for each class. That becomes the class's first
        centre, and the others start a hundredth of its length away from it.

        Args:
            array: An MXNet or NumPy array of shape (classes * sub_centers, in_units) or (classes,
                in_units). Fewer rows than ``num_classes`` may fit both, and must then have the
                shape (classes, sub_centers, in_units) or (classes, 1, in_units). It is cast to the
                weight's type. A NumPy memory map will do.

        Example:
            >>> head = mxop_ext.gluon.ArcFace(3)
            >>> head.initialize(mx.init.Zero())
            >>> head.set_centres(mx.nd.eye(2))
            >>> head.weight.data().asnumpy().tolist()
            [[1.0, 0.0], [0.0, 1.0], [0.0, 0.0]]
        """
        self._layout.assign(array)

    def logits(self, data: Any) -> Any:
        """Returns ``scale * cos(theta)`` without any margin, of shape (N, num_classes).

        They are made of MXNet's own operators, so a graph that ends in them needs no plugin. They
        have the loss's type. With sub-centres, a class's logit is the largest of theirs.

        Example:
            >>> head = mxop_ext.gluon.ArcFace(10)
            >>> head.initialize()
            >>> head.logits(mx.nd.ones((4, 8))).shape
            (4, 10)
        """
        blocks.note_use(self)
        return self._centres.logits(self._objective, data)

    def topk(self, data: Any, k: int = 1) -> tuple[Any, Any]:
        """Returns each row's `k` highest cosines, in descending order, and their classes.

        It searches all classes, whatever the ``sample_rate``, and never holds N x C values. Both
        results have shape (N, k) and no gradient, and the classes are int32. Of equal classes the
        lowest comes first. A row with a NaN among its cosines gets NaN and -1 throughout.

        Example:
            >>> head = mxop_ext.gluon.ArcFace(3)
            >>> head.initialize()
            >>> head.set_centres([[1, 0], [0, 1], [-1, 0]])
            >>> cosines, classes = head.topk(mx.nd.array([[3, 4]]), 2)
            >>> print(cosines.asnumpy(), classes.asnumpy())
            [[0.8 0.6]] [[1 0]]
        """
        with mx.autograd.pause():
            return self._centres.topk(self._objective, data, k)

    def __repr__(self) -> str:
        layout, shown = self._layout, self._objective.shown()
        if layout.sample_rate < 1:
            shown["sample_rate"] = layout.sample_rate
        if layout.devices:
            shown["devices"] = layout.devices
        classes = f"{self.classes} of " if layout.exchange.link else ""
        text = ", ".join(f"{key}={value!r}" for key, value in shown.items())
        return f"{layout.owner}({layout.width} -> {classes}{self.num_classes}, {text})"
