"""Has a shard's parameter file say which classes it holds, so that another rank refuses it.

The range is no parameter of the head: Gluon would then miss it in files that were saved without
it, and users would meet it in ``collect_params()``. It only joins the others on their way to a
file, and back from one that has it.
"""

from __future__ import annotations

import inspect
import types
from typing import Any

import mxnet as mx

KEY = "class_range"
# MXNet 2.0 has none. The heads do not work there, but the package must import.
_ParameterDict: Any = getattr(mx.gluon, "ParameterDict", object)


class ClassRange:
    """Stands in for a parameter of three numbers: the first class, the end, and all classes."""

    def __init__(self, owner: str, classes: range, num_classes: int) -> None:
        self._owner, self._own = owner, [classes.start, classes.stop, num_classes]

    def _reduce(self) -> Any:
        return (mx.np.array if mx.is_np_array() else mx.nd.array)(self._own, dtype="int64")

    def _load_init(self, saved: Any, *_: Any, **__: Any) -> None:
        if (found := saved.asnumpy().tolist()) != self._own:
            text = "classes {} up to {} of {}"
            raise ValueError(
                f"{self._owner}: the file holds {text.format(*found)}, but this rank has "
                f"{text.format(*self._own)}. Give each rank its own file, or use save_checkpoint "
                "and load_checkpoint, which take any split"
            )

    def for_block(self, prefix: str) -> dict[str, ClassRange]:
        """Returns its entry for ``save_parameters`` or ``load_parameters`` of any block.

        Both ask a child only for ``_collect_params_with_prefix``, so its caller tells them apart.
        """
        key = f"{prefix}.{KEY}" if prefix else KEY
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name in ("for_block", "_collect_params_with_prefix"):
            frame = frame.f_back
        if frame and frame.f_code is mx.gluon.Block.save_parameters.__code__:
            return {key: self}
        if frame and frame.f_code is mx.gluon.Block.load_parameters.__code__:
            loaded = frame.f_locals["loaded"]
            if key in loaded:
                self._load_init(loaded[key])  # Before Gluon changes any parameter.
                return {key: self}
        return {}


class ShardParameters(_ParameterDict):
    """A sharded head's ``collect_params()``, whose ``save`` and ``load`` do the same."""

    def __init__(self, params: mx.gluon.ParameterDict, class_range: ClassRange) -> None:
        super().__init__(params.prefix)
        self.update(params)
        self._class_range = class_range

    def save(self, filename: str, strip_prefix: str = "") -> None:
        """Saves the parameters and the range."""
        entries = mx.gluon.ParameterDict()
        entry = types.SimpleNamespace(name=strip_prefix + KEY, _reduce=self._class_range._reduce)
        entries._params = {**self._params, KEY: entry}
        entries.save(filename, strip_prefix)

    def load_dict(self, param_dict: Any, *args: Any, **kwargs: Any) -> None:
        """Loads the parameters, unless they are of other classes."""
        if isinstance(param_dict, dict) and KEY in param_dict:
            param_dict = dict(param_dict)
            self._class_range._load_init(param_dict.pop(KEY))
        super().load_dict(param_dict, *args, **kwargs)
