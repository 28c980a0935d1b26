"""Statistics and random margins under mirroring and in loops, and margins of one's own."""

import dataclasses

import mxnet as mx
import numpy as np
import pytest

import checks
import head_references as ref
import modes
from head_cases import CASES, CLASSES, DIM, LABEL, make, make_data
from modes import to_nd
from mxop_ext import gluon
from records.margin_softmax_loss import RECORD

DATA = make_data("float32")


def state_of(head):
    return [p.data().asnumpy() for p in head.collect_params().values() if p is not head.weight]


def train_module(kind, calls):
    """Returns the losses, gradients and auxiliary states of a few steps, one of them shorter."""
    mx.random.seed(3)
    head, data, label = kind(CLASSES, in_units=DIM), mx.sym.var("data"), mx.sym.var("label")
    loss = mx.sym.MakeLoss(mx.sym.add_n(*(head(data * (1 + i), label) for i in range(calls))))
    module = mx.mod.Module(loss, label_names=["label"], context=mx.current_context())
    module.bind([("data", DATA.shape)], [("label", LABEL.shape)], inputs_need_grad=True)
    module.init_params(mx.init.Normal(1))
    module.init_optimizer()
    seen = []
    for rows in (8, 8, 5, 8):
        module.forward_backward(mx.io.DataBatch([to_nd(DATA[:rows])], [mx.nd.array(LABEL[:rows])]))
        module.update()
        mx.nd.waitall()  # An executor does not tell the engine that it changes auxiliary states.
        arrays = module.get_outputs() + module.get_input_grads()
        arrays += [array for group in module.get_params() for _, array in sorted(group.items())]
        seen += [array.asnumpy() for array in arrays]
    return seen


@pytest.mark.kernel
@pytest.mark.skipif(modes.MXNET_2, reason="MXNet 2.0 has no Module")
@pytest.mark.parametrize("kind", [gluon.ElasticFace, gluon.AdaFace, gluon.CurricularFace])
@pytest.mark.parametrize("calls", [1, 2])
def test_mirroring_changes_nothing(kind, calls, monkeypatch):
    wanted = train_module(kind, calls)
    monkeypatch.setenv("MXNET_BACKWARD_DO_MIRROR", "1")
    for got, value in zip(train_module(kind, calls), wanted):
        np.testing.assert_array_equal(got, value)


class Loop(mx.gluon.HybridBlock):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def hybrid_forward(self, F, data, label):
        return F.contrib.foreach(lambda pair, _: (self.head(*pair), []), [data, label], [])[0]


@pytest.mark.parametrize("name", ["ada", "class-arc", "curricular", "mag", "elastic-arc"])
@pytest.mark.parametrize("static", [False, True])
def test_a_hybridized_loop_equals_the_calls_in_turn(name, static):
    data, label = to_nd(np.stack([DATA, 2 * DATA, -DATA])), to_nd(np.stack([LABEL] * 3))
    data.attach_grad()
    runs = []
    for hybridize in (False, True):
        loop = Loop(make(CASES[name]))
        loop.hybridize(hybridize, static_alloc=static)
        for _ in range(2):
            with mx.autograd.record():
                loss = loop(data, label)
            loss.backward()
            state = state_of(loop.head)  # First, so that only the engine makes it wait.
        results = [loss, data.grad, loop.head.weight.grad(), loop(data, label)]
        runs.append([*state, *(array.asnumpy() for array in results), *state_of(loop.head)])
    for got, wanted in zip(*runs):
        checks.assert_close(got, wanted, 16)


@pytest.mark.parametrize("hybridize", [False, True])
def test_curricular_t_moves_once_in_each_training_call(hybridize):
    head = gluon.CurricularFace(CLASSES, in_units=DIM)
    head.initialize()
    head.hybridize(hybridize)
    weight, t = head.weight.data().asnumpy().astype("float64"), 0.0
    for _ in range(2):
        head(to_nd(DATA), to_nd(LABEL))
        checks.evaluate(head, [DATA, np.full_like(LABEL, -1)])
        checks.evaluate(head, [DATA * np.nan, LABEL])
        checks.evaluate(head, [DATA, LABEL])
        t = ref.curricular_t(DATA.astype("float64"), weight, LABEL, t)
        np.testing.assert_allclose(head.t.data().asnumpy(), t, atol=1e-8)
    assert head.t.grad_req == "null"


@dataclasses.dataclass(frozen=True)
class Easing(gluon.Margin):
    """CosFace, with less margin where the angle is above its running mean."""

    margin: float = 0.3

    def state(self):
        return {"usual": 1.0}

    def terms(self, batch):
        usual = batch.follow("usual", batch.mean(batch.angles()), 0.5)
        easy = batch.F.broadcast_lesser(batch.angles(), usual)
        return gluon.Terms(m3=self.margin * (1 + easy) / 2, penalty=batch.lengths() / 100)


@pytest.mark.parametrize(
    "layout", [{}, {"sample_rate": 0.99}, {"devices": [mx.cpu(0), mx.cpu(1)]}], ids=str
)
def test_a_margin_of_ones_own_adds_to_the_fixed_ones(layout):
    head = gluon.MarginSoftmaxLoss(CLASSES, margin=Easing(), m3=0.1, **layout)
    head.initialize()
    weight = np.random.default_rng(0).standard_normal((CLASSES, DIM))
    head.set_centres(weight)
    head.hybridize()
    head.margin = 0.4
    [loss] = checks.evaluate(head, [DATA, LABEL])
    data = DATA.astype("float64")
    angles = np.arccos(ref.cosines(data, weight)[np.arange(len(data)), LABEL])
    usual = (1 + angles[LABEL >= 0].mean()) / 2
    wanted = ref.cross_entropy(data, weight, LABEL, ref.cos(0.3 + 0.2 * (angles < usual)))
    wanted += np.linalg.norm(data, axis=1) / 100 * (LABEL >= 0)
    checks.assert_close(loss, wanted, RECORD.epsilons)
    checks.assert_close(head.usual.data().asnumpy(), np.array([usual]), 4)
    assert "margin=0.4, m3=0.1" in repr(head)


def test_a_bad_margin_of_ones_own_is_named():
    class Broken(gluon.Margin):
        def terms(self, batch):
            return gluon.Terms(m2=batch.mean(batch.lengths()))

    head = gluon.MarginSoftmaxLoss(CLASSES, margin=Broken(), sample_rate=0.5)
    head.initialize()
    with pytest.raises(ValueError, match=r"Broken: m2 must have shape \(batch,\) = \(8,\), got"):
        checks.evaluate(head, [DATA, LABEL])
    with pytest.raises(AttributeError, match="Broken has no attribute named margin"):
        head.margin = 1
    with pytest.raises(TypeError, match="margin must be a Margin, since a number goes to m1, m2"):
        gluon.MarginSoftmaxLoss(CLASSES, margin=0.5)


@pytest.mark.parametrize("uses_new", [False, True])
@pytest.mark.parametrize("hybridize", [False, True])
def test_states_are_read_and_moved_in_the_order_of_the_code(uses_new, hybridize):
    class Counting(gluon.Margin):
        def state(self):
            return {"count": 0.0}

        def terms(self, batch):
            old = batch.read("count")
            batch.follow("count", old + 1, rate=1)
            value = old + 10 * batch.read("count") if uses_new else old
            return gluon.Terms(penalty=batch.F.broadcast_mul(batch.counted, value))

    head = gluon.MarginSoftmaxLoss(1, margin=Counting())
    head.initialize()
    head.hybridize(hybridize)
    for old in range(3):
        [loss] = checks.evaluate(head, [DATA[:1], LABEL[:1]])
        assert loss == old + 10 * (old + 1) * uses_new
