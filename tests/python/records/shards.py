"""The operators of which a sampled or split head makes its loss."""

from dataclasses import replace

import numpy as np

from . import margin_softmax_loss as loss
from .record import BadCall, Example, Record, ones

MATRIX_TYPES = loss.RECORD.types


class _Shard:
    def __init__(
        self,
        data,
        weight,
        label,
        scale=64.0,
        first_class=0,
        sub_centers=1,
        ignore_label=-1,
        **rule,
    ):
        self.lengths = [np.linalg.norm(m, axis=1, keepdims=True) for m in (data, weight)]
        self.u, self.v = data / self.lengths[0], weight / self.lengths[1]
        classes = len(weight) // sub_centers
        centres = (self.u @ self.v.T).reshape(len(data), classes, sub_centers)
        self.nearest = centres.argmax(axis=2)[..., None] == np.arange(sub_centers)
        self.cosines, self.counts = centres.max(axis=2), (label != ignore_label)[:, None]
        self.is_target = (label[:, None] == first_class + np.arange(classes)) & self.counts
        chosen = (self.nearest & self.is_target[..., None]).reshape(len(data), len(weight))
        chords = np.linalg.norm([self.u - chosen @ self.v, self.u + chosen @ self.v], axis=2)
        self.angle = np.where(self.is_target.any(axis=1), 2 * np.arctan2(*chords), 0)
        self.values, self.slopes = loss.negative_rule(self.cosines, **rule)
        self.logits = np.where(self.is_target, -np.inf, scale * self.values)
        self.log_sum, self.scale = np.logaddexp.reduce(self.logits, axis=1), scale

    def sums(self):
        cosine_sum = np.where(self.is_target, 0, self.values).sum(axis=1)
        return np.stack([self.log_sum / self.scale, cosine_sum, self.angle], axis=1) * self.counts

    def gradients(self, grad):
        others = grad[:, :1] * np.exp(self.logits - self.log_sum[:, None]) + grad[:, 1:2]
        target = -grad[:, 2:] / np.maximum(np.sin(self.angle), 1e-200)[:, None]
        by_cosine = np.where(self.is_target, target, others * self.slopes) * self.counts
        by_centre = (by_cosine[..., None] * self.nearest).reshape(len(self.u), len(self.v))
        pairs = zip((by_centre @ self.v, by_centre.T @ self.u), (self.u, self.v), self.lengths)
        return [(g - unit * np.sum(g * unit, axis=1, keepdims=True)) / n for g, unit, n in pairs]


def shard_example(name, batch, dim, classes, large=False, **options):
    """Its weight holds the middle third of the classes."""
    whole, rows = loss.example(name, batch, dim, 3 * classes, **options), classes
    rows *= options.get("sub_centers", 1)

    def make_inputs(rng):
        data, weight, label = whole.make_inputs(rng)
        label[-2:] = classes - 1 + np.arange(len(label[-2:]))  # On both sides of the shard's start.
        return [data, weight[rows : 2 * rows], label]

    return Example(name, make_inputs, {**options, "first_class": classes}, large)


MIXED = {"sub_centers": 3, "ignore_label": -1}

SHARD = Record(
    operator="_mxop_shard",
    function_name="",
    input_names=("data", "weight", "label"),
    outputs=(6,),
    sums_type="float64",
    reference=lambda *inputs, **options: [_Shard(*inputs, **options).sums()],
    reference_gradients=lambda grads, *inputs, **options: _Shard(*inputs, **options).gradients(
        grads[0]
    ),
    differentiable=2,
    epsilons=loss.RECORD.epsilons,
    examples=[
        shard_example("plain", 7, 5, 3, scale=8.0),
        shard_example("filtered", 9, 4, 4, scale=8.0, interclass_threshold=0.6, **MIXED),
        shard_example("large", 37, 85, 203, True, **MIXED),
    ],
    empty_examples=[shard_example("no-rows", 0, 3, 4)],
    narrow_examples=[replace(shard_example("float16", 7, 5, 3), types=loss.HALF)],
    types=MATRIX_TYPES,
    bad_calls=[
        BadCall(
            loss.GOOD, {"first_class": -1}, "first_class must be an integer in [0, 2147483647]"
        ),
        BadCall(loss.GOOD, {"first_class": 2**31 - 2}, "the classes must end below 2^31"),
    ],
)

TARGET_ANGLE = replace(
    SHARD,
    operator="_mxop_target_angle",
    outputs=(),
    sums_type="",
    reference=lambda *inputs, **options: [_Shard(*inputs, **options).angle],
    reference_gradients=lambda _, data, weight, label, **options: [0 * data, 0 * weight],
    constants=(0, 1),
    shows_nan=False,
    epsilons=4,
    examples=[shard_example("plain", 7, 5, 3), shard_example("large", 300, 85, 20, True, **MIXED)],
)


class _Merged:
    def __init__(
        self,
        sums,
        m2,
        m3,
        label,
        classes_in_use,
        scale=64.0,
        label_smoothing=0.0,
        ignore_label=-1,
        **margin,
    ):
        self.counts, angle = label != ignore_label, sums[..., 2].sum(axis=0)
        target, by_cosine, *self.by_margins = loss.target_logit(angle, m2=m2, m3=m3, **margin)
        self.by_angle, self.scale = -np.sin(angle) * by_cosine, scale
        logits = scale * np.concatenate([target[None], sums[..., 0]])
        log_p = logits - np.logaddexp.reduce(logits, axis=0)
        mean = (target + sums[..., 1].sum(axis=0)) / classes_in_use
        self.loss = (-log_p[0] + label_smoothing * scale * (target - mean)) * self.counts
        self.shares, self.uniform = np.exp(log_p[1:]), -label_smoothing / classes_in_use
        self.by_target = label_smoothing + self.uniform - self.shares.sum(axis=0)

    def gradients(self, grad):
        factor, ones = self.scale * grad * self.counts, np.ones_like(self.shares)
        columns = [self.shares, self.uniform * ones, self.by_target * self.by_angle * ones]
        by_margins = [factor * self.by_target * slope for slope in self.by_margins]
        return [np.stack(columns, axis=2) * factor[:, None], *by_margins]


def merge_example(name, shards, batch, large=False, **options):
    def make_inputs(rng):
        sums = rng.uniform(-0.5, 0.5, (shards, batch, 3))
        sums[..., 2] = rng.uniform(0.1, 3.1, batch) * (np.arange(shards) == 0)[:, None]
        label = rng.integers(-1, 9, size=batch, dtype="int32")
        return [sums, *rng.uniform(0, 0.5, (2, batch)), label]

    return Example(name, make_inputs, {"classes_in_use": 7, **options}, large)


ONE_SHARD = [ones(1, 2, 3, dtype="float64"), *ones(2, 2, dtype="float64")]

MERGE = Record(
    operator="_mxop_merge_shards",
    function_name="",
    input_names=("sums", "label", "sample_m2", "sample_m3"),
    array_options=("m2", "m3"),
    flags=loss.WITH_SAMPLE_MARGINS.flags,
    only_type="float64",
    types="float64",
    stacks_shards=True,
    reference=lambda *inputs, **options: [_Merged(*inputs, **options).loss],
    reference_gradients=lambda grads, *inputs, **options: _Merged(*inputs, **options).gradients(
        grads[0]
    ),
    differentiable=3,
    epsilons=loss.RECORD.epsilons,
    examples=[
        merge_example("three", 3, 5, scale=8.0, label_smoothing=0.1, m1=1.1),
        merge_example("one", 1, 6, scale=8.0, fallback="linear"),
        merge_example("large", 9, 300, True),
    ],
    empty_examples=[merge_example("no-rows", 2, 0)],
    bad_calls=[
        BadCall([*ONE_SHARD, ones(2)], {}, "classes_in_use must be given, got no value"),
        BadCall([*ONE_SHARD, ones(3)], {"classes_in_use": 4}, "label must have shape (batch,)"),
    ],
)
