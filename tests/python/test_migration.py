"""The lines of docs/migration.md against the stock operators that they replace."""

import math
import re
from pathlib import Path
from types import SimpleNamespace

import mxnet as mx
import numpy as np
import pytest

import mxop_ext
from checks import assert_close

PAGE = (Path(__file__).parents[2] / "docs/migration.md").read_text()
(RECIPE,) = [c for c in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "def " in c]
ROWS, CLASSES, WIDTH, SCALE = 8, 6, 3, 16.0
# float32's error in a logit is the scale times that in a cosine, and arccos adds to it.
EPSILONS = 256


def _batch():
    """Rows at all angles to their classes: one near it, and one past the margin's turning point."""
    rng = np.random.default_rng(0)
    weight, data = rng.standard_normal((CLASSES, WIDTH)), rng.standard_normal((ROWS, WIDTH))
    label = np.arange(ROWS) % CLASSES
    data[:2] = np.array([[1], [-1]]) * weight[:2] + 0.1 * data[:2]
    return data, weight, label


def _logits(F, data, weight, label, target):
    cosines = F.dot(F.L2Normalization(data), F.L2Normalization(weight), transpose_b=True)
    own = F.pick(cosines, label, keepdims=True)
    return SCALE * (cosines + F.broadcast_mul(F.one_hot(label, CLASSES), target(F, own) - own))


def _combined(m1, m2, m3):
    return lambda F, cosine: F.cos(m1 * F.arccos(cosine) + m2) - m3


def _step(symbol, contexts):
    """One update as train.py makes it. Returns the module, its outputs and the gradients."""
    data, weight, label = map(mx.nd.array, _batch())
    before = {"fc1_weight": mx.nd.eye(WIDTH), "fc7_weight": weight}
    module = mx.mod.Module(symbol, context=contexts)
    module.bind([("data", data.shape)], [("softmax_label", label.shape)])
    module.set_params({name: value.copy() for name, value in before.items()}, {})
    module.init_optimizer(
        optimizer=mx.optimizer.SGD(learning_rate=1, rescale_grad=1 / len(contexts))
    )
    module.forward_backward(mx.io.DataBatch([data], [label]))
    module.update()
    after = module.get_params()[0]
    outputs = [output.asnumpy() for output in module.get_outputs()]
    return module, outputs, [(value - after[name]).asnumpy() for name, value in before.items()]


@pytest.mark.filterwarnings("ignore:Optimizer created manually")
@pytest.mark.parametrize("contexts", [1, 2])
@pytest.mark.parametrize("margins", [(1, 0.5, 0), (1, 0, 0.35), (1.2, 0.3, 0.2)])
def test_recipe_for_train_py(margins, contexts):
    contexts = [mx.cpu(i) for i in range(contexts)]
    namespace = {"mx": mx, "mxop_ext": mxop_ext}
    exec(RECIPE, namespace)
    config = SimpleNamespace(
        loss_s=SCALE, **dict(zip(("loss_m1", "loss_m2", "loss_m3"), map(float, margins)))
    )
    embedding = mx.sym.FullyConnected(
        mx.sym.var("data"), num_hidden=WIDTH, no_bias=True, name="fc1"
    )
    variables = mx.sym.var("fc7_weight", shape=(CLASSES, WIDTH)), mx.sym.var("softmax_label")
    logits = _logits(mx.sym, embedding, *variables, _combined(*margins))
    stock = mx.sym.SoftmaxOutput(logits, variables[1], normalization="valid")
    _, (probabilities,), expected = _step(stock, contexts)
    module, outputs, got = _step(
        namespace["fused_outputs"](embedding, *variables, config), contexts
    )
    for one, other in zip(got, expected):
        assert_close(one, other, EPSILONS)

    data, weight, label = _batch()
    assert len(outputs) == 3
    assert_close(outputs[0], data, 1)
    # The accuracy takes an output of the labels' shape for classes.
    best = (data @ (weight / np.linalg.norm(weight, axis=1, keepdims=True)).T).argmax(axis=1)
    np.testing.assert_array_equal(outputs[1], best)
    # The loss's metric reads the first element, which is the first context's mean.
    losses = -np.log(probabilities[np.arange(ROWS), label])
    assert_close(outputs[-1], losses.reshape(len(contexts), -1).mean(axis=1), EPSILONS)

    # Verification passes ones for labels, and reads the embeddings.
    module.forward(mx.io.DataBatch([mx.nd.array(data)], [mx.nd.ones(ROWS)]), is_train=False)
    moved = np.eye(WIDTH) - got[0]
    assert_close(module.get_outputs()[0].asnumpy(), data @ moved.T, 16)


def _arc(threshold, otherwise):
    arc = _combined(1, 0.5, 0)
    return lambda F, cosine: F.where(cosine > threshold, arc(F, cosine), cosine - otherwise)


def _sphere(F, cosine):
    angle = 3 * F.arccos(cosine)
    k = F.floor(angle / math.pi)
    return (1 - 2 * (k % 2)) * F.cos(angle) - 2 * k


def _straight(F, cosine):
    return cosine + F.BlockGrad(_combined(1, 0.5, 0)(F, cosine) - cosine)


_LINEAR = _arc(-math.cos(0.5), 0.5 * math.sin(0.5))
# The start of a row of the page's tables, the values of its names, and its target's cosine.
OTHER_HEADS = {
    "CombinedMarginLoss(s, 1, m, 0)": ({"m": 0.5}, _straight),
    "CombinedMarginLoss(s, 1, 0, m)": ({"m": 0.4}, _combined(1, 0, 0.4)),
    "ArcFaceLoss(classes, width, degrees, s)": ({"degrees": math.degrees(0.5)}, _LINEAR),
    "CosFaceLoss(classes, width, m, s)": ({"m": 0.35}, _combined(1, 0, 0.35)),
    "ArcLoss(classes, m, s)": ({"m": 0.5}, _arc(0, 0)),
    "ArcLoss(classes, m, s, easy_margin=False)": ({"m": 0.5}, _LINEAR),
    "CosLoss(classes, m, s)": ({"m": 0.35}, _combined(1, 0, 0.35)),
    "COCOLoss(classes, embedding_size, alpha)": ({"alpha": SCALE}, _combined(1, 0, 0)),
    "SVXSoftmax(classes, s, 1, m1, m2, m3)": (
        {"m1": 1.2, "m2": 0.2, "m3": 0.3},
        _combined(1.2, 0.3, 0.2),
    ),
    "ASoftmax(classes, m, s)": ({"m": 3}, _sphere),
}


@pytest.mark.parametrize("theirs", OTHER_HEADS)
def test_tables_of_other_heads(theirs):
    names, target = OTHER_HEADS[theirs]
    (ours,) = re.findall(rf"^\| `{re.escape(theirs)}`.*?\| `(.*?)`", PAGE, re.MULTILINE)
    head = eval(
        ours, {**vars(mxop_ext.gluon), "math": math, "classes": CLASSES, "s": SCALE, **names}
    )
    data, weight, label = map(mx.nd.array, _batch())
    head.initialize(mx.init.Constant(weight))
    data.attach_grad()
    with mx.autograd.record():
        loss = head(data, label)
        logits = _logits(mx.nd, data, weight, label, target)
        expected = mx.gluon.loss.SoftmaxCrossEntropyLoss()(logits, label)
    assert_close(loss.asnumpy(), expected.asnumpy(), EPSILONS)
    got, wanted = (mx.autograd.grad(one, [data], retain_graph=True)[0] for one in (loss, expected))
    assert_close(got.asnumpy(), wanted.asnumpy(), EPSILONS)
