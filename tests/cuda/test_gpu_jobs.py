"""Heads, trainers and checkpoints together on GPUs, also in float16.

MXNet's own kernels compute nothing on the stubs, so a step shows only that its calls are valid
there. What is copied to a GPU and back has its values.
"""

import os

import controls
import mxnet as mx
import numpy as np
import pytest
from controls import GPUS
from mxnet.contrib import amp
from mxnet.gluon import nn

import host_calls
from gradient_helpers import scale_losses_of
from mxop_ext import gluon, load_checkpoint, save_checkpoint, training
from mxop_ext._mxnet.gradients import gradients_of
from mxop_ext._mxnet.optimizer_state import OptimizerState
from mxop_ext.gluon.centres import summaries

CLASSES, DIM = 256, 8
CENTRES = np.random.default_rng(0).standard_normal((CLASSES, DIM))
LAYOUTS = {
    "one": {"contexts": GPUS[1:]},
    "copied": {"contexts": GPUS},
    "split": {"contexts": GPUS, "devices": GPUS},
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@pytest.fixture(autouse=True)
def _every_step_is_clipped(monkeypatch):
    take_norm = training.trainer.joint_norm
    monkeypatch.setattr(training.trainer, "joint_norm", lambda *given: (take_norm(*given), 2.0)[1])


class Job:
    def __init__(self, contexts, optimizer="sgd", dtype="float16", kind=gluon.Trainer, **options):
        self.contexts, self.dtype, self.is_split = contexts, dtype, "devices" in options
        self.net = nn.HybridSequential()
        self.net.add(nn.Dense(DIM, in_units=3), nn.BatchNorm(in_channels=DIM))
        self.head = gluon.AdaFace(CLASSES, in_units=DIM, **options)
        for block in (self.net, self.head):
            if block is self.net or "sample_rate" not in options:
                block.cast(dtype)
            block.initialize(ctx=contexts)
            block.hybridize()
        params = {**self.net.collect_params(), **self.head.collect_params()}
        settings = {"multi_precision": True, **({"momentum": 0.9} if optimizer == "sgd" else {})}
        clipping = {"max_norm": 1} if kind is gluon.Trainer else {}
        self.trainer = kind(params, optimizer, settings, **clipping)
        self.images = [mx.nd.ones((4, 3), dtype=dtype).copyto(at) for at in contexts]
        self.labels = [mx.nd.array([0, 9, 200, 255], at, "int32") for at in contexts]

    def losses(self, rows):
        if self.is_split:
            return self.head(rows, self.labels)
        return list(map(self.head, rows, self.labels))

    def step(self):
        with mx.autograd.record():
            losses = self.losses([self.net(part) for part in self.images])
            if hasattr(self.trainer, "_amp_loss_scaler"):
                with amp.scale_loss(losses, self.trainer) as losses:
                    pass
        mx.autograd.backward(losses)
        self.trainer.step(4 * len(self.contexts))
        return self

    def centres(self):
        return np.concatenate([weight.list_data()[-1].asnumpy() for weight in self.head.weights])

    def has_float32_copy(self, values):
        """On every device, among the optimiser's arrays."""
        for weight, part in zip(self.head.weights, np.split(values, len(self.head.weights))):
            arrays = [a.asnumpy() for _, a in OptimizerState(self.trainer, weight).all_arrays()]
            found = sum(a.dtype == "float32" and np.array_equal(a, part) for a in arrays)
            if found != (1 if self.trainer._update_on_kvstore else len(weight.list_ctx())):
                return False
        return True


@each_layout
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("given", ["numpy", "float16", "float32", "float64"])
@pytest.mark.parametrize("classes", [CLASSES, 200])
def test_centres_of_any_type_reach_a_head_of_any_type(classes, given, dtype, layout):
    values, job = CENTRES.astype("float16")[:classes], Job(**layout, dtype=dtype)
    job.head.set_centres(values if given == "numpy" else mx.nd.array(values, mx.cpu(), given))
    np.testing.assert_array_equal(job.centres()[:classes], values)


def test_centres_of_another_type_come_from_a_gpu():
    """MXNet's kernel converts them, so only the copies can fail."""
    for context in (mx.cpu(), GPUS[1]):
        job = Job([context])
        job.head.set_centres(mx.nd.array(CENTRES, GPUS[0], "float32"))
        assert job.centres().dtype == "float16"


@each_layout
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "nag", "lamb"])
def test_centres_and_checkpoints_reach_a_float16_job_that_has_stepped(optimizer, layout, tmp_path):
    source, exact = Job(GPUS[:1], optimizer), CENTRES.astype("float32")
    source.step().head.set_centres(exact)
    save_checkpoint(tmp_path, source.head, source.trainer, backbone=source.net)

    job = Job(**layout, optimizer=optimizer).step()
    job.head.set_centres(-exact)
    assert job.has_float32_copy(-exact)
    load_checkpoint(tmp_path, job.head, None, backbone=job.net)
    assert job.has_float32_copy(exact.astype("float16"))
    load_checkpoint(tmp_path, job.head, job.trainer, backbone=job.net)
    assert job.step().has_float32_copy(exact)
    np.testing.assert_array_equal(job.centres(), exact.astype("float16"))

    save_checkpoint(tmp_path, job.head, job.trainer, backbone=job.net)
    source.head.set_centres(-exact)
    load_checkpoint(tmp_path, source.head, source.trainer, backbone=source.net)
    assert source.has_float32_copy(exact)


@pytest.mark.parametrize("contexts", [GPUS[1:], GPUS], ids=["one", "copied"])
def test_gluons_trainer_resumes_in_float16(contexts, tmp_path):
    job, exact = Job(contexts, kind=mx.gluon.Trainer).step(), CENTRES.astype("float32")
    job.head.set_centres(exact)
    save_checkpoint(tmp_path, job.head, job.trainer, backbone=job.net)
    job.step().head.set_centres(-exact)
    load_checkpoint(tmp_path, job.head, job.trainer, backbone=job.net)
    assert job.step().has_float32_copy(exact)


@each_layout
def test_new_classes_keep_their_float16_centres(layout, tmp_path):
    small = gluon.AdaFace(200, in_units=DIM, dtype="float16")
    small.initialize(ctx=GPUS[0])
    small.set_centres(CENTRES[:200])
    save_checkpoint(tmp_path, small, None)
    job = Job(**layout).step()
    job.head.set_centres(-CENTRES)
    load_checkpoint(tmp_path, job.head, None, allow_new_classes=True)
    expected = np.concatenate([CENTRES[:200], -CENTRES[200:]]).astype("float32")
    np.testing.assert_array_equal(job.centres(), expected.astype("float16"))


@pytest.mark.parametrize("precision", ["float16", "tf32", "bfloat16"])
def test_a_sampled_step_under_amp_waits_three_times(precision):
    job = Job(**LAYOUTS["split"], sample_rate=0.1, precision=precision)
    scale_losses_of(job.trainer)
    job.step()
    with controls.counting() as on_gpus, host_calls.counting() as counts:
        job.step()
    assert counts["waits"] == 3
    assert on_gpus["tensor_core_products"] == on_gpus["products"] > 0


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_sgd_updates_sixty_arrays_in_a_call(dtype):
    params = [mx.gluon.Parameter(f"array{n}", shape=n + 1, dtype=dtype) for n in range(119)]
    params.append(mx.gluon.Parameter("sampled", shape=(4, 2), grad_stype="row_sparse"))
    for param in params:
        param.initialize(mx.init.Zero(), GPUS[0])
    trainer = gluon.Trainer(params, "sgd", {"momentum": 0.9, "multi_precision": True})
    for _ in range(2):
        gradients = [g._replace(is_new=True, is_summed=True) for g in gradients_of(params)]
        with host_calls.counting() as counts:
            trainer.run_optimizer(gradients, 1.0)
    assert counts["operators"] == 2 + 1


def test_the_classes_are_drawn_before_the_backbone_has_finished(monkeypatch):
    job, drawn = Job(**LAYOUTS["split"], dtype="float32", sample_rate=0.1), []
    select = summaries.select_classes

    def select_and_note(*arguments, **options):
        drawn.append(select(*arguments, **options))
        return drawn[-1]

    monkeypatch.setattr(summaries, "select_classes", select_and_note)
    rows = [mx.nd.ones((4, DIM), at) for at in GPUS]
    with host_calls.unfinished(rows[0]) as rows[0], mx.autograd.record():
        job.losses(rows)
        first, second = (set(chosen.asnumpy()) for chosen, _ in drawn)
    assert len(first) == len(second) == 13
    assert first >= {0, 9}
    assert second >= {200 - 128, 255 - 128}


@pytest.mark.filterwarnings("ignore:register_op_hook")
@pytest.mark.parametrize("flags", [{}, {"static_alloc": True, "static_shape": True}], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_head", [True, False])
def test_only_float32_is_fused(is_head, dtype, flags):
    """MXNet's fused kernels have float32 constants and roots."""
    block, operators = gluon.MagFace(CLASSES, in_units=DIM, dtype=dtype), set()
    if not is_head:
        block = nn.HybridLambda(lambda F, x, label: [F.sqrt(x * 0.1 + 0.1), label + 1])
    block.initialize(ctx=GPUS[0])
    block.hybridize(**flags)
    block.register_op_hook(lambda _, operator, __: operators.add(operator.decode()))
    with mx.autograd.record():
        block(mx.nd.ones((DIM, DIM), GPUS[0], dtype), mx.nd.zeros(DIM).copyto(GPUS[0]))
    mx.nd.waitall()
    assert operators
    assert ("_FusedOp" in operators) == (dtype == "float32")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_only_a_float32_executor_is_fused(dtype):
    graph, x = mx.sym.sqrt(mx.sym.var("x") * 0.1 + 0.1), mx.nd.ones(4, GPUS[0], dtype)
    module = mx.mod.Module(graph, ["x"], None, context=GPUS[0])
    module.bind([mx.io.DataDesc("x", (4,), dtype)], for_training=False)
    simple = graph.simple_bind(GPUS[0], type_dict={"x": dtype}, x=(4,))
    others = graph.bind(GPUS[0], [x]), simple.reshape(x=(2,)), *module._exec_group.execs
    for executor in (simple, *others):
        assert ("_FusedOp" in executor.debug_str()) == (dtype == "float32")
    assert "MXNET_USE_FUSION" not in os.environ
