"""One forward and backward pass of margin_softmax_loss, on NumPy arrays."""

import functools

import numpy as np

import modes
import mxop_ext
from records.compare import computed_in


def run(data, weight, label, dtype="float32", **options):
    """The outputs and the gradients of the losses' sum."""
    inputs = [np.asarray(data, dtype), np.asarray(weight, dtype), np.asarray(label, "int32")]
    function = functools.partial(mxop_ext.margin_softmax_loss, **options)
    outputs, grads = modes.imperative(
        function,
        inputs,
        ["write", "write", "null"],
        [np.ones(len(label), computed_in(dtype)), None],
    )
    return *outputs, *grads[:2]
