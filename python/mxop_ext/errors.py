"""The errors that are the package's own."""

import mxnet as mx


class BatchError(mx.MXNetError):
    """The embeddings, labels or sample weights have a wrong kind, shape, type or value.

    It is an ``MXNetError``, so a loop need not know whether Python or an operator finds the fault.
    """


class RankError(RuntimeError):
    """Another rank has failed, exited or fallen silent, or the ranks are out of step.

    Example:
        >>> issubclass(mxop_ext.distributed.RankError, RuntimeError)
        True
    """


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, is missing or damaged, or does not fit the head.

    Example:
        >>> try:
        ...     mxop_ext.load_checkpoint("nowhere", mxop_ext.gluon.ArcFace(10))
        ... except mxop_ext.CheckpointError as error:
        ...     print(error)
        load_checkpoint: nowhere/checkpoint.json is missing
    """
