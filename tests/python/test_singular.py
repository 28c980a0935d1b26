"""The test for singular matrices, which inv, solve, lstsq and QR's gradient share."""

import mxnet as mx
import numpy as np
import pytest

import checks
import modes
import mxop_ext
from records.record import transposed

pytestmark = pytest.mark.kernel
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
ELIMINATING, ORTHOGONAL = ["inv", "solve"], ["lstsq", "qr"]
each_function = pytest.mark.parametrize("name", ELIMINATING + ORTHOGONAL)


def result(name, a, **options):
    """Of the function, or for qr the gradient."""
    if name != "qr":
        inputs = [a] if name == "inv" else [a, np.ones(a.shape[-2], a.dtype)]
        return checks.evaluate(getattr(mxop_ext, name), inputs, **options)[0]
    array = modes.to_nd(a)
    array.attach_grad()
    with mx.autograd.record():
        r = mxop_ext.qr(array, mode="r", **options)
    r.backward(modes.to_nd(np.ones(r.shape, a.dtype)))
    return array.grad.asnumpy()


def refused(name, a, dtype, **options):
    """For each matrix."""
    values = result(name, np.ascontiguousarray(a, dtype), check=False, **options)
    return np.isnan(values.reshape(len(a), -1)).all(axis=1)


def integers(rng, *shape, density=1.0):
    return rng.integers(-6, 7, shape) * (rng.random(shape) < density)


def in_units(rng, a, rows, columns):
    """Multiplies rows and columns by powers of two, with exponents up to the given ones."""
    count, m, n = a.shape
    exponents = rng.integers(-rows, rows + 1, (count, m, 1))
    return a * 2.0 ** (exponents + rng.integers(-columns, columns + 1, (count, 1, n)))


def hilbert(n):
    return 1 / (1 + np.add.outer(np.arange(n), np.arange(n)))


def singular_matrices(rng, count, n):
    """Of five kinds. All are exactly singular in float32."""
    sparse = min(0.6, 3 / n)
    products = [
        integers(rng, count, n, n - 1, density=share)
        @ integers(rng, count, n - 1, n, density=share)
        for share in (1, sparse)
    ]
    repeated, by_zeros = rng.standard_normal((2, count, n, n)).astype("float32")
    repeated[:, :, -1] = repeated[:, :, 0]
    by_zeros[:, : n // 2 + 1, n // 2 :] = 0
    edges = abs(integers(rng, count, n, n, density=0.5))
    laplacians = edges - edges.sum(axis=2, keepdims=True) * np.eye(n)
    shuffled = by_zeros[:, rng.permutation(n)][:, :, rng.permutation(n)]
    return np.concatenate([*products, repeated, shuffled, laplacians])


@each_dtype
@each_function
@pytest.mark.parametrize("a", [[[1, 2], [3, 6]], [[1, 2, 3], [4, 5, 6], [7, 8, 9]]], ids=len)
def test_well_known_singular_matrices_raise(a, name, dtype):
    with pytest.raises(mx.MXNetError, match="but the matrix is singular to working precision"):
        result(name, np.array(a, dtype))


@each_dtype
@pytest.mark.parametrize("name", ORTHOGONAL)
def test_dependent_columns_without_a_small_diagonal_raise(name, dtype):
    with pytest.raises(mx.MXNetError, match=r"a must have independent .*columns"):
        result(name, np.array([[2, 8, 0], [2, 9, 1], [3, 12, 0], [1, 4, 0]], dtype))


@each_dtype
@each_function
@pytest.mark.parametrize(
    ("count", "n"),
    [
        (6, 3),
        (2, 9),
        *(
            pytest.param(*size, marks=pytest.mark.sweep)
            for size in [(1000, 2), (1000, 3), (1000, 4), (400, 7), (100, 16), (10, 50), (1, 300)]
        ),
    ],
)
def test_999_in_1000_singular_matrices_are_found_in_any_units(count, n, name, dtype):
    rng = np.random.default_rng(n)
    a = singular_matrices(rng, count, n)
    assert refused(name, a, dtype).mean() >= 0.999
    assert refused(name, in_units(rng, a, 8 * (name in ELIMINATING), 25), dtype).mean() >= 0.999


@each_function
def test_a_large_singular_matrix_is_found_beside_a_regular_one_in_odd_units(name):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((2, 98, 98)).astype("float32")
    a[0, :, -1] = a[0, :, 0]
    assert refused(name, in_units(rng, a, 0, 20), "float32").tolist() == [True, False]


@each_dtype
@each_function
@pytest.mark.parametrize(
    ("count", "n"),
    [
        (6, 3),
        (2, 9),
        *(pytest.param(c, n, marks=pytest.mark.sweep) for c, n in [(1000, 4), (20, 50)]),
    ],
)
def test_regular_matrices_pass_in_any_units(count, n, name, dtype):
    rng = np.random.default_rng(n)
    dense = rng.standard_normal((count, n, n))
    sparse = integers(rng, count, n, n, density=min(0.6, 3 / n)) + 7 * np.eye(n)[rng.permutation(n)]
    a = np.concatenate([dense, sparse, np.tril(dense) / n + 2 * np.eye(n)])
    a = a[np.linalg.cond(a) < 1e3]
    assert not refused(name, in_units(rng, a, 8 * (name in ELIMINATING), 25), dtype).any()


@each_function
@pytest.mark.parametrize(("dtype", "good", "bad"), [("float32", 4, 7), ("float64", 10, 13)])
def test_hilberts_matrices_pass_while_the_result_has_digits(name, dtype, good, bad):
    assert not refused(name, hilbert(good)[None], dtype)
    assert refused(name, hilbert(bad)[None], dtype)


@each_function
def test_rcond_is_the_limit(name):
    """Rows and columns are balanced, and at length 1 the smallest singular value is 0.007."""
    a = np.array([[[1, 0.99], [0.99, 1]]])
    verdicts = [refused(name, a, "float64", rcond=rcond)[0] for rcond in (0.005, 0.01)]
    assert verdicts == [False, True]


@each_dtype
@each_function
def test_rcond_0_tests_only_for_an_exact_zero(name, dtype):
    near = [[1, 1], [1, 1 + 4 * np.finfo(dtype).eps]]
    a = np.array([near, [[1, 1], [0, 0]], np.eye(2)])
    assert refused(name, a, dtype).tolist() == [True, True, False]
    assert refused(name, a, dtype, rcond=0).tolist() == [False, True, False]


@each_dtype
@pytest.mark.parametrize(
    ("count", "m", "n"),
    [
        (2, 130, 3),
        *(
            pytest.param(*s, marks=pytest.mark.sweep)
            for s in [(64, 900, 2), (20, 1024, 40), (4, 100_000, 4)]
        ),
    ],
)
def test_an_intercept_beside_a_constant_or_all_categories_is_dependent(count, m, n, dtype):
    rng = np.random.default_rng(m)
    categories, constant = np.eye(n)[rng.integers(1, n, (count, m))], rng.random((count, m, n))
    constant[:, :, -1] = rng.random((count, 1))
    a = np.concatenate([categories, constant])
    a[:, :, 0] = 1
    for matrices in (a, a[:, :, ::-1], transposed(a)):
        assert refused("lstsq", matrices, dtype).all()


@pytest.mark.parametrize("rows", [10_000, pytest.param(9_000_000, marks=pytest.mark.slow)])
@pytest.mark.sweep
def test_a_line_is_fitted_through_any_number_of_points(rows):
    t = np.arange(rows) % 10_000
    a, y = np.stack([np.ones(rows), t], axis=1).astype("float32"), (3 + 2 * t).astype("float32")
    [x] = checks.evaluate(mxop_ext.lstsq, [a, y])
    assert np.abs(a @ x - y).max() <= 16 * np.finfo("float32").eps * y.max()


@pytest.mark.parametrize("increasing", [False, True])
def test_a_polynomial_is_fitted_with_its_powers_in_either_order(increasing):
    a = np.vander(np.arange(100.0), 5, increasing)
    wanted = 1 / a[-1]
    [x] = checks.evaluate(mxop_ext.lstsq, [a.astype("float32"), (a @ wanted).astype("float32")])
    np.testing.assert_allclose(x, wanted, rtol=2e-3)


@each_function
@pytest.mark.parametrize("n", [3, 40])
def test_a_matrix_that_is_not_finite_is_not_called_singular(name, n):
    a = np.random.default_rng(0).standard_normal((n, n)).astype("float32")
    a[1, 1] = np.nan
    assert np.isnan(result(name, a)).any()
