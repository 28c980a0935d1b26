"""MXNet's automatic mixed precision: amp.init beside the import, and converted graphs."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
import pytest
from mxnet.contrib import amp

import mxop_ext
from checks import assert_close
from mxop_ext import gluon

# bfloat16's lists wrap nearly every operator. Only casts run in it, which any CPU can do.
INIT = "amp.init('bfloat16')"
IMPORT = """
def attributes():
    modules = {name: m for name, m in sys.modules.copy().items() if name.split(".")[0] == "mxnet"}
    return {(name, key): value for name, m in modules.items() for key, value in vars(m).items()}

before = attributes()
listed = {key: list(names) for key, names in before.items() if key[1] == "__all__"}
import mxop_ext
after = attributes()
changed = [key for key, value in before.items() if after[key] is not value]
assert changed == [("mxnet.library", "_make_ndarray_function")], changed
for key, names in listed.items():
    assert after[key][: len(names)] == names and not {*after[key][len(names) :]} & {*names}, key
assert "AmSoftmax" in mx.nd.op.__all__
"""
USE = """
(squares,) = (mx.sym.var("h") ** 2).sum().eval(h=mx.nd.array([300, 400], dtype="float16"))
assert squares.asscalar() == 250000
mx.random.seed(0)
data, weight = mx.nd.random.normal(shape=(3, 4)), mx.nd.random.normal(shape=(5, 4))
label, results = mx.nd.array([4, 0, -1], dtype="int64"), []
for hybridize in (False, True):
    for head in (
        mxop_ext.gluon.ArcFace(5, reduction="mean"),
        mxop_ext.gluon.AdaFace(5),
        mxop_ext.gluon.CurricularFace(5),
        mxop_ext.gluon.CosFace(5, gradient_samples=2),
        mxop_ext.gluon.CosFace(5, scale=8, gradient_samples=1, precision="int8"),
        mxop_ext.gluon.ClassMarginFace([0.1, 0.2, 0.3, 0.4, 0.5]),
    ):
        head.initialize(mx.init.Constant(weight))
        head.hybridize(hybridize)
        with mx.autograd.record():
            loss = head(data.astype("float16"), label)
        loss.backward()
        results += [loss, head.weight.grad()]

# The logits are float32's, of a weight that 16 bits would round.
head.set_centres(1 + mx.nd.eye(5, 4) / 4096)
head.hybridize(False)
graph = head.logits(mx.sym.var("x"))
values = {"x": mx.nd.eye(1, 4), head.weight.name: head.weight.data()}
for logits in (head.logits(values["x"]), *graph.eval(**values)):
    assert abs(logits[0, 0] - logits[0, 4] - 64 * 3 / 8 / 4096) < 2e-5

# The registered operators get no casts, which would fail for these types.
inputs = {"x": data.astype("float64"), "w": weight.astype("float64"), "label": label.abs()}
results += mx.sym.AmSoftmax(*map(mx.sym.var, inputs), num_hidden=5).eval(**inputs)
try:
    mx.nd.mxop_margin_softmax_loss(data, weight, label, sample_m3=data[:, 0], use_sample_m2=True)
except mx.MXNetError as error:
    assert "use_sample_m3 must be True" in str(error)
    print([result.asnumpy().tolist() for result in results])
"""


def test_import_only_adds_before_and_after_amp_init():
    """amp.init changes MXNet for good, so each order gets a process of its own."""

    def run(steps):
        code = "\n".join(["import sys, mxnet as mx; from mxnet.contrib import amp", *steps, USE])
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    first, second = ThreadPoolExecutor().map(run, [(INIT, IMPORT), (IMPORT, INIT)])
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert first.stdout == second.stdout != ""


TARGETS = ["float16", "bfloat16"]
GRAPHS = {
    "AmSoftmax": lambda x, w, label: mxop_ext.am_softmax(x, w, label, num_hidden=4, s=8),
    "LSoftmax": lambda x, w, label: mxop_ext.l_softmax(x, w, label, num_hidden=4),
    "mxop_margin_softmax_loss": lambda x, w, label: mx.sym.Group(
        mxop_ext.margin_softmax_loss(x, w, label, m3=mx.sym.max(x, axis=1), return_pred=True)
    ),
    "mxop_top_classes": lambda x, w, label: mx.sym.Group(mxop_ext.top_classes(x, w)),
    "mxop_qr": lambda x, w, label: mx.sym.Group(mxop_ext.qr(x)),
    "mxop_inv": lambda x, w, label: mxop_ext.inv(x),
    "mxop_solve": lambda x, w, label: mxop_ext.solve(x, w),
    "mxop_lstsq": lambda x, w, label: mxop_ext.lstsq(x, w),
    "mxop_matmul": lambda x, w, label: mxop_ext.matmul(w, x),
    "mxop_batch_l2_norm_squared": lambda x, w, label: mxop_ext.batch_l2_norm_squared(x),
}
HEADS = {
    "ArcFace": lambda: gluon.ArcFace(4, reduction="mean"),
    "AdaFace": lambda: gluon.AdaFace(4),
    "sampled": lambda: gluon.CosFace(4, gradient_samples=1),
    "MagFace": lambda: gluon.MagFace(4, l_a=0.5),
    "CurricularFace": lambda: gluon.CurricularFace(4),
    "ElasticFace": lambda: gluon.ElasticFace(4),
    "ClassMarginFace": lambda: gluon.ClassMarginFace([0.1, 0.2, 0.3, 0.4]),
    "OrthogonalDense": lambda: gluon.OrthogonalDense(3, in_units=4),
}


def _narrowed(target):
    """The options that make `relu` the 16-bit layer, since MXNet's own need special hardware."""
    if target == "bfloat16" and mxop_ext.runtime_info().isa < "avx512":
        pytest.skip("MXNet's bfloat16 needs AVX-512")
    return {"target_dtype": target, "target_dtype_ops": ["relu"]}


def _data():
    """Exact in 16 bits, so the conversion rounds nothing on the way to the operator."""
    return mx.nd.eye(4) * 2 + mx.nd.random.randint(1, 8, (4, 4)).astype("float32") / 8


def _type_of_relu(symbol, **types):
    internals = symbol.get_internals()
    (relu,) = [node for node in internals if node.name.endswith("narrow")]
    return np.dtype(relu.infer_type(**types)[1][0])


def test_every_operator_has_a_graph():
    assert sorted(GRAPHS) == mxop_ext._mxnet.operators.registered_operators()


@pytest.mark.parametrize("label_type", ["float32", "int64"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("operator", GRAPHS)
def test_converted_operator_gives_the_same_numbers(operator, target, label_type):
    x = mx.sym.relu(mx.sym.var("data"), name="narrow")
    symbol = GRAPHS[operator](x, mx.sym.var("weight"), mx.sym.var("label"))
    weight = {"weight": mx.nd.random.normal(shape=(4, 4))}
    converted, kept, _ = amp.convert_model(
        symbol, dict(weight), {}, cast_optional_params=True, **_narrowed(target)
    )
    assert _type_of_relu(converted, data="float32").itemsize == 2
    assert kept["weight"].dtype == np.float32
    inputs = {"data": _data(), "label": mx.nd.array([3, 0, 1, 1], dtype=label_type), **weight}
    got, expected = (
        graph.bind(mx.current_context(), inputs).forward(is_train=True)
        for graph in (converted, symbol)
    )
    for one, other in zip(got, expected):
        np.testing.assert_array_equal(one.asnumpy(), other.asnumpy())


@pytest.mark.parametrize("target", TARGETS)
def test_float64_stays_in_a_converted_graph(target):
    wide = mx.sym.relu(mx.sym.var("data"), name="narrow").astype(dtype="float64")
    symbol = mxop_ext.inv(wide).astype(dtype="float32")
    converted, data = amp.convert_symbol(symbol, **_narrowed(target)), _data()
    got, expected = (g.eval(mx.current_context(), data=data)[0] for g in (converted, symbol))
    np.testing.assert_array_equal(got.asnumpy(), expected.asnumpy())


@pytest.mark.parametrize("fp32_ops", [None, ["SoftmaxOutput"]])
@pytest.mark.parametrize("target", TARGETS)
def test_layer_after_fully_connected_gets_float32_and_the_labels_as_they_are(target, fp32_ops):
    label = mx.sym.var("label")
    embedding = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4)
    fc7 = mx.sym.AmSoftmax(embedding, label=label, num_hidden=3, name="fc7")
    converted = amp.convert_symbol(mx.sym.SoftmaxOutput(fc7, label), target, fp32_ops=fp32_ops)
    nodes = json.loads(converted.tojson(remove_amp_cast=False))["nodes"]
    (layer,) = [node for node in nodes if node["op"] == "AmSoftmax"]
    cast, *variables = (nodes[entry[0]] for entry in layer["inputs"])
    assert (cast["op"], cast["attrs"]) == ("amp_cast", {"dtype": "float32"})
    assert [node["name"] for node in variables] == ["fc7_weight", "label"]


class _Model(mx.gluon.HybridBlock):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def hybrid_forward(self, F, data, *label):
        return self.head(F.relu(data, name="narrow"), *label)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", HEADS)
def test_converted_block_gives_the_same_numbers(name, target):
    model = _Model(HEADS[name]())
    model.initialize(mx.init.Normal(1))
    model.hybridize()
    labels = [] if name == "OrthogonalDense" else [mx.nd.array([3, 0, 1, -1], dtype="int64")]
    inputs = [_data(), *labels]
    expected = model(*inputs).asnumpy()
    converted = amp.convert_hybrid_block(model, ctx=mx.current_context(), **_narrowed(target))
    assert {np.dtype(p.dtype).name for p in converted.collect_params().values()} == {"float32"}
    assert_close(converted(*inputs).asnumpy(), expected, 4)
