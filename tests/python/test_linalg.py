"""inv, matmul and batch_l2_norm_squared beyond the contract, and QR's known values."""

import functools
import itertools

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import checks
import modes
import mxop_ext
from records import batch_l2_norm_squared, inv, matmul, qr
from records.record import with_singular_values
from sizes import BATCHES, SIDES

pytestmark = pytest.mark.kernel
DTYPES = ["float32", "float64"]
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
requests = st.sampled_from(["write", "add"])


def check_example(record, example, dtype, request="write"):
    inputs = record.inputs(example, dtype)
    checks.check(record, inputs, example.options, requests=[request] * record.differentiable)


@each_dtype
@pytest.mark.parametrize("family", ["qr", "inv", "matmul"])
@pytest.mark.sweep
def test_every_square_size(family, dtype):
    for n in SIDES:
        batch = 15 if n <= 50 else 1  # Nearly fills the last vector, whatever its width.
        record, example = {
            "qr": (qr.RECORD, qr.example(batch, n, n, positive=True)),
            "inv": (inv.RECORD, inv.example(batch, n=n)),
            "matmul": (matmul.RECORD, matmul.example((batch, n, n), (batch, n, n))),
        }[family]
        check_example(record, example, dtype)


@given(st.sampled_from(BATCHES), st.sampled_from(SIDES[:50]), st.sampled_from(DTYPES), requests)
def test_inv_batches_that_do_not_fill_a_vector(batch, n, dtype, request_):
    check_example(inv.RECORD, inv.example(batch, n=n), dtype, request_)


@each_dtype
@pytest.mark.parametrize("n", [12, 100, 200])
def test_inv_error_follows_the_condition_number(n, dtype):
    condition = 1e4 if dtype == "float32" else 1e10
    values = np.geomspace(1, 1 / condition, n)
    a = with_singular_values(np.random.default_rng(0), (8,), values).astype(dtype)
    [got] = checks.evaluate(mxop_ext.inv, [a])
    checks.assert_close(got, np.linalg.inv(a.astype("float64")), condition)


@each_dtype
@pytest.mark.parametrize("n", [5, 70])
def test_inv_of_scaled_permutations_is_exact(n, dtype):
    rng = np.random.default_rng(0)
    scales = 2.0 ** rng.integers(-100, 100, (9, n, 1))
    a = np.stack([np.eye(n)[rng.permutation(n)] for _ in range(9)])
    [got] = checks.evaluate(mxop_ext.inv, [(scales * a).astype(dtype)])
    np.testing.assert_array_equal(got, (a / scales).transpose(0, 2, 1))


@each_dtype
@pytest.mark.parametrize("n", [3, 9, 70])
@pytest.mark.parametrize("fault", ["equal rows", "zero row", "zero column"])
def test_singular_matrix_is_named_or_nan_alone(n, fault, dtype):
    a = np.random.default_rng(0).standard_normal((19, n, n)).astype(dtype)
    unchecked = functools.partial(mxop_ext.inv, check=False)
    [clean], [clean_grad] = modes.imperative(unchecked, [a], ["write"], [np.ones_like(a)])
    for item in (17, 5):
        if fault == "zero column":
            a[item, :, 1] = 0
        else:
            a[item, -1] = a[item, 0] if fault == "equal rows" else 0
        clean[item] = clean_grad[item] = np.nan
    with pytest.raises(mx.MXNetError, match="the matrix at index 5 is singular"):
        checks.evaluate(mxop_ext.inv, [a])
    [got], [grad] = modes.imperative(unchecked, [a], ["write"], [np.ones_like(a)])
    np.testing.assert_array_equal(got, clean)
    np.testing.assert_array_equal(grad, clean_grad)


@pytest.mark.parametrize("n", [3, 70])
def test_nan_beside_zeros_is_not_called_singular(n):
    a = np.eye(n)[::-1].copy()
    a[-1, 0] = np.nan
    assert np.isnan(checks.evaluate(mxop_ext.inv, [a])[0]).any()


@st.composite
def matmul_examples(draw):
    m, k, n = (draw(st.sampled_from([1, 2, 3, 7, 12, 17])) for _ in range(3))
    flags = draw(st.sets(st.sampled_from(["transa", "transb", "transout"])))
    batch = draw(st.lists(st.sampled_from([1, 2, 3, 9]), max_size=3))

    def operand(rows, cols, flag):
        if draw(st.integers(0, 5)) == 0:
            return (k,)
        axes = [draw(st.sampled_from([n, 1])) for n in batch[draw(st.integers(0, len(batch))) :]]
        return (*axes, cols, rows) if flag in flags else (*axes, rows, cols)

    return matmul.example(operand(m, k, "transa"), operand(k, n, "transb"), *flags)


@each_dtype
@pytest.mark.parametrize("request_", ["write", "add"])
@given(example=matmul_examples())
def test_matmul_broadcasts_and_flags(example, dtype, request_):
    check_example(matmul.RECORD, example, dtype, request_)


@each_dtype
def test_matmul_of_every_tiny_shape(dtype):
    flag_sets = itertools.cycle([(), ("transa",), ("transb", "transout"), ("transout",)])
    for (m, k, n), flags in zip(itertools.product([1, 2, 3, 4, 2], repeat=3), flag_sets):
        a, b = (k, m) if "transa" in flags else (m, k), (n, k) if "transb" in flags else (k, n)
        check_example(matmul.RECORD, matmul.example((19, *a), (19, *b), *flags), dtype, "add")


@each_dtype
@pytest.mark.parametrize("rows", [1, 4, 5, 16, 17])
def test_matmul_by_4_by_4_matrices(rows, dtype):
    """Broadcast axes of 1 may also be folded into the matrices, and change their strides."""
    flag_sets = itertools.product(["", "transa"], ["", "transb"], ["", "transout"])
    for flags, request in zip(flag_sets, itertools.cycle(["write", "add", "add"])):
        a = (4, rows) if flags[0] else (rows, 4)
        for left, right in [((9,), (9,)), ((), (9,)), ((3, 4), (3, 1))]:
            example = matmul.example((*left, *a), (*right, 4, 4), *filter(None, flags))
            check_example(matmul.RECORD, example, dtype, request)
    for a, b in [((3, 1, rows, 4), (3, 4, 4, 1)), ((3, 4, rows, 1), (3, 4, 1, 4))]:
        check_example(matmul.RECORD, matmul.example(a, b), dtype)


@each_dtype
@pytest.mark.parametrize(
    ("m", "k", "n"), [(3, 3, 1), (3, 3, 3), (1, 1, 2), (20, 33, 1), (33, 20, 5)]
)
def test_matmul_with_a_shared_operand(m, k, n, dtype):
    """The batch is folded by strides or by copies, and the last stack of copies is a short one."""
    flag_sets = itertools.product(["", "transa"], ["", "transb"], ["", "transout"])
    for flags, request in zip(flag_sets, itertools.cycle(["write", "add", "add"])):
        for rows, cols, left, right in [
            (m, n, (), (497,)),
            (n, m, (9, 2), (2,)),
            (m, n, (2, 1), (9,)),
        ]:
            a, b = (k, rows) if flags[0] else (rows, k), (cols, k) if flags[1] else (k, cols)
            example = matmul.example((*left, *a), (*right, *b), *filter(None, flags))
            check_example(matmul.RECORD, example, dtype, request)


@pytest.mark.parametrize("request_", ["write", "add"])
@pytest.mark.parametrize(("terms", "side"), [(100_000, 2), (70, 52)])
def test_gradient_of_a_broadcast_operand_does_not_drift(terms, side, request_):
    inputs = [np.ones((side, side), "float32"), np.full((terms, side, side), 0.1, "float32")]
    output_grads = [np.ones_like(inputs[1])]
    got = modes.imperative(mxop_ext.matmul, inputs, [request_, "null"], output_grads)[1][0]
    value = np.full((side, side), terms * side * float(np.float32(0.1)))
    total = value if request_ == "write" else modes.INITIAL_GRAD + modes.STEPS * value
    checks.assert_close(got, total, max(terms**0.5 / 2, matmul.RECORD.epsilons))


@pytest.mark.sweep
@pytest.mark.parametrize("flags", [(), ("transa",), ("transb",), ("transa", "transb")], ids=str)
def test_very_deep_product_does_not_drift(flags):
    """Equal terms round the same way."""
    depth = 2_000_000
    a = np.ones((depth, 2) if "transa" in flags else (2, depth), "float32")
    b = np.full((2, depth) if "transb" in flags else (depth, 2), 0.1, "float32")
    [got] = checks.evaluate(mxop_ext.matmul, [a, b], **dict.fromkeys(flags, True))
    checks.assert_close(got, np.full((2, 2), depth * float(b[0, 0])), 2 * matmul.RECORD.epsilons)


def test_two_outputs_may_not_share_memory():
    both = mx.nd.ones((2, 2))
    mx.nd.mxop_qr(mx.nd.eye(2), out=[both, both])
    with pytest.raises(
        mx.MXNetError, match="output1 must have memory of its own, got that of output0"
    ):
        both.wait_to_read()


def test_scalar_constant_is_refused():
    with pytest.raises(ValueError, match="mxop_matmul: b must have at least one axis"):
        mxop_ext.matmul(mx.nd.ones(1), np.array(2.0))


@pytest.mark.parametrize("dtypes", list(itertools.permutations(DTYPES)), ids=str)
@pytest.mark.parametrize("request_", ["write", "add"])
@given(example=matmul_examples())
def test_matmul_of_mixed_types(example, dtypes, request_):
    inputs = [a.astype(dtype) for a, dtype in zip(matmul.RECORD.inputs(example), dtypes)]
    [expected] = map(np.atleast_1d, matmul.reference(*checks.widen(inputs), **example.options))
    output_grads = checks.random_output_grads([expected], "float64")
    function = functools.partial(mxop_ext.matmul, **example.options)
    [got], grads = modes.imperative(function, inputs, [request_] * 2, output_grads)
    assert [got.dtype, *(grad.dtype for grad in grads)] == ["float64", *dtypes]
    checks.assert_close(got, expected, matmul.RECORD.epsilons)
    values = matmul.reference_gradients(output_grads, *checks.widen(inputs), **example.options)
    for grad, value in zip(grads, values):
        total = value if request_ == "write" else modes.INITIAL_GRAD + modes.STEPS * value
        checks.assert_close(grad, total, matmul.RECORD.epsilons)


def test_matmul_second_order_of_mixed_types():
    a, b = mx.nd.array([[1, 2]]), mx.nd.array([[3], [4]], dtype="float64")
    for array in (a, b):
        array.attach_grad()
    with mx.autograd.record():
        [a_grad] = mx.autograd.grad(mxop_ext.matmul(a, b), [a], create_graph=True)
    a_grad.backward(mx.nd.array([[5, 6]]))
    np.testing.assert_array_equal(b.grad.asnumpy(), [[5], [6]])


@pytest.mark.parametrize("array", [mx.nd.array, mx.np.array])
def test_matmul_takes_a_numpy_constant_on_either_side(array):
    constant, x = np.array([[1.0, 2], [3, 4]]), array([1, 10])
    for operands, expected in (((constant, x), [21, 43]), ((x, constant), [31, 42])):
        product = mxop_ext.matmul(*operands)
        assert (type(product), product.dtype) == (type(x), np.float64)
        np.testing.assert_array_equal(product.asnumpy(), expected)


def test_matmul_infers_the_shared_axis_of_a_deferred_weight():
    product = mxop_ext.matmul(mx.sym.var("x"), mx.sym.var("w", shape=(7, 0)), transb=True)
    assert product.infer_shape(x=(2, 5, 3))[:2] == ([(2, 5, 3), (7, 3)], [(2, 5, 7)])


@mx.util.use_np
def test_matmul_refuses_a_scalar():
    with pytest.raises(mx.MXNetError, match=r"b must have at least one axis, got \(\)"):
        mxop_ext.matmul(mx.np.ones(1), mx.np.ones(()))


@given(st.sampled_from(BATCHES), st.sampled_from(SIDES), st.sampled_from(DTYPES), requests)
def test_norm_sizes(rows, cols, dtype, request_):
    record = batch_l2_norm_squared.RECORD
    check_example(record, batch_l2_norm_squared.example(rows, cols), dtype, request_)


@each_dtype
@pytest.mark.sweep
def test_norm_gradient_that_is_written_past_the_caches(dtype):
    check_example(batch_l2_norm_squared.RECORD, batch_l2_norm_squared.example(14001, 301), dtype)


def test_norm_of_a_long_row_does_not_stall():
    x = np.full((1, 5_000_000), 0.1, "float32")
    [got] = checks.evaluate(mxop_ext.batch_l2_norm_squared, [x])
    assert got[0] == pytest.approx(x.size * float(x[0, 0]) ** 2, rel=2e-6)


def test_gradient_penalty_of_the_norm():
    x = mx.nd.array([[1, 2], [3, 4]])
    x.attach_grad()
    with mx.autograd.record():
        [grad] = mx.autograd.grad(mxop_ext.batch_l2_norm_squared(x), [x], create_graph=True)
        penalty = mxop_ext.batch_l2_norm_squared(grad)
    penalty.backward()
    np.testing.assert_array_equal(x.grad.asnumpy(), 8 * x.asnumpy())


def test_qr_sum_of_squares_of_r_has_gradient_2a():
    a = np.array([[3.0, 1, 2], [4, 2, 1]])
    _, [grad] = modes.imperative(
        lambda x: mxop_ext.qr(x)[1] ** 2, [a], ["write"], [np.ones((2, 3))]
    )
    checks.assert_close(grad, 2 * a, 16)


def test_qr_of_full_rank_without_a_gradient_leaves_an_accumulated_gradient_alone():
    a = mx.nd.array([[1, 2, 0], [0, 0, 1]])
    a.attach_grad("add")
    a.grad[:] = 3
    with mx.autograd.record():
        r = mxop_ext.qr(a, mode="r")
    np.testing.assert_array_equal(r.asnumpy(), a.asnumpy())
    with pytest.raises(mx.MXNetError, match="independent leading columns to have a gradient"):
        r.backward()
    np.testing.assert_array_equal(a.grad.asnumpy(), 3)
