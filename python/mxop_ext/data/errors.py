"""How the readers report bad data."""

from __future__ import annotations

import warnings


class DataError(ValueError):
    """A file or folder cannot serve. The message names it and the cause.

    Example:
        >>> try:
        ...     mxop_ext.data.FaceFolders("nowhere")
        ... except mxop_ext.data.DataError as error:
        ...     print(error)
        nowhere is not a folder
    """


class DamageError(DataError):
    """One image cannot be read, while the rest of its set may be whole."""


class DataWarning(UserWarning):
    """A file, folder or image is skipped. The message names it and the cause.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():  # Within this, whatever would be skipped is an error.
        ...     warnings.simplefilter("error", mxop_ext.data.DataWarning)
    """


def skipping(name: object, reason: object) -> None:
    """Gives the notice that something is left out."""
    warnings.warn(f"skipping {name}: {reason}", DataWarning, stacklevel=2)
