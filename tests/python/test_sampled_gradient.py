"""The statistics of gradient_samples. Its record checks single draws against a reference."""

import contextlib
import functools
import os
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest

import checks
import modes
import mxop_ext
from records import margin_softmax_loss as exact
from records import sampled_gradient as sampled
from records.compare import assert_close
from sampled_gradient_cases import (
    OPTIONS,
    ROWS,
    assert_unbiased,
    draws,
    exact_gradients,
    problem,
)
from screen_cases import has_screen


@pytest.mark.parametrize("samples", [1, 20, 200])
@pytest.mark.parametrize("centres", ["random", "shared", "equal", "rising"])
def test_unbiased_and_within_the_bound(centres, samples):
    inputs = problem(centres)
    losses, *estimates = draws(inputs, 400, gradient_samples=samples, **OPTIONS)
    assert_close(losses, np.tile(*exact.reference(*inputs, **OPTIONS), (400, 1)), 256)
    expected = exact_gradients(inputs, **OPTIONS)
    for pair in zip(estimates, expected):
        assert_unbiased(*pair)
    # The unit is the sum of the other classes' gradients: the scale times their probability.
    units = OPTIONS["scale"] * -np.expm1(-losses[0]) / np.linalg.norm(inputs[0], axis=1)
    squares = np.sum((estimates[0] - expected[0]) ** 2, axis=2).mean(axis=0)
    assert (squares / units**2 < 1.2 / samples).all()  # A fifth for the noise of 400 draws.


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 0.3},
        {"label_smoothing": 0.3, "sub_centers": 3},
        {"label_smoothing": 0.3, "interclass_threshold": 0.4},
        {"label_smoothing": 0.3, "hard_above": np.zeros(ROWS), "hard_shift": np.ones(ROWS)},
        {"m3": np.linspace(0, 0.4, ROWS), "sub_centers": 2},
    ],
    ids="-".join,
)
def test_unbiased_with_other_options(options):
    inputs, options = problem("shared", each=options.get("sub_centers", 1)), {**OPTIONS, **options}
    given = {k: modes.to_nd(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    _, *estimates = draws(inputs, 400, gradient_samples=10, **given)
    for pair in zip(estimates, exact_gradients(inputs, **options)):
        assert_unbiased(*pair)


def test_a_class_enters_with_its_probability():
    inputs, count = problem(rows=1), 1000
    others = np.exp(exact.Softmax(*inputs, **OPTIONS).log_p[0])
    others[inputs[2]] = 0
    expected = np.minimum(1, 30 * others / others.sum())
    expected[inputs[2]] = 1
    seen = draws(inputs, count, gradient_samples=30, **OPTIONS)[2].any(axis=2).sum(axis=0)
    assert 1 < (expected == 1).sum() < 30
    assert (seen[expected == 1] == count).all()
    spread = np.sqrt(count * expected * (1 - expected))
    assert (np.abs(seen - count * expected) <= 4.5 * spread + 2).all()


@pytest.mark.kernel
@pytest.mark.parametrize("options", [{}, exact.ALL_OPTIONS, exact.ALL_RULES], ids=len)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_enough_samples_give_the_exact_gradient(dtype, options):
    """At scale 8 no share is below exp(-16) / 300."""
    inputs = problem(each=options.get("sub_centers", 1))
    inputs = [*(array.astype(dtype) for array in inputs[:2]), inputs[2]]
    function = functools.partial(
        mxop_ext.margin_softmax_loss, gradient_samples=2**32, **OPTIONS, **options
    )
    run = functools.partial(modes.imperative, function)
    checks.compare(exact.RECORD, inputs, {**OPTIONS, **options}, run, scalars=False)


@pytest.mark.kernel
def test_outside_training_the_gradient_is_exact():
    inputs = problem()
    _, *got = draws(inputs, 1, train_mode=False, gradient_samples=3, **OPTIONS)
    for (gradient,), expected in zip(got, exact_gradients(inputs, **OPTIONS)):
        assert_close(gradient, expected, 256)


@pytest.mark.kernel
def test_far_more_pairs_than_expected_are_all_drawn():
    """Each share is made to match its number, so the pairs outgrow the CPU's list."""
    classes, samples = 30_000, 20
    numbers = sampled.uniform_numbers(sampled.SEED, 1, classes)[0]
    chosen = numbers < 900 / classes
    cosines = np.where(chosen, 0.9 + np.log(numbers) / 32, -0.9)
    weight = np.stack([cosines, np.sqrt(1 - cosines**2)], axis=1)
    inputs = [np.array([[1.0, 0]]), weight, np.int32([np.argmin(chosen)]), sampled.SEED]
    _, grads = checks.check(sampled.RECORD, inputs, {"scale": 32.0, "gradient_samples": samples})
    assert grads[1].any(axis=1).sum() == chosen.sum() + 1 > 40 * samples
    inputs[:2] = (array.astype("float32") for array in inputs[:2])
    if has_screen():  # It then starts again without.
        options = {"scale": 32.0, "gradient_samples": samples}
        arguments = inputs, ["null", "write", "null", "null"], [np.ones(1, "float32")]
        screened, plain = (
            modes.imperative(
                functools.partial(sampled.RECORD.function, **options, precision=p), *arguments
            )
            for p in ("int8", "float32")
        )
        np.testing.assert_equal(screened, plain)


@pytest.mark.kernel
@pytest.mark.sweep
@pytest.mark.parametrize("requests", [("write", "add"), ("null", "write"), ("add", "null")])
@pytest.mark.parametrize("types", [exact.SINGLE, exact.HALF])
def test_slices_of_several_blocks(types, requests):
    """A batch that outgrows L2, and enough classes for each thread to take several blocks."""
    case = sampled.seeded(exact.narrow(types, 150, 523, 2500, scale=16.0, label_smoothing=0.1), 4)
    checks.check(sampled.RECORD, sampled.RECORD.inputs(case), case.options, requests=requests)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("samples", "precision"), [(100, "float32"), (2000, "float32"), (100, "int8")]
)
def test_backward_survives_a_failed_forward_pass(samples, precision):
    """A static graph then holds what an earlier step left, which was of another size."""
    function = functools.partial(
        mxop_ext.margin_softmax_loss, gradient_samples=samples, precision=precision, **OPTIONS
    )
    block = modes.Block(function)
    block.hybridize(static_alloc=True)

    def step(rows, label_type):
        data, weight, label = map(modes.to_nd, problem(rows=rows, classes=2100))
        if precision == "int8":
            data, weight = data.astype("float32"), weight.astype("float32")
        data.attach_grad()
        with mx.autograd.record():
            loss = block(data, weight, label.astype(label_type))
        with contextlib.suppress(mx.MXNetError):
            loss.wait_to_read()
        loss.backward()
        return data.grad.asnumpy()

    mx.random.seed(1)
    expected = step(64, "int32")
    for rows in (16, 3, 70):
        with contextlib.suppress(mx.MXNetError):
            step(rows, "float16")  # It cannot hold so many classes.
    with contextlib.suppress(mx.MXNetError):
        mx.nd.waitall()
    mx.random.seed(1)
    np.testing.assert_array_equal(step(64, "int32"), expected)


@pytest.mark.kernel
@pytest.mark.parametrize("scale", [1e-6, 1e4, 1e30])
def test_any_scale_draws_among_equal_centres(scale):
    data, weight, label = problem("equal", rows=1)
    inputs = [data.astype("float32"), np.sign(weight).astype("float32"), label]
    drawn = draws(inputs, 20, gradient_samples=30, scale=scale, m3=0.35)[2].any(axis=2).sum(axis=1)
    assert 26 < drawn.mean() < 36


@pytest.mark.kernel
@pytest.mark.parametrize("sub_centers", [1, 2])
def test_an_ignored_row_may_hold_nan(sub_centers):
    inputs = [*problem(each=sub_centers), sampled.SEED]
    options = {**OPTIONS, "gradient_samples": 9, "label_smoothing": 0.1, "sub_centers": sub_centers}
    inputs[2][1] = -1

    def run(arrays, *arguments):
        data = np.where(arrays[2][:, None] < 0, np.nan, arrays[0])
        function = functools.partial(sampled.RECORD.function, **options)
        return modes.imperative(function, [data, *arrays[1:]], *arguments)

    checks.compare(sampled.RECORD, inputs, options, run)


@pytest.mark.parametrize("mode", modes.MODES)
def test_draws_follow_the_seed_and_change_with_each_step(mode):
    function = functools.partial(mxop_ext.margin_softmax_loss, gradient_samples=5, **OPTIONS)

    def gradient(seed, request="write"):
        mx.random.seed(seed)
        return modes.MODES[mode](function, problem(), ["null", request, "null"], [np.ones(ROWS)])[
            1
        ][1]

    last = gradient(1)
    np.testing.assert_array_equal(gradient(1), last)
    assert ((gradient(2) != 0) != (last != 0)).any()
    first = gradient(1, "add") - modes.INITIAL_GRAD - last
    assert ((np.abs(first) > 1e-9) != (last != 0)).any()


@pytest.mark.parametrize("device", ["cpu_shared", "cpu_pinned"])
def test_arrays_from_a_data_loader(device):
    data, weight, label = (modes.to_nd(a).as_in_context(mx.Context(device)) for a in problem())
    loss = mxop_ext.margin_softmax_loss(data, weight, label, gradient_samples=5, **OPTIONS)
    assert_close(loss.asnumpy(), *exact.reference(*problem(), **OPTIONS), 256)


WITH_THREADS = """
import itertools, sys, zlib, mxnet as mx, numpy as np, mxop_ext
rng = np.random.default_rng(0)
data, weight = (mx.nd.array(rng.standard_normal((rows, 32))) for rows in (256, 20_000))
weight.attach_grad()
mx.random.seed(3)
for scale, precision in itertools.product((2, 16, 64), ("float32", "int8")):
    with mx.autograd.record():
        loss = mxop_ext.margin_softmax_loss(
            data, weight, mx.nd.arange(256), scale=scale, gradient_samples=2000,
            precision=precision, return_pred=True, label_smoothing=0.1 * (scale == 16),
        )[0]
    loss.backward()
    print(*(zlib.crc32(array.asnumpy().tobytes()) for array in (loss, weight.grad)))
"""


def test_draws_do_not_depend_on_the_threads():
    def run(threads):
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
        return subprocess.check_output([sys.executable, "-c", WITH_THREADS], env=environment)

    assert run(1) == run(2) == run(5) != b""


def test_memory_does_not_grow_with_the_classes():
    """Beyond a few numbers for each of them."""

    def kept_bytes(classes):
        arrays = {"data": (512, 512), "weight": (classes, 512), "label": (512,), "seed": (1,)}
        shard = mxop_ext._mxnet.operators.operator_function("_mxop_shard", mx.sym.Symbol)
        symbol = shard(**{name: mx.sym.var(name) for name in arrays}, gradient_samples=4096)
        return 4 * sum(map(np.prod, symbol.infer_shape(**arrays)[1]))

    assert kept_bytes(1_000_000) < min(48 << 20, kept_bytes(100_000) + 5 * 900_000)
