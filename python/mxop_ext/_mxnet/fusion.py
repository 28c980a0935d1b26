"""Keeps float64 graphs out of MXNet's fusion.

On a GPU, it joins elementwise operators into kernels whose constants and functions are float32.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon.block import _flatten

_SWITCH = "MXNET_USE_FUSION"


def build_unfused(build: Any, block: mx.gluon.HybridBlock, *inputs: Any) -> None:
    """A block is fused at a later call, unless its graph is inlined."""
    arrays = (array for array in _flatten(inputs, "input")[0] if isinstance(array, mx.nd.NDArray))
    flags = block._flags
    if _has_cuda() and _has_float64([*arrays, *block.collect_params().values()]):
        inlined = {"static_alloc": False, "static_shape": False, "inline_limit": 2**31 - 1}
        block._flags = list({**dict(flags), **inlined}.items())
    try:
        build(block, *inputs)
    finally:
        block._flags = flags


def bind_unfused(bind: Any, /, *arguments: Any, **keywords: Any) -> mx.executor.Executor:
    """An executor is fused as it is made, and only then are all its types known."""
    executor = bind(*arguments, **keywords)
    on_gpus = (array for array in executor.arg_arrays if array.ctx.device_type == "gpu")
    if not (_has_cuda() and _has_float64(on_gpus)):
        return executor
    del executor
    before, os.environ[_SWITCH] = os.environ.get(_SWITCH), "0"
    try:
        return bind(*arguments, **keywords)
    finally:
        del os.environ[_SWITCH]
        if before is not None:
            os.environ[_SWITCH] = before


def _has_float64(arrays: Iterable[Any]) -> bool:
    return any(array.dtype is not None and np.dtype(array.dtype) == np.float64 for array in arrays)


@functools.cache
def _has_cuda() -> bool:
    return mx.runtime.Features().is_enabled("CUDA")
