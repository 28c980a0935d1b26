"""The loss with a given seed. The reference draws from all probabilities at once."""

from dataclasses import replace

import numpy as np

from . import margin_softmax_loss as loss
from .record import BadCall, ones


def _scramble(counters):
    bits = (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(31)


def uniform_numbers(seed, rows, classes):
    """One for each pair of a row and a class."""
    start = _scramble(seed.astype("uint32").astype("uint64"))
    keys = _scramble(start + np.arange(2 * max(rows, classes), dtype="uint64")) >> np.uint64(32)
    sums = (keys[: 2 * rows : 2, None] + keys[1 : 2 * classes : 2]).astype("uint32")
    return (sums >> 1 | 1) / 2**31


def _drawn(probabilities, numbers):
    # Otherwise rounding would decide, and with it the instruction set.
    assert not np.any(np.abs(numbers - probabilities) < 2e-5 * numbers), "try another seed"
    return (numbers <= probabilities) / np.clip(probabilities, 1e-300, 1)


def reference(data, weight, label, seed, *, gradient_samples, **options):
    return loss.reference(data, weight, label, **options)


def reference_gradients(
    output_grads, data, weight, label, seed, *, gradient_samples, return_pred=False, **options
):
    s = loss.Softmax(data, weight, label, **options)
    numbers = uniform_numbers(seed, *s.log_p.shape)
    others, smoothing = np.exp(s.log_p), s.wanted.copy()
    others[s.target] = 0
    shares = others / np.maximum(others.sum(axis=1, keepdims=True), 1e-300)
    others *= _drawn(gradient_samples * shares, numbers)
    rules = {"interclass_threshold", "hard_above"} & set(options)
    if options.get("label_smoothing") and (options.get("sub_centers", 1) > 1 or rules):
        smoothing *= _drawn(gradient_samples / (others.shape[1] - 1), numbers)
    grad = (others - smoothing) * s.row_factors(output_grads[0])
    grad[s.target] = s.logit_grads(output_grads[0])[s.target]
    return s.pulled_back(grad)


def seeded(case, samples, seed=0):
    return replace(
        case,
        make_inputs=lambda rng: [*case.make_inputs(rng), np.int32([seed])],
        options={**case.options, "gradient_samples": samples},
        true_gradient=False,
    )


def example(name, samples, *shape, seed=0, **options):
    return seeded(loss.example(name, *shape, m2=0.5, **options), samples, seed)


def _rising(case):
    """All rows are alike, and each class is nearer to them than the one before."""

    def make_inputs(rng):
        data, weight, *others = case.make_inputs(rng)
        data = data[0] + 0.05 * data / np.linalg.norm(data, axis=1, keepdims=True)
        cosines = weight @ data[0] / np.linalg.norm(weight, axis=1)
        return [data, weight[np.argsort(cosines)], *others]

    return replace(case, make_inputs=make_inputs)


SEED = np.int32([0])

# With more samples than a quarter of the classes, the CPU draws within its dense products too.
RECORD = replace(
    loss.RECORD,
    function_name="",
    variant="sampled",
    input_names=("data", "weight", "label", "seed"),
    input_slots=(0, 1, 2, 7),
    reference=reference,
    reference_gradients=reference_gradients,
    cancelling_terms=None,
    examples=[
        example("listed", 2, 7, 5, 12, scale=4.0, seed=-5, return_pred=True),
        example("dense", 4, 7, 5, 6, scale=4.0, label_smoothing=0.2),
        example("dense-smoothing", 4, 9, 5, 7, scale=4.0, **loss.ALL_OPTIONS),
        example("one-class", 1, 3, 4, 1),
        example("smoothed", 3, 16, 4, 20, scale=4.0, label_smoothing=0.2, ignore_label=-1),
        example("sliced", 9, 150, 523, 900, True, label_smoothing=0.1, scale=16.0),
        example("all-rules", 7, 71, 19, 403, True, **loss.ALL_OPTIONS, **loss.ALL_RULES),
        _rising(example("rising", 20, 37, 67, 1500, True, scale=16.0)),
    ],
    empty_examples=[example("no-rows", 1, 0, 3, 4)],
    # Its weight's gradient is large enough to be written past the caches.
    huge_examples=[example("streamed", 16, 5, 512, 8300, scale=16.0)],
    narrow_examples=[
        seeded(loss.narrow(loss.HALF, 37, 19, 403, **loss.ALL_OPTIONS), 8),
        seeded(loss.narrow(loss.MIXED[::-1], 140, 515, 900, scale=16.0), 8),
        seeded(loss.narrow(loss.SINGLE, 33, 131, 601, precision="bfloat16", scale=16.0), 8),
        seeded(loss.permitted("float16", 33, 64, 301, label_smoothing=0.1, sub_centers=2), 8),
    ],
    bad_calls=[
        *(
            BadCall(
                [*loss.GOOD, SEED],
                {"gradient_samples": bad},
                f"gradient_samples must be None or an integer >= 1, got {bad}",
            )
            for bad in (0, 0.1, True)
        ),
        BadCall(loss.GOOD, {"precision": "int8"}, "precision 'int8' needs gradient_samples"),
        BadCall([*loss.GOOD, ones(1)], {"gradient_samples": 1}, "seed must have type int32"),
        BadCall([*loss.GOOD, SEED[[0, 0]]], {"gradient_samples": 1}, "seed must have shape (1,)"),
        BadCall([*loss.GOOD[:2], np.int32([0, 4]), SEED], {"gradient_samples": 1}, loss.LABEL_RULE),
    ],
)


def _hard_example(name, samples, *shape, **options):
    return seeded(loss.with_hard_negatives(loss.example(name, *shape, **options)), samples)


WITH_HARD_NEGATIVES = replace(
    loss.WITH_HARD_NEGATIVES,
    function_name="",
    variant="sampled",
    input_names=(*RECORD.input_names, "hard_above", "hard_shift"),
    input_slots=(*RECORD.input_slots, 5, 6),
    reference=lambda x, w, above, shift, *others, **options: reference(
        x, w, *others, hard_above=above, hard_shift=shift, **options
    ),
    reference_gradients=lambda grads, x, w, above, shift, *others, **options: [
        *reference_gradients(grads, x, w, *others, hard_above=above, hard_shift=shift, **options),
        *np.zeros((2, len(x))),
    ],
    examples=[_hard_example("smoothed", 5, 19, 7, 203, scale=8.0, label_smoothing=0.1)],
    empty_examples=[],
    narrow_examples=[],
    bad_calls=[],
)
