"""Clipping and AMP's loss scale in one process. mpi/gradients.py has them on several."""

import mxnet as mx
import numpy as np
import pytest
from mxnet.contrib import amp

from gradient_helpers import TWO, dense, norm_of, scale_losses_of
from mxop_ext import clip_global_norm, gluon
from mxop_ext.ops.squares import sums_of_squares


def after_backward(contexts, split=False, scaled=False, **options):
    mx.random.seed(0)
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Conv2D(8, 1), mx.gluon.nn.BatchNorm(), mx.gluon.nn.Dense(4))
    head = gluon.AdaFace(40, devices=contexts if split else None, **options)
    params = {**net.collect_params(), **head.collect_params()}
    for block in (net, head):
        block.initialize(ctx=contexts)
    kind = gluon.Trainer if split else mx.gluon.Trainer
    trainer = kind(params, "sgd", update_on_kvstore=False)
    array = mx.np.array if mx.is_np_array() else mx.nd.array
    images = np.random.default_rng(0).standard_normal((len(contexts), 3, 8, 2, 2), np.float32)
    labels = [array([1, 5, 30 + i], ctx=context) for i, context in enumerate(contexts)]
    with mx.autograd.record():
        rows = [net(array(part, ctx=context)) for part, context in zip(images, contexts)]
        losses = head(rows, labels) if split else list(map(head, rows, labels))
        if scaled:
            with amp.scale_loss(losses, scale_losses_of(trainer)) as losses:
                pass
    mx.autograd.backward(losses)
    return params, trainer, head


def gradients(params):
    return [[dense(g) for g in p.list_grad()] for p in params.values() if p.grad_req != "null"]


@pytest.mark.parametrize("samples", [None, 3])
@pytest.mark.parametrize("sample_rate", [1, 0.25])
@pytest.mark.parametrize(
    ("contexts", "split", "summed"),
    [(TWO[:1], False, False), *((TWO, a, b) for a in (False, True) for b in (False, True))],
)
def test_each_shard_and_each_copy_counts_once(contexts, split, summed, sample_rate, samples):
    params, trainer, head = after_backward(
        contexts, split, sample_rate=sample_rate, gradient_samples=samples
    )
    expected = norm_of(sum(copies) for copies in gradients(params))
    if summed:
        trainer.allreduce_grads()
    before = gradients(params)
    assert clip_global_norm(params, 2 * expected) == pytest.approx(expected, rel=1e-6)
    np.testing.assert_equal(gradients(params), before)
    assert clip_global_norm([*params.values()] * 2, expected / 8) == pytest.approx(expected, 1e-6)
    for got, wanted in zip(gradients(params), before):
        np.testing.assert_allclose(got, np.divide(wanted, 8), rtol=2e-6, atol=1e-30)
    for grad in (grad for weight in head.weights for grad in weight.list_grad()):
        assert sample_rate == 1 or len(grad.indices) < len(grad) / 2


@mx.util.use_np
def test_numpy_arrays():
    params, _, _ = after_backward(TWO, sample_rate=0.25)
    expected = norm_of(sum(copies) for copies in gradients(params))
    assert clip_global_norm(params, 1.0) == pytest.approx(expected, rel=1e-6)
    assert norm_of(sum(copies) for copies in gradients(params)) == pytest.approx(1, rel=1e-6)


def with_gradient(values, dtype="float32", contexts=TWO[:1]):
    param = mx.gluon.Parameter("weight", shape=np.shape(values)[1:], dtype=dtype)
    param.initialize(ctx=contexts)
    for grad, value in zip(param.list_grad(), values):
        grad[:] = value
    return param


@pytest.mark.parametrize(
    ("dtype", "size", "limit", "error"),
    [("float16", 1e4, 1e-3, 2e-3), ("float32", 1e30, 1, 1e-6), ("float64", 1e100, 1, 1e-14)],
)
def test_gradients_whose_squares_overflow(dtype, size, limit, error):
    param = with_gradient([[3 * size, 4 * size]], dtype)
    assert clip_global_norm([param], limit) == pytest.approx(5 * size, rel=error)
    np.testing.assert_allclose(dense(param.grad()), [0.6 * limit, 0.8 * limit], rtol=error)


def test_a_sparse_gradient_whose_squares_overflow_stays_sparse(capfd):
    rows = np.float32([[3e30, 0], [0, 4e30]])
    sparse = mx.nd.sparse.row_sparse_array((rows, [1, 10**9 - 1]), shape=(10**9, 2))
    sums = sums_of_squares([mx.nd.ones(3, dtype="float16"), sparse, mx.nd.full((2, 1, 2), 2)])
    np.testing.assert_allclose(sums, [3, 25e60, 16], rtol=1e-6)
    assert "fallback" not in capfd.readouterr().err


def test_parts_of_equal_norm_are_still_added():
    assert clip_global_norm([with_gradient([[3, 4], [3, -4]], contexts=TWO)], 10) == 6


def test_an_empty_sparse_gradient_and_no_parameters():
    head = gluon.ArcFace(5, in_units=2, sample_rate=0.5)
    head.initialize(ctx=TWO)
    assert clip_global_norm(head.collect_params(), 1) == clip_global_norm([], 1) == 0


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_norm_that_is_not_finite_changes_nothing(bad):
    param = with_gradient([[bad, 4]])
    with pytest.warns(UserWarning, match=f"the norm is {bad}, so nothing is clipped"):
        np.testing.assert_equal(clip_global_norm([param], 1), bad)
    np.testing.assert_equal(dense(param.grad()), [bad, 4])


def test_bad_arguments():
    param = with_gradient([[3, 4]])
    with pytest.raises(TypeError, match="list of Parameters, .* got NDArray"):
        clip_global_norm([param.grad()], 1)
    for limit in (0, np.nan, None):
        with pytest.raises(ValueError, match=f"max_norm must be a number > 0, got {limit}"):
            clip_global_norm([param], limit)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_scaled_loss_gives_the_same_clipped_step(split, unscales):
    results = []
    for scaled in (False, True):
        params, trainer, head = after_backward(TWO, split, scaled, sample_rate=0.25)
        if scaled and unscales:
            amp.unscale(trainer)
        norm = clip_global_norm(params, 1.0)
        trainer.step(1)
        results.append([norm, *(dense(p.list_data()[0]) for p in params.values())])
    for got, wanted in zip(*results):
        np.testing.assert_array_equal(got, wanted)  # The scale is a power of two.


@pytest.mark.parametrize("overflows", [False, True])
def test_gluons_own_trainer_tests_a_sampled_gradient_without_making_it_dense(overflows, capfd):
    head = gluon.ArcFace(40, in_units=4, sample_rate=0.25)
    head.initialize()
    trainer = scale_losses_of(mx.gluon.Trainer(head.collect_params(), "sgd"))
    with mx.autograd.record():
        loss = head(mx.nd.ones((1, 4)), mx.nd.zeros(1)) * (np.inf if overflows else 1)
    loss.backward()
    before = head.weight.data().asnumpy()
    trainer.step(1)
    assert "fallback" not in capfd.readouterr().err  # MXNet's notice that it makes an array dense.
    assert np.array_equal(head.weight.data().asnumpy(), before) == overflows
    assert trainer._amp_loss_scaler._next_loss_scale == 2 ** (16 - overflows)


@pytest.mark.parametrize("overflows", [False, True])
def test_a_whole_head_on_two_contexts_with_the_same_batch(overflows):
    head = gluon.ArcFace(5, in_units=4)
    head.initialize(ctx=TWO)
    trainer = scale_losses_of(mx.gluon.Trainer(head.collect_params(), "sgd"))
    with mx.autograd.record():
        losses = [head(mx.nd.ones((1, 4), c), mx.nd.zeros(1, c)) for c in TWO]
    mx.autograd.backward(losses, [mx.nd.full(1, np.inf if overflows else 1, c) for c in TWO])
    before = dense(head.weight.data(TWO[1]))
    if not overflows:
        expected = 2 * norm_of([dense(head.weight.grad(TWO[0]))])
        assert clip_global_norm(head.collect_params(), 1) == pytest.approx(expected, rel=1e-6)
    trainer.step(1)
    assert np.array_equal(dense(head.weight.data(TWO[1])), before) == overflows
