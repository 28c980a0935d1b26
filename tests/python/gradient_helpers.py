"""What the tests of clipping and of AMP's loss scale share, in one process and on several."""

import mxnet as mx
import numpy as np
from mxnet.contrib import amp

TWO = [mx.cpu(0), mx.cpu(1)]


def dense(grad):
    return (grad if grad.stype == "default" else grad.tostype("default")).asnumpy().astype(float)


def norm_of(arrays):
    return np.sqrt(sum(np.sum(array**2) for array in arrays))


def scale_losses_of(trainer):
    """As amp.init_trainer, which wants amp.init to have changed the whole process."""
    trainer._amp_loss_scaler = amp.loss_scaler.LossScaler()
    trainer._amp_original_scale = trainer._scale
    return trainer
