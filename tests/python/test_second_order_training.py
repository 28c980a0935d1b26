"""Second derivatives in the code that people write: penalties and MAML on whole networks."""

import functools

import mxnet as mx
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mxnet import autograd, nd
from mxnet.gluon import nn

import checks
import modes
import mxop_ext
from mxop_ext import batch_l2_norm_squared, gluon

INLINED = {"inline_limit": 10**6}


def variable(values, dtype="float64"):
    array = nd.array(values, dtype=dtype)
    array.attach_grad()
    return array


def second_derivative(function, x):
    """The gradient of the sum of the gradient of the sum."""
    with autograd.record():
        [slope] = autograd.grad(function(x), [x], create_graph=True)
    slope.backward()
    return x.grad.asnumpy()


def penalty(function, x, create_graph=True, training=True):
    x.attach_grad()
    with autograd.record(training):
        y = function(x)
        [slope] = autograd.grad(y, [x], create_graph=create_graph, train_mode=training)
        return batch_l2_norm_squared(slope).sum() + y.sum()


def assert_near(got, expected, tolerance):
    expected = np.asarray(expected)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_matches_a_difference(loss, arrays, gradients, step=1e-6, tolerance=1e-6):
    """Along one random direction for each array."""
    for seed, (array, gradient) in enumerate(zip(arrays, gradients)):
        direction = np.random.default_rng(seed).standard_normal(array.shape)
        start, values = array.asnumpy(), []
        for moved in (start + step * direction, start - step * direction, start):
            array[:] = moved
            values.append(loss().asscalar())
        expected, terms = (values[0] - values[1]) / (2 * step), gradient * direction
        assert abs(terms.sum() - expected) <= tolerance * max(1, np.linalg.norm(terms)), seed


def trained(block):
    return [p for p in block.collect_params().values() if p.grad_req != "null"]


def test_dense_layer_gives_the_values_worked_by_hand():
    x, w = variable([[1, 2]], "float32"), variable([[0.5, -1], [0.25, 0.75]], "float32")
    with autograd.record():
        y = nd.FullyConnected(x, w, num_hidden=2, no_bias=True)
        [slope] = autograd.grad(batch_l2_norm_squared(y), [x], create_graph=True)
        loss = batch_l2_norm_squared(slope)
    loss.backward()
    assert x.grad.asnumpy().tolist() == [[-7.8125, 35.9375]]
    assert w.grad.asnumpy().tolist() == [[-20, -81.25], [11.875, 71.875]]


def _convolutions():
    """With 16 channels, oneDNN keeps arrays in blocked layouts of its own."""
    return [
        nn.Conv2D(16, 3, padding=1),
        nn.Activation("tanh"),
        nn.MaxPool2D(3, 2, 1),
        nn.Conv2D(32, 3, padding=1, groups=2, use_bias=False),
        nn.BatchNorm(),
        nn.Activation("relu"),
        nn.AvgPool2D(),
        nn.Conv2DTranspose(16, 4, 2, 1),
        nn.LayerNorm(axis=1),
        nn.ELU(),
        nn.GlobalAvgPool2D(),
        nn.Dense(3),
        nn.Swish(),
    ]


def _residual():
    vision = mx.gluon.model_zoo.vision
    return [
        nn.Conv2D(16, 3, padding=1),
        vision.BasicBlockV1(16, 1),
        vision.BottleneckV2(32, 2, downsample=True),
        nn.Flatten(),
        nn.Dense(2),
    ]


def _ours_among_stock_layers():
    def linear_algebra(F, x):
        matrix = F.tanh(x.reshape((0, 2, 2)))
        gram = mxop_ext.matmul(matrix, matrix, transb=True)
        product = mxop_ext.matmul(mxop_ext.inv(F.exp(gram)), mxop_ext.qr(matrix)[1]) * gram
        fitted = mxop_ext.lstsq(F.concat(gram, F.cos(matrix), dim=2), product)
        return F.concat(mxop_ext.solve(F.exp(gram), product), fitted, dim=1)

    return [
        nn.Conv2D(2, 3, strides=2),
        gluon.OrthogonalDense(4, in_units=18, activation="softrelu"),
        nn.HybridLambda(linear_algebra),
    ]


def _linear_systems():
    def solutions(F, x):
        matrix = F.tanh(x.reshape((0, 2, 2)))
        regular = F.broadcast_add(matrix, 3 * F.eye(2))
        return mxop_ext.lstsq(F.concat(regular, matrix, dim=2), mxop_ext.solve(regular, matrix))

    return [nn.Dense(4), nn.HybridLambda(solutions)]


def _network(layers, dtype):
    mx.random.seed(0)
    np.random.seed(0)
    network = nn.HybridSequential()
    network.add(*layers())
    network.initialize(mx.init.Xavier(magnitude=6))
    images = nd.random.normal(shape=(3, 3, 8, 8))
    network(images)
    for shift in network.collect_params(
        ".*(bias|beta)"
    ).values():  # Zeros would sit on relu's kink.
        shift.set_data(nd.random.normal(0, 0.1, shift.shape))
    network.cast(dtype)
    return network, images.astype(dtype)


def _gradients_of_penalty(network, images, training):
    penalty(network, images, training=training).backward(train_mode=training)
    return [images.grad.asnumpy(), *(p.grad().asnumpy() for p in trained(network))]


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_goes_by_the_mode_of_its_forward_pass(training):
    gradients = []
    for backward_trains in (True, False):
        network, images = _network(_convolutions, "float64")
        images.attach_grad()
        with autograd.record(training):
            y = network(images)
            [slope] = autograd.grad(y, [images], create_graph=True, train_mode=backward_trains)
            total = batch_l2_norm_squared(slope).sum()
        total.backward(train_mode=backward_trains)
        gradients.append(images.grad.asnumpy())
    assert np.abs(gradients[0]).max() > 0
    np.testing.assert_array_equal(*gradients)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layers", [_convolutions, _residual, _ours_among_stock_layers])
def test_penalty_on_a_network(layers, training):
    network, images = _network(layers, "float64")
    expected = _gradients_of_penalty(network, images, training)
    assert_matches_a_difference(
        lambda: penalty(network, images, create_graph=False, training=training),
        [images, *(p.data() for p in trained(network))],
        expected,
    )
    scale = max(np.abs(gradient).max() for gradient in expected)
    for hybridize in (False, True):
        network, images = _network(layers, "float32")
        network.hybridize(hybridize, **INLINED)
        for _ in range(2):  # oneDNN reorders the weights in the first step.
            for got, wanted in zip(_gradients_of_penalty(network, images, training), expected):
                np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * scale)


CHANNELS = st.sampled_from([1, 3, 8, 16])


@given(
    transposed=st.booleans(),
    channels=st.tuples(CHANNELS, CHANNELS),
    groups=st.sampled_from([1, 2, 16]),
    axes=st.integers(1, 2),
    kernel=st.integers(1, 4),
    stride=st.integers(1, 2),
    request_=st.sampled_from(["write", "add"]),
)
@example(transposed=True, channels=(16, 1), groups=1, axes=2, kernel=4, stride=2, request_="write")
def test_float32_convolutions_match_float64(
    transposed, channels, groups, axes, kernel, stride, request_
):
    """oneDNN chooses its layouts, and MXNet its way to convert them, by the channels."""
    kinds = (nn.Conv1DTranspose, nn.Conv2DTranspose) if transposed else (nn.Conv1D, nn.Conv2D)
    in_channels, filters = (groups * count for count in channels)
    results = []
    for dtype in ("float32", "float64"):
        mx.random.seed(0)
        layer = kinds[axes - 1](filters, kernel, stride, groups=groups, in_channels=in_channels)
        layer.collect_params().setattr("grad_req", request_)
        layer.initialize(mx.init.Normal(0.1))
        layer.cast(dtype)
        x = nd.random.normal(shape=(2, in_channels, 6, 5)[: 2 + axes]).astype(dtype)
        penalty(lambda x, layer=layer: layer(x) ** 2, x).backward()
        results.append([x.grad, layer.weight.grad(), layer.bias.grad()])
    for got, expected in zip(*results):
        assert_near(got.asnumpy(), expected.asnumpy(), 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_penalty_moves_the_statistics_as_a_plain_step_does(dtype):
    statistics = []
    for create_graph in (None, True):
        network, images = _network(_convolutions, dtype)
        if create_graph:
            penalty(network, images).backward()
        else:
            with autograd.record():
                y = network(images)
            y.backward()
        statistics.append(
            [p.data().asnumpy() for p in network.collect_params(".*running").values()]
        )
    assert np.abs(statistics[0][0]).max() > 0.01
    np.testing.assert_allclose(*statistics, rtol=1e-5)


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("axes", [(), (1,)])
@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dropout_keeps_its_mask(dtype, grad_req, axes, hybridize):
    dropout, x = nn.Dropout(0.5, axes), nd.full((16, 4), 1.5, dtype=dtype)
    x.attach_grad(grad_req)
    x.grad[:] = 3
    dropout.hybridize(hybridize, **INLINED)
    with autograd.record():
        y = dropout(x)
        [slope] = autograd.grad(y**3, [x], create_graph=True)
    slope.backward()
    mask = y.asnumpy() / 1.5
    assert set(mask.flat) == {0, 2}
    np.testing.assert_allclose(x.grad.asnumpy(), 6 * 1.5 * mask**3 + 3 * (grad_req == "add"))


def test_dropout_in_prediction_is_the_identity():
    x = variable([1.5, 2])
    with autograd.record(train_mode=False):
        [slope] = autograd.grad(nd.Dropout(x) ** 3, [x], create_graph=True, train_mode=False)
    slope.backward(train_mode=False)
    assert x.grad.asnumpy().tolist() == [9, 12]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ties_in_pooling_go_where_the_first_gradient_went(dtype):
    x = variable(np.random.default_rng(0).integers(1, 3, (2, 16, 6, 6)), dtype)
    with autograd.record():
        y = nd.Pooling(x, kernel=(3, 3), stride=(2, 2), pad=(1, 1))
        [counts] = autograd.grad(y, [x], retain_graph=True)
        [slope] = autograd.grad(y**2 / 2, [x], create_graph=True)
        weights = nd.arange(x.size, dtype=dtype).reshape(x.shape)
        loss = slope * weights
    loss.backward()
    assert_near(x.grad.asnumpy(), (counts * weights).asnumpy(), 1e-7)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: x**2, 0, 2),
        (lambda x: x**1 * x, 0, 2),
        (lambda x: x**3, 0, 0),
        (lambda x: x ** nd.array([2]), -3, 2),
        (lambda x: x * x.log(), 1e-30, 1e30),
        (nd.sigmoid, 200, 0),
        (nd.tanh, 50, 0),
        (lambda x: nd.Activation(x, "softrelu"), -200, 0),
        (lambda x: nd.log_softmax(nd.concat(x, -x, dim=0))[1], 200, 0),
    ],
)
def test_edges_of_the_range(function, x, expected):
    got = second_derivative(function, variable([x], "float32"))
    np.testing.assert_allclose(got, [expected], rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("numpy", [False, True])
@pytest.mark.parametrize(
    "key",
    [1, slice(1, None), (slice(None), 0), (..., slice(None, None, -2)), (None, 1), [2, 0], (1, 2)],
    ids=str,
)
def test_indexing(key, numpy):
    values = np.arange(1.0, 13).reshape(3, 4)
    expected = np.zeros_like(values)
    expected[key] = 6 * values[key]
    with mx.util.np_shape(numpy), mx.util.np_array(numpy):
        x = (mx.np if numpy else nd).array(values, dtype="float64")
        x.attach_grad()
        assert_near(second_derivative(lambda x: x[key] ** 3, x), expected, 1e-12)


def test_head_gradients_are_differentiated():
    """A Jacobian-vector product, as the gradient of a vector-Jacobian product by the vector."""
    x, vector = variable([1, 2]), variable([5, 7])
    with autograd.record():
        [product] = autograd.grad(x**3, [x], head_grads=vector * x, create_graph=True)
    assert product.asnumpy().tolist() == [15, 168]
    product.backward()
    assert vector.grad.asnumpy().tolist() == [3, 24]
    assert x.grad.asnumpy().tolist() == [45, 252]


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_by_computed_arrays(create_graph):
    x = variable([[3, 4]])
    with autograd.record():
        unit = nd.L2Normalization(x, eps=0)  # One of two outputs, which its backward pass reads.
        cube = unit**3
        slopes = autograd.grad([unit, cube * 2], [cube, unit, x, unit], create_graph=create_graph)
    u, by_unit = np.array([[0.6, 0.8]]), np.array([[3.16, 4.84]])  # 1 + 6 u^2

    def by_x(gradient):
        return (gradient - u * np.sum(u * gradient)) / 5

    for slope, expected in zip(slopes, [[[2, 2]], by_unit, by_x(by_unit), by_unit]):
        assert_near(slope.asnumpy(), expected, 1e-12)
    if create_graph:
        slopes[1].backward()
        assert_near(x.grad.asnumpy(), by_x(12 * u), 1e-12)


@mx.util.use_np
def test_gradient_by_a_computed_array_without_axes():
    x = mx.np.array([1, 2])
    x.attach_grad()
    with autograd.record():
        total = x.sum()
        [slope] = autograd.grad(total**3, [total], create_graph=True)
    slope.backward()
    assert (slope.asnumpy().tolist(), x.grad.tolist()) == (27, [18, 18])


@pytest.mark.parametrize("layer", [nn.ELU(), nn.MaxPool1D(1), nn.Activation("relu")], ids=str)
def test_two_gradients_by_the_output_of_a_layer(layer):
    x = variable([[[1, 2]]], "float32")
    with autograd.record():
        y = layer(x)
        by_x, _ = autograd.grad(y**4, [x, y], create_graph=True)
        [second] = autograd.grad(by_x, [y], create_graph=True)
    second.backward()
    assert (second.asnumpy().tolist(), x.grad.asnumpy().tolist()) == ([[[12, 48]]], [[[24, 48]]])


def test_an_array_without_attach_grad_is_still_refused():
    """Autograd has not seen all of its uses."""
    x, w = nd.ones(2), variable([1, 2], "float32")
    with autograd.record():
        y = nd.sin(x) * w + x * w
    with pytest.raises(mx.MXNetError, match="does not require gradient"):
        autograd.grad(y, [x])


def test_third_order():
    x = variable([0.5, 2])
    with autograd.record():
        y = x * nd.sin(x)
        for _ in range(2):
            [y] = autograd.grad(y, [x], create_graph=True)
    y.backward()
    values = x.asnumpy()
    assert_near(x.grad.asnumpy(), -3 * np.sin(values) - values * np.cos(values), 1e-12)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(mxop_ext.solve, (2, 2)), (mxop_ext.lstsq, (3, 2)), (mxop_ext.lstsq, (2, 3))],
)
@pytest.mark.parametrize("scale", [1, 1e9])
def test_third_order_of_linear_systems(function, shape, scale):
    def derivative(value, order):
        a = variable(value)
        with autograd.record():
            y = nd.sin(function(scale * a, scale * nd.cos(a).sum(axis=1)))
            for _ in range(order - 1):
                [y] = autograd.grad(y, [a], create_graph=True)
        y.backward()
        return a.grad.asnumpy()

    a = np.eye(*shape) + np.random.default_rng(0).uniform(-0.3, 0.3, shape)
    differences = checks.central_differences(lambda arrays: derivative(*arrays, 2).sum(), [a], 0)
    checks.assert_matches_differences(derivative(a, 3), differences)


def test_a_copy_to_another_device_is_passed():
    x = variable([1, 2])
    cube = second_derivative(lambda x: (x * x).as_in_context(mx.cpu(1)) ** 1.5, x)
    assert_near(cube, [6, 12], 1e-12)


def _regression_loss(weights, x, y):
    hidden = nd.Activation(nd.FullyConnected(x, *weights[:2], num_hidden=4), "tanh")
    return ((nd.FullyConnected(hidden, *weights[2:], num_hidden=1) - y) ** 2).mean()


@pytest.mark.parametrize("steps", [1, 3])
def test_maml(steps):
    rng = np.random.default_rng(0)
    start = [variable(rng.standard_normal(shape)) for shape in [(4, 2), (4,), (1, 4), (1,)]]
    support, query = (
        [nd.random.normal(shape=(5, n), dtype="float64") for n in (2, 1)] for _ in "ab"
    )

    def loss_after_adapting():
        with autograd.record():
            weights = start
            for _ in range(steps):
                slopes = autograd.grad(
                    _regression_loss(weights, *support), weights, create_graph=True
                )
                weights = [weight - 0.1 * slope for weight, slope in zip(weights, slopes)]
            return _regression_loss(weights, *query)

    loss_after_adapting().backward()
    assert_matches_a_difference(loss_after_adapting, start, [w.grad.asnumpy() for w in start])


def test_first_order_maml_keeps_the_way_to_its_start():
    start, other = variable([1]), variable([1])
    with autograd.record():
        weight = start
        for _ in range(2):
            weight = weight - 0.1 * autograd.grad((weight * other) ** 2, [weight])[0]
        loss = (weight * other) ** 2
    loss.backward()
    assert_near(start.grad.asnumpy(), [2 * 0.8**2], 1e-12)


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_penalty_in_prediction_beside_training(order, dtype, hybridize):
    """Neither pass is told of the prediction, and the training moves the statistics."""
    layer, x = nn.BatchNorm(epsilon=0, in_channels=1), variable([[1], [5], [9]], dtype)
    layer.initialize()
    layer.cast(dtype)
    layer.hybridize(hybridize, **INLINED)
    with autograd.record():
        with autograd.predict_mode():
            [slope] = autograd.grad(layer(x) ** 3, [x], create_graph=True)
        loss = nd.add(*[slope, layer(x) * 0][::order])
    loss.backward()
    assert_near(x.grad.asnumpy(), [[6], [30], [54]], 1e-6)
    assert_near(layer.running_mean.data().asnumpy(), [0.5], 1e-6)


@mx.util.use_np
@pytest.mark.parametrize("static_alloc", [False, True])
def test_mended_first_gradients_serve_a_graph_that_is_not_inlined(static_alloc):
    block = modes.Block(lambda x: x.std(axis=1) + x.var())
    block.hybridize(inline_limit=0, static_alloc=static_alloc)
    x = mx.np.array([[1, 1], [0, 2]])
    x.attach_grad()
    with autograd.record():
        y = block(x)
    y.backward()
    assert x.grad.tolist() == [[0, 0], [-1.5, 1.5]]


@mx.util.use_np
def test_a_norm_of_singular_values_is_refused():
    x = mx.np.array([[1, 2], [3, 5]])
    x.attach_grad()
    with pytest.raises(mx.MXNetError, match="npi_norm: .* of vectors, or Frobenius's"):
        second_derivative(lambda x: mx.np.linalg.norm(x, "nuc"), x)


@pytest.mark.parametrize("layers", [_convolutions, _linear_systems])
def test_a_run_with_a_penalty_resumes_from_a_checkpoint(layers, tmp_path):
    def start():
        backbone, images = _network(lambda: [*layers(), nn.Dense(4)], "float32")
        backbone.hybridize(**INLINED)
        head = HEADS["shards"]()
        head.initialize(mx.init.Normal(1))
        parameters = trained(backbone) + trained(head)
        trainer = gluon.Trainer(parameters, "sgd", {"momentum": 0.9})

        def step():
            loss = penalty(backbone, images)
            with autograd.record():
                loss = loss + head(backbone(images), nd.array([3, 0, 39])).sum()
            loss.backward()
            trainer.step(3)
            return [p.data().asnumpy() for p in backbone.collect_params().values()]

        return step, (tmp_path / "run", head, trainer), backbone

    step, job, backbone = start()
    step()
    mxop_ext.save_checkpoint(*job, backbone=backbone)
    expected = step()
    step, job, backbone = start()
    mxop_ext.load_checkpoint(*job, backbone=backbone)
    for got, wanted in zip(step(), expected):
        assert_near(got, wanted, 1e-6)


def test_a_freed_graph_is_refused():
    x = variable([1, 2])
    with autograd.record():
        y = (x * x).tanh()
        [slope] = autograd.grad(y, [x], create_graph=True)
    y.backward()
    with pytest.raises(mx.MXNetError, match="retain_graph=True"):
        slope.backward()


def test_float16_gradients_keep_their_type_and_range():
    """The square of the slope's gradient would overflow."""
    x = variable([0.01, 0.02], "float16")
    got = second_derivative(lambda x: nd.sqrt(x) * nd.ones(2, dtype="float16"), x)
    assert got.dtype == np.float16
    assert_near(got, -0.25 * x.asnumpy().astype("float64") ** -1.5, 2e-3)


HEADS = {
    "ArcFace": lambda: gluon.ArcFace(40, in_units=4),
    "AdaFace": lambda: gluon.AdaFace(40, in_units=4),
    "sampled gradient": lambda: gluon.CosFace(40, in_units=4, gradient_samples=8),
    "Partial FC": lambda: gluon.ArcFace(40, in_units=4, sample_rate=0.5),
    "shards": lambda: gluon.ArcFace(40, in_units=4, devices=[mx.cpu(0), mx.cpu(1)]),
}


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("name", HEADS)
def test_penalty_on_the_backbone_beside_a_head(name, hybridize):
    """One backward pass over both gives the sum of a pass over each."""

    def gradients(with_head, with_penalty):
        backbone, images = _network(lambda: [*_convolutions(), nn.Dense(4)], "float32")
        head = HEADS[name]()
        head.initialize(mx.init.Normal(1))
        backbone.hybridize(hybridize, **INLINED)
        head.hybridize(hybridize)
        images.attach_grad()
        with autograd.record():
            embeddings, loss = backbone(images), 0
            if with_penalty:
                [slope] = autograd.grad(embeddings**2, [images], create_graph=True)
                loss = batch_l2_norm_squared(slope)
            if with_head:
                loss = loss + head(embeddings, nd.array([3, 0, 39]))
        loss.backward()
        parameters = trained(backbone) + trained(head)
        arrays = [p.grad().asnumpy().ravel() for p in parameters]
        assert np.isfinite(mxop_ext.clip_global_norm(parameters, 1.0))
        return np.concatenate(arrays)

    assert_near(gradients(True, True), gradients(True, False) + gradients(False, True), 1e-5)


def _image_layer(operator, **options):
    return lambda x: operator(x.reshape(1, 1, 2, 2), **options) ** 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_image_layer(nd.Pooling, kernel=(2, 2), pool_type="lp", p_value=2), "Pooling: .* got lp"),
        (_image_layer(nd.LRN, nsize=1), "_backward_LRN is non-differentiable"),
        (
            lambda x: nd.UpSampling(
                x.reshape(1, 1, 2, 2),
                nd.ones((1, 1, 4, 4)),
                scale=2,
                num_filter=1,
                sample_type="bilinear",
            ),
            "UpSampling: .* got bilinear",
        ),
        (
            lambda x: nd.RNN(
                x.reshape(2, 1, 2),
                nd.ones(5),
                nd.ones((1, 1, 1)),
                state_size=1,
                num_layers=1,
                mode="rnn_tanh",
            ),
            "_backward_RNN is non-differentiable",
        ),
        (
            _image_layer(
                lambda x: nd.contrib.BilinearResize2D(x, nd.ones((1, 1, 3, 3)), mode="like")
            ),
            "BilinearResize2D: .* mode=like",
        ),
        (nd.gammaln, "_backward_gammaln is non-differentiable"),
        (
            lambda x: mxop_ext.margin_softmax_loss(x.reshape(1, 4), nd.eye(4), nd.zeros(1)),
            "margin_softmax_loss.*(second|non-differentiable)",
        ),
    ],
)
def test_what_has_no_rule_raises_and_the_process_goes_on(function, message):
    x = variable([1, -2, 3, 4], "float32")
    with pytest.raises(mx.MXNetError, match=message):
        second_derivative(function, x)
    assert second_derivative(lambda x: x * x, x).tolist() == [2] * 4


@pytest.mark.parametrize("flags", [{}, {"static_alloc": True, **INLINED}], ids=str)
def test_a_block_that_is_not_inlined_names_the_cure(flags):
    network, images = _network(_convolutions, "float32")
    network.hybridize(**flags)
    with pytest.raises(mx.MXNetError, match=r"hybridize\(inline_limit=10\*\*6\)"):
        penalty(network, images)
    network.hybridize(inline_limit=10**6)
    assert np.isfinite(_gradients_of_penalty(network, images, True)[0]).all()


@pytest.mark.parametrize("layer", [nn.Dense, functools.partial(nn.Conv2DTranspose, kernel_size=1)])
def test_a_bias_gets_its_gradient_beside_a_frozen_weight(layer):
    block = layer(2)
    block.weight.grad_req = "null"
    block.initialize()
    with autograd.record():
        y = block(nd.ones((3, 2, 1, 1)))
    y.backward()
    assert block.bias.grad().asnumpy().tolist() == [3, 3]
