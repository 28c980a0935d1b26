"""The general head, with its classes split over all MPI ranks."""

from __future__ import annotations

from typing import Any

from .._mpi.link import load_mpi
from ..gluon.head import MarginSoftmaxLoss


class ShardedMarginSoftmax(MarginSoftmaxLoss):
    """:class:`mxop_ext.gluon.MarginSoftmaxLoss` whose ``comm`` is by default ``MPI.COMM_WORLD``.

    ``head(data, label, sample_weight=None)`` takes this rank's own rows, with labels from all
    classes, and returns their losses. The backward pass gives ``data`` and ``weight`` the gradients
    that one process would get from all ranks' rows. Every head does so if it is given ``comm``.

    Example:
        >>> head = mxop_ext.distributed.ShardedMarginSoftmax(10, in_units=8, m2=0.5)
        >>> head.initialize()
        >>> head(mx.nd.ones((4, 8)), mx.nd.arange(4)).shape, head.classes  # On a single rank.
        ((4,), range(0, 10))
    """

    _least_in_units = 1
    _runs_as_graph = False

    def __init__(self, num_classes: int, *, in_units: int, comm: Any = None, **kwargs: Any) -> None:
        comm = load_mpi(type(self).__name__).COMM_WORLD if comm is None else comm
        super().__init__(num_classes, in_units=in_units, comm=comm, **kwargs)
