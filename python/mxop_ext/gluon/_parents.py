"""Finds the hybridized block whose cached graph holds a child's settings."""

from __future__ import annotations

import gc
from collections.abc import Iterator

import mxnet as mx


def _contains(block: mx.gluon.Block, child: mx.gluon.Block) -> bool:
    return any(own is child or _contains(own, child) for own in block._children.values())


def _search(child: mx.gluon.Block) -> Iterator[mx.gluon.HybridBlock]:
    # A Gluon block knows its children, but not its parents.
    for block in gc.get_objects():
        if issubclass(type(block), mx.gluon.HybridBlock):
            state = vars(block)
            if state.get("_active") and state.get("_cached_graph") and _contains(block, child):
                yield block


def _forget_scope(block: mx.gluon.Block) -> None:
    block.name_scope()._old_scope = None


def cached_parent(child: mx.gluon.Block) -> str | None:
    """Returns the name of a block above `child` that runs a cached graph, if there is one."""
    # A parent that the user has dropped lingers: it refers to itself, and its children's name
    # scopes remember the one that they were last entered from.
    if not [bool(parent.apply(_forget_scope)) for parent in _search(child)]:
        return None
    gc.collect()
    return next((parent.name or type(parent).__name__ for parent in _search(child)), None)
