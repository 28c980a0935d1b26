"""The references sort all cosines."""

from dataclasses import replace

import numpy as np

from . import margin_softmax_loss as loss
from .record import BadCall, Example, Record, normal, ones


def _best(cosines, classes, k):
    order = np.lexsort([classes, -cosines])[:, :k]
    return [np.take_along_axis(array, order, axis=1) for array in (cosines, classes)]


def reference(data, weight, k=1, first_class=0, sub_centers=1, precision="float32"):
    u, lengths = data / np.linalg.norm(data, axis=1)[:, None], np.linalg.norm(weight, axis=1)
    if precision == "bfloat16":
        u, weight = loss.to_bfloat16(u), loss.to_bfloat16(weight)
    count = len(weight) // sub_centers
    cosines = (u @ weight.T / lengths).reshape(len(data), count, sub_centers).max(axis=2)
    classes = np.tile(first_class + np.arange(count, dtype="int32"), (len(data), 1))
    missing = [(0, 0), (0, max(0, k - count))]
    return _best(
        np.pad(cosines, missing, constant_values=-2),
        np.pad(classes, missing, constant_values=-1),
        k,
    )


def example(batch, dim, classes, large=False, **options):
    name = "-".join([f"{batch}x{dim}x{classes}", *(f"{k}={v}" for k, v in options.items())])
    shapes = (batch, dim), (classes * options.get("sub_centers", 1), dim)
    return Example(name, normal(*shapes), options, large)


def _rising_and_tied(_):
    """Each class beats all before it, and has a twin that must lose. Lengths of 1 are exact."""
    cosines = np.repeat(np.arange(1, 200) / 256, 2)
    return [np.eye(2)[:1], np.stack([cosines, np.sqrt(1 - cosines**2)], axis=1)]


def _few_magnitudes(rng):
    return [rng.choice([-2, -1, 1, 2], (9, 16)) * 1.0, rng.standard_normal((203, 16))]


def _eleven_bits(rng):
    return loss.permitted("float16", 9, 16, 203).make_inputs(rng)[:2]


TOP_CLASSES = Record(
    operator="mxop_top_classes",
    function_name="top_classes",
    reference=reference,
    reference_gradients=lambda _, data, weight, **options: [0 * data, 0 * weight],
    differentiable=2,
    constants=(0, 1),
    epsilons=16,  # The root of the longest sum, and two lengths.
    examples=[
        example(5, 4, 7, k=3),
        example(1, 3, 1),
        example(9, 5, 6, k=6, sub_centers=3),
        Example("rising-and-tied", _rising_and_tied, {"k": 5}, large=True),
        example(37, 85, 1001, True, k=5, sub_centers=2),
        example(261, 9, 150, True, k=2),
        example(3, 8, 500, True, k=130),
        example(130, 67, 1200, True),  # Large enough for the screen.
    ],
    empty_examples=[example(0, 3, 4, k=2)],
    huge_examples=[example(1030, 3, 12300)],
    narrow_examples=[
        replace(example(9, 33, 101, k=3), types=loss.HALF),
        Example("bfloat16", _few_magnitudes, {"k": 3, "precision": "bfloat16"}),
        *(Example(name, _eleven_bits, {"k": 3, "precision": name}) for name in ("tf32", "float16")),
    ],
    types=loss.RECORD.types,
    bad_calls=[
        BadCall(loss.GOOD[:2], {"k": 0}, "k must be an integer >= 1, got 0"),
        BadCall(loss.GOOD[:2], {"k": 5}, "k must be at most the number of classes, 4, got 5"),
        BadCall([ones(2, 5), ones(4, 3)], {}, "weight must have shape (num_classes, dim) = (?, 5)"),
    ],
)

OF_A_SHARD = replace(
    TOP_CLASSES,
    operator="_mxop_top_classes",
    function_name="",
    input_names=("data", "weight"),
    examples=[example(5, 4, 7, k=3, first_class=2), example(3, 4, 2, k=4, first_class=10)],
    huge_examples=[],
    narrow_examples=[],
    bad_calls=TOP_CLASSES.bad_calls[:1],
)


def _merge_example(shards, batch, k):
    def make_inputs(rng):
        classes = np.arange(shards * k, dtype="int32").reshape(shards, 1, k).repeat(batch, axis=1)
        return [rng.integers(-3, 4, (shards, batch, k)) / 4, classes]  # With many ties.

    return Example(f"{shards}x{batch}x{k}", make_inputs)


MERGE = Record(
    operator="_mxop_merge_top_classes",
    function_name="",
    input_names=("cosines", "classes"),
    stacks_shards=True,
    reference=lambda cosines, classes: _best(
        np.hstack(cosines), np.hstack(classes), k=cosines.shape[2]
    ),
    reference_gradients=lambda _, cosines, classes: [0 * cosines],
    differentiable=1,
    constants=(0,),
    epsilons=1,
    examples=[_merge_example(3, 4, 2), _merge_example(1, 2, 1), _merge_example(5, 3, 7)],
    empty_examples=[_merge_example(2, 0, 3)],
    bad_calls=[BadCall([ones(2, 3, 4), ones(2, 3, 4)], {}, "classes must have type int32")],
)
