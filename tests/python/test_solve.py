"""solve and lstsq beyond the contract."""

import functools

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import checks
import modes
import mxop_ext
from records.record import transposed, with_singular_values
from records.solve import LSTSQ, SOLVE, example, full_rank
from sizes import SIDES

pytestmark = pytest.mark.kernel
DTYPES = ["float32", "float64"]
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_record = pytest.mark.parametrize("record", [SOLVE, LSTSQ], ids=lambda r: r.function_name)


@each_record
@given(data=st.data())
def test_broadcasts_sizes_and_requests(record, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    m, k = draw(1, 2, 3, 7, 17, 50), draw(1, 2, 5, 17)
    n = m if record is SOLVE else draw(1, 2, 3, 7, 17, 50)
    batch = data.draw(st.lists(st.sampled_from([1, 2, 9]), max_size=2))
    a, b = ([draw(size, 1) for size in batch[draw(0, 0, 1, 2) :]] for _ in range(2))
    case = example((*a, m, n), draw((*b, m, k), (*b, m, k), (m,)))
    requests = draw(["write", "write"], ["add", "add"], ["null", "write"], ["write", "null"])
    checks.check(record, record.inputs(case, draw(*DTYPES)), {}, requests=requests)


@each_dtype
@pytest.mark.sweep
def test_solve_of_every_size(dtype):
    for n in SIDES:
        batch = 15 if n <= 50 else 1
        checks.check(SOLVE, SOLVE.inputs(example((batch, n, n), (batch, n, 1 + n % 11)), dtype), {})


@each_dtype
@pytest.mark.parametrize("n", [12, 200])
def test_residual_of_solve_is_small_at_any_condition_number(n, dtype):
    """A product with the inverse leaves one that grows with it."""
    rng, eps = np.random.default_rng(0), np.finfo(dtype).eps
    a = with_singular_values(rng, (8,), np.geomspace(1, 100 * eps, n)).astype(dtype)
    b = (a @ rng.standard_normal((8, n, 2))).astype(dtype)
    a, b, x = checks.widen([a, b, *checks.evaluate(mxop_ext.solve, [a, b])])
    assert np.abs(a @ x - b).max() <= np.sqrt(n) * eps * np.abs(x).max()


@each_dtype
@pytest.mark.parametrize("shape", [(8, 30, 6), (2, 900, 40), (8, 6, 30), (2, 40, 900)], ids=str)
def test_error_of_lstsq_follows_the_condition_number_and_not_its_square(shape, dtype):
    rng, (batch, m, n) = np.random.default_rng(0), shape
    condition = 1e3 if dtype == "float32" else 1e9
    mixing = with_singular_values(rng, (batch,), np.geomspace(1, 1 / condition, min(m, n)))
    a = (full_rank(rng, shape) @ mixing if m > n else mixing @ full_rank(rng, shape)).astype(dtype)
    b = (a @ rng.standard_normal((batch, n, 2))).astype(dtype)
    [got] = checks.evaluate(mxop_ext.lstsq, [a, b])
    checks.assert_close(got, SOLVE.reference(*checks.widen([a, b]))[0], 8 * condition)


def _run(function, a, b, x_grad):
    [x], grads = modes.imperative(function, [a, b], ["write"] * 2, [x_grad])
    return [x, *grads]


def _assert_named_or_nan_alone(function, a, spoil):
    rng = np.random.default_rng(1)
    b, x_grad = (rng.standard_normal((len(a), rows, 2)).astype(a.dtype) for rows in a.shape[1:])
    unchecked = functools.partial(function, check=False)
    expected = _run(unchecked, a, b, x_grad)
    for item in (9, 5):
        spoil(a[item])
        for array in expected:
            array[item] = np.nan
    with pytest.raises(mx.MXNetError, match="the matrix at index 5 is singular"):
        checks.evaluate(function, [a, b])
    for got, value in zip(_run(unchecked, a, b, x_grad), expected):
        np.testing.assert_array_equal(got, value)


SPOILERS = {
    "equal rows": lambda a: a.__setitem__(-1, a[0]),
    "zero row": lambda a: a[1].fill(0),
    "zero column": lambda a: a[:, 1].fill(0),
    "zeros": lambda a: a.fill(0),
}


@each_dtype
@pytest.mark.parametrize("n", [3, 9, 70])
@pytest.mark.parametrize("fault", SPOILERS)
def test_singular_matrix_is_named_or_nan_alone(n, fault, dtype):
    a = np.random.default_rng(0).standard_normal((11, n, n)).astype(dtype)
    _assert_named_or_nan_alone(mxop_ext.solve, a, SPOILERS[fault])


@pytest.mark.parametrize(
    ("function", "shape"),
    [(mxop_ext.solve, (98, 98)), (mxop_ext.lstsq, (1200, 8))],
    ids=["solve", "lstsq"],
)
def test_a_bad_one_among_large_matrices_is_named_or_nan_alone(function, shape):
    a = np.random.default_rng(0).standard_normal((10, *shape)).astype("float32")
    _assert_named_or_nan_alone(function, a, SPOILERS["zero column"])


@each_dtype
@pytest.mark.parametrize(("n", "rows"), [(131, (7, 100)), (300, (299, 150))])
def test_equal_rows_cancel_exactly_in_a_large_matrix(n, rows, dtype):
    a = np.random.default_rng(0).standard_normal((n, n)).astype(dtype)
    a[rows[0]] = a[rows[1]]
    for function, inputs in [(mxop_ext.solve, [a, a[0]]), (mxop_ext.inv, [a])]:
        with pytest.raises(mx.MXNetError, match="is singular"):
            checks.evaluate(function, inputs, rcond=0)


@each_dtype
@pytest.mark.parametrize("shape", [(8, 4), (4, 8), (70, 50), (50, 70)], ids=str)
@pytest.mark.parametrize("fault", ["equal rows", "zero row", "zeros"])
def test_rank_deficient_matrix_is_named_or_nan_alone(shape, fault, dtype):
    def spoil(a):
        SPOILERS[fault](a if shape[0] < shape[1] else a.T)

    a = np.random.default_rng(0).standard_normal((11, *shape)).astype(dtype)
    _assert_named_or_nan_alone(mxop_ext.lstsq, a, spoil)


@each_dtype
@pytest.mark.parametrize("factor", [1e-3, 12, 1000])
def test_column_in_another_unit_is_dependent(factor, dtype):
    column = np.random.default_rng(0).integers(1, 100, (200, 10, 1))
    a = np.concatenate([column, factor * column], axis=2).astype(dtype)
    for matrices in (a, transposed(a)):
        [x] = checks.evaluate(mxop_ext.lstsq, [matrices, matrices[0, :, 0]], check=False)
        assert np.isnan(x).all()


@each_dtype
@pytest.mark.parametrize("shape", [(9, 6, 4), (9, 4, 6), (3, 70, 50), (3, 50, 70)], ids=str)
def test_lstsq_at_extreme_scales(shape, dtype):
    """Scaling a and b by s leaves x alone, and divides the gradients by s."""
    rng, large = np.random.default_rng(0), 2.0 ** (0.75 * np.finfo(dtype).maxexp)
    a, b = full_rank(rng, shape), rng.standard_normal((*shape[:2], 2))
    x_grad = rng.standard_normal((shape[0], shape[2], 2))
    s = np.resize([large, 1, 1 / large], (len(a), 1, 1)).astype(dtype)
    x, *grads = _run(mxop_ext.lstsq, *(array.astype(dtype) for array in (s * a, s * b, x_grad)))
    expected = LSTSQ.reference(a, b) + LSTSQ.reference_gradients([x_grad], a, b)
    for got, value in zip([x, *(s * grad for grad in grads)], expected):
        checks.assert_close(got, value, LSTSQ.epsilons)


def test_lstsq_does_not_hide_an_overflow():
    a = np.full((4, 1), 3e38, "float32")
    assert np.isnan(checks.evaluate(mxop_ext.lstsq, [a, np.ones(4, "float32")])[0]).all()


@each_record
def test_index_in_an_error_is_that_of_a(record):
    a = np.tile(np.eye(2), (3, 1, 1, 1))
    a[2] = 0
    with pytest.raises(mx.MXNetError, match=r"the matrix at index \(2, 0\)"):
        checks.evaluate(record.function, [a, np.ones((5, 3, 4, 2, 1))])


@each_record
def test_one_array_as_both_operands(record):
    a = full_rank(np.random.default_rng(0), (3, 4, 4))
    for request in ("write", "add"):
        [x], [grad] = modes.imperative(lambda a: record.function(a, a), [a], [request], [a])
        checks.assert_close(x, np.broadcast_to(np.eye(4), a.shape), record.epsilons)
        np.testing.assert_allclose(grad, modes.INITIAL_GRAD * (request == "add"), atol=1e-13)
