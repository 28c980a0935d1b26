"""The errors that ranks share. Users find them in mxop_ext.distributed."""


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
