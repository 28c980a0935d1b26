"""OrthogonalDense, patch_np_linalg, and the example that uses the linear algebra."""

import mxnet as mx
import numpy as np
import pytest

import checks
import learn_subspace
import modes
import mxop_ext
from mxop_ext.gluon import OrthogonalDense
from records.qr import reference

both_ways = pytest.mark.parametrize("hybridize", [False, True])


def fit(block, loss_of, steps=300):
    trainer = mx.gluon.Trainer(block.collect_params(), "adam", {"learning_rate": 0.03})
    for _ in range(steps):
        with mx.autograd.record():
            loss = loss_of()
        loss.backward()
        trainer.step(1)
    return loss.asnumpy().item()


@both_ways
@pytest.mark.parametrize(("units", "in_units"), [(3, 7), (7, 3)])
def test_orthogonal_dense_learns_an_isometry_and_stays_orthonormal(units, in_units, hybridize):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((7, 3)))[0]
    target = basis if units > in_units else basis.T
    x = rng.standard_normal((64, in_units))
    layer = OrthogonalDense(units, in_units=in_units)
    layer.initialize(mx.init.Normal(0.5))
    layer.hybridize(hybridize)
    inputs, outputs = mx.nd.array(x), mx.nd.array(x @ target.T + 1)
    assert fit(layer, lambda: ((layer(inputs) - outputs) ** 2).mean()) < 1e-4
    weight = layer.orthonormal_weight().asnumpy()
    np.testing.assert_allclose(np.linalg.svd(weight, compute_uv=False), 1, rtol=1e-6)
    np.testing.assert_allclose(weight, target, atol=0.02)


@both_ways
@pytest.mark.parametrize("numpy_mode", [False, True])
def test_orthogonal_dense_options(hybridize, numpy_mode):
    x = np.random.default_rng(0).standard_normal((2, 3, 5))
    with mx.util.np_shape(numpy_mode), mx.util.np_array(numpy_mode):
        layer = OrthogonalDense(4, in_units=5, activation="relu", use_bias=False, flatten=False)
        layer.initialize()
        layer.cast("float64")
        layer.hybridize(hybridize)
        got = layer((mx.np.array if numpy_mode else mx.nd.array)(x, dtype="float64")).asnumpy()
        q, _ = reference(layer.weight.data().asnumpy().T, positive=True)
    checks.assert_close(got, np.maximum(x @ q, 0), 64)


@pytest.mark.parametrize("numpy_mode", [False, True])
@pytest.mark.parametrize(
    ("units", "options"),
    [
        (4, {"in_units": 15, "bias_initializer": "ones"}),
        (7, {"in_units": 5, "activation": "softsign", "use_bias": False, "flatten": False}),
    ],
)
def test_to_dense_is_an_independent_plain_layer(units, options, numpy_mode):
    x = np.random.default_rng(0).standard_normal((2, 3, 5))
    with mx.util.np_shape(numpy_mode), mx.util.np_array(numpy_mode):
        layer = OrthogonalDense(units, **options)
        layer.initialize(ctx=[mx.cpu(1), mx.cpu(2)])
        layer.cast("float64")
        data = (mx.np.array if numpy_mode else mx.nd.array)(x, dtype="float64", ctx=mx.cpu(2))
        with mx.autograd.record():
            expected, dense = layer(data).asnumpy(), layer.to_dense()
        layer.weight.data(mx.cpu(2))[:] = 0
        assert type(dense) is mx.gluon.nn.Dense
        checks.assert_close(dense(data).asnumpy(), expected, 64)


@pytest.mark.parametrize(("units", "in_units"), [(2, 4), (4, 2)])
def test_gradient_penalty_through_orthogonal_dense(units, in_units):
    rng = np.random.default_rng(0)
    layer = OrthogonalDense(units, in_units=in_units, activation="sigmoid", dtype="float64")
    layer.initialize()
    parameters = [layer.weight, layer.bias]
    x = modes.to_nd(rng.standard_normal((3, in_units)))
    x.attach_grad()

    def penalty(values):
        for parameter, value in zip(parameters, values):
            parameter.set_data(modes.to_nd(value))
        with mx.autograd.record():
            [grad] = mx.autograd.grad(layer(x), [x], create_graph=True)
            squares = mxop_ext.batch_l2_norm_squared(grad)
        squares.backward()
        return squares.asnumpy().sum()

    values = [rng.standard_normal(parameter.shape) for parameter in parameters]
    differences = [checks.central_differences(penalty, values, index) for index in range(2)]
    penalty(values)
    for parameter, expected in zip(parameters, differences):
        checks.assert_matches_differences(parameter.grad().asnumpy(), expected)


def test_orthogonal_dense_exports(tmp_path):
    layer = OrthogonalDense(2, in_units=3)
    layer.initialize()
    layer.hybridize()
    expected = layer(mx.nd.ones((1, 3))).asnumpy()
    layer.export(f"{tmp_path}/net")
    imported = mx.gluon.SymbolBlock.imports(
        f"{tmp_path}/net-symbol.json", ["data"], f"{tmp_path}/net-0000.params"
    )
    np.testing.assert_array_equal(imported(mx.nd.ones((1, 3))).asnumpy(), expected)


def test_orthogonal_dense_needs_its_width():
    with pytest.raises(ValueError, match="in_units must be an integer >= 1, got 0"):
        OrthogonalDense(3, in_units=0)


@both_ways
@mx.util.use_np
def test_block_written_for_mxnet_2_trains(hybridize):
    class Factors(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.offset = self.params.get("offset", shape=(2, 3), init="zeros")

        def hybrid_forward(self, F, data, offset):
            _, r = F.np.linalg.qr(data + offset)
            return r + F.np.linalg.qr(data + offset, "r")

    mxop_ext.patch_np_linalg()
    mxop_ext.patch_np_linalg()
    block = Factors()
    block.initialize()
    block.hybridize(hybridize)
    data = mx.np.array([[3, 1, 2], [4, 2, 1]])
    target = 2 * mx.np.linalg.qr(data + 0.3)[1]
    assert fit(block, lambda: ((block(data) - target) ** 2).sum()) < 1e-6


def test_second_order_through_a_block_that_mxnet_inlines():
    block = modes.Block(mxop_ext.inv)
    block.hybridize()
    x = mx.nd.array([[2.0]])
    x.attach_grad()
    with mx.autograd.record():
        [grad] = mx.autograd.grad(block(x), [x], create_graph=True)
    grad.backward()
    assert x.grad.asnumpy().item() == 2 / 2**3


def test_subspace_example_finds_the_principal_components():
    learned, best = learn_subspace.main()
    assert best <= learned < 1.01 * best


def test_unknown_activation_is_refused_at_once():
    with pytest.raises(ValueError, match="activation must be None or one of relu, .* got 'gelu'"):
        mxop_ext.gluon.OrthogonalDense(2, in_units=3, activation="gelu")


def test_a_float64_input_widens_the_float32_parameters():
    layer = OrthogonalDense(3, in_units=8, bias_initializer="ones")
    layer.initialize()
    got = layer(mx.nd.ones((2, 8), dtype="float64")).asnumpy()
    wanted = layer.orthonormal_weight().asnumpy().astype("float64").sum(axis=1) + 1
    np.testing.assert_allclose(got, [wanted] * 2, rtol=1e-12)
