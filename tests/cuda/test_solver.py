"""A few large matrices go to cuSOLVER, and more of them to our kernels. Both must behave alike."""

import contextlib

import controls
import mxnet as mx
import numpy as np
import pytest

import checks
import modes
import mxop_ext
from records import qr, solve
from records.record import transposed

pytestmark = pytest.mark.parametrize("gpu", controls.GPUS[1:], indirect=True, ids=["gpu1"])
# At these sizes, the number of matrices decides.
N, TALL = 256, (300, 35)
each_route = pytest.mark.parametrize("batch", [1, 2], ids=["cusolver", "ours"])
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


@contextlib.contextmanager
def through_cusolver(wanted):
    with controls.counting() as counts:
        yield
    assert (counts["factorisations"] > 0) == wanted
    assert counts["tensor_core_products"] == 0


def last_result(function, a, batch, **options):
    """For `a` as the last of a batch whose other matrices are identities."""
    inputs = [np.stack([np.eye(*a.shape, dtype=a.dtype)] * (batch - 1) + [a])]
    if function in (mxop_ext.solve, mxop_ext.lstsq):
        inputs.append(np.ones(len(a), a.dtype))
    with through_cusolver(batch == 1):
        return [output[-1] for output in checks.evaluate(function, inputs, **options)]


@each_dtype
@pytest.mark.parametrize(
    ("record", "case", "few"),
    [
        (qr.RECORD, qr.example(*TALL), True),
        (qr.RECORD, qr.example(2, *TALL), False),
        (qr.RECORD, qr.example(2, 1025, 10, positive=True), True),
        (qr.RECORD, qr.example(2, 1025, 10, mode="r"), True),
        (solve.LSTSQ, solve.example((2, 10, 1025), (10, 2)), True),
        (solve.LSTSQ, solve.example((3, 10, 1025), (10, 2)), False),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_values_and_gradients(record, case, few, dtype, gpu):
    """Square and wide matrices take long, and are among the records' large examples."""
    with through_cusolver(few):
        checks.check(record, record.inputs(case, dtype), case.options)


@each_route
def test_complete_q(batch, gpu):
    a = qr.well_conditioned(np.random.default_rng(0), (N, 5))
    for got, expected in zip(
        last_result(mxop_ext.qr, a, batch, mode="complete"), qr.reference(a, "complete")
    ):
        checks.assert_close(got, expected, qr.RECORD.epsilons)


def test_each_of_two_eliminations_has_its_own_pivots_and_verdict(gpu):
    rng, n = np.random.default_rng(0), 4 * N
    a = np.stack([np.eye(n, dtype="float32")[rng.permutation(n)] for _ in range(2)])
    a[0, :, 7] = 0
    b = np.arange(n, dtype="float32")
    with through_cusolver(True):
        [x] = checks.evaluate(mxop_ext.solve, [a, b], check=False)
    np.testing.assert_array_equal(x, [np.full(n, np.nan), b @ a[1]])


@each_dtype
@each_route
def test_columns_at_the_ends_of_the_range(batch, dtype, gpu):
    info = np.finfo(dtype)
    a = qr.well_conditioned(np.random.default_rng(0), TALL)
    sizes = np.resize([info.max / 4, 1, info.tiny * 2**12], TALL[1]).astype(dtype)
    q, r = last_result(mxop_ext.qr, a.astype(dtype) * sizes, batch)
    for got, expected in zip([q, r / sizes], qr.reference(a)):
        checks.assert_close(got, expected, qr.RECORD.epsilons)


@each_route
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_column_spoils_q_and_r_from_there_on(poison, batch, gpu):
    a = qr.well_conditioned(np.random.default_rng(0), TALL)
    clean = qr.reference(a)[1]
    a[200, 20] = poison
    q, r = last_result(mxop_ext.qr, a, batch)
    assert np.isnan(q[:, 20:]).all()
    assert not np.isfinite(r[20:, 20:][np.triu_indices(15)]).any()
    assert not np.isfinite(r[:21, 20]).any()
    assert not np.tril(r, -1).any()
    checks.assert_close(r[:, :20], clean[:, :20], qr.RECORD.epsilons)
    assert np.isnan(last_result(mxop_ext.lstsq, a, batch)[0]).all()


def test_a_bad_column_beyond_the_square_spoils_only_its_own(gpu):
    a = np.eye(N, N + 2)
    a[:, N] = np.nan
    q, r = last_result(mxop_ext.qr, a, 1)
    np.testing.assert_array_equal(q, np.eye(N))
    np.testing.assert_array_equal(r, a)


@pytest.mark.parametrize(
    ("function", "batch"), [(mxop_ext.inv, 1), (mxop_ext.solve, 1), (mxop_ext.inv, 2)]
)
@pytest.mark.parametrize(("poison", "diagonal"), [(np.nan, 0), (np.nan, 1), (np.inf, 1)])
def test_an_elimination_that_is_not_finite_gives_nan_and_no_error(
    poison, diagonal, function, batch, gpu
):
    """Were the bad value lost, the matrix would be singular, or else the identity."""
    a = np.eye(N, dtype="float32")
    a[3, 3], a[9, 3] = diagonal, poison
    assert np.isnan(last_result(function, a, batch)[0]).all()


@each_route
@pytest.mark.parametrize("function", [mxop_ext.inv, mxop_ext.solve, mxop_ext.lstsq])
def test_a_dependent_column_is_found(function, batch, gpu):
    """It leaves no exact zero in the factors."""
    shape = TALL if function is mxop_ext.lstsq else (N, N)
    a = np.random.default_rng(0).integers(-6, 7, shape).astype("float32")
    a[:, -1] = a[:, 0] - 3 * a[:, 1]
    with pytest.raises(mx.MXNetError, match=f"at index {batch - 1} is singular to working"):
        last_result(function, a, batch)


@each_route
def test_dependent_columns_have_a_qr_but_no_gradient(batch, gpu):
    a = np.ones((batch, *TALL), "float32")
    with through_cusolver(batch == 1):
        q, r = checks.evaluate(mxop_ext.qr, [a])
        with pytest.raises(mx.MXNetError, match="at index 0 is singular to working precision"):
            modes.imperative(mxop_ext.qr, [a], ["write"], [q, r])
    checks.assert_close(q @ r, a, qr.RECORD.epsilons)
    checks.assert_close((transposed(q) @ q)[0], np.eye(TALL[1]), qr.RECORD.epsilons)
