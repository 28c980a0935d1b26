"""SGD and Adam on dense class centres, by the plugin's kernel and with the optimiser's own state.

On a CPU, MXNet's kernels take four to five times as long.
"""

from __future__ import annotations

import math
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import optimizer as stock
from mxnet.ndarray import NDArray

from .operators import operator_function
from .optimizers import is_centres

# The kernel flushes variances below 1e-38 to zero. Beside this, their roots count for nothing.
_LEAST_EPSILON = 1e-12


def has_own_kernel(optimizer: stock.Optimizer, param: mx.gluon.Parameter, grad: NDArray) -> bool:
    """Returns whether :func:`update` does for that gradient what the optimiser would."""
    is_adam = type(optimizer) is stock.Adam and float(optimizer.epsilon) >= _LEAST_EPSILON
    return (
        (is_adam or type(optimizer) is stock.SGD)
        and is_centres(param)
        and (grad.stype, grad.dtype) == ("default", np.float32)
        and grad.ctx.device_type != "gpu"
    )


def update(updater: stock.Updater, index: int, grad: NDArray, weight: NDArray) -> None:
    """Stands for a call of the updater. Some settings may be text, as MXNet lets them be."""
    optimizer, grad, weight = updater.optimizer, grad.as_nd_ndarray(), weight.as_nd_ndarray()
    optimizer._set_current_context(weight.ctx.device_id)
    if index not in updater.states:
        updater.states[index] = optimizer.create_state_multi_precision(index, weight)
    elif not updater.states_synced[index]:
        updater.states[index] = updater.sync_state_context(updater.states[index], weight.ctx)
    updater.states_synced[index] = True
    optimizer._update_count(index)
    state, limit = updater.states[index], float(optimizer.clip_gradient or 0)
    settings: dict[str, Any] = {
        "lr": optimizer._get_lr(index),
        "wd": optimizer._get_wd(index),
        "rescale_grad": optimizer.rescale_grad,
        "clip_gradient": limit if 0 < limit < math.inf else None,
    }
    if isinstance(optimizer, stock.Adam):
        steps = optimizer._index_update_count[index]
        settings["lr"] *= math.sqrt(1 - optimizer.beta2**steps) / (1 - optimizer.beta1**steps)
        settings.update(momentum=optimizer.beta1, beta2=optimizer.beta2, epsilon=optimizer.epsilon)
        settings.update(mean=state[0], variance=state[1])
    elif optimizer.momentum > 0:
        settings.update(momentum=optimizer.momentum, mean=state)
    with mx.autograd.pause():
        operator_function("_mxop_update", NDArray)(grad=grad, weight=weight, **settings)
