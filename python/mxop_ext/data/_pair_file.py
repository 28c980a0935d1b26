"""Reads InsightFace's files of pairs, such as lfw.bin, without running code from them.

Such a file is a pickle, which may name any function for the reader to call. Here only the names
that stand for bytes and NumPy arrays are accepted, and they lead to the stand-ins below. Not even
NumPy's own functions are reached, since a forged dtype makes them follow pointers from the file.
"""

from __future__ import annotations

import os
import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import DataError


def _bytes(content: Any = b"", _encoding: Any = None) -> bytes:
    """Older protocols store bytes as Latin-1 text."""
    return content.encode("latin-1") if isinstance(content, str) else bytes(memoryview(content))


class _Type:
    """Stands in for a dtype of plain numbers."""

    def __init__(self, code: Any, *_: Any) -> None:
        self.dtype = np.dtype(_bytes(code).decode())
        if self.dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(">" if _bytes(state[1]) == b">" else "<")


def _numbers(content: Any, kind: _Type, *_: Any) -> NDArray[Any]:
    return np.frombuffer(_bytes(content), kind.dtype)


class _Array:
    """Stands in for an array, as its flat values."""

    def __init__(self, *_: Any) -> None:
        self.values: NDArray[Any] = np.empty(0)

    def __setstate__(self, state: Any) -> None:
        self.values = _numbers(state[-1], state[-3])


def _array_from_buffer(*arguments: Any) -> _Array:
    array = _Array()
    array.values = _numbers(*arguments)
    return array


_STAND_INS: dict[tuple[str, str], Any] = {
    ("_codecs", "encode"): _bytes,
    **{(m, name): _bytes for m in ("builtins", "__builtin__") for name in ("bytes", "bytearray")},
    ("numpy", "dtype"): _Type,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda kind, content: _numbers(content, kind).item(),
    ("numpy.core.numeric", "_frombuffer"): _array_from_buffer,
}


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy._core", "numpy.core"), name  # NumPy 2 renamed that module.
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")
        return _STAND_INS[key]


def _image(item: Any) -> bytes:
    if isinstance(item, _Array) and item.values.dtype == np.uint8:  # From cv2.imencode.
        return item.values.tobytes()
    if isinstance(item, (bytes, bytearray)):
        return bytes(item)
    raise ValueError(f"an image must be the bytes of its file, got {type(item).__name__}")


def _pairs(content: Any) -> tuple[list[bytes], NDArray[np.bool_]]:
    is_two = isinstance(content, (list, tuple)) and len(content) == 2
    images, flags = content if is_two else (None, None)
    flags = flags.values.tolist() if isinstance(flags, _Array) else flags
    if not isinstance(images, (list, tuple)) or not isinstance(flags, (list, tuple)):
        raise ValueError("it must hold a list of images and a list of flags")
    if not all(isinstance(flag, (int, float)) and flag in (0, 1) for flag in flags):
        raise ValueError("each flag must be True, False, 1 or 0")
    if len(images) != 2 * len(flags):
        raise ValueError(f"it has {len(images)} images for {len(flags)} flags, not two for each")
    return [_image(item) for item in images], np.array(flags, bool)


def read_pairs(path: str | os.PathLike[str]) -> tuple[list[bytes], NDArray[np.bool_]]:
    """Returns the encoded images, two for each pair, and whether each pair shows one person."""
    with open(path, "rb") as file:
        try:
            # Python 2's strings hold the images.
            return _pairs(_PlainData(file, encoding="bytes").load())
        except Exception as error:  # A damaged pickle raises errors of any kind.
            cause = str(error) or type(error).__name__
            raise DataError(f"{path} is damaged, or no file of pairs: {cause}") from None
