"""What the patch changes and what it leaves. It cannot be undone, so each test has a process."""

import shutil
import subprocess
import sys

import mxop_ext

START = """
import mxnet as mx, numpy as np, pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

def slope_of(function, x):
    x.attach_grad()
    with autograd.record():
        return autograd.grad(function(x), [x], create_graph=True)[0]

def network():
    mx.random.seed(0)
    np.random.seed(0)
    net = nn.HybridSequential()
    net.add(nn.Conv2D(16, 3), nn.BatchNorm(), nn.PReLU(), nn.MaxPool2D(), nn.Conv2DTranspose(8, 2))
    net.add(nn.InstanceNorm(scale=True), nn.Dense(5, "tanh"), nn.LayerNorm(), nn.Dense(2))
    net.initialize(mx.init.Xavier())
    return net, nd.random.normal(shape=(4, 3, 8, 8))

x = nd.array([1, 2])
"""


def run(code):
    result = subprocess.run([sys.executable, "-c", START + code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_bare_library_has_the_switch(tmp_path):
    paths = [mxop_ext.library_path(), shutil.copy(mxop_ext.library_path(), tmp_path)]
    run(f"""
for path in {paths}:
    mx.library.load(path, False)
    nd.mxop_patch_second_order()
    slope_of(lambda x: (x * x * x).sum(), x).backward()
    assert x.grad.asnumpy().tolist() == [6, 12]
""")


def test_nothing_changes_before_the_call_and_first_gradients_never():
    run("""
import mxop_ext

def first_gradients():
    for flags in [{"active": False}, {}, {"static_alloc": True}, {"inline_limit": 10**6}]:
        net, images = network()
        net.add(nn.Dropout(0.25))
        net.hybridize(**flags)
        net.collect_params(".*weight").setattr("grad_req", "add")
        for _ in range(2):
            with autograd.record():
                loss = net(images) ** 2
            loss.backward()
        for p in net.collect_params().values():
            yield (p.data() if p.grad_req == "null" else p.grad()).asnumpy().tobytes()

with pytest.raises(mx.MXNetError, match="non-differentiable"):
    slope_of(lambda x: x * x, x).backward()
before, early = list(first_gradients()), slope_of(lambda x: x * x, x)
for _ in range(2):
    mxop_ext.patch_second_order()
    assert list(first_gradients()) == before
with pytest.raises(mx.MXNetError, match="mul: .* recorded after the call of patch_second_order"):
    early.backward()
""")


def test_a_penalty_under_amp(monkeypatch):
    """A CPU has float16 only in a graph, without oneDNN, and in the layers between products."""
    monkeypatch.setenv("MXNET_MKLDNN_ENABLED", "0")
    run("""
import mxop_ext
from mxnet.contrib import amp

def step(with_amp):
    mx.random.seed(0)
    np.random.seed(0)
    net = nn.HybridSequential()
    net.add(nn.Conv2D(4, 3, activation="tanh"), nn.HybridLambda(lambda F, x: x * F.sigmoid(x)))
    net.add(nn.AvgPool2D(), nn.Dense(2, "sigmoid"))
    net.initialize(mx.init.Xavier())
    net.hybridize(inline_limit=10**6)
    images = nd.random.normal(shape=(4, 3, 8, 8))
    assert net(images).dtype is (np.float16 if with_amp else np.float32)
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1})
    before = net[0].weight.data().asnumpy()
    slope = slope_of(net, images)
    with autograd.record():
        loss = mxop_ext.batch_l2_norm_squared(slope)
        if with_amp:
            amp.init_trainer(trainer)
            with amp.scale_loss(loss, trainer) as loss:
                pass
    loss.backward()
    trainer.step(1)
    return net[0].weight.data().asnumpy() - before

mxop_ext.patch_second_order()
expected = step(False)
amp.init(
    target_precision_ops=["Activation", "Pooling"],
    conditional_fp32_ops=[],
    fp32_ops=["Convolution", "FullyConnected", "sigmoid"],
)
error = np.linalg.norm(step(True) - expected) / np.linalg.norm(expected)
assert 1e-5 < error < 5e-3, error
""")
