"""Settings that mean something else in the libraries that users come from."""

import mxnet as mx
import numpy as np
import pytest

import checks
import modes
import mxop_ext
from mxop_ext import gluon

RNG = np.random.default_rng(0)
INPUTS = [RNG.standard_normal((4, 6)), RNG.standard_normal((5, 6)), np.arange(4.0)]
DEGREES = r"must be in radians, from -pi to pi, got -?28.6 \(so many degrees are -?0.499"


@pytest.mark.parametrize("options", [{}, {"devices": [mx.cpu()] * 2}], ids=str)
def test_an_interclass_threshold_of_0_is_off(options):
    def loss(threshold):
        head = gluon.ArcFace(5, interclass_threshold=threshold, dtype="float64", **options)
        head.initialize()
        head.set_centres(INPUTS[1])
        return checks.evaluate(head, INPUTS[::2])[0].tolist()

    assert loss(0) == loss(0.0) == loss(None) != loss(1e-30)


ANGULAR = {
    "ArcFace": lambda margin: gluon.ArcFace(5, margin=margin),
    "AmSoftmax": lambda margin: gluon.AmSoftmax(5, margin=margin),
    "SubCenterArcFace": lambda margin: gluon.SubCenterArcFace(5, margin=margin),
    "AdaFace": lambda margin: gluon.AdaFace(5, margin=margin),
    "CurricularFace": lambda margin: gluon.CurricularFace(5, margin=margin),
    "ElasticFace": lambda margin: gluon.ElasticFace(5, margin=margin),
    "MagFace": lambda margin: gluon.MagFace(5, l_m=margin, u_m=margin),
    "ClassMarginFace": lambda margin: gluon.ClassMarginFace([0.1, margin]),
    "general": lambda margin: gluon.MarginSoftmaxLoss(5, m2=margin),
}


@pytest.mark.parametrize("degrees", [28.6, -28.6])
@pytest.mark.parametrize("name", ANGULAR)
def test_a_head_refuses_degrees(name, degrees):
    with pytest.raises(ValueError, match=DEGREES):
        ANGULAR[name](degrees)
    head = ANGULAR[name](np.pi)
    with pytest.raises(ValueError, match=DEGREES):
        head.margin = degrees
    assert np.max(head.margin) == pytest.approx(np.pi)


def test_only_angles_are_limited():
    with pytest.raises(ValueError, match=DEGREES):
        gluon.MagFace(5, m3=0.1, u_m=28.6)
    with pytest.raises(ValueError, match=DEGREES):
        gluon.MarginSoftmaxLoss(5, margin=gluon.Margin(), m2=28.6)
    heads = [gluon.SphereFace(5, margin=4), gluon.ElasticFace(5, form="cos", margin=4)]
    assert [head.margin for head in heads] == [4, 4]


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (mxop_ext.margin_softmax_loss, {"m2": 28.6}),
        (mxop_ext.am_softmax, {"margin": 28.6, "num_hidden": 5}),
    ],
)
def test_an_operator_refuses_degrees_but_its_file_loads(function, options):
    with pytest.raises(mx.MXNetError, match=DEGREES):
        function(*map(modes.to_nd, INPUTS), **options)
    symbol = mx.sym.load_json(function(mx.sym.var("data"), name="fc7", **options).tojson())
    with pytest.raises(mx.MXNetError, match=DEGREES):
        symbol.infer_shape(data=(4, 6), fc7_weight=(5, 6))


def test_l_softmax_on_arrays_refuses_a_schedule_that_it_cannot_keep(monkeypatch):
    def run(function=mxop_ext.l_softmax, **options):
        return checks.evaluate(function, INPUTS, num_hidden=5, **options)[0].tolist()

    for function in (mxop_ext.l_softmax, mx.nd.LSoftmax):
        with pytest.raises(mx.MXNetError, match=r"scale must be 1 .* Hybridize the block, or"):
            run(function, scale=0.5)
    assert run(scale=0.5, beta=5, beta_min=5) == run(beta=5)
    predicted = mxop_ext.l_softmax(*map(modes.to_nd, INPUTS), num_hidden=5, scale=0.5)
    checks.assert_close(predicted.asnumpy(), INPUTS[0] @ INPUTS[1].T, 16)
    dictated = run(beta=3)
    monkeypatch.setenv("BETA", "3")
    assert run(scale=0.5) == dictated


@pytest.mark.parametrize("fallback", ["monotone", "linear", "none", "clip"])
def test_degrees_among_the_rows_own_margins_give_nan(fallback):
    m2 = modes.to_nd(np.array([0.5, 28.6, np.float32(np.pi), -28.6]))
    [loss] = checks.evaluate(mxop_ext.margin_softmax_loss, INPUTS, m2=m2, fallback=fallback)
    assert np.isnan(loss).tolist() == [False, True, False, True]
