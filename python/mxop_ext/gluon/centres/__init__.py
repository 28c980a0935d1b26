"""A head's class centres. Whole and split ones are two classes with the same methods.

``losses``, ``logits`` and ``topk`` take and give what the head's do, and ``angles`` measures rows
against each centre of their class. A Layout says which weights there are, for both.
"""

from __future__ import annotations

from .layout import Layout
from .split import SplitCentres
from .whole import WholeCentres


def centres_of(layout: Layout) -> WholeCentres | SplitCentres:
    """Returns split ones if there are ranks or devices, even if only one."""
    return SplitCentres(layout) if layout.exchange.link or layout.devices else WholeCentres(layout)
