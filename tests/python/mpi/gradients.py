"""Sums, clipping and AMP's loss scale over ranks."""

import copy
import os
import warnings
from unittest import mock

import mxnet as mx
import numpy as np
from mxnet.contrib import amp

from gradient_helpers import TWO, dense, norm_of, scale_losses_of
from mpi.common import CLASSES, DIM, LAST, RANK, SIZE, WORLD, problem, raises, sharded, to_nd
from mxop_ext import clip_global_norm, gluon
from mxop_ext._mpi import exchange
from mxop_ext.distributed import broadcast_parameters, sum_gradients

ALL_RANKS = sum(range(SIZE + 1))


def start(contexts=None, **options):
    net = mx.gluon.nn.Dense(DIM, in_units=DIM)
    head = gluon.ArcFace(4 * CLASSES, in_units=DIM, comm=WORLD, devices=contexts, **options)
    net.initialize(ctx=contexts)
    head.initialize()
    broadcast_parameters(net.collect_params())
    params = {**net.collect_params(), **head.collect_params()}
    return net, head, params, (gluon.Trainer if contexts else mx.gluon.Trainer)(params, "sgd")


def losses_of(net, head):
    parts, labels = [], []
    for place, context in enumerate(net.weight.list_ctx()):
        data, _, label = problem(3, dtype="float32", seed=2 * RANK + place)
        parts.append(net(to_nd(data).as_in_context(context)))
        labels.append(to_nd(label).as_in_context(context))
    return head(parts, labels) if len(parts) > 1 else [head(parts[0], labels[0])]


def check_clipping_is_that_of_one_process():
    for options in ({}, {"sample_rate": 0.5}, {"sample_rate": 0.5, "contexts": TWO}):
        net, head, params, trainer = start(**options)
        with mx.autograd.record():
            losses = losses_of(net, head)
        mx.autograd.backward(losses)
        copied = [sum(map(dense, p.list_grad())) for p in net.collect_params().values()]
        shards = [grad for w in head.weights for grad in WORLD.allgather(dense(w.list_grad()[0]))]
        expected = norm_of([*map(WORLD.allreduce, copied), *shards])
        with raises(ValueError, "same gradients on all ranks...Call sum_gradients first"):
            clip_global_norm(params, 1.0)
        sum_gradients(net.collect_params())
        norm = clip_global_norm(params, 1.0)
        assert WORLD.allgather(norm) == [norm] * SIZE
        np.testing.assert_allclose([norm, clip_global_norm(params, 2.0)], [expected, 1], rtol=1e-6)
        assert (head.weights[0].list_grad()[0].stype == "default") == (not options)
        trainer.step(1)
        assert len(set(WORLD.allgather(net.weight.list_data()[-1].asnumpy().tobytes()))) == 1


def check_one_ranks_overflow_skips_the_step_on_all():
    for options in ({"sample_rate": 0.5}, {"contexts": TWO}):
        net, head, params, trainer = start(**options)
        scale_losses_of(trainer)
        for overflows in (True, False):
            before = [param.list_data()[0].asnumpy() for param in params.values()]
            with mx.autograd.record(), amp.scale_loss(losses_of(net, head), trainer) as scaled:
                mx.autograd.backward(scaled)
            if overflows and RANK == LAST:
                grad = head.weights[-1].list_grad()[0]
                (grad * np.inf).copyto(grad)
            sum_gradients(net.collect_params())
            assert np.isfinite(clip_global_norm(params, 1.0)) != overflows
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Trainer: .* the step is skipped")
                trainer.step(1)
            for param, value in zip(params.values(), before):
                assert np.array_equal(param.list_data()[0].asnumpy(), value) == overflows
        assert trainer._amp_loss_scaler.loss_scale == 2**15


@mock.patch.dict(os.environ, MXNET_SUBGRAPH_VERBOSE="0")
def check_a_modules_arrays():
    symbol = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc")
    module = mx.mod.Module(
        mx.sym.MakeLoss(symbol), label_names=None, context=TWO, fixed_param_names=["fc_bias"]
    )
    module.bind([("data", (2, 3))])
    module.init_params(mx.init.Constant(RANK + 1))
    broadcast_parameters(params := module.get_params())
    module.set_params(*params)
    module.init_optimizer(optimizer_params={"learning_rate": 1, "rescale_grad": 0.5})
    module.forward_backward(mx.io.DataBatch([mx.nd.full((2, 3), RANK + 1)]))
    sum_gradients(module)
    np.testing.assert_array_equal(module._exec_group.param_arrays[0][1].asnumpy(), 1)
    for grad in module._exec_group.grad_arrays[0]:
        np.testing.assert_array_equal(grad.asnumpy(), ALL_RANKS)
    shard = sharded(problem(1)[1]).weight
    with raises(ValueError, "which is a shard of the class centres"):
        sum_gradients([shard.grad()])
    with raises(ValueError, "which is a shard of the class centres"):
        broadcast_parameters([copy.deepcopy(shard)])


@mock.patch.object(exchange, "_MESSAGE_BYTES", 8192)
def check_an_array_longer_than_a_message():
    steps = np.arange(5000, dtype="float32")
    summed, copied = to_nd((RANK + 1) * steps), to_nd(RANK + steps)
    sum_gradients([summed])
    broadcast_parameters([copied])
    np.testing.assert_array_equal([summed.asnumpy(), copied.asnumpy()], [ALL_RANKS * steps, steps])
    gathered = exchange.Exchange.over(WORLD, "test", 60).gather(RANK + steps, [5000] * SIZE)
    np.testing.assert_array_equal(gathered.reshape(SIZE, -1), np.arange(SIZE)[:, None] + steps)
