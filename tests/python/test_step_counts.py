"""How often a training step calls MXNet and waits for it. On GPUs, each costs time."""

import mxnet as mx
import numpy as np
import pytest
from mxnet.contrib import amp
from mxnet.gluon import nn
from mxnet.gluon.model_zoo.vision import BottleneckV2, ResNetV2

import host_calls
import mxop_ext
from gradient_helpers import scale_losses_of
from mxop_ext import gluon

CLASSES, DIM = 400, 8


def head_on(devices, **options):
    head = gluon.AdaFace(CLASSES, in_units=DIM, **options, devices=devices)
    head.initialize()
    return head


def labels_on(devices, rows=16):
    rng = np.random.default_rng(0)
    return [mx.nd.array(rng.integers(CLASSES, size=rows), at, "int32") for at in devices]


@pytest.mark.parametrize("scales_loss", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_step_of_resnet_50(count, scales_loss):
    devices = [mx.cpu(number + 1) for number in range(count)]
    backbone = nn.HybridSequential()  # The counts go by the layers, so they can be narrow.
    layers = ResNetV2(BottleneckV2, [3, 4, 6, 3], [4, 8, 16, 32, 64]).features
    backbone.add(layers, nn.Dense(DIM, use_bias=False), nn.BatchNorm())
    backbone.initialize(mx.init.Xavier(), devices)
    backbone.hybridize(static_alloc=True)
    head, labels = head_on(devices, sample_rate=0.1), labels_on(devices)
    params = {**backbone.collect_params(), **head.collect_params()}
    trainer = gluon.Trainer(params, "sgd", {"momentum": 0.9, "wd": 5e-4}, max_norm=1e-3)
    images = [mx.nd.random.normal(shape=(16, 3, 32, 32), ctx=at) for at in devices]
    for _ in range(2):
        with host_calls.counting() as counts:
            with mx.autograd.record():
                losses = head([backbone(part) for part in images], labels)
                if scales_loss:
                    with amp.scale_loss(losses, scale_losses_of(trainer)) as losses:
                        pass
            mx.autograd.backward(losses)
            trainer.step(16 * count)
    assert trainer.skipped_steps == 0
    assert trainer.gradient_norm > trainer.max_norm
    assert counts["waits"] == 2 + scales_loss  # The labels, the norm, and AMP's verdict on the CPU.
    assert counts["operators"] + counts["sums"] <= 600
    trained = [param for param in backbone.collect_params().values() if param.grad_req != "null"]
    assert counts["sums"] == (len(trained) if count > 1 else 0)


@pytest.mark.parametrize("sample_rate", [0.1, 1])
@pytest.mark.parametrize("count", [1, 2])
def test_a_head_does_not_wait_for_the_backbone(count, sample_rate):
    devices = [mx.cpu(number) for number in range(count)]
    head, labels = head_on(devices, sample_rate=sample_rate), labels_on(devices)
    rows = [mx.nd.ones((16, DIM), at) for at in devices]
    with host_calls.unfinished(rows[0]) as rows[0], mx.autograd.record():
        losses = head(rows, labels)
    assert all(np.isfinite(loss.asnumpy()).all() for loss in losses)


@pytest.mark.parametrize("devices", [None, [mx.cpu(0), mx.cpu(1)]], ids=["whole", "split"])
def test_a_backbones_failure_is_no_bad_batch(devices):
    head, labels = head_on(devices, sample_rate=0.1), labels_on(devices or [mx.cpu()])
    trainer = gluon.Trainer(head.collect_params(), "sgd")
    before = [weight.data().asnumpy() for weight in head.weights]
    table = mx.nd.ones((3, DIM))
    with mx.autograd.record():
        for _ in range(4):  # So that each of the CPU's scratch spaces has the error.
            failed = mx.nd.take(table, mx.nd.full(16, 3), mode="raise")
        rows = [failed.as_in_context(label.ctx) for label in labels]
        losses = head(rows, labels) if devices else head(rows[0], labels[0])
    mx.autograd.backward(losses)
    with pytest.raises(mx.MXNetError, match="out of bound") as caught:
        trainer.step(16)
    assert not isinstance(caught.value, mxop_ext.BatchError)
    with pytest.raises(mx.MXNetError):
        mx.nd.waitall()
    for weight, value in zip(head.weights, before):
        np.testing.assert_array_equal(weight.data().asnumpy(), value)
