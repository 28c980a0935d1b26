"""The error of a batch that a head refuses before any operator sees it."""

from __future__ import annotations

import mxnet as mx


class BatchError(mx.MXNetError, ValueError, TypeError):
    """The embeddings, labels or sample weights have a wrong kind, shape, type or value.

    Whether Python or an operator finds such a fault depends on the margin, the sampling and the
    devices. A training loop must not depend on that, so this is an ``MXNetError`` like an
    operator's, and also what Python code raises for a bad argument.
    """
