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
        if any(argument is weight for _, argument in vars(block).get("_cached_op_args", ())):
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
