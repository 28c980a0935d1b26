"""The list of MXNet's functions that the package stands in for.

Each stand-in takes the original as its first argument, and its docstring gives the reason.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import mxnet as mx
from mxnet import gluon
from mxnet.base import _LIB

from . import (
    amp,
    array_calls,
    autograd,
    blocks,
    fusion,
    graph_calls,
    optimizers,
    parameter_files,
    second_order,
    statistics,
    trainers,
    value_errors,
)


@functools.cache
def apply(has_overflow: trainers.OverflowTest) -> None:
    """Puts the stand-ins in place, once. `has_overflow` judges a head's gradients under AMP."""
    _wrap(mx.library, "_make_ndarray_function", array_calls.generate_checked)
    _wrap(_LIB, "MXAutogradBackwardEx", value_errors.raise_at_backward)
    if not mx.__version__.startswith("1."):  # MXNet 2 has other blocks, trainers and C functions.
        return
    if second_order.APPLIES:
        _wrap(_LIB, "MXAutogradBackwardEx", second_order.differentiate)
    _wrap(_LIB, "MXAutogradBackwardEx", autograd.watch_pass)
    _wrap(_LIB, "MXReducePrecisionSymbol", amp.keep_in_float32)
    _wrap(mx.autograd._RecordingStateScope, "__enter__", statistics.enter_scope)
    _wrap(mx.autograd._RecordingStateScope, "__exit__", statistics.leave_scope)
    _wrap(mx.executor.Executor, "forward", graph_calls.forward_checked)
    _wrap(mx.executor.Executor, "reshape", fusion.bind_unfused)
    _wrap(mx.sym.Symbol, "bind", fusion.bind_unfused)
    _wrap(mx.sym.Symbol, "simple_bind", fusion.bind_unfused)
    _wrap(mx.optimizer.Adamax, "update", optimizers.update_without_nan)
    _wrap(gluon.HybridBlock, "_build_cache", graph_calls.build_checked)
    _wrap(gluon.HybridBlock, "_build_cache", fusion.build_unfused)
    _wrap(gluon.HybridBlock, "_get_graph", blocks.trace)
    _wrap(gluon.SymbolBlock, "__init__", statistics.import_graph)
    _wrap(gluon.Block, "save_parameters", parameter_files.save_block)
    _wrap(gluon.Block, "load_parameters", parameter_files.load_block)
    _wrap(gluon.ParameterDict, "save", parameter_files.save_dictionary)
    _wrap(gluon.ParameterDict, "load_dict", parameter_files.load_dictionary)
    _wrap(gluon.Parameter, "data", statistics.note_use)
    _wrap(gluon.Parameter, "set_data", statistics.set_data)
    _wrap(gluon.Trainer, "_init_kvstore", trainers.make_store)
    _wrap(gluon.Trainer, "_allreduce_grads", trainers.sum_once)
    _wrap(gluon.Trainer, "_update", functools.partial(trainers.update, has_overflow))


def _wrap(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return stand_in(original, *arguments, **keywords)

    setattr(owner, name, call)
