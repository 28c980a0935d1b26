"""The one margin-softmax head: the loss's options, a margin and the class centres."""

from __future__ import annotations

import functools
import numbers
import zlib
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from .._batch_error import BatchError
from .._checks import require_size
from .._mpi.exchange import Exchange
from .._mpi.link import DEFAULT_TIMEOUT
from .._mxnet.labels import read_labels
from .._mxnet.operators import Array, invoke, kind_of
from .._mxnet.parameter_files import ClassRange, ShardParameters
from .._mxnet.parameters import adopt
from ..ops.arrays import loss_type, of_kind, scaled_cosines, total
from ..ops.margin import Fallback, MarginGradient, Precision, Reduction, margin_softmax_loss
from ._loss_scale import take_over_overflow_test
from ._parents import cached_parent
from ._sample_weight import apply_sample_weight, check_sample_weight
from .centres import split as _over_shards
from .centres.layout import Centres
from .centres.passes import JointBackward
from .centres.whole_batch import WholeBatch
from .margins.base import (
    NEUTRAL,
    Batch,
    FixedMargin,
    Margin,
    as_number,
    choose_margin,
    frozen,
    terms_of,
)

# A head's repr shows these options only if they differ.
_USUAL = {
    "label_smoothing": 0.0,
    "sub_centers": 1,
    "precision": "float32",
    "interclass_threshold": None,
    "margin_gradient": "exact",
    "reduction": "none",
    "gradient_samples": None,
    "check": True,
}


class MarginSoftmaxLoss(mx.gluon.HybridBlock):
    """The general head: :func:`mxop_ext.margin_softmax_loss` with class centres of its own.

    Every other head is this one with a certain margin, and takes its arguments.

    ``head(data, label, sample_weight=None)`` returns each sample's loss, of shape (N,), or the loss
    and the predicted class with ``return_pred``. ``sample_weight`` has shape (N,) or (N, 1), or
    one element. The loss is float32, or float64 for float64 embeddings.

    Args:
        num_classes: The number of classes, on all devices and ranks together.
        in_units: The width of the embeddings. 0 takes it from the first batch.
        scale: Multiplies the cosines.
        m1: Multiplies the target's angle. By default 1.
        m2: Added to the target's angle, in radians. By default 0.
        m3: Subtracted from the target's cosine. By default 0.
        margin: A :class:`Margin`, whose terms come on top of those three.
        fallback: How the target's logit goes on where the margin would carry its angle past pi.
        margin_gradient: "straight" takes the margin for a constant shift of the cosine.
        interclass_threshold: Another class's cosine above this counts as 0, and gets no gradient.
            None and 0 filter nothing.
        label_smoothing: The share of the target that is spread over all classes in use.
        sub_centers: How many centres a class has. Its cosine is the largest of theirs.
        precision: What the operands of the matrix products are rounded to. "float16" is the
            fastest on a GPU, and "bfloat16" on a CPU that has the type.
        ignore_label: Rows with this label have zero loss and gradient.
        reduction: "sum" adds up the weighted losses, and "mean" divides that by the number of rows
            that are not ignored. Both are over all devices and ranks.
        return_pred: Also returns the best class in use, without the margin.
        gradient_samples: Makes the gradient in training mode an unbiased estimate, for which a
            row's softmax draws up to about so many classes from all shards. The loss stays exact.
        check: Whether a call reads the labels first, and raises an error for a bad one. Otherwise
            that gives NaN. A step that samples or splits the classes checks them in any case.
        sample_rate: Below 1, a training step uses the batch's own classes, and others drawn
            uniformly up to this share of each shard. The weight's gradient is then row-sparse.
        devices: Contexts of this process over which the classes are split. One may be named twice.
            The arguments of a call and its results are then lists, with an array for each part of
            the batch. :class:`Trainer` updates such a head.
        comm: An mpi4py communicator over whose ranks the classes are split. Every rank must make
            the head, call it with its own rows and run the backward pass, in the same order.
        shard_sizes: The number of classes on each device of each rank. By default they differ by at
            most one.
        timeout: How many seconds to wait for another rank.
        dtype: The type of the weight.
        weight_initializer: By default, the one that is passed to ``initialize``.
        **kwargs: ``prefix`` and ``params``, as for any block.

    Attributes:
        weight: This process's centres, of shape (len(classes) * sub_centers, in_units). Those of
            one class are adjacent. A head with ``devices`` has only ``weights``.
        weights: The centres on each device, in the order of the classes.
        classes: The range of this process's classes.
        num_classes: The number of all classes.

    Example:
        >>> head = mxop_ext.gluon.MarginSoftmaxLoss(10, m2=0.3, m3=0.2)
        >>> head.initialize()
        >>> head(mx.nd.ones((4, 8)), mx.nd.arange(4)).shape, head.weight.shape
        ((4,), (10, 8))
    """

    _least_in_units = 0
    #: False for the heads that behave as a plain Block, whatever their arguments.
    _runs_as_graph = True

    def __init__(
        self,
        num_classes: int,
        *,
        in_units: int = 0,
        scale: float = 64.0,
        m1: float | None = None,
        m2: float | None = None,
        m3: float | None = None,
        margin: Margin | None = None,
        fallback: Fallback = "monotone",
        margin_gradient: MarginGradient = "exact",
        interclass_threshold: float | None = None,
        label_smoothing: float = 0.0,
        sub_centers: int = 1,
        precision: Precision = "float32",
        ignore_label: int = -1,
        reduction: Reduction = "none",
        return_pred: bool = False,
        gradient_samples: int | None = None,
        check: bool = True,
        sample_rate: float = 1.0,
        devices: Sequence[mx.Context] | None = None,
        comm: Any = None,
        shard_sizes: Sequence[int] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        dtype: str = "float32",
        weight_initializer: str | mx.init.Initializer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = type(self).__name__
        exchange = Exchange(owner) if comm is None else Exchange.over(comm, owner, timeout)
        with exchange.together("making a head") as agreement:
            require_size(owner, "in_units", in_units, least=self._least_in_units)
            self._centres = Centres(
                self.params,
                exchange,
                num_classes=num_classes,
                in_units=in_units,
                sub_centers=sub_centers,
                sample_rate=sample_rate,
                devices=devices,
                shard_sizes=shard_sizes,
                dtype=dtype,
                initializer=weight_initializer,
            )
            self._margin, fixed = choose_margin(owner, margin, {"m1": m1, "m2": m2, "m3": m3})
            self._options: dict[str, Any] = {
                "scale": scale,
                **fixed,
                "fallback": fallback,
                "margin_gradient": margin_gradient,
                "interclass_threshold": interclass_threshold,
                "label_smoothing": label_smoothing,
                "sub_centers": sub_centers,
                "precision": precision,
                "ignore_label": ignore_label,
                "reduction": reduction,
                "return_pred": return_pred,
                "gradient_samples": gradient_samples,
                "check": check,
            }
            _check_options(self._options)
            self._register_parameters()
            agreement.same = self._identity()
        # Tells this head's calls from those of another on the same ranks.
        self._tag = exchange.aside().tag
        self._last_backward = JointBackward(owner, 0)
        #: The settings that have gone into a graph other than the head's own.
        self._traced: set[str] = set()

    def _register_parameters(self) -> None:
        centres = self._centres
        self.num_classes = centres.num_classes
        self.classes = centres.classes
        self.weights = centres.weights
        for index, weight in enumerate(self.weights):
            setattr(self, centres.weight_name(index), weight)
        for name, start in self._margin.state().items():
            if np.ndim(start):  # An initializer's values would be written into every symbol file.
                array = mx.np.array if mx.is_np_array() else mx.nd.array
                # On the CPU, where MXNet initialises: a copy from a GPU cannot change the type.
                values = array(start, dtype="float64", ctx=mx.cpu())
                parameter = self.params.get_constant(name, values)
            else:
                settings = {
                    "differentiable": False,
                    "lr_mult": 0.0,
                    "init": mx.init.Constant(start),
                }
                parameter = self.params.get(name, shape=(1,), dtype=centres.loss_type, **settings)
            parameter.cast(centres.loss_type)
            setattr(self, name, parameter)

    def __setattr__(self, name: str, value: Any) -> None:
        # With devices, all that is no shard lies on the first one: a subclass's parameters too.
        if isinstance(value, mx.gluon.Parameter):
            adopt(value, self._centres.shards[0].device)
        super().__setattr__(name, value)

    def register_child(self, block: mx.gluon.Block, name: str | None = None) -> None:
        """Takes any block, if the head never runs as one graph."""
        base = mx.gluon.HybridBlock if self._runs_as_graph else mx.gluon.Block
        base.register_child(self, block, name)

    def collect_params(self, select: str | None = None) -> mx.gluon.ParameterDict:
        """Returns the parameters, as for any block."""
        params, classes = super().collect_params(select), self._class_range()
        return params if classes is None else ShardParameters(params, classes)

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Any]:
        params, classes = super()._collect_params_with_prefix(prefix), self._class_range()
        return params if classes is None else {**params, **classes.for_block(prefix)}

    def _class_range(self) -> ClassRange | None:
        centres = self._centres
        if centres.exchange.size == 1:
            return None
        return ClassRange(centres.owner, centres.classes, centres.num_classes)

    def _identity(self) -> dict[str, Any]:
        centres = self._centres
        sizes = centres.sizes
        return {
            "num_classes": centres.num_classes,
            "in_units": centres.width,
            "sample_rate": centres.sample_rate,
            "the number of devices": len(centres.shards),
            "shard_sizes": sizes if len(sizes) <= 16 else zlib.crc32(repr(sizes).encode()),
            "dtype": np.dtype(centres.weights[0].dtype).name,
            "the kind of margin": type(self._margin).__name__,
            **{name: str(value) for name, value in self._options.items()},
            **self._margin._describe(),
            "the margin's first state": [
                zlib.crc32(np.array(start, float).tobytes())
                for start in self._margin.state().values()
            ],
        }

    @property
    def scale(self) -> float:
        """Multiplies the cosines. It can be assigned, as :attr:`margin` can."""
        return self._reg_params.get("scale", self._options["scale"])

    @scale.setter
    def scale(self, scale: float) -> None:
        if self._is_subclasses_own(scale):
            return
        options = {**self._options, "scale": as_number(self._centres.owner, "scale", scale)}
        _check_options(options)
        if options != self._options:
            self._forget_graphs("scale")
            self._options = options

    @property
    def margin(self) -> Any:
        """The size of the margin. An assignment takes effect at the next call.

        It raises RuntimeError while the head is part of a parent's cached graph.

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
        if "margin" in self._reg_params:
            return self._reg_params["margin"]
        return frozen(self._margin.size)

    @margin.setter
    def margin(self, size: Any) -> None:
        if self._is_subclasses_own(size):
            return
        margin = self._margin.resized(size)
        margin.check(self._centres.owner)
        if not np.array_equal(margin.size, self._margin.size):
            self._forget_graphs("margin")
            self._margin = margin

    def _is_subclasses_own(self, value: Any) -> bool:
        """Whether it is a parameter of that name, or an argument noted before the head is made."""
        return isinstance(value, mx.gluon.Parameter) or "_traced" not in vars(self)

    def _forget_graphs(self, setting: str) -> None:
        weight = self._centres.weights[0]
        if setting in self._traced and (parent := cached_parent(weight, MarginSoftmaxLoss)):
            raise RuntimeError(
                f"{self._centres.owner}: {setting} cannot change, since the cached graph of "
                f"{parent} holds it. Call hybridize() on that block first, which drops the graph"
            )
        self._traced.discard(setting)
        self._clear_cached_op()

    def forward(self, data: Any, label: Any, sample_weight: Any = None) -> Any:
        """Runs one graph if all centres are in one weight and in use, and else shard by shard."""
        centres = self._centres
        take_over_overflow_test(centres.shards[0].weight._trainer)
        if isinstance(data, mx.sym.Symbol):
            self._trace(
                "scale", "margin", possible=centres.sample_rate == 1 and not centres.is_split
            )
            if label is None:  # As MXNet makes one for an operator.
                label = of_kind(mx.sym.var(f"{self.prefix}fwd_label"), data)
        elif not self._runs_as_graph or not centres.suit_one_graph_now:
            return self._forward_over_shards(data, label, sample_weight)
        if kind_of(data) is None or kind_of(label) is not kind_of(data):
            got = " and ".join(f"{type(a).__module__}.{type(a).__name__}" for a in (data, label))
            raise BatchError(
                f"{centres.owner}: data and label must be MXNet arrays of one kind, got {got}"
            )
        if isinstance(data, mx.nd.NDArray):
            # A margin's operators would see a bad shape before the loss can name it.
            if not isinstance(self._margin, FixedMargin):
                centres.check_batch(data, label)
            if sample_weight is not None and data.ndim == 2:  # A graph would only broadcast it.
                check_sample_weight(centres.owner, sample_weight, len(data), data.dtype)
        return super().forward(data, label, sample_weight)

    def _trace(self, *settings: str, possible: bool) -> None:
        """Notes that the settings go into someone else's graph."""
        if not possible:
            raise TypeError(
                f"{self._centres.owner}: with sample_rate, devices or comm, a head takes arrays "
                "and no symbols. Hybridize the backbone, and not a block around both"
            )
        self._traced.update(settings)

    def hybrid_forward(
        self,
        F: Any,
        data: Array,
        label: Array,
        sample_weight: Array | None = None,
        *,
        weight: Array,
        **parameters: Array,
    ) -> Array | tuple[Array, Array]:
        """Returns the loss over all classes, and the predicted class with ``return_pred``."""
        inputs = {"data": data, "weight": weight, "label": label}
        inputs = {name: array.as_nd_ndarray() for name, array in inputs.items()}
        checked = F is mx.nd and self._options["check"]
        if checked:  # Before a margin moves its statistics. A graph does so as it is called.
            read_labels(self._centres.owner, label, self.num_classes, self._options["ignore_label"])
        layout = {name: self._options[name] for name in ("sub_centers", "ignore_label")}
        angles = functools.partial(invoke, "_mxop_target_angle", inputs, None, **layout)
        batch = self._batch(F, inputs["data"], inputs["label"], parameters, angles)
        options, penalty = self._apply_margin(batch)
        if checked:
            options["check"] = False
        result = margin_softmax_loss(
            **inputs, num_classes=self._centres.num_classes, name="fwd", **options
        )
        loss, *pred = result if isinstance(result, tuple) else [result]
        loss = self._weigh(batch, loss if penalty is None else loss + penalty, sample_weight)
        loss = of_kind(loss, data) if self._options["reduction"] == "none" else total(loss, data)
        return (loss, of_kind(pred[0], data)) if pred else loss

    def _forward_over_shards(self, data: Any, label: Any, sample_weight: Any) -> Any:
        centres, ignore_label = self._centres, self._options["ignore_label"]
        self._last_backward.require_finished()
        whole = WholeBatch(
            centres,
            f"calling head {self._tag}",
            data,
            label,
            sample_weight,
            ignore_label=ignore_label,
            check=lambda: {
                "scale": float(self._options["scale"]),
                "margin": self._margin._describe(),
            },
        )
        # A subclass's parameter may have no value yet, and then is none of the margin's.
        known = {n: p for n, p in self._reg_params.items() if not p._deferred_init}
        others = {n: p for n, p in known.items() if p not in centres.weights}
        angles = functools.partial(_over_shards.target_angles, centres, whole, ignore_label)
        with whole.lead:
            parameters = {name: parameter.data(whole.lead) for name, parameter in others.items()}
            batch = self._batch(mx.nd, whole.data, whole.label, parameters, angles)
            options, penalty = self._apply_margin(batch)
            loss, pred = _over_shards.losses(centres, whole, options)
        parts = whole.deal(loss if penalty is None else loss + whole.own(penalty))
        parts = [self._weigh(batch, *pair) for pair in zip(parts, whole.sample_weights)]
        losses = (
            whole.as_given(parts) if self._options["reduction"] == "none" else whole.sums(parts)
        )
        if isinstance(losses, list) and len(losses) > 1 and mx.autograd.is_recording():
            self._last_backward = JointBackward(centres.owner, len(losses))
            losses = self._last_backward.attach(losses)
        return losses if pred is None else (losses, whole.as_given(whole.deal(pred)))

    def _batch(
        self, F: Any, data: Array, label: Array, parameters: dict[str, Array], angles: Any
    ) -> Batch[Array]:
        legacy = {name: value.as_nd_ndarray() for name, value in parameters.items()}
        dtype, ignore_label = self._centres.loss_type, self._options["ignore_label"]
        return Batch(F, data, label, dtype, legacy, ignore_label, angles)

    def _apply_margin(self, batch: Batch[Array]) -> tuple[dict[str, Any], Array | None]:
        """Returns the options for this batch's unreduced loss, and the penalty."""
        terms, own = terms_of(self._margin, batch), self._options
        options = {**own, "reduction": "none", "m1": own["m1"] * terms.m1}
        for name, term in (("m2", terms.m2), ("m3", terms.m3)):
            options[name] = term + own[name] if own[name] else term
        options.update(hard_above=terms.hard_above, hard_shift=terms.hard_shift)
        return options, None if terms.penalty is None else batch.only_counted(terms.penalty)

    def _weigh(self, batch: Batch[Array], loss: Array, sample_weight: Array | None) -> Array:
        """Returns the losses of some of the batch's rows, times their shares in the result."""
        loss = apply_sample_weight(batch.F, loss, sample_weight, batch.dtype)
        if self._options["reduction"] != "mean":
            return loss
        count = batch.F.maximum(batch.sum(batch.counted), 1)
        return batch.F.broadcast_div(
            loss, count if batch.F is mx.sym else count.as_in_context(loss.ctx)
        )

    def cast(self, dtype: Any) -> None:
        """Casts the weight. Margins and statistics take the loss's type, never float16.

        Example:
            >>> head = mxop_ext.gluon.AdaFace(10)
            >>> head.cast("float16")
            >>> head.weight.dtype, head.running_mean.dtype
            ('float16', 'float32')
        """
        self._clear_cached_op()
        for child in self._children.values():
            child.cast(dtype)
        for parameter in self.params.values():
            parameter.cast(dtype if parameter in self._centres.weights else loss_type(dtype))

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
                weight's type.

        Example:
            >>> head = mxop_ext.gluon.ArcFace(3)
            >>> head.initialize(mx.init.Zero())
            >>> head.set_centres(mx.nd.eye(2))
            >>> head.weight.data().asnumpy().tolist()
            [[1.0, 0.0], [0.0, 1.0], [0.0, 0.0]]
        """
        self._centres.assign(array)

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
        centres, scale = self._centres, self._options["scale"]
        if centres.is_split and isinstance(data, mx.sym.Symbol):
            return self._logits_of_shards(data)
        if centres.is_split:
            stage, same = f"logits of head {self._tag}", {"scale": float(scale)}
            whole = WholeBatch(centres, stage, data, check=lambda: same)
            return whole.as_given(whole.deal(_over_shards.logits(centres, whole, scale)))
        F, weight = self._whole_weight(data, "scale")
        rows, each = data.as_nd_ndarray(), centres.sub_centers
        return of_kind(scaled_cosines(F, rows, weight, self.weight, scale, each), data)

    def _logits_of_shards(self, data: mx.sym.Symbol) -> mx.sym.Symbol:
        centres, scale, rows = self._centres, self._options["scale"], data.as_nd_ndarray()
        if centres.exchange.size > 1:
            raise TypeError(
                f"{centres.owner}: a graph of the logits needs all classes in one process. Load "
                "the head's checkpoint into one without comm, and export that"
            )
        self._trace("scale", possible=True)
        parts = [
            scaled_cosines(mx.sym, rows, w.var().as_nd_ndarray(), w, scale, centres.sub_centers)
            for w in centres.weights
        ]
        return of_kind(mx.sym.concat(*parts, dim=1), data)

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
        centres = self._centres
        options = {"k": k, **{name: self._options[name] for name in ("sub_centers", "precision")}}

        def check() -> dict[str, Any]:
            if not isinstance(k, numbers.Integral) or not 1 <= k <= centres.num_classes:
                raise ValueError(
                    f"{centres.owner}: k must be an integer in [1, {centres.num_classes}], "
                    f"got {k!r}"
                )
            return {"k": int(k)}

        with mx.autograd.pause():
            if centres.is_split and not isinstance(data, mx.sym.Symbol):
                whole = WholeBatch(centres, f"topk of head {self._tag}", data, check=check)
                results = _over_shards.top_classes(centres, whole, options)
                cosines, classes = (whole.as_given(whole.deal(result)) for result in results)
                return cosines, classes
            check()
            weight = self._whole_weight(data)[1]
            inputs = {"data": data.as_nd_ndarray(), "weight": weight}
            results = invoke(
                "_mxop_top_classes", inputs, None, num_classes=self._centres.num_classes, **options
            )
        return of_kind(results[0], data), of_kind(results[1], data)

    def _whole_weight(self, data: Any, *settings: str) -> tuple[Any, Any]:
        """Returns F and the weight, for a result that depends on the settings."""
        if isinstance(data, mx.sym.Symbol):
            self._trace(*settings, possible=not self._centres.is_split)
            return mx.sym, self.weight.var().as_nd_ndarray()
        if not isinstance(data, mx.nd.NDArray):
            got = f"{type(data).__module__}.{type(data).__name__}"
            raise BatchError(f"{self._centres.owner}: data must be an MXNet array, got {got}")
        self._centres.check_batch(data)
        self._centres.finish_deferred(data.shape[1])
        return mx.nd, self._centres.shards[0].centres(data.ctx)

    def _shown(self) -> dict[str, Any]:
        options, own = self._options, self._margin._settings()
        if not isinstance(self._margin, FixedMargin):
            return {**own, **{key: options[key] for key in NEUTRAL if options[key] != NEUTRAL[key]}}
        return {**{key: options[key] for key in (*NEUTRAL, "fallback")}, **own}

    def __repr__(self) -> str:
        centres, options = self._centres, self._options
        shown = {"scale": options["scale"], **self._shown()}
        shown.update({key: options[key] for key in _USUAL if options[key] != _USUAL[key]})
        if centres.sample_rate < 1:
            shown["sample_rate"] = centres.sample_rate
        if centres.devices:
            shown["devices"] = centres.devices
        classes = f"{self.classes} of " if centres.exchange.link else ""
        text = ", ".join(f"{key}={value!r}" for key, value in shown.items())
        return f"{centres.owner}({centres.width} -> {classes}{self.num_classes}, {text})"


def _check_options(options: dict[str, Any]) -> None:
    """Has the operator check them now, rather than at the first batch."""
    margin_softmax_loss(mx.sym.var("data"), name="check", **options)
