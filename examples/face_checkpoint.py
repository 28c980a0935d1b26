"""Saves and restores all that a run needs to go on as if it had not stopped."""

from __future__ import annotations

import dataclasses
import io
import json
from pathlib import Path

import mxnet as mx
import numpy as np

from face_model import Model
from mxop_ext import distributed


def _other_parameters(model: Model) -> dict[str, mx.gluon.Parameter]:
    """Returns all but the class centres, which save_checkpoint takes care of."""
    head = model.head
    return {
        **model.backbone.collect_params(),
        **{
            "head_" + name.removeprefix(head.prefix): parameter
            for name, parameter in head.collect_params().items()
            if parameter is not head.weight
        },
    }


def _backbone_updater(model: Model) -> mx.optimizer.Updater:
    # The public save_states uses pickle, and loading a pickle runs whatever code it holds.
    return model.backbone_trainer._updaters[0]


def _identity(model: Model) -> dict[str, object]:
    """Returns what a resumed run must share with the saved one."""
    settings = dataclasses.asdict(model.settings)
    return {
        **{f"--{key.replace('_', '-')} {{}}": value for key, value in settings.items()},
        "{} people to train on": model.faces.people,
        "{} images to train on": len(model.faces),
    }


def save(folder: Path, model: Model, step: int) -> None:
    """Replaces the checkpoint, atomically. Every rank must call it."""
    arrays = {name: p.data().asnumpy() for name, p in _other_parameters(model).items()}
    for index, momentum in _backbone_updater(model).states.items():
        arrays[f"momentum_{index}"] = momentum.asnumpy()
    extra = io.BytesIO()
    np.savez(extra, identity=json.dumps(_identity(model)), **arrays)
    distributed.save_checkpoint(
        folder, model.head, model.head_trainer, step=step, extra=extra.getvalue()
    )


def restore(folder: Path, model: Model) -> int:
    """Loads the checkpoint, and returns how many steps it has done. Every rank must call it."""
    checkpoint = distributed.load_checkpoint(folder, model.head, model.head_trainer)
    try:
        arrays = dict(np.load(io.BytesIO(checkpoint.extra)))
        saved = json.loads(arrays.pop("identity").item())
    except (ValueError, KeyError, EOFError):
        raise distributed.CheckpointError(f"{folder} was not saved by this example") from None
    for text, value in _identity(model).items():
        if saved.get(text) != value:
            raise distributed.CheckpointError(
                f"{folder} is of a run with {text.format(saved.get(text))}, "
                f"but this one has {text.format(value)}"
            )
    for name, parameter in _other_parameters(model).items():
        parameter.set_data(mx.nd.array(arrays.pop(name)))
    updater = _backbone_updater(model)
    for name, momentum in arrays.items():
        index = int(name.removeprefix("momentum_"))
        updater.states[index], updater.states_synced[index] = mx.nd.array(momentum), True
    return checkpoint.step
