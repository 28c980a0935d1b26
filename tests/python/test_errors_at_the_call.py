"""A bad label or a singular matrix raises at the call, and leaves nothing behind in the engine."""

import functools

import mxnet as mx
import numpy as np
import pytest

import modes
import mxop_ext
from mxop_ext import gluon

DATA = np.random.default_rng(0).standard_normal((4, 6)).astype("float32")
WEIGHT = np.random.default_rng(1).standard_normal((5, 6)).astype("float32")
GOOD, BAD = np.float32([0, 1, 2, 3]), np.float32([0, 1, 5, 3])
SINGULAR, RIGHT = np.float32([[1, 2], [3, 6]]), np.float32([1, 2])
LABELLED = {
    "loss": functools.partial(mxop_ext.margin_softmax_loss, m2=0.5),
    "sampled": functools.partial(mxop_ext.margin_softmax_loss, gradient_samples=100),
    "am": functools.partial(mxop_ext.am_softmax, num_hidden=5, s=20),
    "l": functools.partial(mxop_ext.l_softmax, num_hidden=5),
}
FAILING = {
    **{name: (function, [DATA, WEIGHT, BAD]) for name, function in LABELLED.items()},
    "computed label": (lambda x, w, y: LABELLED["loss"](x, w, y + 2), [DATA, WEIGHT, GOOD]),
    "inv": (mxop_ext.inv, [SINGULAR]),
    "solve": (mxop_ext.solve, [SINGULAR, RIGHT]),
    "lstsq": (mxop_ext.lstsq, [SINGULAR, RIGHT]),
}
MESSAGE = "got 5 at row 3|got 5 at row 2|is singular"
FLAGS = [{"active": False}, {}, {"static_alloc": True, "static_shape": True}]
each_way = pytest.mark.parametrize("flags", FLAGS, ids=str)


def assert_nothing_is_left():
    """Enough sums to come round to each of MXNet's temporary spaces."""
    sums = [mx.nd.sum(mx.nd.ones((3, 3))) for _ in range(8)]
    assert [total.asscalar() for total in sums] == 8 * [9]
    mx.nd.waitall()


@each_way
@pytest.mark.parametrize("name", FAILING)
def test_a_function_raises_at_the_call(name, flags):
    function, inputs = FAILING[name]
    block = modes.Block(lambda *arrays: function(*arrays).sum())
    block.hybridize(**flags)
    with mx.autograd.record(), pytest.raises(mx.MXNetError, match=MESSAGE):
        block(*map(modes.to_nd, inputs))
    assert_nothing_is_left()


@pytest.mark.parametrize("name", FAILING)
def test_an_executor_raises_at_the_call(name):
    function, inputs = FAILING[name]
    arrays = {f"x{place}": array for place, array in enumerate(inputs)}
    symbol = function(*map(mx.sym.var, arrays))
    executor = symbol.simple_bind(mx.current_context(), **{n: a.shape for n, a in arrays.items()})
    with pytest.raises(mx.MXNetError, match=MESSAGE):
        executor.forward(is_train=True, **arrays)
    assert_nothing_is_left()


def test_the_registered_functions_raise_at_the_call():
    data, weight, label, a, b = map(modes.to_nd, [DATA, WEIGHT, BAD, SINGULAR, RIGHT])
    for call in [
        lambda: mx.nd.mxop_margin_softmax_loss(data, weight, label),
        lambda: mx.nd.AmSoftmax(data, label=label, weight=weight, num_hidden=5),
        lambda: mx.nd.mxop_solve(a=a, b=b),
        lambda: mx.nd.mxop_lstsq(a, b, out=b.copy()),
    ]:
        with mx.autograd.train_mode(), pytest.raises(mx.MXNetError, match=MESSAGE):
            call()
        assert_nothing_is_left()


def test_a_loop_raises_at_the_call():
    block = modes.Block(
        lambda a: mx.sym.contrib.foreach(lambda m, _: (mxop_ext.inv(m), []), a, [])[0]
    )
    block.hybridize()
    with pytest.raises(mx.MXNetError, match=MESSAGE):
        block(modes.to_nd(SINGULAR[None]))
    assert_nothing_is_left()


@each_way
@pytest.mark.parametrize("differentiate", [lambda r, a: r.backward(), mx.autograd.grad])
def test_qr_raises_at_the_call_of_the_backward_pass(flags, differentiate):
    block, a = modes.Block(lambda a: mxop_ext.qr(2 * a)[1].sum()), modes.to_nd(SINGULAR)
    block.hybridize(**flags)
    a.attach_grad()
    with mx.autograd.record():
        total = block(a)
    with pytest.raises(mx.MXNetError, match=MESSAGE):
        differentiate(total, a)
    assert_nothing_is_left()


def test_qr_raises_also_after_another_backward_pass():
    arrays = [modes.to_nd(a) for a in (DATA, SINGULAR)]
    for a in arrays:
        a.attach_grad()
    with mx.autograd.record():
        good, bad = (mxop_ext.qr(a)[1].sum() for a in arrays)
    good.backward()
    with pytest.raises(mx.MXNetError, match=MESSAGE):
        bad.backward()
    assert_nothing_is_left()


class Model(mx.gluon.HybridBlock):
    def __init__(self, **options):
        super().__init__()
        self.norm = mx.gluon.nn.BatchNorm(in_channels=6)
        self.head = gluon.AdaFace(5, in_units=6, **options)
        self.initialize()
        self.head.set_centres(WEIGHT)

    def hybrid_forward(self, F, data, label):
        return self.head(self.norm(data), label.reshape((-1,)).astype("int32"))


def values(block):
    return [parameter.data().asnumpy().tolist() for parameter in block.collect_params().values()]


@each_way
@pytest.mark.parametrize(
    "options", [{}, {"sample_rate": 0.5}, {"devices": [mx.cpu()] * 2}], ids=str
)
def test_a_head_raises_before_its_statistics_move(flags, options):
    head = Model(**options).head
    head.hybridize(**flags)
    before = values(head)
    with mx.autograd.record(), pytest.raises(mx.MXNetError, match=MESSAGE):
        head(modes.to_nd(DATA), modes.to_nd(BAD))
    assert_nothing_is_left()
    assert values(head) == before


@pytest.mark.parametrize("flags", FLAGS[1:], ids=str)
@pytest.mark.parametrize("imported", [False, True])
def test_a_hybridized_parent_raises_before_any_of_it_runs(flags, imported, tmp_path):
    model, data = Model(), modes.to_nd(DATA)
    model.hybridize(**flags)
    model(data, modes.to_nd(GOOD))
    if imported:
        model.export(f"{tmp_path}/m")
        files = f"{tmp_path}/m-symbol.json", ["data0", "data1"], f"{tmp_path}/m-0000.params"
        model = mx.gluon.SymbolBlock.imports(*files, ctx=mx.current_context())
    before = values(model)
    with mx.autograd.record(), pytest.raises(mx.MXNetError, match=MESSAGE):
        model(data, modes.to_nd(BAD))
    assert_nothing_is_left()
    assert values(model) == before


def gradient(function, overwrite):
    data, label = modes.to_nd(DATA), modes.to_nd(np.float32([0, 1, 2, 3]))
    data.attach_grad()
    mx.random.seed(0)
    with mx.autograd.record():
        output = function(data, label)
    if overwrite:
        label[:] = modes.to_nd(np.float32([4, -1, 0, 99]))
    output.backward()
    return data.grad.asnumpy()


@each_way
@pytest.mark.parametrize("name", LABELLED)
def test_the_backward_pass_uses_the_forward_passs_labels(name, flags):
    block = modes.Block(LABELLED[name])
    block.hybridize(**flags)
    got, wanted = (
        gradient(lambda x, y: block(x, modes.to_nd(WEIGHT), y), flag) for flag in (True, False)
    )
    np.testing.assert_array_equal(got, wanted)


class ByLabel(gluon.Margin):
    def terms(self, batch):
        return gluon.Terms(m3=0.01 * batch.lengths() * batch.label)


@each_way
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "mean"}, {"sample_rate": 0.9}, {"devices": [mx.cpu()] * 2}],
    ids=str,
)
def test_so_does_a_head_and_its_margin(options, flags):
    head = gluon.MarginSoftmaxLoss(5, margin=ByLabel(), **options)
    head.initialize()
    head.set_centres(WEIGHT)
    head.hybridize(**flags)
    np.testing.assert_array_equal(gradient(head, True), gradient(head, False))
