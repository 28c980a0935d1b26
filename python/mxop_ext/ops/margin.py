"""The margin-softmax operators."""

from __future__ import annotations

from typing import Any, Literal

import mxnet as mx

from .._mxnet.operators import Array, invoke, kind_of, operator_function

Fallback = Literal["monotone", "linear", "easy", "none", "clip"]
MarginGradient = Literal["exact", "straight"]
Reduction = Literal["none", "mean", "sum"]
Precision = Literal["float32", "bfloat16", "tf32", "float16", "int8"]


def am_softmax(
    data: Array,
    weight: Array | None = None,
    label: Array | None = None,
    *,
    num_hidden: int,
    margin: float = 0.5,
    s: float = 64.0,
    verbose: int = 0,
    eps: float = 1e-10,
    name: str | None = None,
) -> Array:
    """InsightFace's ``AmSoftmax``: a fully connected layer with ArcFace's angular margin.

    Returns ``data @ weight.T``. In training mode, a target logit ``z >= 0`` becomes
    ``s * cos(theta + margin)``, where ``cos(theta) = z / s``. Nothing is normalised. From
    ``z = s`` on it becomes ``z * cos(margin)``, so rounding gives neither NaN nor an infinite
    gradient. Where a GPU multiplies in TF32, the target logit is still computed in float32.

    Args:
        data: Rows of length ``s``, of shape (N, D).
        weight: Rows of length 1, of shape (num_hidden, D). A symbol may leave it out.
        label: Class indices, of shape (N,). Read in training mode only.
        num_hidden: The number of classes.
        margin: In radians.
        s: The length of the rows of ``data``.
        verbose: Logs the norms of both gradients every so many backward passes; 0 never does. The
            process keeps one count of passes for each shape of weight.
        eps: Added under the root of the logged norms.
        name: The name of the symbol.

    Example:
        >>> data, weight, label = mx.nd.array([[38.4, 51.2]]), mx.nd.eye(2), mx.nd.array([0])
        >>> with mx.autograd.train_mode():
        ...     logits = mxop_ext.am_softmax(data, weight, label, num_hidden=2)
        >>> print(logits.asnumpy().round(2))
        [[ 9.15 51.2 ]]
    """
    return invoke(
        "AmSoftmax",
        {"data": data, "weight": weight, "label": label},
        name,
        num_hidden=num_hidden,
        margin=margin,
        s=s,
        verbose=verbose,
        eps=eps,
    )


def l_softmax(
    data: Array,
    weight: Array | None = None,
    label: Array | None = None,
    *,
    num_hidden: int,
    margin: int = 2,
    beta: float = 1.0,
    beta_min: float = 0.0,
    scale: float = 1.0,
    grad_norm: bool = False,
    verbose: int = 0,
    eps: float = 1e-10,
    name: str | None = None,
) -> Array:
    """InsightFace's ``LSoftmax``: a fully connected layer with a multiplicative angular margin.

    Returns ``data @ weight.T``. In training mode, the target logit ``z`` becomes
    ``(f + beta * z) / (1 + beta)``, where ``f = |x| |w| ((-1)^k cos(margin * theta) - 2 k)`` and
    ``k = floor(margin * theta / pi)``.

    After each backward pass, ``beta`` becomes ``max(beta * scale, beta_min)``. An executor, as of a
    ``Module``, keeps its own from when it is bound, also through a reshape and under
    ``MXNET_BACKWARD_DO_MIRROR``. A hybridized block keeps one for each device, until ``hybridize``
    or ``cast`` is called again. A call on arrays remembers nothing, so in training it refuses a
    ``scale``: pass each step's ``beta``.

    It is not saved with the parameters. The environment variable ``GLOBAL_STEP`` starts its
    schedule at that step, and ``BETA`` overrides it at each forward pass. That pass runs
    asynchronously, so wait for a step to end before you change ``BETA`` for the next.

    Args:
        data: Embeddings, of shape (N, D).
        weight: Class centres, of shape (num_hidden, D). A symbol may leave it out.
        label: Class indices, of shape (N,). Read in training mode only.
        num_hidden: The number of classes.
        margin: An integer that multiplies the target's angle. A row of zeros gets no margin.
        beta: The weight of the plain logit, at first.
        beta_min: Where ``beta`` stops shrinking.
        scale: Multiplies ``beta`` after each backward pass.
        grad_norm: Has no effect, as in the original.
        verbose: Logs beta and both gradients' norms every so many backward passes; 0 never does.
        eps: Added under the root of the logged norms.
        name: The name of the symbol.

    Example:
        >>> data, weight, label = mx.nd.array([[3, 4]]), mx.nd.eye(2), mx.nd.array([0])
        >>> with mx.autograd.train_mode():
        ...     logits = mxop_ext.l_softmax(data, weight, label, num_hidden=2)
        >>> print(logits.asnumpy().round(2))
        [[0.8 4. ]]
    """
    return invoke(
        "LSoftmax",
        {"data": data, "weight": weight, "label": label},
        name,
        num_hidden=num_hidden,
        margin=margin,
        beta=beta,
        beta_min=beta_min,
        scale=scale,
        grad_norm=grad_norm,
        verbose=verbose,
        eps=eps,
    )


def split_margins(m2: Any, m3: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns an operator's inputs and its options, for margins that are numbers or arrays."""
    inputs: dict[str, Any] = {}
    options: dict[str, Any] = {}
    for key, value in {"m2": m2, "m3": m3}.items():
        if kind_of(value) is not None or getattr(value, "ndim", 0) > 0:
            inputs[f"sample_{key}"], options[f"use_sample_{key}"] = value, True
        else:
            options[key] = value
    return inputs, options


def new_seed(like: Any) -> Any:
    """Returns the seed of one call's draws: one int32 of that array's kind, on its device."""
    # Not mx.sym.random.randint, which fails after amp.init.
    draw = operator_function("_random_randint", kind_of(like) or mx.sym.Symbol)
    place = {"ctx": like.ctx} if isinstance(like, mx.nd.NDArray) else {}
    return draw(low=0, high=2**31 - 1, shape=(1,), dtype="int32", **place)


def margin_softmax_loss(
    data: Array,
    weight: Array | None = None,
    label: Array | None = None,
    *,
    scale: float = 64.0,
    m1: float = 1.0,
    m2: float | Array = 0.0,
    m3: float | Array = 0.0,
    fallback: Fallback = "monotone",
    ignore_label: int = -1,
    num_classes: int | None = None,
    return_pred: bool = False,
    label_smoothing: float = 0.0,
    sub_centers: int = 1,
    precision: Precision = "float32",
    margin_gradient: MarginGradient = "exact",
    interclass_threshold: float | None = None,
    hard_above: Array | None = None,
    hard_shift: Array | None = None,
    reduction: Reduction = "none",
    gradient_samples: int | None = None,
    check: bool = True,
    name: str | None = None,
) -> Array | tuple[Array, Array]:
    """Returns each sample's cross-entropy under a margin softmax, of shape (N,).

    The rows of both matrices are normalised. The logits are ``scale * cos(theta)``, and the
    target's is ``scale * (cos(m1 * theta + m2) - m3)``. ArcFace is ``m2=0.5``, CosFace ``m3=0.35``
    and SphereFace ``m1=1.35``. The margin applies outside training too.

    Data and weight are both float64, or each float32, float16 or bfloat16 with a float32 loss.
    16-bit arrays save memory, not arithmetic: they are converted first, and each gradient is
    rounded once to its array's type.

    Args:
        data: Embeddings, of shape (N, D).
        weight: Class centres, of shape (C * sub_centers, D). A symbol may leave it out and give
            ``num_classes``.
        label: Class indices, of shape (N,).
        scale: Multiplies the cosines. Above 0, and at most 1e30.
        m1: Multiplies the target's angle.
        m2: Added to the target's angle, in radians up to pi either way. An array of shape (N,) and
            of the loss's type gives each row its own, and gets a gradient. A row whose own is
            beyond pi gets NaN.
        m3: Subtracted from the target's cosine. It may be such an array too.
        fallback: How the target's logit goes on where the margin would carry its angle past pi.
            "monotone" keeps falling, "linear" subtracts ``m2 * sin(m2)`` from the plain cosine,
            "easy" drops the margin past 90 degrees, "clip" holds the angle within [0.001,
            pi - 0.001], and "none" lets the cosine rise again.
        ignore_label: Rows with this label have zero loss and gradient, even if they hold NaN.
        num_classes: C, if it is to be checked or inferred.
        return_pred: Also returns the best class without the margin, in the label's type. Of equal
            classes it is the lowest. A row that meets a NaN gets NaN, or -1 in an integer type.
            The rules for other classes, below, do not change it.
        label_smoothing: The share of the target's probability that is spread over all classes.
        sub_centers: The number of adjacent rows of ``weight`` for each class, up to 256. The
            nearest counts, and of identical ones the first gets the gradient.
        precision: What the operands of the matrix products are rounded to; not for float64.
            Lengths, sums and the target's angle are not rounded. "tf32" and "float16" permit a
            GPU's tensor cores, and other devices compute in float32. "float16" takes centres of any
            length, and needs no loss scale. "bfloat16" rounds on every device.

            "int8" goes with ``gradient_samples``: in training, a CPU then estimates the sum over
            the other classes without bias, from a product in bytes and the exact drawn pairs. The
            target and ``return_pred`` stay exact. It computes in float32 without AVX2, beyond a
            width of 16,384, where k is too large to save time, where bytes would get a logit wrong
            by about 1 (at scales in the hundreds, or in wide rows with one dominant element), and
            for pairs next to ``interclass_threshold`` or ``hard_above``. On a GPU it stands for
            "float16", but for float32 outside training and with ``return_pred``.
        margin_gradient: "straight" takes the margin for a constant shift of the target's cosine.
            Arrays of margins then get a zero gradient.
        interclass_threshold: Another class's cosine above this counts as 0, and gets no gradient.
            It is InsightFace's filter for people with two labels. None and 0 filter nothing.
        hard_above: With ``hard_shift``, an array of shape (N,) and of the loss's type. Another
            class's cosine ``c`` above it counts as ``c * (hard_shift + c)``, as in CurricularFace,
            unless it is filtered.
        hard_shift: Such an array too. Neither gets a gradient.
        reduction: "sum" returns the sum of the losses, and "mean" their mean over the rows that are
            not ignored, or 0 if there are none. Either has shape (1,), or () in NumPy mode.
        gradient_samples: With a number k, the gradient in training mode is an unbiased estimate:
            another class enters a row's with probability ``min(1, k * share)``, for its share of
            those classes' probability. It leaves the loss exact, and the gradients of the target
            and of the margins. A row's root mean square error is at most ``G / sqrt(k)``, where G
            is the sum of the gradients of its other classes' cosines. Label smoothing's term stays
            exact, but with sub-centres or a rule for other classes it is sampled too, which draws
            up to k more classes.

            Each call takes one number from MXNet's generator, also in an exported graph and outside
            training. So the draws follow ``mx.random.seed``, whatever the number of threads.
        check: Whether the call reads the labels first, and raises an error for a bad one. Otherwise
            that row's loss and the gradients are NaN, and nothing is waited for.
        name: The name of the symbol.

    Note:
        A row shorter than 1e-30 (1e-290 in float64) has no direction, so its cosines and gradient
        are zero. Longer rows get no epsilon. At an angle of 0 or pi, the target adds no gradient.

        A CPU takes denormal numbers for zero. So a centre longer than 8e37 (4e307) gives NaN, and a
        class adds nothing to the data's gradient if its cosine's gradient over its centre's length
        is below 1e-38 (1e-308). Sums over the classes are merged in double, but those over the
        batch and the width are in the data's type, which shows from some 10,000 equal rows on.

        It keeps up to 192 MiB of cosines, and computes the others again, for up to a third more
        arithmetic. A CPU also needs an N x D buffer for each thread. A GPU needs up to 48 MiB for a
        chunk of classes, or twice that with a 16-bit ``precision`` if not all cosines are kept.

        The operator ``mxop_margin_softmax_loss`` takes arrays of margins as ``sample_m2`` and
        ``sample_m3``, with the flags ``use_sample_m2`` and ``use_sample_m3``. Only this package
        checks that name and flag match.

    Example:
        >>> data, weight, label = mx.nd.array([[0.6, 0.8]]), mx.nd.eye(2), mx.nd.array([0])
        >>> loss, pred = mxop_ext.margin_softmax_loss(
        ...     data, weight, label, m3=0.35, return_pred=True
        ... )
        >>> print(f"{loss.asscalar():.1f} {pred.asscalar():.0f}")
        35.2 1
    """
    given = {key: value for key, value in locals().items() if key in LOSS_OPTIONS}
    arrays, margins = split_margins(given.pop("m2"), given.pop("m3"))
    inputs, options = {"data": data, "weight": weight, "label": label, **arrays}, given | margins
    if (hard_above is None) != (hard_shift is None):
        raise TypeError("mxop_margin_softmax_loss: hard_above and hard_shift go together, got one")
    if hard_above is not None:
        inputs.update(hard_above=hard_above, hard_shift=hard_shift)
        options["use_hard_negatives"] = True
    if gradient_samples is not None:
        inputs["seed"] = new_seed(data)
    return invoke("mxop_margin_softmax_loss", inputs, name, num_classes=num_classes, **options)


def top_classes(
    data: Array,
    weight: Array | None = None,
    k: int = 1,
    *,
    num_classes: int | None = None,
    sub_centers: int = 1,
    precision: Precision = "float32",
    name: str | None = None,
) -> tuple[Array, Array]:
    """Returns each row's k highest cosines, in descending order, and their classes as int32.

    It searches a gallery exactly, without holding all cosines. Both results have shape (N, k), and
    pass no gradient on. Of equal classes the lowest comes first. A row that meets a NaN gets NaN
    and -1 throughout.

    A CPU first multiplies in bytes, and a bound on that product's error leaves few classes to
    compute in float32, with the same bits as without. That takes more than 16 rows, a width of 64
    or more, and neither float64 nor "bfloat16". It gains nothing with a k in the hundreds, or with
    centres that crowd together.

    Args:
        data: Embeddings of any length, of shape (N, D).
        weight: The gallery or the class centres, of any length, of shape (C * sub_centers, D). A
            symbol may leave it out and give ``num_classes``.
        k: How many, up to C.
        num_classes: C, if it is to be checked or inferred.
        sub_centers: The number of adjacent rows of ``weight`` for each class. The nearest counts.
        precision: As for :func:`margin_softmax_loss`. "int8" rounds nothing here.
        name: The name of the symbol.

    Example:
        >>> gallery = mx.nd.array([[1, 0], [0, 2], [-1, 0]])
        >>> cosines, classes = mxop_ext.top_classes(mx.nd.array([[3, 4]]), gallery, 2)
        >>> print(cosines.asnumpy(), classes.asnumpy())
        [[0.8 0.6]] [[1 0]]
    """
    return invoke(
        "mxop_top_classes",
        {"data": data, "weight": weight},
        name,
        k=k,
        num_classes=num_classes,
        sub_centers=sub_centers,
        precision=precision,
    )


#: The options of the loss that hold for every batch, with their defaults. A head has them too.
LOSS_OPTIONS = {
    option: default
    for option, default in (margin_softmax_loss.__kwdefaults__ or {}).items()
    if option not in ("num_classes", "hard_above", "hard_shift", "name")
}
