"""Reads and replaces what a gluon.Trainer remembers about one parameter.

MXNet's own interface only pickles the states of all parameters at once, so this uses its insides.
"""

from __future__ import annotations

from typing import Any, Callable

import mxnet as mx
import numpy as np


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


def refresh_master_copy(param: mx.gluon.Parameter, rows: mx.nd.NDArray) -> None:
    """Sets the first rows of the float32 copy from which ``multi_precision`` remakes a weight."""
    trainer = param._trainer
    if (
        trainer is None
        or not trainer.optimizer.multi_precision
        or np.dtype(param.dtype) != "float16"
    ):
        return
    index = trainer._param2idx[param.name]
    # Optimisers keep the copy in different places. In a new state, it alone holds the weight.
    probe = trainer.optimizer.create_state_multi_precision(index, mx.nd.full(1, 3, dtype="float16"))
    name = next(name for name, array in named_arrays(probe).items() if array.asscalar() == 3)
    for updater in trainer._updaters:
        if (master := named_arrays(updater.states.get(index)).get(name)) is not None:
            rows.copyto(master.as_nd_ndarray()[: len(rows)])


class OptimizerState:
    """One parameter's share of a trainer."""

    def __init__(self, caller: str, trainer: mx.gluon.Trainer, param: mx.gluon.Parameter) -> None:
        if not isinstance(trainer, mx.gluon.Trainer):
            raise TypeError(
                f"{caller}: trainer must be a gluon.Trainer or None, got {type(trainer).__name__}"
            )
        self._index = trainer._param2idx.get(param.name)
        if self._index is None or trainer._params[self._index] is not param:
            raise ValueError(
                f"{caller}: trainer must be the one that updates {param.name}, got one without it"
            )
        self._trainer, self._optimizer, self._param = trainer, trainer.optimizer, param
        store = trainer._kvstore_params["kvstore"]
        local = store is None or (isinstance(store, str) and "dist" not in store)
        # One context needs no store, and the trainer's other parameters may have no shape yet.
        if not trainer._kv_initialized and not (local and len(trainer._contexts) == 1):
            trainer._init_kvstore()
        if trainer._update_on_kvstore and not local:
            raise ValueError(
                f"{caller}: a trainer with a distributed or ready-made kvstore must have "
                "update_on_kvstore=False, got one that keeps the optimiser's state in the store"
            )

    @property
    def name(self) -> str:
        """The optimiser's class."""
        return type(self._optimizer).__name__

    def arrays(self) -> dict[str, mx.nd.NDArray]:
        """Returns the state. There is none before the first update."""
        return named_arrays(self._updaters()[0].states.get(self._index))

    def counters(self) -> dict[str, Any]:
        """Returns the optimiser's name and the numbers that its next update depends on."""
        by_device = self._optimizer._all_index_update_counts.values()
        counts = [counts[self._index] for counts in by_device if self._index in counts]
        result: dict[str, Any] = {
            "name": self.name,
            "updates": int(max(counts)) if counts else None,
            "num_update": int(self._optimizer.num_update),
        }
        if isinstance(self._optimizer, mx.optimizer.Nadam):
            result["m_schedule"] = float(self._optimizer.m_schedule)
        return result

    def fresh(self, weight: mx.nd.NDArray) -> Any:
        """Returns a new state for a weight, without installing it."""
        return self._optimizer.create_state_multi_precision(self._index, weight)

    def replace(self, set_weight: Callable[[], None], state: Any, counters: dict[str, Any]) -> None:
        """Sets the weight, and installs a state and counters that `counters` once returned."""
        trainer, stepped = self._trainer, counters["updates"] is not None
        # Setting a weight makes the trainer drop a store that updates, with every state in it.
        kept = self._updaters()[0].states
        set_weight()
        if not trainer._kv_initialized and len(trainer._contexts) > 1:
            trainer._init_kvstore()
        if trainer._update_on_kvstore:
            self._updaters()[0].states = kept
            self._updaters()[0].states_synced = dict.fromkeys(kept, False)
        contexts = self._param.list_ctx()
        for position, updater in enumerate(self._updaters()[: len(contexts)]):
            updater.states.pop(self._index, None)
            if stepped:
                copy = map_arrays(state, lambda _, array: array.copy()) if position else state
                updater.states[self._index] = copy
                updater.states_synced[self._index] = False  # Moves it to the weight's context.

        by_device = self._optimizer._all_index_update_counts
        for device in {*by_device, *(context.device_id for context in contexts)}:
            by_device.setdefault(device, {}).pop(self._index, None)
            if stepped:
                by_device[device][self._index] = counters["updates"]
        self._optimizer.num_update = counters["num_update"]
        if "m_schedule" in counters:
            self._optimizer.m_schedule = counters["m_schedule"]

    def _updaters(self) -> list[mx.optimizer.Updater]:
        trainer = self._trainer
        return [trainer._kvstore._updater] if trainer._update_on_kvstore else trainer._updaters
