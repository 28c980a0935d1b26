"""The reference holds all the logits and takes the angle from chords, unlike the operator."""

from dataclasses import replace

import numpy as np

from .record import BadCall, Example, Record, ones

FALLBACKS = ["monotone", "linear", "easy", "none", "clip"]
HALF, MIXED, SINGLE = ("float16", "float16"), ("float16", "float32"), ("float32", "float32")


def _target_logit_of_angle(theta, m1, m2, m3, fallback):
    """Analytic in each branch, so that a complex step gives its derivatives to the last digit."""
    phi = m1 * theta + m2
    if fallback == "clip":
        phi = np.where(phi.real < 1e-3, 1e-3, np.where(phi.real > np.pi - 1e-3, np.pi - 1e-3, phi))
    k = np.floor(phi.real / np.pi) if fallback == "monotone" else 0
    value = (-1.0) ** k * np.cos(phi) - 2 * k - m3
    if fallback == "linear":
        return np.where(phi.real > np.pi, np.cos(theta) - m2 * np.sin(m2) - m3, value)
    if fallback == "easy":
        return np.where(theta.real > np.pi / 2, np.cos(theta), value)
    return value


def target_logit(theta, m1=1.0, m2=0.0, m3=0.0, fallback="monotone"):
    """The target's logit over scale, and its derivatives by the cosine, by m2 and by m3."""
    by_angle, by_m2, by_m3 = (
        _target_logit_of_angle(theta + step[0], m1, m2 + step[1], m3 + step[2], fallback)
        for step in 1e-30j * np.eye(3)
    )
    by_cosine = -by_angle.imag / np.maximum(np.sin(theta), 1e-200)
    return by_angle.real, 1e30 * by_cosine, 1e30 * by_m2.imag, 1e30 * by_m3.imag


def to_bfloat16(values):
    mantissa, exponent = np.frexp(np.float32(values).astype("float64"))
    return np.ldexp(np.round(mantissa * 256) / 256, exponent)


def negative_rule(cosines, interclass_threshold=None, hard_above=None, hard_shift=None):
    """What the other classes' cosines count as, and the derivatives of that."""
    values, slopes = cosines.copy(), np.ones_like(cosines)
    if hard_above is not None:
        hard = cosines > hard_above[:, None]
        values[hard] = (cosines**2 + hard_shift[:, None] * cosines)[hard]
        slopes[hard] = (2 * cosines + hard_shift[:, None])[hard]
    if interclass_threshold is not None:
        values[cosines > interclass_threshold] = slopes[cosines > interclass_threshold] = 0
    return values, slopes


class Softmax:
    def __init__(
        self,
        data,
        weight,
        label,
        scale=64.0,
        ignore_label=-1,
        label_smoothing=0.0,
        sub_centers=1,
        precision="float32",
        margin_gradient="exact",
        interclass_threshold=None,
        hard_above=None,
        hard_shift=None,
        reduction="none",
        **margin,
    ):
        self.lengths = [np.linalg.norm(m, axis=1, keepdims=True) for m in (data, weight)]
        self.u, self.v = data / self.lengths[0], weight / self.lengths[1]
        self.scale, self.counts = scale, label != ignore_label
        self.share = 1 / max(1, self.counts.sum()) if reduction == "mean" else 1
        self.target = np.arange(len(data)), np.where(self.counts, label, 0).astype(int)
        classes = len(weight) // sub_centers
        shape = (len(data), classes, sub_centers)
        exact = centres = (self.u @ self.v.T).reshape(shape)
        if precision == "bfloat16":
            centres = to_bfloat16(self.u) @ to_bfloat16(weight).T / self.lengths[1].T
            centres = centres.reshape(shape)
        self.pred = centres.max(axis=2).argmax(axis=1)
        centres[self.target] = exact[self.target]
        self.nearest = centres.argmax(axis=2)[..., None] == np.arange(sub_centers)
        v = self.v.reshape(classes, sub_centers, -1)[self.target[1]][self.nearest[self.target]]
        theta = 2 * np.arctan2(*np.linalg.norm([self.u - v, self.u + v], axis=2))
        logits = centres.max(axis=2)
        logits, self.slopes = negative_rule(logits, interclass_threshold, hard_above, hard_shift)
        logits[self.target], slope, *self.margin_slopes = target_logit(theta, **margin)
        if margin_gradient == "straight":
            slope, self.margin_slopes = 1, [0, 0]
        self.slopes[self.target] = slope
        shifted = scale * (logits - logits.max(axis=1, keepdims=True))
        # A pairwise sum: logaddexp.reduce rounds at each class, and is less exact than the kernels.
        # The best class's 1 is left to log1p, so that a tiny loss keeps its digits.
        others = np.exp(shifted)
        others[np.arange(len(data)), shifted.argmax(axis=1)] = 0
        self.log_p = shifted - np.log1p(others.sum(axis=1, keepdims=True))
        self.wanted = np.full_like(logits, label_smoothing / classes)
        self.wanted[self.target] += 1 - label_smoothing

    def logit_grads(self, loss_grad):
        grad = np.exp(self.log_p) - self.wanted
        grad[self.target] = 0
        grad[self.target] = -grad.sum(axis=1)  # Unlike p - 1, this keeps its digits.
        return grad * self.row_factors(loss_grad)

    def row_factors(self, loss_grad):
        return (self.scale * self.share * loss_grad * self.counts)[:, None]

    def pulled_back(self, logit_grads):
        """The gradients of data and weight."""
        grad = logit_grads * self.slopes
        grad = (grad[..., None] * self.nearest).reshape(len(self.u), len(self.v))
        return [
            (g - unit * np.sum(g * unit, axis=1, keepdims=True)) / length
            for g, unit, length in zip(
                (grad @ self.v, grad.T @ self.u), (self.u, self.v), self.lengths
            )
        ]


def reference(data, weight, label, *, return_pred=False, **options):
    s = Softmax(data, weight, label, **options)
    loss = np.where(s.counts, -np.sum(s.wanted * s.log_p, axis=1), 0)
    if options.get("reduction", "none") != "none":
        loss = np.asarray(s.share * loss.sum())
    return [loss, s.pred.astype(label.dtype)] if return_pred else [loss]


def reference_gradients(output_grads, data, weight, label, *, return_pred=False, **options):
    s = Softmax(data, weight, label, **options)
    return s.pulled_back(s.logit_grads(output_grads[0]))


def _pull_of_other_classes(output_grads, data, weight, label, *, return_pred=False, **options):
    """Their term of the data's gradient, before its part along the row is taken out.

    Many classes around a row leave little else. Where theta + m2 is near pi, the target adds
    nothing either, and the gradient may be a hundredth of this sum, but has its rounding error.
    """
    s = Softmax(data, weight, label, **options)
    grad = s.logit_grads(output_grads[0]) * s.slopes
    grad[s.target] = 0
    return (grad[..., None] * s.nearest).reshape(len(data), len(weight)) @ s.v / s.lengths[0]


def _reference_with_margins(data, weight, m2, m3, label, **options):
    return reference(data, weight, label, m2=m2, m3=m3, **options)


def _gradients_with_margins(
    output_grads, data, weight, m2, m3, label, return_pred=False, **options
):
    s = Softmax(data, weight, label, m2=m2, m3=m3, **options)
    return [
        *reference_gradients(output_grads, data, weight, label, m2=m2, m3=m3, **options),
        *(s.logit_grads(output_grads[0])[s.target] * slope for slope in s.margin_slopes),
    ]


def example(name, batch, dim, classes, large=False, **options):
    centres = options.get("sub_centers", 1)

    def make_inputs(rng):
        data = rng.standard_normal((batch, dim))
        weight = rng.standard_normal((classes * centres, dim))
        weight *= rng.uniform(0.5, 2, (len(weight), 1))
        label = rng.integers(classes, size=batch, dtype="int32")
        # Some rows point nearly away from their class, where the fallbacks differ.
        data[1::3] = 0.2 * data[1::3] - weight[label[1::3] * centres]
        data[2::3] += weight[label[2::3] * centres]
        if "ignore_label" in options:
            label[::4] = options["ignore_label"]
        return [data, weight, label]

    true_gradient = "margin_gradient" not in options
    return Example(name, make_inputs, options, large, true_gradient=true_gradient)


def narrow(types, *shape, **options):
    name = "-".join(map(str, [*types, *shape, *options]))
    case = replace(example(name, *shape, m2=0.5, **options), types=types)
    if options.get("precision") != "bfloat16":
        return case

    def make_inputs(rng):
        # Few distinct magnitudes, so that no direction lies within rounding of a tie.
        data, *others = case.make_inputs(rng)
        return [np.sign(data) * 2.0 ** rng.integers(-1, 2, data.shape), *others]

    # The gradients' products round two operands, by up to 2^-9 each.
    return replace(case, make_inputs=make_inputs, gradient_epsilons=2**-7 / np.finfo("float32").eps)


def permitted(precision, batch, dim, classes, types=SINGLE, spread=20, **options):
    """For a precision that a device may or may not use. `dim` is a power of 4.

    The directions and the weights fit 11 bits, so the cosines are the same either way. The centres'
    lengths lie `spread` binades to either side of 1, and a third of the rows are so near their
    class that their whole gradient is tiny.
    """
    case = narrow(types, batch, dim, classes, precision=precision, **options)

    def make_inputs(rng):
        data, weight, label = case.make_inputs(rng)
        data[2::3] = weight[label[2::3] * options.get("sub_centers", 1)]
        lengths = 2.0 ** rng.integers(-spread, spread + 1, (len(weight), 1))
        return [np.sign(data), np.round(weight * 128) / 128 * lengths, label]

    # The gradients of the cosines are rounded, or cut off, to 11 bits.
    return replace(
        case,
        name=f"{case.name}-{precision}",
        make_inputs=make_inputs,
        gradient_epsilons=2**-9 / np.finfo("float32").eps,
    )


def with_margins(case):
    def make_inputs(rng):
        data, weight, label = case.make_inputs(rng)
        # The most negative angle's margin lands on a row near its class, and is clipped there.
        m2 = np.where(np.arange(len(data)) == 2, -1.5, rng.uniform(0, 0.8, len(data)))
        return [data, weight, m2, rng.uniform(-0.2, 0.4, len(data)), label]

    return replace(case, make_inputs=make_inputs)


ALL_OPTIONS = {"label_smoothing": 0.1, "sub_centers": 3, "ignore_label": -1, "return_pred": True}
ALL_RULES = {"interclass_threshold": 0.5, "margin_gradient": "straight", "reduction": "mean"}
GOOD = [ones(2, 3), ones(4, 3), ones(2)]
LABEL_RULE = "label must be an integer in [0, 4) or ignore_label (-1), got "

RECORD = Record(
    operator="mxop_margin_softmax_loss",
    function_name="margin_softmax_loss",
    reference=reference,
    reference_gradients=reference_gradients,
    cancelling_terms=_pull_of_other_classes,
    differentiable=2,
    epsilons=4 * 64,  # A few roundings of a cosine, times the scale.
    examples=[
        example("arcface", 7, 5, 4, m2=0.5, return_pred=True),
        example("plain", 5, 3, 6, scale=1.0),
        example("cosface", 5, 4, 3, m3=0.35, scale=30.0),
        example("sphereface", 8, 4, 5, m1=4.0, scale=8.0),
        *(
            example(fallback, 8, 6, 3, m1=1.1, m2=0.5, m3=0.1, scale=8.0, fallback=fallback)
            for fallback in FALLBACKS
        ),
        example("ignored", 9, 4, 5, m2=0.5, ignore_label=-1, return_pred=True),
        example("ignored-class", 9, 4, 5, m2=0.5, ignore_label=2),
        example("one-class", 3, 4, 1, m2=0.5),
        example("smoothed", 6, 4, 5, m2=0.5, scale=8.0, label_smoothing=0.2),
        example("sub-centres", 7, 4, 3, m2=0.5, scale=8.0, sub_centers=3, return_pred=True),
        example("filtered", 7, 4, 9, m2=0.5, scale=8.0, interclass_threshold=0.3, return_pred=True),
        example("straight", 8, 4, 3, m1=1.1, m2=0.5, m3=0.1, scale=8.0, margin_gradient="straight"),
        example("mean", 9, 4, 5, m2=0.5, reduction="mean", ignore_label=-1, return_pred=True),
        example("mean-of-none", 1, 4, 5, reduction="mean", ignore_label=-1),
        example("sum", 5, 4, 3, m3=0.35, reduction="sum"),
        example("all-options", 37, 85, 403, True, m2=0.5, **ALL_OPTIONS),
        example("all-rules", 300, 19, 203, True, m2=0.5, **ALL_OPTIONS, **ALL_RULES),
        example("many-classes", 37, 67, 1001, True, m2=0.5, ignore_label=-1, return_pred=True),
        example("large-batch", 300, 515, 200, True, m2=0.5),
    ],
    empty_examples=[
        example("no-rows", 0, 3, 4, return_pred=True),
        example("mean-of-no-rows", 0, 3, 4, reduction="mean"),
    ],
    huge_examples=[example("two-chunks", 1030, 4, 12300, m2=0.5, scale=8.0)],
    narrow_examples=[
        narrow(HALF, 7, 5, 4),
        narrow(MIXED, 9, 33, 101),
        narrow(MIXED[::-1], 5, 16, 7),
        narrow(HALF, 37, 19, 403, **ALL_OPTIONS),
        narrow(HALF, 9, 8, 31, interclass_threshold=0.3, reduction="sum"),
        narrow(SINGLE, 7, 5, 3, precision="bfloat16"),
        narrow(SINGLE, 81, 131, 301, precision="bfloat16", scale=16.0),
        narrow(HALF, 32, 64, 203, precision="bfloat16", **ALL_OPTIONS),
        permitted("tf32", 37, 64, 203),
        permitted("float16", 37, 64, 203),
        permitted("float16", 3, 256, 101),
        permitted("float16", 21, 16, 53, HALF, spread=2, **ALL_OPTIONS, **ALL_RULES),
    ],
    types="float16, bfloat16, float32 or float64",
    bad_calls=[
        BadCall(
            [ones(2, 5), *GOOD[1:]],
            {},
            "weight must have shape (num_classes, dim) = (?, 5), got (4, 3)",
        ),
        BadCall(
            GOOD,
            {"num_classes": 5},
            "weight must have shape (num_classes, dim) = (5, 3), got (4, 3)",
        ),
        BadCall([*GOOD[:2], ones(3)], {}, "label must have shape (batch,) = (2,), got (3,)"),
        BadCall([*GOOD[:2], np.float32([0, 4])], {}, LABEL_RULE + "4 at row 1"),
        BadCall([*GOOD[:2], np.int32([0, -2])], {}, LABEL_RULE + "-2 at row 1"),
        BadCall([*GOOD[:2], np.float32([0.5, 0])], {}, LABEL_RULE + "0.5 at row 0"),
        BadCall([*GOOD[:2], np.float32([np.nan, 0])], {}, LABEL_RULE + "nan at row 0"),
        BadCall([*GOOD[:2], np.int64([2**32 + 1, 0])], {}, LABEL_RULE + "4294967297 at row 0"),
        BadCall(
            [*GOOD[:2], ones(2, dtype="uint8")],
            {},
            "label must have type int32, int64, float16, float32 or float64, got uint8",
        ),
        BadCall(
            [ones(2, 3), ones(2050, 3), ones(2, dtype="float16")],
            {},
            "label must have a type that holds all 2050 classes exactly (such as int32), "
            "got float16",
        ),
        BadCall(
            [GOOD[0], ones(4, 3, dtype="float64"), GOOD[2]],
            {},
            "weight must have the type of data, float32, got float64",
        ),
        BadCall(
            [array.astype("float64") for array in GOOD],
            {"precision": "bfloat16"},
            "precision must be 'float32', which rounds nothing, for float64 data, got 'bfloat16'",
        ),
        BadCall(
            [array.astype("float64") for array in GOOD],
            {"precision": "tf32"},
            "precision must be 'float32', which rounds nothing, for float64 data, got 'tf32'",
        ),
        BadCall(
            GOOD,
            {"precision": "half"},
            "precision must be one of 'float32', 'bfloat16', 'tf32', 'float16', 'int8', got 'half'",
        ),
        BadCall(
            GOOD, {"sub_centers": 3}, "weight must have a multiple of sub_centers = 3 rows, got 4"
        ),
        BadCall(
            GOOD,
            {"sub_centers": 2, "num_classes": 4},
            "weight must have shape (num_classes * sub_centers, dim) = (8, 3), got (4, 3)",
        ),
        BadCall([*GOOD[:2], 2 * ones(2)], {"sub_centers": 2}, "label must be an integer in [0, 2)"),
        BadCall(GOOD, {"sub_centers": 0}, "sub_centers must be an integer in [1, 256], got 0"),
        BadCall(
            GOOD, {"label_smoothing": 2}, "label_smoothing must be a finite number in [0, 1], got 2"
        ),
        BadCall(GOOD, {"scale": -1}, "scale must be a finite number in (0, 1e+30], got -1"),
        BadCall(GOOD, {"scale": 1e39}, "scale must be a finite number in (0, 1e+30], got 1e+39"),
        BadCall(
            GOOD,
            {"interclass_threshold": 2},
            "interclass_threshold must be None or a finite number in [-1, 1], got 2",
        ),
        BadCall(GOOD, {"reduction": "avg"}, "reduction must be one of 'none', 'mean', 'sum', got"),
        BadCall(GOOD, {"margin_gradient": 1}, "margin_gradient must be one of 'exact', 'straight'"),
        BadCall(GOOD, {"m1": 0}, "m1 must be a finite number > 0, got 0"),
        BadCall(GOOD, {"m2": float("nan")}, "m2 must be a finite number, got nan"),
        BadCall(GOOD, {"m3": float("inf")}, "m3 must be a finite number, got inf"),
        BadCall(GOOD, {"return_pred": "maybe"}, "return_pred must be True or False, got maybe"),
        BadCall(GOOD, {"num_classes": 0}, "num_classes must be None or an integer >= 1, got 0"),
        BadCall(
            GOOD,
            {"fallback": "hard"},
            "fallback must be one of 'monotone', 'linear', 'easy', 'none', 'clip', got 'hard'",
        ),
    ],
)

WITH_SAMPLE_MARGINS = replace(
    RECORD,
    cancelling_terms=None,
    reference=_reference_with_margins,
    reference_gradients=_gradients_with_margins,
    differentiable=4,
    array_options=("m2", "m3"),
    flags={"use_sample_m2": True, "use_sample_m3": True},
    examples=[
        *(
            with_margins(example(fallback, 8, 4, 3, m1=1.1, scale=8.0, fallback=fallback))
            for fallback in FALLBACKS
        ),
        with_margins(example("straight", 8, 4, 3, margin_gradient="straight", reduction="mean")),
        with_margins(example("all-options", 37, 19, 403, True, **ALL_OPTIONS)),
    ],
    empty_examples=[with_margins(example("no-rows", 0, 3, 4))],
    huge_examples=[],
    narrow_examples=[with_margins(replace(example("float16", 7, 5, 4), types=HALF))],
    bad_calls=[
        BadCall(
            [*GOOD[:2], ones(2, 1), ones(2), GOOD[2]],
            {},
            "sample_m2 must have shape (batch,) = (2,), got (2, 1)",
        ),
        BadCall(
            [*GOOD[:2], ones(2), ones(2, dtype="float64"), GOOD[2]],
            {},
            "sample_m3 must have type float32, got float64",
        ),
    ],
)


def with_hard_negatives(case):
    def make_inputs(rng):
        data, weight, label = case.make_inputs(rng)
        return [data, weight, *rng.uniform(-0.5, 0.6, (2, len(data))), label]

    return replace(case, make_inputs=make_inputs)


WITH_HARD_NEGATIVES = replace(
    RECORD,
    cancelling_terms=None,
    reference=lambda x, w, above, shift, label, **options: reference(
        x, w, label, hard_above=above, hard_shift=shift, **options
    ),
    reference_gradients=lambda grads, x, w, above, shift, label, **options: [
        *reference_gradients(grads, x, w, label, hard_above=above, hard_shift=shift, **options),
        *np.zeros((2, len(x))),
    ],
    differentiable=4,
    constants=(2, 3),
    array_options=("hard_above", "hard_shift"),
    flags={"use_hard_negatives": True},
    input_slots=(0, 1, 2, 5, 6),
    epsilons=3 * RECORD.epsilons,  # The rule's slope, which is below 3, multiplies each rounding.
    examples=[
        with_hard_negatives(example("curricular", 8, 4, 6, m2=0.5, scale=8.0, fallback="linear")),
        with_hard_negatives(
            example("all-options", 37, 19, 403, True, interclass_threshold=0.6, **ALL_OPTIONS)
        ),
    ],
    empty_examples=[with_hard_negatives(example("no-rows", 0, 3, 4))],
    huge_examples=[],
    narrow_examples=[with_hard_negatives(replace(example("float16", 7, 5, 4), types=HALF))],
    bad_calls=[
        BadCall(
            [*GOOD[:2], ones(2), ones(1), GOOD[2]],
            {},
            "hard_shift must have shape (batch,) = (2,), got (1,)",
        )
    ],
)
