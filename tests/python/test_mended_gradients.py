"""First gradients of MXNet's own operators that the library mends, in every kind of graph."""

import contextlib
import itertools

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

import modes
from mxop_ext import batch_l2_norm_squared
from records.compare import INITIAL_GRAD, STEPS

LEGACY = ["imperative", "cached", "static_shape", "executor"]
NUMPY = ["numpy", "numpy_hybridized"]


def F(x):
    return mx.sym if isinstance(x, mx.sym.Symbol) else nd


def modes_of(name):
    return [modes.MODES[mode] for mode in (NUMPY if name.startswith("np") else LEGACY)]


def variable(values, dtype="float64"):
    array = nd.array(values, dtype=dtype)
    array.attach_grad()
    return array


def derivative(function, values, order, dtype="float64"):
    """Differentiates the sum of the function, then the sum of that gradient, and so on."""
    x = variable(values, dtype)
    with autograd.record():
        y = function(x)
        for _ in range(order - 1):
            [y] = autograd.grad(y, [x], create_graph=True)
    y.backward()
    return x.grad.asnumpy()


# The length of each row.
LENGTHS = {
    "norm": lambda x: x.norm(axis=1),
    "ours": lambda x: batch_l2_norm_squared(x).sqrt(),
    "x * x": lambda x: (x * x).sum(axis=1).sqrt(),
    "** 0.5": lambda x: (x**2).sum(axis=1) ** 0.5,
    "mean": lambda x: (2 * x.square().mean(axis=1)).sqrt(),
    "terms": lambda x: sum(part.square() for part in x.split(2, axis=1)).reshape((-1,)).sqrt(),
    "clipped": lambda x: F(x).maximum((x * (x + 0)).sum(axis=1), 0).sqrt(),
    "np.linalg.norm": lambda x: F(x).np.linalg.norm(x, axis=1),
    "np fro": lambda x: F(x).np.linalg.norm(x.reshape(-1, 1, 2), "fro", axis=(1, 2)),
    "np.sqrt": lambda x: F(x).np.sqrt((x * x).sum(axis=1)),
    "np ** 0.5": lambda x: (x**2).sum(axis=1) ** 0.5,
    "np.std": lambda x: 2**0.5 * F(x).np.concatenate([x, -x], 1).std(axis=1),
    "np.var": lambda x: (2 * F(x).np.concatenate([x, -x], 1).var(axis=1)) ** 0.5,
}


@pytest.mark.parametrize("name", LENGTHS)
def test_a_length_has_the_gradient_zero_at_zero(name):
    x = np.array([[3, 4], [0, 0], [0, 0], [np.nan, 1]], "float32")
    dy = np.array([2, 2, 0, 2], "float32")
    for mode in modes_of(name):
        _, [dx] = mode(LENGTHS[name], [x], ["write"], [dy])
        np.testing.assert_allclose(dx[:3], [[1.2, 1.6], [0, 0], [0, 0]], rtol=1e-6)
        assert np.isnan(dx[3, 0])


@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize("one_sided", [False, True])
def test_a_penalty_with_one_sample_whose_gradient_is_zero(name, one_sided):
    """The sample with the gradient w adds 2 (5 - 1) w / 5, and the other nothing."""
    x, w = variable([[1, 2], [-1, -2]], "float32"), variable([[3, 4]], "float32")
    is_numpy = name.startswith("np")
    with autograd.record(), mx.util.np_shape(is_numpy):
        y = nd.FullyConnected(x, w, num_hidden=1, no_bias=True).relu()
        [slope] = autograd.grad(y, [x], create_graph=True)
        length = LENGTHS[name](slope.as_np_ndarray() if is_numpy else slope).as_nd_ndarray()
        loss = ((length - 1).relu() if one_sided else length - 1) ** 2
        loss.backward()
    np.testing.assert_allclose(w.grad.asnumpy(), [[4.8, 6.4]], rtol=1e-6)


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("name", ["norm", "ours", "x * x", "** 0.5"])
def test_higher_derivatives_of_a_length_are_zero_at_zero(name, order):
    got = derivative(LENGTHS[name], [[0, 0], [3, 4]], order)
    # The gradients of (x + y) / r and of (x - y)^2 / r^3.
    expected = {2: [4 / 125, -3 / 125], 3: [-59 / 3125, 38 / 3125]}[order]
    np.testing.assert_allclose(got, [[0, 0], expected], rtol=1e-12)


@mx.util.use_np
@pytest.mark.parametrize("order", [None, "fro", "nuc", 1, 2])
def test_a_matrix_of_zeros_has_a_finite_gradient_of_its_norm(order):
    x = mx.np.zeros((2, 2))
    x.attach_grad()
    with autograd.record():
        y = mx.np.linalg.norm(x, order)
    y.backward()
    assert np.isfinite(x.grad.asnumpy()).all()


def test_an_overflow_still_shows_at_a_length_of_zero():
    for name in ("norm", "ours"):
        dy = np.array([np.inf], "float32")
        _, [dx] = modes.imperative(LENGTHS[name], [np.zeros((1, 2), "float32")], ["write"], [dy])
        assert np.isnan(dx).all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_roots_and_powers_at_zero(dtype):
    def slopes(function, values):
        return derivative(function, values, 1, dtype).tolist()

    assert slopes(nd.sqrt, [0, 4]) == slopes(lambda x: x**0.5, [0, 4]) == [np.inf, 0.25]
    assert slopes(lambda x: (x * x - 1).sqrt(), [1]) == [np.inf]
    assert slopes(lambda x: x.relu().sqrt(), [-1, 4]) == [0, 0.25]
    assert slopes(lambda x: (x.abs() ** 3).sum().cbrt(), [0, 0]) == [0, 0]
    assert slopes(lambda x: x**0 + x, [0, 2]) == [1, 1]
    assert slopes(nd.norm, [0, 0]) == [0, 0]
    assert derivative(lambda x: x.square().sqrt(), np.zeros((1,) * 6), 1, dtype).item() == 0


@pytest.mark.parametrize("mode", ["instance", "channel", "spatial"])
def test_l2_normalization_of_zeros(mode):
    """Near zero it is x / sqrt(eps)."""
    zeros = np.zeros((1, 2, 2))
    for order, expected in [(1, 0), (2, 2e10)]:
        got = derivative(lambda x: nd.L2Normalization(x, mode=mode) ** 2, zeros, order)
        np.testing.assert_allclose(got, expected, rtol=1e-6)


FACTORS = np.array([[-2, 0, 3], [0, 5, 0], [0, 0, 0], [2, 3, 4]], "float64")


def derivative_of_products(rows, order):
    """For each factor, the products of what is left once it and `order - 1` others are gone."""
    result = np.zeros_like(rows)
    for gone in itertools.permutations(range(rows.shape[1]), order):
        result[:, gone[0]] += np.delete(rows, gone, axis=1).prod(axis=1)
    return result


@pytest.mark.parametrize("request_", ["write", "add"])
@pytest.mark.parametrize("name", ["prod", "nanprod", "np.prod"])
def test_a_product_with_zeros(name, request_):
    def product(x):
        return (F(x).np.prod if name == "np.prod" else getattr(F(x), name))(x, axis=1)

    dy = np.arange(1.0, 5)
    expected = derivative_of_products(FACTORS, 1) * dy[:, None]
    assert expected[0].tolist() == [0, -6, 0]
    for mode in modes_of(name):
        _, [dx] = mode(product, [FACTORS], [request_], [dy])
        assert (dx == (INITIAL_GRAD + STEPS * expected if request_ == "add" else expected)).all()


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_higher_derivatives_of_a_product_with_zeros(order):
    rows = np.concatenate([FACTORS, FACTORS[[3, 3, 3, 3]] + 1], axis=1)
    got = derivative(lambda x: x.reshape(4, 2, 3).swapaxes(0, 1).prod(axis=(0, 2)), rows, order)
    np.testing.assert_allclose(got, derivative_of_products(rows, order), rtol=1e-12)


def test_a_nan_among_the_factors_shows():
    got = derivative(lambda x: x.prod(axis=1), [[np.nan, 0, 2], [-2, 0, 3]], 1)
    assert np.isnan(got[0]).all()
    assert got[1].tolist() == [0, -6, 0]


SQUARE = (3, 3)
ACCUMULATED = {
    "clip": (lambda x: x.clip(0.3, 2), SQUARE),
    "mean": (lambda x: x.mean(axis=1), SQUARE),
    "moments": (lambda x: sum(F(x).moments(x, axes=(1,))), SQUARE),
    "cumsum": (lambda x: F(x).cumsum(x, axis=1), SQUARE),
    "reverse": (lambda x: x.flip(axis=1), SQUARE),
    "split_v2": (lambda x: sum(F(x).split_v2(x, 3, axis=1)), SQUARE),
    "inverse": (lambda x: F(x).linalg.inverse(x), SQUARE),
    "gemm2": (lambda a, b: F(a).linalg.gemm2(a, b), SQUARE, SQUARE),
    "trmm": (lambda a, b: F(a).linalg.trmm(a, b), SQUARE, SQUARE),
    "np.mean": (lambda x: x.mean(axis=1), SQUARE),
    "np.linalg.norm": (lambda x: F(x).np.linalg.norm(x, axis=1), SQUARE),
    "np.trace": (lambda x: F(x).np.trace(x), SQUARE),
    "np.diff": (lambda x: F(x).np.diff(x), SQUARE),
    "np.flip": (lambda x: F(x).np.flip(x, 1), SQUARE),
    "np.rot90": (lambda x: F(x).np.rot90(x), SQUARE),
    "np.moveaxis": (lambda x: F(x).np.moveaxis(x, 0, 1), SQUARE),
    "np.hsplit": (lambda x: sum(F(x).np.hsplit(x, 3)), SQUARE),
    "np.where with a number": (lambda x: F(x).np.where(F(x).np.eye(3), 2.0, x), (3, 1)),
    "np.where": (lambda a, b: F(a).np.where(a > 1, a, b), SQUARE, (3, 1)),
    "np.tensordot": (lambda a, b: F(a).np.tensordot(a, b, ((0,), (1,))), SQUARE, SQUARE),
    "np.linalg.solve": (lambda a, b: F(a).np.linalg.solve(a, b), SQUARE, SQUARE),
    "np.matmul": (lambda a, b: F(a).np.matmul(a, b), (2, 1, 3, 3), (2, 2, 3, 3)),
}


@pytest.mark.parametrize("name", ACCUMULATED)
def test_grad_req_add_adds_what_write_writes(name):
    function, *shapes = ACCUMULATED[name]
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(0, 1, shape) + 2 * np.eye(*shape[-2:]) for shape in shapes]
    first, *_ = modes_of(name)
    with mx.util.np_shape(name.startswith("np")):
        make = mx.np.array if name.startswith("np") else nd.array
        dy = np.asarray(rng.uniform(1, 2, function(*map(make, inputs)).shape))
    _, written = first(function, inputs, ["write"] * len(inputs), [dy])
    for mode in modes_of(name):
        _, added = mode(function, inputs, ["add"] * len(inputs), [dy])
        for got, gradient in zip(added, written):
            np.testing.assert_allclose(got, INITIAL_GRAD + STEPS * gradient, rtol=1e-12)


RECORDED = {
    "astype": lambda x: x.astype("float64"),
    "as_in_context": lambda x: x.as_in_context(mx.cpu(1)),
    "boolean_mask": lambda x: nd.contrib.boolean_mask(x, nd.array([1, 0])),
    "SoftmaxOutput": lambda x: nd.SoftmaxOutput(x, nd.zeros((2, 1, 3)), preserve_shape=True),
    "Crop": lambda x: nd.Crop(x, h_w=(2, 2)),
    "SpatialTransformer": lambda x: nd.SpatialTransformer(
        x, nd.ones((2, 6)) / 3, (2, 2), "affine", "bilinear"
    ),
}


@pytest.mark.parametrize("name", RECORDED)
def test_grad_req_add_through_a_recorded_call(name):
    gradients = []
    for grad_req in ("write", "add"):
        x = nd.arange(18).reshape(2, 1, 3, 3) / 9
        x.attach_grad(grad_req)
        for _ in range(2):
            with autograd.record():
                y = RECORDED[name](x)
            y.backward()
        gradients.append(x.grad.asnumpy())
    assert gradients[0].any()
    np.testing.assert_allclose(gradients[1], 2 * gradients[0], rtol=1e-6)


@pytest.mark.parametrize("mode", LEGACY)
def test_selu(mode):
    x = np.array([-3, -1, 2], "float32")
    _, [dx] = modes.MODES[mode](
        lambda x: F(x).LeakyReLU(x, act_type="selu"), [x], ["write"], [np.ones_like(x)]
    )
    np.testing.assert_allclose(dx, 1.050701 * np.where(x > 0, 1, 1.673263 * np.exp(x)), rtol=1e-5)


FLAGS = [
    {"active": False},
    {"inline_limit": 0},
    {"static_alloc": True},
    {"static_alloc": True, "static_shape": True},
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("flags", FLAGS, ids=str)
@pytest.mark.parametrize("backward_trains", [True, False])
def test_gradients_of_a_prediction_between_training_steps(backward_trains, flags, dtype):
    """Only the forward pass's mode counts."""
    norm, network = nn.BatchNorm(epsilon=0, momentum=0.5, in_channels=1), nn.HybridSequential()
    unchanged = nn.HybridLambda(lambda F, x: x * 1)  # static_shape treats inner layers apart.
    network.add(unchanged, norm, nn.MaxPool2D((1, 2)), unchanged)
    network.initialize()
    network.cast(dtype)
    network.hybridize(**flags)
    x = variable([[[[0, 6, 8, 2]]]], dtype)
    for training in (False, True, False, True):
        mean, variance = (p.data().asscalar() for p in (norm.running_mean, norm.running_var))
        with autograd.record(training):
            y = network(x)
        y.backward(train_mode=backward_trains)
        chosen, z = np.array([0, 1, 1, 0]), np.array([-4, 2, 4, -2]) / 10**0.5
        if training:
            expected, mean = (chosen - 0.5 - z * np.mean(z * chosen)) / 10**0.5, (mean + 4) / 2
        else:
            expected = chosen / variance**0.5
        np.testing.assert_allclose(x.grad.asnumpy().ravel(), expected, atol=1e-6)
        np.testing.assert_allclose(norm.running_mean.data().asscalar(), mean, rtol=1e-6)


@pytest.mark.parametrize("flags", FLAGS[:2], ids=str)
def test_gradient_of_a_prediction_of_sync_batch_norm(flags):
    norm = mx.gluon.contrib.nn.SyncBatchNorm(in_channels=1, num_devices=1, epsilon=3)
    norm.initialize()
    norm.hybridize(**flags)
    x = variable([[1], [2], [6]], "float32")
    with autograd.record(train_mode=False):
        y = norm(x)
    y.backward()
    np.testing.assert_allclose(x.grad.asnumpy(), 0.5, rtol=1e-6)
    assert norm.running_mean.data().asscalar() == 0


def test_gradient_of_a_prediction_in_an_executor():
    symbol = mx.sym.BatchNorm(mx.sym.var("x"), eps=0.5, name="norm")
    bound = symbol.simple_bind(mx.current_context(), x=(3, 1))
    bound.aux_dict["norm_moving_var"][:] = 3.5
    bound.forward(is_train=False, x=nd.array([[1], [2], [6]]))
    bound.backward(nd.ones((3, 1)))
    np.testing.assert_allclose(bound.grad_dict["x"].asnumpy(), 0.5, rtol=1e-6)
    assert bound.aux_dict["norm_moving_mean"].asscalar() == 0


CONSTANTS = {
    "percentile": lambda x: F(x).np.percentile(x, 30.0),
    "quantile": lambda x: F(x).np.quantile(x, 0.3),
    "pinv": lambda x: F(x).np.linalg.pinv(x),
    "eigvals": lambda x: F(x).np.linalg.eigvals(x),
    "eigvalsh": lambda x: F(x).np.linalg.eigvalsh(x),
    "eig": lambda x: F(x).np.linalg.eig(x)[0],
    "eigh": lambda x: F(x).np.linalg.eigh(x)[1],
}


@pytest.mark.parametrize("mode", NUMPY)
@pytest.mark.parametrize("name", CONSTANTS)
def test_a_function_without_a_gradient_is_refused_only_where_one_arrives(name, mode):
    def gradient(function):
        x = np.array([[2, 1], [1, 3]], "float32")
        return modes.MODES[mode](function, [x], ["write"], [np.ones_like(x)])[1][0]

    constant = CONSTANTS[name]
    with pytest.raises(ValueError, match=f"no gradient for .*{name}.* detach it"):
        gradient(lambda x: x * constant(x))
    with contextlib.suppress(ValueError):  # Other arrays of the pass hold the error too.
        nd.waitall()
    kept = gradient(lambda x: F(x).np.where(x < 100 + 2 * constant(x), x, 0.0))
    assert kept.tolist() == [[1, 1], [1, 1]]


def test_a_graph_that_uses_only_the_eigenvectors_computes_them():
    x = np.array([[2, 1], [1, 2]], "float32")
    with mx.util.np_shape(), mx.util.np_array():
        block = modes.Block(lambda x: F(x).np.linalg.eigh(x)[1] ** 2)
        block.hybridize()
        np.testing.assert_allclose(block(mx.np.array(x)).asnumpy(), 0.5, rtol=1e-6)


def test_a_transposed_convolution_that_mxnet_gets_wrong_is_refused():
    def spread(dtype):
        x, w = (nd.array([[[1, 2]]], mx.cpu(), dtype) for _ in range(2))
        y = nd.Deconvolution(x, w, kernel=(2,), stride=(2,), dilate=(2,), num_filter=1)
        return y.asnumpy().ravel().tolist()

    assert spread("float32") == [1, 0, 4, 0, 4]
    with pytest.raises(mx.MXNetError, match="stride with a dilation rightly only in float32"):
        spread("float64")


@mx.util.use_np_shape
def test_the_sum_of_nothing_is_zero():
    assert mx.nd.sum(mx.nd.zeros((2, 0)), axis=1).asnumpy().tolist() == [0, 0]
