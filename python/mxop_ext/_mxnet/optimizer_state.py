"""Reads and replaces what a gluon.Trainer remembers about one parameter.

MXNet's own interface only pickles the states of all parameters at once, so this uses its insides.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Callable

import mxnet as mx
import numpy as np

from .amp import loss_scaler_of
from .optimizers import MOVING
from .parameters import copy_first_rows, load_copies
from .statistics import is_statistic
from .trainers import makes_own_store

_LOSS_SCALE = ("_loss_scale", "_next_loss_scale", "_unskipped")  # Of AMP's LossScaler.
_DECAYS_DONE = ("count", "cur_step_ind")  # Of FactorScheduler and MultiFactorScheduler.


def named_arrays(state: Any, name: str = "state") -> dict[str, mx.nd.NDArray]:
    """Returns the arrays in an optimiser's nest of tuples, under names such as ``state.1.0``."""
    found: dict[str, mx.nd.NDArray] = {}
    map_arrays(state, found.setdefault, name)
    return found


def map_arrays(state: Any, function: Callable[[str, Any], Any], name: str = "state") -> Any:
    """Returns the same nest with ``function(name, array)`` in the place of each array."""
    if isinstance(state, (tuple, list)):
        return type(state)(map_arrays(s, function, f"{name}.{i}") for i, s in enumerate(state))
    return None if state is None else function(name, state)


def require_state_in_reach(caller: str, trainer: mx.gluon.Trainer) -> None:
    """Raises if the optimiser's state is in a store that this process cannot read and replace."""
    if makes_own_store(trainer) or trainer._kvstore_params["update_on_kvstore"] is False:
        return
    if not trainer._kv_initialized and all(param._data is not None for param in trainer._params):
        trainer._init_kvstore()  # Some kinds of store cannot update.
    if trainer._kv_initialized and not trainer._update_on_kvstore:
        return
    if trainer._contains_sparse_grad or trainer._contains_sparse_weight:
        cure = (
            "A distributed store must be the one to apply sparse gradients: pass trainer=None for "
            "the values alone, or give the head comm= in place of the store"
        )
    else:
        cure = "It must have update_on_kvstore=False; or pass trainer=None for the values alone"
    raise ValueError(
        f"{caller}: the trainer keeps the optimiser's state in a distributed or ready-made "
        f"kvstore. {cure}"
    )


def require_settable(caller: str, param: mx.gluon.Parameter) -> None:
    """Raises if a store that cannot be made anew holds the parameter, and would undo a change."""
    trainer = param._trainer
    if trainer is None or not trainer._update_on_kvstore or makes_own_store(trainer):
        return
    if param not in trainer._params_to_init:
        raise ValueError(
            f"{caller}: {param.name} is updated in a distributed or ready-made kvstore, so it "
            "must be loaded before the trainer's first step"
        )


def set_values(
    param: mx.gluon.Parameter, values: Sequence[mx.nd.NDArray], exact: mx.nd.NDArray | None = None
) -> None:
    """Sets a parameter to one legacy array, or to one for each context, so that a trainer agrees.

    `exact` is the rows that have changed, from the first on, before they were rounded to its type.
    """
    trainer = param._trainer
    if trainer is not None and trainer._update_on_kvstore and makes_own_store(trainer):
        # The store has a copy of each weight, so Gluon drops it now, with every state in it.
        trainer._updaters[0].states = trainer._kvstore._updater.states
        trainer._reset_kvstore()
        _hand_states_to_next_store(trainer)
    load_copies(param, values)
    _refresh_master_copy(param, values[0] if exact is None else exact)


def _refresh_master_copy(param: mx.gluon.Parameter, rows: mx.nd.NDArray) -> None:
    """Sets the first rows of the float32 copy from which ``multi_precision`` remakes a weight."""
    trainer = param._trainer
    if (
        trainer is None
        or not trainer.optimizer.multi_precision
        or param._data[0].dtype != np.float16
    ):
        return
    index = trainer._params.index(param)
    # Optimisers keep the copy in different places. In a new state, it alone holds the weight.
    probe = mx.nd.full((1, 1), 3, mx.cpu(), "float16")
    fresh = named_arrays(trainer.optimizer.create_state_multi_precision(index, probe))
    name = next(name for name, array in fresh.items() if array.asnumpy().item() == 3)
    for updater in trainer._updaters:
        if (master := named_arrays(updater.states.get(index)).get(name)) is not None:
            copy_first_rows(rows, master.as_nd_ndarray())


def _hand_states_to_next_store(trainer: mx.gluon.Trainer) -> None:
    """Lets states wait in the trainer's first updater, where they belong unless a store updates.

    Gluon decides that when it makes the store, for which it needs the shapes of all parameters.
    """
    trainer._init_kvstore = functools.partial(_init_store_with_states, trainer)


def _init_store_with_states(trainer: mx.gluon.Trainer) -> None:
    type(trainer)._init_kvstore(trainer)
    del trainer._init_kvstore
    if trainer._update_on_kvstore:
        updater = trainer._kvstore._updater
        updater.states = trainer._updaters[0].states
        updater.states_synced = dict.fromkeys(updater.states, False)
        for own in trainer._updaters:
            own.states = {}


class OptimizerState:
    """One parameter's share of a trainer."""

    def __init__(self, trainer: mx.gluon.Trainer, param: mx.gluon.Parameter) -> None:
        self._trainer, self.optimizer, self._param = trainer, trainer.optimizer, param
        self.name = type(self.optimizer).__name__
        self._index = trainer._params.index(param)
        self._scaler = loss_scaler_of(trainer)

    def arrays(self, name: str = "state") -> dict[str, mx.nd.NDArray]:
        """Returns the state. There is none before the first update."""
        return named_arrays(self._updaters()[0].states.get(self._index), name)

    def all_arrays(self) -> list[tuple[str, Any]]:
        """Returns the names and arrays of the state on every context."""
        states = (updater.states.get(self._index) for updater in self._updaters())
        return [item for state in states for item in named_arrays(state).items()]

    def counters(self) -> dict[str, Any]:
        """Returns the optimiser's name and the numbers that its next update depends on."""
        by_device = self.optimizer._all_index_update_counts.values()
        counts = [counts[self._index] for counts in by_device if self._index in counts]
        has_state = self._index in self._updaters()[0].states
        result: dict[str, Any] = {
            "name": self.name,
            "updates": int(max(counts, default=0)) if has_state else None,
            "num_update": int(self.optimizer.num_update),
        }
        for name in filter(vars(self.optimizer).__contains__, MOVING):
            value = getattr(self.optimizer, name)
            result[name] = None if value is None else float(value)
        schedule = self.optimizer.lr_scheduler
        for name in _DECAYS_DONE:
            if isinstance(getattr(schedule, name, None), int):
                result["schedule"] = [name, int(getattr(schedule, name)), float(schedule.base_lr)]
        if self._scaler is not None:
            result["loss_scale"] = [getattr(self._scaler, name) for name in _LOSS_SCALE]
        return result

    def fresh(self, weight: mx.nd.NDArray) -> Any:
        """Returns a new state for a weight, without installing it."""
        if self._param._stype != "default":  # Its state is then sparse too, and updated lazily.
            weight = weight.tostype(self._param._stype)
        return self.optimizer.create_state_multi_precision(self._index, weight)

    def replace(self, state: Any, counters: dict[str, Any] | None) -> None:
        """Installs a state and what `counters` once returned. None starts the parameter afresh."""
        updates = None if counters is None else counters["updates"]
        contexts = self._param.list_ctx()
        for position, updater in enumerate(self._updaters()[: len(contexts)]):
            updater.states.pop(self._index, None)
            if updates is not None:
                copy = map_arrays(state, lambda _, array: array.copy()) if position else state
                updater.states[self._index] = copy
                updater.states_synced[self._index] = False  # Moves it to the weight's context.
        if not self._trainer._kv_initialized:
            _hand_states_to_next_store(self._trainer)

        by_device = self.optimizer._all_index_update_counts
        for device in {*by_device, *(context.device_id for context in contexts)}:
            by_device.setdefault(device, {}).pop(self._index, None)
            if updates is not None:
                by_device[device][self._index] = updates
        if counters is None:
            return
        self.optimizer.num_update = counters["num_update"]
        # Gluon's first step makes all copies equal. For a resumed trainer, that is long past.
        waiting = self._trainer._params_to_init
        if is_statistic(self._param) and counters["num_update"] > 0 and self._param in waiting:
            waiting.remove(self._param)
        vars(self.optimizer).update({name: counters[name] for name in counters.keys() & MOVING})
        self._move_schedule(counters)
        for name, value in zip(_LOSS_SCALE, counters.get("loss_scale", ()) if self._scaler else ()):
            setattr(self._scaler, name, value)

    def _move_schedule(self, counters: dict[str, Any]) -> None:
        """MXNet's schedules remember their last rate, and count on being asked at every step."""
        schedule = self.optimizer.lr_scheduler
        if counters["num_update"] > getattr(schedule, "max_update", math.inf):
            schedule(schedule.max_update)  # Past its end, it only repeats that rate.
        if "schedule" in counters:
            name, done, rate = counters["schedule"]
            if getattr(schedule, name, done) > done:  # It catches up by itself, but not back.
                vars(schedule).update({name: done, "base_lr": rate})

    def _updaters(self) -> list[mx.optimizer.Updater]:
        trainer = self._trainer
        return [trainer._kvstore._updater] if trainer._update_on_kvstore else trainer._updaters
