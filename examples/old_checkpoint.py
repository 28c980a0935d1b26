"""Resumes from a checkpoint in format 1, where this example kept its backbone in `extra`."""

from __future__ import annotations

import contextlib
import io
import json
import warnings
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np

import mxop_ext
from face_model import Model


def is_old(folder: Path) -> bool:
    """Returns whether it is such a one. load_checkpoint names whatever else may be wrong."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return bool(json.loads((folder / "checkpoint.json").read_bytes())["format"] == 1)
    return False


def restore_old(folder: Path, model: Model) -> tuple[int, dict[str, Any]]:
    """Loads it. Returns its step and its run's identity, which the caller must compare."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* does not hold the head's")  # They are in `extra`.
        found = mxop_ext.load_checkpoint(folder, model.head, model.trainer)
    try:
        arrays = dict(np.load(io.BytesIO(found.extra)))
        identity = json.loads(arrays.pop("identity").item())
    except (ValueError, KeyError, EOFError):
        raise mxop_ext.CheckpointError(f"{folder} was not saved by this example") from None
    if identity != model.identity():
        return found.step, identity
    for name, parameter in model.head.collect_params().items():
        if (value := arrays.get("head_" + name.removeprefix(model.head.prefix))) is not None:
            parameter.set_data(mx.nd.array(value))
    # The momenta are numbered as in a trainer of the backbone alone.
    for number, (name, parameter) in enumerate(sorted(model.backbone.collect_params().items())):
        parameter.set_data(mx.nd.array(arrays[name]))
        if (momentum := arrays.get(f"momentum_{number}")) is not None:
            index = model.trainer._param2idx[name]
            for updater, device in zip(model.trainer._updaters, model.devices):
                updater.states[index] = mx.nd.array(momentum, device)
                updater.states_synced[index] = True
    return found.step, identity
