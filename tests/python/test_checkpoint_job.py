"""Checkpoints of a whole job: the head's other parameters, a backbone, and new classes."""

import contextlib
import copy
import functools

import mxnet as mx
import numpy as np
import pytest
from mxnet import lr_scheduler as schedules
from mxnet.contrib import amp
from mxnet.gluon import nn

import mxop_ext
from checkpoint_cases import CLASSES, DIM, FORMAT_1, TWO
from mxop_ext import CheckpointError, gluon, load_checkpoint, save_checkpoint
from mxop_ext._mxnet.optimizer_state import OptimizerState

pytestmark = pytest.mark.filterwarnings("error:.*_checkpoint")


class Job:
    """Every shape is deferred. `gain` belongs to neither block."""

    def __init__(
        self,
        head=gluon.AdaFace,
        optimizer=("adam", {}),
        contexts=TWO[:1],
        classes=CLASSES,
        dtype="float32",
        apart=False,
        scales_loss=False,
        hybridize=False,
        split=False,
        **options,
    ):
        self.contexts, self.dtype, self.split = contexts, dtype, split
        self.net = nn.HybridSequential()
        self.net.add(nn.Conv2D(2, 1), nn.BatchNorm(), nn.Dropout(0.1), nn.Dense(DIM))
        self.head = head(classes, **options, **({"devices": contexts} if split else {}))
        self.gain = mx.gluon.Parameter(self.net.prefix + "gain", shape=(1,), init="ones")
        for part in (self.net, self.head, self.gain):
            part.initialize(ctx=contexts)
        self.head.cast(dtype)
        for block in (self.net, self.head):
            block.hybridize(hybridize, static_alloc=True, static_shape=True)
        groups = [[*self.net.collect_params().values(), self.gain]]
        groups.append(list(self.head.collect_params().values()))
        self.params = groups[0] + groups[1]
        kind = gluon.Trainer if split else mx.gluon.Trainer
        self.trainers = [
            kind({param.name: param for param in group}, optimizer[0], copy.deepcopy(optimizer[1]))
            for group in (groups if apart else [self.params])
        ]
        if scales_loss:  # As amp.init_trainer, which wants amp.init to have changed the process.
            self.trainers[0]._amp_loss_scaler = scaler = amp.loss_scaler.LossScaler()
            self.trainers[0]._amp_original_scale, scaler._scale_seq_len = 1.0, 3
        self.scales_loss = scales_loss

    def train(self, *seeds):
        array = mx.np.array if mx.is_np_array() else mx.nd.array
        for seed in seeds:
            mx.random.seed(seed)
            images = np.random.default_rng(seed).standard_normal((len(self.contexts), 3, 1, 2, 2))
            labels = [array([0, 2, 6], ctx=context) for context in self.contexts]
            with mx.autograd.record():
                rows = [
                    (self.net(array(np.float32(part), ctx=c)) * self.gain.data(c)).astype(
                        self.dtype
                    )
                    for part, c in zip(images, self.contexts)
                ]
                losses = (
                    self.head(rows, labels) if self.split else list(map(self.head, rows, labels))
                )
                scaling = amp.scale_loss(losses, self.trainers[0])
                with scaling if self.scales_loss else contextlib.nullcontext(losses) as scaled:
                    mx.autograd.backward(scaled)
            if self.scales_loss:
                mxop_ext.clip_global_norm(self.params, 1.0)
            for trainer in self.trainers:
                trainer.step(3)
        return self

    def save(self, folder):
        save_checkpoint(folder, self.head, self.trainers, backbone=self.net)
        return self

    def load(self, folder, **options):
        load_checkpoint(folder, self.head, self.trainers, backbone=self.net, **options)
        return self

    def values(self):
        arrays = [copy.asnumpy() for param in self.params for copy in param.list_data()]
        assert all(np.isfinite(array).all() for array in arrays)
        scaler = getattr(self.trainers[0], "_amp_loss_scaler", None)
        return [array.tolist() for array in arrays], scaler and scaler.loss_scale


def class_margins(classes, **options):
    return gluon.ClassMarginFace(np.arange(classes) / 50, **options)


HALF = {"dtype": "float16", "optimizer": ("sgd", {"momentum": 0.9, "multi_precision": True})}
JOBS = {
    "ada": {},
    "curricular-hybridized": {"head": gluon.CurricularFace, "hybridize": True},
    "class-margins": {"head": class_margins},
    "two-trainers": {"apart": True, "optimizer": ("nadam", {})},
    "lars": {"optimizer": ("lars", {"momentum": 0.9, "lr_scheduler": schedules.PolyScheduler(9)})},
    "two-contexts": {"contexts": TWO},
    "two-contexts-sampled": {"contexts": TWO, "sample_rate": 0.5, "apart": True},
    "devices-sampled": {"contexts": TWO, "split": True, "sample_rate": 0.5},
    "float16": {"scale": 4.0, **HALF},
    "loss-scale-and-clipping": {"scales_loss": True, "sample_rate": 0.5},
}


@pytest.mark.parametrize("options", JOBS.values(), ids=JOBS)
def test_two_calls_resume_a_job_bit_for_bit(options, tmp_path):
    expected = Job(**options).train(0, 1).save(tmp_path).train(2, 3).values()
    for resumed in (Job(**options), Job(**options).train(7)):
        assert resumed.load(tmp_path).train(2, 3).values() == expected
    # Before its first step, a loaded job saves all that it was given.
    Job(**options).load(tmp_path).save(tmp_path)
    assert Job(**options).load(tmp_path).train(2, 3).values() == expected


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.CosineScheduler(2, final_lr=1e-3),
        schedules.FactorScheduler(1, 0.5),
        schedules.MultiFactorScheduler([1, 4], 0.5),
    ],
    ids=lambda schedule: type(schedule).__name__,
)
def test_a_schedule_goes_on_past_its_end_and_goes_back(schedule, tmp_path):
    options = {"optimizer": ("sgd", {"lr_scheduler": schedule})}
    job = Job(**options).train(0, 1, 2).save(tmp_path)
    expected = job.train(3, 4).values()
    for resumed in (Job(**options), job):
        assert resumed.load(tmp_path).train(3, 4).values() == expected


def reloaded(make, folder, call):
    """Trains a backbone, and returns its values a step later, without and with a load."""

    def step(net, trainer):
        with mx.autograd.record():
            loss = call(net, trainer.optimizer.num_update)
        loss.backward()
        trainer.step(1)
        return [param._reduce().asnumpy() for param in net.collect_params().values()]

    head, nets = gluon.ArcFace(CLASSES, in_units=DIM), [make(), make()]
    for block in (head, *nets):
        block.initialize(mx.init.Normal())
    jobs = [(n, mx.gluon.Trainer(n.collect_params(), "sgd", {"momentum": 0.9})) for n in nets]
    step(*jobs[0])
    save_checkpoint(folder, head, jobs[0][1], backbone=nets[0], overwrite=True)
    load_checkpoint(folder, None, jobs[1][1], backbone=nets[1])
    return [step(*job) for job in jobs]


def test_backbones_of_other_kinds_and_without_a_head(tmp_path):
    def graph():
        data = mx.sym.var("data")
        return nn.SymbolBlock(nn.Dense(2)(nn.Dense(2)(data)), data)

    def scalar():
        net = nn.Block()
        net.gain = net.params.get("gain_weight", shape=())
        return net

    sparse = functools.partial(mx.gluon.contrib.nn.SparseEmbedding, 4, 2)
    np.testing.assert_equal(*reloaded(graph, tmp_path, lambda net, _: net(mx.nd.ones((1, 2)))))
    np.testing.assert_equal(*reloaded(sparse, tmp_path, lambda net, n: net(mx.nd.array([n]))))
    with mx.np_shape(), mx.util.np_array():
        saved, loaded = scalar(), scalar()
        head = gluon.ArcFace(CLASSES, in_units=DIM)
        for block in (saved, loaded, head):
            block.initialize()
        mx.np.array(3.0).copyto(saved.gain.data())
        save_checkpoint(tmp_path, head, None, backbone=saved, overwrite=True)
        load_checkpoint(tmp_path, head, backbone=loaded)
        assert loaded.gain.data().item() == 3


def test_a_sparse_state_is_loaded_with_every_row(tmp_path):
    """MXNet's optimisers index it as a dense array, so a missing row is read out of bounds."""
    head, net = gluon.ArcFace(CLASSES, in_units=DIM), mx.gluon.contrib.nn.SparseEmbedding(4, 2)
    for block in (head, net):
        block.initialize()
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.9})
    with mx.autograd.record():
        loss = net(mx.nd.zeros(1))
    loss.backward()
    trainer.step(1)
    save_checkpoint(tmp_path, head, trainer, backbone=net)
    load_checkpoint(tmp_path, head, trainer, backbone=net)
    momentum = OptimizerState(trainer, net.weight).arrays()["state"]
    assert momentum.indices.asnumpy().tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(momentum.asnumpy(), [[-0.01] * 2, *[[0, 0]] * 3], rtol=1e-6)


def test_one_of_a_trainers_two_like_parameters_is_not_mistaken_for_the_other(tmp_path):
    job = Job().train(0)
    layers = [nn.Dense(1, in_units=1, use_bias=False) for _ in range(2)]
    for layer in layers:
        layer.initialize()
    both, last = (mx.gluon.Trainer([n.weight for n in layers[i:]], "sgd") for i in range(2))
    save_checkpoint(tmp_path, job.head, [*job.trainers, both], backbone=job.net)
    with pytest.raises(CheckpointError, match="trainer.dense_weight#1, which this job lacks"):
        load_checkpoint(tmp_path, job.head, [*job.trainers, last], backbone=job.net)


def test_a_statistic_is_saved_after_its_queued_move(tmp_path):
    """Under static_shape, reading a statistic does not wait for the operator that moves it."""
    head, loaded = gluon.CurricularFace(CLASSES, in_units=300), gluon.CurricularFace(CLASSES)
    head.initialize()
    head.hybridize(static_alloc=True, static_shape=True)
    data = mx.nd.random.normal(shape=(300, 300))
    for _ in range(5):
        with mx.autograd.record():
            head(mxop_ext.inv(data), mx.nd.zeros(300))
        save_checkpoint(tmp_path, head, None)
        mx.nd.waitall()
        load_checkpoint(tmp_path, loaded)
        got, wanted = ([p.data().asnumpy() for p in h.params.values()] for h in (loaded, head))
        np.testing.assert_equal(got, wanted)


@mx.util.use_np
def test_numpy_arrays(tmp_path):
    expected = Job().train(0).save(tmp_path).train(1).values()
    assert Job().load(tmp_path).train(1).values() == expected


def test_one_trainer_or_two_and_a_backbone_that_holds_the_head(tmp_path):
    saved = Job(apart=True).train(0)
    saved.net.register_child(saved.head)
    saved.save(tmp_path)
    del saved.net._children["4"]
    assert Job().load(tmp_path).train(1).values() == saved.train(1).values()


def test_the_head_alone_beside_a_backbone_that_has_no_shapes_yet(tmp_path):
    saved, job = Job().train(0, 1), Job(contexts=TWO)
    save_checkpoint(tmp_path, saved.head, saved.trainers)
    load_checkpoint(tmp_path, job.head, job.trainers[0])
    assert job.head.running_mean.data(TWO[1]).asscalar() == saved.head.running_mean.data()[0]
    state = OptimizerState(job.train(2).trainers[0], job.head.weight)
    assert job.trainers[0]._update_on_kvstore
    assert state.counters()["updates"] == 3


def test_other_contexts_get_the_first_ones_statistics(tmp_path):
    saved = Job(contexts=TWO).train(0, 1).save(tmp_path)
    first, second = (copy.asscalar() for copy in saved.head.running_mean.list_data())
    assert first != second
    for job in (Job(), Job(contexts=TWO, split=True)):
        assert job.load(tmp_path).head.running_mean.list_data()[0].asscalar() == first


def test_what_is_left_out_is_told(tmp_path):
    with pytest.warns(UserWarning, match="does not hold the head's running_mean, running_std"):
        load_checkpoint(FORMAT_1, gluon.AdaFace(CLASSES))
    Job(class_margins).train(0).save(tmp_path)
    head = gluon.ClassMarginFace([0.5] * CLASSES)
    with pytest.warns(UserWarning, match="margins gets the saved values.* such as 0.0 for 0.5"):
        load_checkpoint(tmp_path, head)
    np.testing.assert_array_equal(head.margins.data().asnumpy(), np.float32(np.arange(7) / 50))
    job, tmp_path = Job(apart=True).train(0), tmp_path / "other"
    with pytest.warns(UserWarning, match="has another trainer, whose state is not saved"):
        save_checkpoint(tmp_path, job.head, job.trainers[1], backbone=job.net)
    with pytest.warns(UserWarning, match="loaded only with backbone="):
        load_checkpoint(tmp_path, job.head, job.trainers)


def test_a_job_that_does_not_fit_is_left_as_it_was(tmp_path):
    Job().train(0).save(tmp_path / "good").save(tmp_path / "damaged")
    path = tmp_path / "damaged/save-000001/parameters.npz"
    path.write_bytes(path.read_bytes()[::-1])
    job = Job().train(1)
    before = job.values()
    shorter, longer, wider = (nn.HybridSequential() for _ in range(3))
    shorter.add(*job.net[:2])
    longer.add(*job.net, nn.Dense(1))
    wider.add(*job.net[:3], nn.Dense(DIM + 1))
    for folder, net, message in [
        (FORMAT_1, job.net, "was saved without backbone="),
        ("damaged", job.net, "parameters.npz is corrupted"),
        ("good", shorter, "holds backbone.3.weight, backbone.3.bias, which this job lacks"),
        ("good", longer, "does not hold backbone.4.weight, backbone.4.bias"),
        ("good", wider, r"holds backbone.3.weight float32\[3, 8\], but .* is float32\[4, 0\]"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(tmp_path / folder, job.head, backbone=net)
    trainers = [mx.gluon.Trainer(job.net.collect_params(), "sgd")]
    with pytest.raises(CheckpointError, match="the state of Adam, but the trainer has SGD"):
        load_checkpoint(tmp_path / "good", job.head, trainers, backbone=job.net)
    assert job.values() == before


def centres_and_state(job):
    states = [OptimizerState(job.trainers[0], weight).arrays() for weight in job.head.weights]
    shards = [[w.list_data()[0], *state.values()] for w, state in zip(job.head.weights, states)]
    return [np.concatenate([array.asnumpy() for array in arrays]) for arrays in zip(*shards)]


@pytest.mark.parametrize(
    "options",
    [
        {"sub_centers": 2},
        {"head": class_margins},
        {"contexts": TWO, "split": True, "sample_rate": 0.5},
        {"scale": 4.0, **HALF},
    ],
    ids=["sub-centres", "class-margins", "devices", "float16"],
)
def test_new_classes(options, tmp_path):
    saved = Job(**options).train(0, 1).save(tmp_path)
    old = centres_and_state(saved)
    with pytest.raises(CheckpointError, match="pass allow_new_classes=True"):
        Job(classes=20, **options).load(tmp_path)
    with pytest.raises(CheckpointError, match=r"the head has 5 classes .*float\d\d$"):
        Job(classes=5, **options).load(tmp_path, allow_new_classes=True)

    live = Job(classes=20, **options).train(5)
    own = centres_and_state(live)[0][len(old[0]) :]
    margins = live.head.margins.data().asnumpy() if "head" in options else None
    for job in (Job(classes=20, **options), live):
        new = centres_and_state(job.load(tmp_path, allow_new_classes=True))
        assert len(new) == len(old)
        for got, wanted in zip(new, old):
            np.testing.assert_array_equal(got[: len(wanted)], wanted)
        assert new[0][len(old[0]) :].any(axis=1).all()
    weight, *state = (array[len(old[0]) :] for array in new)
    np.testing.assert_array_equal(weight, own)
    # The second array of SGD's state is the float32 copy of the weight.
    np.testing.assert_array_equal(state, [0 * own, own if "dtype" in options else 0 * own])
    if margins is not None:
        np.testing.assert_array_equal(live.head.margins.data().asnumpy(), margins)
    live.train(2).values()


def test_new_classes_need_an_initialized_head():
    with pytest.raises(CheckpointError, match=r"call the head's initialize\(\) first"):
        load_checkpoint(FORMAT_1, gluon.ArcFace(9), allow_new_classes=True)
