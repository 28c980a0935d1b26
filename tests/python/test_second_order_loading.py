"""What loading changes in MXNet and what it leaves. It cannot be undone, so each has a process."""

import shutil
import subprocess
import sys
from pathlib import Path

import mxop_ext

START = """
import mxnet as mx, numpy as np, pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

def slope_of(function, x):
    x.attach_grad()
    with autograd.record():
        return autograd.grad(function(x), [x], create_graph=True)[0]

x = nd.array([1, 2])
"""


def run(code):
    result = subprocess.run([sys.executable, "-c", START + code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_bare_library_brings_the_rules_and_a_second_load_does_no_harm(tmp_path):
    library = mxop_ext.library_path()
    run(f"""
def check():
    slope_of(lambda x: (x * x * x).sum(), x).backward()
    assert x.grad.asnumpy().tolist() == [6, 12]
    # A repair that was applied twice would show here.
    slope = slope_of(lambda x: nd.LeakyReLU(-x, act_type="selu"), x)
    np.testing.assert_allclose(slope.asnumpy(), -1.7580993 * np.exp([-1, -2]), rtol=1e-5)

early = slope_of(lambda x: x * x, x)
for path in {[library, library, shutil.copy(library, tmp_path)]}:
    mx.library.load(path, False)
    check()
    nd.mxop_patch_second_order()
with pytest.raises(mx.MXNetError, match="mul: .* recorded after mxop_ext was loaded"):
    early.backward()

import mxop_ext
for _ in range(2):
    check()
    with autograd.record():
        y = 3 * x
        assert autograd.grad(y * y, [y])[0].asnumpy().tolist() == [6, 12]
    mxop_ext.patch_second_order()
""")


def test_plain_training_keeps_its_bits_its_operators_and_its_graphs(tmp_path, monkeypatch):
    for kind in ("TRAIN", "INFERENCE"):  # The profiler then sees each operator.
        monkeypatch.setenv(f"MXNET_EXEC_BULK_EXEC_{kind}", "0")
    script = Path(__file__).with_name("plain_training.py")
    stock, patched = (
        subprocess.check_output([sys.executable, script, who], cwd=tmp_path, text=True).splitlines()
        for who in ("stock", "plugin")
    )
    assert "_backward_norm" in stock[-1]
    assert patched == stock


AMP = """
from mxnet.contrib import amp

def start_amp():
    amp.init(
        target_precision_ops=["Activation", "Pooling"],
        conditional_fp32_ops=[],
        fp32_ops=["Convolution", "FullyConnected", "sigmoid", "sqrt"],
    )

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
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", dict(learning_rate=1))
    before = net[0].weight.data().asnumpy()
    counted = nd.array([[0], [1], [1], [1]], dtype=net(images).dtype)  # One gradient is zero.
    slope = slope_of(lambda images: net(images) * counted, images)
    with autograd.record():
        loss = (mxop_ext.batch_l2_norm_squared(slope).sqrt() - 1) ** 2 / 16
        if with_amp:
            amp.init_trainer(trainer)
            with amp.scale_loss(loss, trainer) as loss:
                pass
    loss.backward()
    trainer.step(1)
    return net[0].weight.data().asnumpy() - before
"""


def test_a_penalty_under_amp_that_starts_after_the_import_or_before(monkeypatch, tmp_path):
    """A CPU has float16 only in a graph, without oneDNN, and in the layers between products."""
    monkeypatch.setenv("MXNET_MKLDNN_ENABLED", "0")
    monkeypatch.chdir(tmp_path)
    check = """
expected = np.load("plain.npy")
error = np.linalg.norm(step(True) - expected) / np.linalg.norm(expected)
assert 1e-5 < error < 5e-3, error
"""
    run(AMP + "import mxop_ext; np.save('plain.npy', step(False)); start_amp()" + check)
    run(AMP + "start_amp(); import mxop_ext" + check)
