"""Has each file of a rank's centres say which classes it holds, so that another rank refuses it.

The range is no parameter of the head: Gluon would then miss it in files that were saved without
it, and users would meet it in ``collect_params()``. It only joins the others on their way to a
file. A head takes no part in its parent's save, so Gluon's own methods must see to that.
"""

from __future__ import annotations

import copy
import re
import types
from collections.abc import Mapping
from typing import Any

import mxnet as mx

_KEY = "class_range"


class _ClassRange:
    """Stands in for a parameter of three numbers: the first class, the end, and all classes."""

    def __init__(self, name: str, weight: mx.gluon.Parameter) -> None:
        self.name, self._weight = name, weight

    def _reduce(self) -> Any:
        array = mx.np.array if mx.is_np_array() else mx.nd.array
        return array(self._weight.class_range, dtype="int64")

    def _load_init(self, saved: Any, *_: Any, **__: Any) -> None:
        if (found := saved.asnumpy().tolist()) != self._weight.class_range:
            text = "classes {} up to {} of {}"
            raise ValueError(
                f"{self._weight.name}: the file holds {text.format(*found)}, but this rank has "
                f"{text.format(*self._weight.class_range)}. Give each rank its own file, or use "
                "save_checkpoint and load_checkpoint, which take any split"
            )


def save_block(save: Any, block: mx.gluon.Block, *args: Any, **kwargs: Any) -> None:
    """Adds the ranges to the file."""
    params = block._collect_params_with_prefix()
    save(_block_of(block, {**params, **_ranges(params)}), *args, **kwargs)


def load_block(load: Any, block: mx.gluon.Block, filename: str, *args: Any, **kwargs: Any) -> None:
    """Compares the file's ranges, before Gluon changes any parameter."""
    params = block._collect_params_with_prefix()
    if ranges := _ranges(params):
        found = _read(filename)
        if any("." in name for name in found):  # Gluon hands other files to the dictionary.
            ranges = {name: ranges[name] for name in ranges.keys() & found.keys()}
            for name, class_range in ranges.items():
                class_range._load_init(found[name])
            block = _block_of(block, {**params, **ranges})
        del found
    load(block, filename, *args, **kwargs)


def save_dictionary(save: Any, params: mx.gluon.ParameterDict, *args: Any, **kwargs: Any) -> None:
    """Adds the ranges to the file."""
    extended = copy.copy(params)
    extended._params = {**params, **_ranges(params)}
    save(extended, *args, **kwargs)


def load_dictionary(
    load: Any,
    params: mx.gluon.ParameterDict,
    param_dict: Any,
    ctx: Any = None,
    allow_missing: bool = False,
    ignore_extra: bool = False,
    restore_prefix: str = "",
    *args: Any,
    **kwargs: Any,
) -> None:
    """Compares the ranges among the arrays, and leaves them out."""
    for name, class_range in _ranges(params).items():
        # Some files of a single head have the key without any prefix.
        for key in {name.removeprefix(restore_prefix), _KEY} & dict(param_dict).keys():
            param_dict = dict(param_dict)
            class_range._load_init(param_dict.pop(key))
    load(params, param_dict, ctx, allow_missing, ignore_extra, restore_prefix, *args, **kwargs)


def _ranges(params: Mapping[str, Any]) -> dict[str, _ClassRange]:
    """Returns one for each head, named like its weights."""
    shards = {name: p for name, p in params.items() if getattr(p, "class_range", None)}
    named = {re.sub(r"(shard[0-9]+_)?weight$", _KEY, name): p for name, p in shards.items()}
    return {name: _ClassRange(name, p) for name, p in named.items() if name not in params}


def _block_of(block: mx.gluon.Block, params: dict[str, Any]) -> Any:
    return types.SimpleNamespace(_params=block.params, _collect_params_with_prefix=lambda: params)


def _read(filename: str) -> Any:
    try:
        return mx.nd.load(filename)
    except mx.MXNetError:  # In NumPy mode, Gluon also takes a file from outside it.
        with mx.np_shape(False):
            return mx.nd.load(filename)
