"""Small training jobs, for the tests of a step in one process and on several."""

import mxnet as mx
import numpy as np
from mxnet.contrib import amp

from gradient_helpers import dense
from mxop_ext import gluon

CLASSES, DIM, ROWS = 12, 4, 6


def one_weight(contexts, kind, **options):
    weight = mx.gluon.Parameter("weight", shape=1)
    weight.initialize(mx.init.Zero(), contexts)
    return weight, kind([weight], "sgd", {"learning_rate": 1}, **options)


def pull(weight, contexts, size=1):
    """Gives the copies on those contexts a gradient of that size."""
    for context in contexts:
        with mx.autograd.record():
            loss = weight.data(context) * size
        loss.backward()


class Job:
    """A backbone with deferred shapes and running statistics, a head, and their trainer."""

    def __init__(
        self, contexts, kind=gluon.AdaFace, optimizer="sgd", settings=None, hybrid=False, **options
    ):
        rng, self.contexts = np.random.default_rng(0), contexts
        self.is_split, comm = (
            "devices" in options and options["devices"],
            options.pop("copies", None),
        )
        self.net = mx.gluon.nn.HybridSequential()
        self.net.add(mx.gluon.nn.Dense(DIM), mx.gluon.nn.BatchNorm())
        self.head = kind(CLASSES, in_units=DIM, scale=8, **options)
        for block in (self.net, self.head):
            block.initialize(ctx=contexts)
            block.hybridize(hybrid, static_alloc=True, static_shape=True)
        array = (mx.np if mx.is_np_array() else mx.nd).array
        self.net[0].weight.set_data(array(rng.standard_normal((DIM, 3)), dtype="float32"))
        self.head.set_centres(rng.standard_normal((CLASSES * options.get("sub_centers", 1), DIM)))
        self.params = {**self.net.collect_params(), **self.head.collect_params()}
        self.trainer = gluon.Trainer(list(self.params.values()), optimizer, settings, comm=comm)

    def batch(self, seed=0, fault=None):
        """Returns the parts of the images and of the labels. The last image holds the fault."""
        rng, array = np.random.default_rng(seed), (mx.np if mx.is_np_array() else mx.nd).array
        images, labels = rng.standard_normal((ROWS, 3)), rng.integers(CLASSES, size=ROWS)
        images[-1, 0] += fault or 0
        return (
            [array(p, dtype="float32", ctx=c) for p, c in zip(np.split(a, len(contexts)), contexts)]
            for a, contexts in ((images, self.contexts), (labels, self.contexts))
        )

    def backward(self, seed=0, fault=None):
        images, labels = self.batch(seed, fault)
        with mx.autograd.record():
            rows = [self.net(part) for part in images]
            mx.random.seed(seed)
            losses = (
                self.head(rows, labels) if self.is_split else list(map(self.head, rows, labels))
            )
            if hasattr(self.trainer, "_amp_loss_scaler"):
                with amp.scale_loss(losses, self.trainer) as losses:
                    pass
        mx.autograd.backward(losses)
        return sum(dense(loss).sum() for loss in losses)


def everything_in(job):
    mx.nd.waitall()
    values = [list(map(dense, param.list_data())) for param in job.params.values()]
    return values, job.trainer.optimizer.num_update
