import functools
import itertools
import os

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import seed as seeded
from hypothesis import strategies as st

import checks
import modes
import mxop_ext
from records.qr import RECORD, reference, well_conditioned
from records.record import transposed, with_singular_values
from sizes import BATCHES, SIDES

# `tools/run test tests/python/test_qr.py` with MXOP_TEST_SEEDS=1000 shows that nothing is flaky.
SEEDS = range(int(os.environ.get("MXOP_TEST_SEEDS", 1)))
pytestmark = [pytest.mark.kernel, pytest.mark.parametrize("seed", SEEDS)]
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
# In lanes and in blocks; tall and wide.
SHAPES = [(9, 6, 4), (9, 4, 6), (2, 70, 50), (2, 50, 70)]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
# A GPU takes the last two one by one through cuSOLVER, and all at once through its own algorithm.
each_batch = pytest.mark.parametrize("shape", [*SHAPES, (2, 4100, 3), (3, 1200, 8)], ids=str)


def assert_factorises(a, **options):
    """Checks what holds at any rank and scale, column by column."""
    q, r = checks.evaluate(mxop_ext.qr, [a], **options)
    # Householder's bound grows with m n; in practice the error follows the root of m.
    tolerance = 8 * np.sqrt(a.shape[-2]) * np.finfo(a.dtype).eps
    assert not np.tril(r, -1).any()
    wide_q, wide_r, wide_a = (m.astype(np.longdouble) for m in (q, r, a))
    assert np.abs(transposed(wide_q) @ wide_q - np.eye(q.shape[-1])).max() <= tolerance
    lengths = np.sqrt(np.sum(wide_a**2, axis=-2, keepdims=True))
    spacing = a.shape[-2] * np.finfo(a.dtype).smallest_subnormal
    assert (np.abs(wide_q @ wide_r - wide_a) <= tolerance * lengths + spacing).all()
    return q, r


def gradient(a, **options):
    """Of the sum of both factors."""
    output_grads = [np.ones(o.shape, a.dtype) for o in reference(np.zeros(a.shape))]
    function = functools.partial(mxop_ext.qr, **options)
    return modes.imperative(function, [a], ["write"], output_grads)[1][0]


@pytest.mark.sweep
def test_sizes_around_each_switch(seed):
    @seeded(seed)
    @given(
        batch=st.sampled_from(BATCHES),
        m=st.sampled_from(SIDES),
        n=st.sampled_from(SIDES),
        mode=st.sampled_from(["reduced", "r"]),
        dtype=st.sampled_from(["float32", "float64"]),
        request=st.sampled_from(["write", "add"]),
    )
    def check(batch, m, n, mode, dtype, request):
        shape = (batch if m * n < 5000 else 1, m, n)
        a = well_conditioned(np.random.default_rng(seed), shape).astype(dtype)
        # With LAPACK's signs, a head that is zero to rounding could fall either way.
        checks.check(RECORD, [a], {"mode": mode, "positive": True}, requests=[request])

    check()


@pytest.mark.parametrize("shape", [(4, 2), (3, 3), (2, 4), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("output", [0, 1], ids=["q", "r"])
def test_full_jacobian(seed, shape, output):
    a = well_conditioned(np.random.default_rng(seed), shape)
    jacobian = checks.central_differences(lambda arrays: reference(*arrays)[output], [a], 0)
    output_shape = jacobian.shape[: len(shape)]
    for position in np.ndindex(output_shape):
        output_grads = [None, None]
        output_grads[output] = np.zeros(output_shape)
        output_grads[output][position] = 1
        [row] = modes.imperative(mxop_ext.qr, [a], ["write"], output_grads)[1]
        checks.assert_matches_differences(row, jacobian[position])


@each_shape
def test_unused_output_and_numpys_signs(seed, shape):
    a = well_conditioned(np.random.default_rng(seed), shape)
    names = list(modes.MODES)
    every_mode = seed == 0 and a.size < 1000  # The modes differ above the kernels.
    for unused, mode in itertools.product([[0], [1]], names if every_mode else names[:1]):
        checks.check(RECORD, [a], {}, mode, unused=unused)


@each_dtype
@each_shape
def test_any_condition_number_and_rank(seed, shape, dtype):
    rng = np.random.default_rng(seed)
    a, k = rng.standard_normal(shape), min(shape[1:])
    a[:, :k, :k] = with_singular_values(rng, shape[:1], np.logspace(0, -20, k))
    a[:, k:] *= 1e-20
    assert_factorises(a.astype(dtype))
    a[..., 1], a[..., 3] = 0, a[..., 2]
    a[0] = 0
    _, r = assert_factorises(a.astype(dtype), mode="complete", positive=True)
    assert (np.diagonal(r, axis1=1, axis2=2) >= 0).all()


@each_dtype
@each_shape
def test_extreme_scales(seed, shape, dtype):
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    a = rng.uniform(-1, 1, shape)
    unit_columns = a / np.linalg.norm(a, axis=1, keepdims=True)
    for scale in (0.99 * info.max, info.tiny, 100 * info.smallest_subnormal):
        assert_factorises((unit_columns * scale).astype(dtype))
    for axes in ((shape[1], 1), (1, shape[2])):  # Rows, then columns, of every size.
        scales = 2.0 ** rng.integers(info.minexp, info.maxexp - 8, axes)
        assert_factorises((a * scales).astype(dtype))


@each_dtype
@pytest.mark.parametrize("shape", [(9, 6, 4), (9, 4, 6), (2, 50, 35), (1, 90, 110)], ids=str)
def test_gradient_at_extreme_scales(seed, shape, dtype):
    """Scaling A by s, Q's gradient by s g and R's by g scales A's gradient by g."""
    rng, large = np.random.default_rng(seed), 2.0 ** (0.625 * np.finfo(dtype).maxexp)
    a = well_conditioned(rng, shape)
    q_grad, r_grad = (rng.standard_normal(factor.shape) for factor in reference(a))
    function = functools.partial(mxop_ext.qr, positive=True)
    for s, g, has_q in [(large, large, 0), (1 / large, 1 / large, 0), (large, 1 / large, 1)]:
        s = np.where(np.arange(len(a)) == 1, 1, s)[:, None, None]  # Beside an ordinary matrix.
        output_grads = [
            (s * g * q_grad).astype(dtype) if has_q else None,
            (g * r_grad).astype(dtype),
        ]
        [got] = modes.imperative(function, [(s * a).astype(dtype)], ["write"], output_grads)[1]
        [expected] = RECORD.reference_gradients([has_q * q_grad, r_grad], a, positive=True)
        checks.assert_close(got / np.array(g, dtype), expected, RECORD.epsilons)


@each_dtype
@each_shape
def test_gradient_with_columns_of_every_size(seed, shape, dtype):
    rng, most = np.random.default_rng(seed), 3 * np.finfo(dtype).maxexp // 4
    a, sizes = (
        well_conditioned(rng, shape),
        2.0 ** rng.integers(-most, most, (shape[0], 1, shape[2])),
    )
    sizes[0] = 2.0**most
    sizes[0, 0, -1] = 2.0**-most  # To scale the other columns down would wipe this one out.
    q_grad, r_grad = (rng.standard_normal(factor.shape) for factor in reference(a))
    [got] = modes.imperative(
        functools.partial(mxop_ext.qr, positive=True),
        [(a * sizes).astype(dtype)],
        ["write"],
        [q_grad.astype(dtype), (r_grad / sizes).astype(dtype)],
    )[1]
    [expected] = RECORD.reference_gradients([q_grad, r_grad], a, positive=True)
    checks.assert_close(got * sizes.astype(dtype), expected, RECORD.epsilons)


@pytest.mark.sweep
def test_error_does_not_grow_with_a_very_long_column(seed):
    """Equal terms round the same way, so a running sum of them drifts."""
    index = np.arange(1_000_000)
    a = np.stack([index * 0 + 1, index % 2, 0.1 + index % 3], axis=1).astype("float32")
    q, r = checks.widen(checks.evaluate(mxop_ext.qr, [a]))
    assert np.linalg.norm(q @ r - a) <= RECORD.epsilons * np.finfo("float32").eps * np.linalg.norm(
        a
    )


@each_dtype
@pytest.mark.parametrize("size", [3, 50])
def test_signs_where_lapack_has_a_rule(seed, size, dtype):
    upper = np.triu(np.random.default_rng(seed).uniform(1, 2, (size, size)))
    tiny_tail, negative_zero_head = upper.copy(), -np.eye(size)[::-1]
    tiny_tail[1, 0] = 1e-30  # Its square underflows in float32, but it is not zero.
    for a in (upper, -upper, tiny_tail, negative_zero_head, np.zeros((size, size))):
        for got, expected in zip(checks.evaluate(mxop_ext.qr, [a.astype(dtype)]), reference(a)):
            checks.assert_close(got, expected, RECORD.epsilons)


@pytest.mark.parametrize("shape", [(5, 2), (3, 70, 20)], ids=str)
def test_complete_tall_has_values_but_no_gradient(seed, shape):
    a = modes.to_nd(well_conditioned(np.random.default_rng(seed), shape))
    a.attach_grad()
    with mx.autograd.record():
        factors = mxop_ext.qr(a, mode="complete")
    for got, expected in zip(factors, reference(a.asnumpy(), "complete")):
        checks.assert_close(got.asnumpy(), expected, RECORD.epsilons)
    with pytest.raises(mx.MXNetError, match="for mode='complete' to have a gradient, got"):
        factors[1].backward()


@each_batch
def test_singular_matrix_is_named_or_nan_alone(seed, shape):
    a = well_conditioned(np.random.default_rng(seed), (2, *shape)).astype("float32")
    clean = gradient(a)
    a[1, 0, :, 2] = 0
    with pytest.raises(mx.MXNetError, match=r"the matrix at index \(1, 0\) is singular"):
        gradient(a)
    clean[1, 0] = np.nan
    np.testing.assert_array_equal(gradient(a, check=False), clean)


@each_batch
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_bad_value_stays_in_its_matrix(seed, shape, poison):
    a = np.triu(well_conditioned(np.random.default_rng(seed), shape))
    clean = checks.evaluate(mxop_ext.qr, [a])
    a[0, 2, 0] = poison  # The only element of its tail that is not zero.
    for got, expected in zip(checks.evaluate(mxop_ext.qr, [a]), clean):
        assert np.isnan(got[0]).any()
        np.testing.assert_array_equal(got[1:], expected[1:])


@each_dtype
@pytest.mark.parametrize(
    "shape", [(40, 3, 3), (9, 8, 6), (9, 6, 8), (3, 50, 50), (2, 90, 70)], ids=str
)
def test_signs_of_permutations_with_negative_zeros(seed, shape, dtype):
    rng, (batch, m, n) = np.random.default_rng(seed), shape
    a = np.stack([np.eye(max(m, n))[rng.permutation(max(m, n))][:m, :n] for _ in range(batch)])
    for signed in (-a, a * rng.choice([-1, 1], shape)):
        for got, expected in zip(
            checks.evaluate(mxop_ext.qr, [signed.astype(dtype)]), reference(signed)
        ):
            checks.assert_close(got, expected, RECORD.epsilons)


@each_dtype
@pytest.mark.parametrize("shape", [(9000, 5), (2, 2500, 16), (1400, 41), (4, 2400, 9)], ids=str)
def test_very_tall_matrix_has_lapacks_signs_at_any_rank_and_scale(seed, shape, dtype):
    rng = np.random.default_rng(seed)
    a = well_conditioned(rng, shape)
    # So that no head is zero to rounding.
    a[..., : shape[-1], :] += np.diag(rng.choice([-0.5, 0.5], shape[-1]))
    for options, request in [({}, "write"), ({"positive": True}, "add"), ({"mode": "r"}, "write")]:
        checks.check(RECORD, [a.astype(dtype)], options, requests=[request])
    for got, expected in zip(assert_factorises(np.triu(a).astype(dtype)), reference(np.triu(a))):
        checks.assert_close(got, expected, RECORD.epsilons)
    a[..., 1], a[..., 3] = 0, a[..., 2]
    info = np.finfo(dtype)
    assert_factorises(
        (a * 2.0 ** rng.integers(info.minexp, info.maxexp - 8, shape[-1])).astype(dtype)
    )
