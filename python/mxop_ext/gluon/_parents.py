"""Finds the hybridized block whose cached graph holds a head's settings."""

from __future__ import annotations

import gc
from collections.abc import Iterator

import mxnet as mx


def _search(weight: mx.gluon.Parameter, heads: type) -> Iterator[mx.gluon.HybridBlock]:
    # A Gluon block knows its children, but not its parents.
    for block in gc.get_objects():
        if not issubclass(type(block), mx.gluon.HybridBlock) or isinstance(block, heads):
            continue
        # A block that is not hybridized keeps a graph from inferring shapes, but never runs it.
        state = vars(block)
        graph = (state.get("_active") or state.get("_cached_op")) and state["_cached_graph"]
        is_in_graph = graph and weight.name in graph[1].list_inputs()
        if is_in_graph and weight in block.collect_params().values():
            yield block


def _forget_scope(block: mx.gluon.Block) -> None:
    block.name_scope()._old_scope = None


def cached_parent(weight: mx.gluon.Parameter, heads: type) -> str | None:
    """Returns the name of a block whose cached graph has `weight`. The `heads` do not count."""
    was_frozen = gc.get_freeze_count() > 0  # The collector does not list frozen objects.
    gc.unfreeze()
    try:
        # A parent that the user has dropped lingers: it refers to itself, and its children's name
        # scopes remember the one that they were last entered from.
        if not [bool(parent.apply(_forget_scope)) for parent in _search(weight, heads)]:
            return None
        gc.collect()
        return next(
            (parent.name or type(parent).__name__ for parent in _search(weight, heads)), None
        )
    finally:
        if was_frozen:
            gc.freeze()
