"""The errors that are the package's own."""

import mxnet as mx


class BatchError(mx.MXNetError):
    """The labels are bad, or a head's arguments have a wrong kind or shape.

    The head has not changed, so a loop can drop the batch. Any other ``MXNetError`` may be a
    failure of the model or of a device, which the next batch would meet too.

    Example:
        >>> head = mxop_ext.gluon.ArcFace(10)
        >>> head.initialize()
        >>> try:
        ...     head(mx.nd.ones((1, 8)), mx.nd.array([10]))
        ... except mxop_ext.BatchError as error:
        ...     print(str(error).partition(", got ")[2])
        10 at row 0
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
