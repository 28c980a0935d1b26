"""A step of the package's trainer over ranks."""

import warnings

import mxnet as mx
import numpy as np

from gradient_helpers import TWO, dense, scale_losses_of
from mpi.common import LAST, RANK, SIZE, WORLD, raises
from mxop_ext import clip_global_norm, gluon
from mxop_ext.distributed import RankError, sum_gradients
from step_cases import Job, everything_in, one_weight, pull

LAYOUTS = [
    {"contexts": TWO[:1], "comm": WORLD},
    {"contexts": TWO, "comm": WORLD, "devices": TWO, "sample_rate": 0.5},
    {"contexts": TWO, "sample_rate": 0.5},
    {"contexts": TWO, "devices": TWO},
]


def assert_equal_everywhere(params):
    for param in params:
        copies = [copy.asnumpy().tobytes() for copy in param.list_data()]
        assert len({copy for own in WORLD.allgather(copies) for copy in own}) == 1, param.name


def check_a_step_is_the_clipped_mean_of_all_ranks():
    for layout in LAYOUTS:
        job = Job(**layout, copies=WORLD, settings={"learning_rate": 0.5})
        job.backward(seed=RANK)
        trained = [param for param in job.params.values() if param.grad_req != "null"]
        shards = job.head.weights if "comm" in layout else []
        means, squares = [], 0
        for param in trained:
            own = sum(map(dense, param.list_grad())) / (6 * SIZE)
            means.append(own if param in shards else WORLD.allreduce(own))
            square = np.sum(means[-1] ** 2)
            squares += WORLD.allreduce(square) if param in shards else square
        before = [dense(param.list_data()[0]) for param in trained]
        job.trainer.max_norm = WORLD.bcast(np.sqrt(squares) / 4)
        job.trainer.step(6 * SIZE)
        np.testing.assert_allclose(job.trainer.gradient_norm, np.sqrt(squares), rtol=1e-6)
        for param, value, mean in zip(trained, before, means):
            got = dense(param.list_data()[-1])
            np.testing.assert_allclose(got, value - mean / 8, rtol=1e-5, atol=1e-6)
        assert_equal_everywhere(param for param in trained if param not in shards)


def check_the_ranks_start_equal():
    mx.random.seed(RANK)
    net = mx.gluon.nn.Sequential()
    net.add(mx.gluon.nn.Dense(3, in_units=3), mx.gluon.nn.Dense(3), mx.gluon.nn.Dense(3))
    net.initialize(ctx=TWO)
    params = net.collect_params()
    trainer = gluon.Trainer(params, "sgd", comm=WORLD)
    assert_equal_everywhere([net[0].weight])
    with mx.autograd.record():
        losses = [net(mx.nd.full((1, 3), RANK, context)) for context in TWO]
    assert_equal_everywhere(params.values())
    assert not np.array_equal(*(dense(layer.weight.list_data()[0]) for layer in net[1:]))
    assert len(set(WORLD.allgather(mx.nd.random.uniform().asscalar()))) == SIZE
    mx.autograd.backward(losses)
    trainer.step(1)
    assert_equal_everywhere(params.values())
    assert trainer.skipped_steps == 0


def check_values_that_rank_0_gets_later_reach_all_before_any_update():
    job = Job(TWO, copies=WORLD)
    job.net(mx.nd.ones((1, 3), TWO[0]))
    for param in job.params.values() if RANK == 0 else ():
        param.set_data(param.list_data()[0] + 1)
    wanted = WORLD.bcast(everything_in(job))
    job.backward(seed=RANK)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Trainer: the ranks had different values")
        job.trainer.step(1)
    np.testing.assert_equal(everything_in(job), wanted)
    assert job.trainer.skipped_steps == 1


def check_one_ranks_nan_skips_the_step_on_all():
    for layout in LAYOUTS:
        for scaled in (False, True):
            job = Job(**layout, copies=WORLD, optimizer="adam")
            if scaled:
                scale_losses_of(job.trainer)
            job.backward(seed=RANK)
            job.trainer.step(1)
            before = everything_in(job)
            job.backward(seed=RANK, fault=np.nan if RANK == LAST else None)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("ignore")
                warnings.filterwarnings("always", "Trainer: .* the step is skipped")
                job.trainer.step(1)
            assert len(caught) == job.trainer.skipped_steps == 1
            np.testing.assert_equal(everything_in(job), before)


def check_idle_devices_and_ranks_add_nothing():
    for kind, options in ((gluon.Trainer, {"comm": WORLD}), (mx.gluon.Trainer, {})):
        weight, trainer = one_weight(TWO, kind, **options)
        for busy in (TWO, TWO[1:] if RANK == LAST else TWO[:1], TWO[1:] if RANK == LAST else []):
            pull(weight, busy)
            if not options:
                sum_gradients([weight])
            trainer.step(1, ignore_stale_grad=True)
        assert [copy.asscalar() for copy in weight.list_data()] == [-3 * SIZE - 1] * 2


def check_calls_that_the_trainer_replaces_do_not_sum_twice():
    weight, trainer = one_weight(TWO, gluon.Trainer, comm=WORLD)
    for call in (
        lambda: sum_gradients([weight]),
        lambda: sum_gradients(weight.list_grad()),
        lambda: np.testing.assert_equal(clip_global_norm([weight], 100), 2 * SIZE),
        trainer.allreduce_grads,
    ):
        weight.set_data(mx.nd.zeros(1))
        pull(weight, TWO)
        call()
        trainer.step(1)
        assert [copy.asscalar() for copy in weight.list_data()] == [-2 * SIZE] * 2


def check_what_would_let_the_ranks_drift_apart_raises():
    job = Job(TWO[:1], comm=WORLD)
    job.backward(seed=RANK)
    with raises(ValueError, "same gradients on all ranks...Give the Trainer comm="):
        job.trainer.step(1)
    weight, trainer = one_weight(TWO, gluon.Trainer, comm=WORLD)
    pull(weight, TWO[:1] if RANK == LAST else TWO)
    with raises(RankError, f"UserWarning on rank {LAST}: Gradient of Parameter `weight`"):
        trainer.step(1)
    with raises(ValueError, "batch_size, which counts the samples of all ranks, must be the same"):
        trainer.step(1 + RANK, ignore_stale_grad=True)
    trainer.set_learning_rate(1 + RANK)
    with raises(ValueError, "the learning rate must be the same on all ranks"):
        trainer.step(1, ignore_stale_grad=True)
    schedule = {"lr_scheduler": mx.lr_scheduler.CosineScheduler(10 + RANK)}
    trainer = gluon.Trainer([weight], "sgd", schedule, comm=WORLD)
    with raises(ValueError, "the learning rate must be the same on all ranks"):
        for _ in range(2):
            pull(weight, TWO)
            trainer.step(1)
    with raises(ValueError, "SGLD cannot have comm"):
        gluon.Trainer([weight], "sgld", comm=WORLD)
