"""Parameters that belong to one device or rank, whatever the rest of a model is given."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import mxnet as mx

from .._mpi.exchange import Exchange

# Beside the parameters rather than on them, since a communicator cannot be copied or pickled.
_RANKS: weakref.WeakKeyDictionary[mx.gluon.Parameter, Exchange] = weakref.WeakKeyDictionary()


class HeadParameter(mx.gluon.Parameter):
    """A parameter of a head. It differs from Gluon's own only if `device` is set, or is sparse."""

    device: mx.Context | None = None

    def _contexts(self, wanted: Any) -> Any:
        return wanted if self.device is None else [self.device]

    def initialize(self, init: Any = None, ctx: Any = None, *args: Any, **kwargs: Any) -> None:
        """Initialises it on its device."""
        super().initialize(init, self._contexts(ctx), *args, **kwargs)

    def reset_ctx(self, ctx: Any) -> None:
        """Leaves it on its device."""
        super().reset_ctx(self._contexts(ctx))

    def _load_init(self, data: Any, ctx: Any, *args: Any, **kwargs: Any) -> None:
        super()._load_init(data, self._contexts(ctx), *args, **kwargs)

    def _init_grad(self) -> None:
        # mx.np has no sparse arrays, but autograd and the optimisers take a legacy one beside it.
        with mx.util.np_array(mx.is_np_array() and self._grad_stype == "default"):
            super()._init_grad()

    def _set_trainer(self, trainer: Any) -> None:
        devices = {p.device for p in trainer._params if is_pinned(p)} if trainer else set()
        if len(devices) > 1 and not getattr(trainer, "takes_any_contexts", False):
            raise ValueError(
                f"{self.name} belongs to a head on several devices, which gluon.Trainer cannot "
                "update: use mxop_ext.gluon.Trainer, with the same arguments"
            )
        super()._set_trainer(trainer)


class HeadConstant(HeadParameter, mx.gluon.Constant):
    """Gluon's Constant, likewise."""


def is_pinned(parameter: mx.gluon.Parameter) -> bool:
    """Returns whether the parameter belongs to a head with ``devices``."""
    return isinstance(parameter, HeadParameter) and parameter.device is not None


def adopt(parameter: mx.gluon.Parameter, device: mx.Context | None) -> None:
    """Makes one of Gluon's own parameters a head's. ``ParameterDict.get`` makes no subclasses."""
    own = {mx.gluon.Parameter: HeadParameter, mx.gluon.Constant: HeadConstant}
    if type(parameter) in own:
        parameter.__class__, parameter.device = own[type(parameter)], device


def note_ranks(weight: mx.gluon.Parameter, exchange: Exchange) -> None:
    """Notes that a weight is this rank's shard of the centres."""
    _RANKS[weight] = exchange


def ranks_of(parameter: mx.gluon.Parameter) -> Exchange | None:
    """Returns the conversation with the ranks that hold the other shards, if it is a shard."""
    return _RANKS.get(parameter)


def rank_shards() -> list[mx.gluon.Parameter]:
    """Returns all weights of this process that are split over ranks."""
    return list(_RANKS)


def ranks_among(parameters: Iterable[mx.gluon.Parameter], caller: str) -> list[Exchange]:
    """Returns a conversation for each group of ranks that splits some, or this process's own."""
    by_link = {ranks.link: ranks for ranks in map(ranks_of, parameters) if ranks is not None}
    groups = [dataclasses.replace(ranks, caller=caller) for ranks in by_link.values()]
    return groups or [Exchange(caller)]


def makes_own_store(trainer: mx.gluon.Trainer) -> bool:
    """Returns whether the trainer's kvstore, if any, is neither distributed nor the user's."""
    store = trainer._kvstore_params["kvstore"]
    return store is None or (isinstance(store, str) and "dist" not in store)
