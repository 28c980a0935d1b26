"""A Gluon block's parameters and children, and the cached graphs that it has gone into."""

from __future__ import annotations

import contextvars
import weakref
from typing import Any

import mxnet as mx

# A block knows its children but not its parents, so those that trace it are noted as they do.
_tracing: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("tracing", default=())
_traced_by: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def trace(get_graph: Any, block: mx.gluon.HybridBlock, *inputs: Any) -> Any:
    """Lets :func:`note_use` see whose graph is being made."""
    if vars(block).get("_mxop_noted_as", id(block)) != id(block):
        block._clear_cached_op()  # It is a deep copy, whose graph no head knows of.
    token = _tracing.set((*_tracing.get(), block))
    try:
        return get_graph(block, *inputs)
    finally:
        _tracing.reset(token)


def note_use(block: mx.gluon.HybridBlock) -> None:
    """Notes that the block's settings go into the graphs that are being made now, if any."""
    for parent in _tracing.get():
        _traced_by.setdefault(block, weakref.WeakSet()).add(parent)
        parent._mxop_noted_as = id(parent)


def drop_graphs(block: mx.gluon.HybridBlock) -> None:
    """Has the block, and each whose graph holds its settings, make that anew at the next call."""
    for owner in (block, *_traced_by.pop(block, ())):
        owner._clear_cached_op()


def children_of(block: mx.gluon.Block) -> list[mx.gluon.Block]:
    """Returns the blocks directly below it."""
    return list(block._children.values())


def attributes_of(block: mx.gluon.Block) -> dict[str, mx.gluon.Parameter]:
    """Returns the parameters that are its attributes. Later ones will be in that dictionary too."""
    return block._reg_params


def places_in(block: mx.gluon.Block) -> dict[str, mx.gluon.Parameter]:
    """Returns its own and its children's parameters, by the names of ``save_parameters``."""
    return block._collect_params_with_prefix()
