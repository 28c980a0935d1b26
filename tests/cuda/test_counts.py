"""How many calls the operators make. A count can be tested where a time cannot."""

import functools
import itertools

import controls
import mxnet as mx
import numpy as np
import pytest

import mxop_ext


def count_step(function, *shapes):
    """The calls of one forward and backward pass on float32 arrays. No kernel really runs."""
    arrays = [mx.nd.zeros(shape, controls.GPUS[0]) for shape in shapes]
    for array in arrays:
        array.attach_grad()
    with controls.only_counting() as counts:
        with mx.autograd.record():
            outputs = function(*arrays)
        mx.autograd.backward(outputs)
    return counts


@pytest.mark.parametrize("batch", [2, 64])
def test_batched_matmul_makes_one_call_for_each_product(batch):
    counts = count_step(mxop_ext.matmul, (batch, 128, 128), (batch, 128, 128))
    assert (counts["products"], counts["launches"], counts["waits"]) == (3, 0, 0)


def test_each_kind_of_call_is_counted():
    """A small inverse is one kernel, with a flag that is cleared before it and read after it."""
    matrix = mx.nd.array(2 * np.eye(3), controls.GPUS[0])
    with controls.counting() as counts:
        mxop_ext.inv(matrix)
    assert counts == {"selections": 1, "launches": 1, "memsets": 1, "copies": 1, "waits": 1}


def calls(counts):
    return counts["launches"] + counts["products"] + counts["factorisations"]


def count_loss(batch, classes=85_742, function=mxop_ext.margin_softmax_loss, **options):
    label = mx.nd.array(np.zeros(batch), controls.GPUS[0])
    step = functools.partial(function, label=label, **options)
    return count_step(step, (batch, 512), (classes, 512))


@pytest.mark.parametrize(
    ("batch", "classes", "most"), [(128, 85_742, 23), (512, 85_742, 35), (512, 200_000, 103)]
)
def test_rounding_takes_no_call_of_its_own(batch, classes, most):
    """The last has more cosines than are kept."""
    exact = count_loss(batch, classes)
    assert calls(exact) <= most
    for precision in ("tf32", "float16", "bfloat16"):
        counts = count_loss(batch, classes, precision=precision)
        assert calls(counts) == calls(exact)
        assert counts["tensor_core_products"] == counts["products"]


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("options", [{}, {"gradient_samples": 8}, {"reduction": "mean"}], ids=str)
def test_the_loss_waits_only_to_check(options, check):
    assert count_loss(16, 1000, check=check, **options)["waits"] == check


@pytest.mark.parametrize("layer", [mxop_ext.am_softmax, mxop_ext.l_softmax])
def test_a_layer_waits_once(layer):
    assert count_loss(16, 1000, layer, num_hidden=1000)["waits"] == 1


FACTORISATIONS = {"qr": 1, "inv": 1, "solve": 2, "lstsq": 2}  # With their numbers of arguments.


def count_factorisation(name, batch, n, **options):
    shapes = [(batch, n, n), (batch, n, 3)][: FACTORISATIONS[name]]
    return count_step(functools.partial(getattr(mxop_ext, name), **options), *shapes)


@pytest.mark.parametrize("n", [4, 200, 2304])  # In teams, in blocks, and in cuSOLVER.
@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("name", FACTORISATIONS)
def test_a_factorisation_waits_only_to_check(name, check, n):
    assert count_factorisation(name, 3, n, check=check)["waits"] == check


@pytest.mark.parametrize("name", FACTORISATIONS)
def test_calls_for_large_matrices_do_not_grow_with_the_batch(name):
    few, many = (calls(count_factorisation(name, batch, 512)) for batch in (2, 64))
    assert few == many <= 400


@pytest.mark.parametrize(
    ("name", "shape", "options", "factorisations"),
    [
        ("qr", (512, 1024), {}, 2),
        ("qr", (4, 4096, 128), {}, 8),
        ("qr", (5, 4096, 128), {}, 0),
        ("qr", (4096, 128), {"mode": "r"}, 2),  # The gradient needs Q.
        ("qr", (255, 5000), {}, 0),
        ("qr", (4096, 2), {}, 0),  # One team takes it.
        ("qr", (2**23, 2), {}, 2),
        ("qr", (2**23 + 1, 2), {}, 0),
        ("lstsq", (40, 5000), {}, 2),
        ("inv", (256, 256), {}, 1),
        ("inv", (256, 256), {"rcond": 0}, 0),
        ("inv", (64, 128, 128), {}, 0),
        ("solve", (2, 1024, 1024), {}, 2),
        ("solve", (2, 1023, 1023), {}, 0),
    ],
    ids=str,
)
def test_only_a_few_large_matrices_go_to_cusolver(name, shape, options, factorisations):
    shapes = [shape, (*shape[:-1], 3)][: FACTORISATIONS[name]]
    counts = count_step(functools.partial(getattr(mxop_ext, name), **options), *shapes)
    assert counts["factorisations"] == factorisations


def test_cusolver_is_left_out_if_it_wants_too_much_memory(monkeypatch):
    monkeypatch.setenv("MXOP_EMULATOR_SCRATCH_BYTES", "1000")
    assert count_step(mxop_ext.qr, (4096, 8))["factorisations"] == 0


@pytest.mark.parametrize("function", [mxop_ext.solve, mxop_ext.matmul])
@pytest.mark.parametrize("columns", [3, 60])
@pytest.mark.parametrize("shared", [0, 1])
def test_calls_with_a_shared_operand_do_not_grow_with_the_batch(shared, columns, function):
    def count(batch):
        shapes = [(batch, 200, 200), (batch, 200, columns)]
        shapes[shared] = shapes[shared][1:]
        return calls(count_step(function, *shapes))

    assert count(20) == count(200)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)), ids=str)
@pytest.mark.parametrize("shared", [0, 1])
def test_a_shared_operands_gradient_takes_no_call_for_each_column(shared, flags):
    """Three products, and at most a copy of each operand for one of them."""
    shapes = [(100, 60, 60)] * 2
    shapes[shared] = (60, 60)
    options = dict(zip(["transa", "transb", "transout"], flags))
    counts = count_step(functools.partial(mxop_ext.matmul, **options), *shapes)
    assert counts["products"] == 3
    assert counts["launches"] <= 2
