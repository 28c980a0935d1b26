"""Turns the bytes of an image file into pixels."""

from __future__ import annotations

import contextlib
import functools
import io
import numbers
import re
import struct
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from .errors import DamageError

# Pillow holds 16 bits of these formats in its mode for 32.
_ALSO_16_BITS = [("I", "PPM"), ("I", "PNG")]


@functools.cache
def _formats() -> list[str]:
    """All that Pillow reads but PostScript, which is a program that it would run."""
    try:
        from PIL import Image
    except ImportError:
        raise ImportError("mxop_ext.data needs Pillow: run `pip install pillow`") from None
    Image.preinit()  # Puts the usual formats first.
    Image.init()
    return [name for name in Image.ID if name != "EPS"]


def checked_size(owner: str, size: Any) -> tuple[int, int] | None:
    """Returns the argument ``size`` as height and width."""
    sides = size if isinstance(size, Sequence) else (size, size)
    if size is None:
        return None
    if len(sides) != 2 or not all(isinstance(n, numbers.Integral) and int(n) >= 1 for n in sides):
        raise ValueError(
            f"{owner}: size must be None, an integer >= 1 or (height, width), got {size!r}"
        )
    return int(sides[0]), int(sides[1])


def decode(content: bytes, size: tuple[int, int] | None = None) -> NDArray[np.uint8]:
    """Returns upright RGB pixels of shape (H, W, 3), cropped about the centre to any `size`."""
    formats = _formats()
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image: Image.Image = Image.open(io.BytesIO(_without_crlf(content)), formats=formats)
        image.load()
        # Once the tags are read, their bytes must go. Pillow would write them anew for the turned
        # image, and fail on any that a camera has given the wrong type.
        with contextlib.suppress(SyntaxError, struct.error):  # Broken tags cost no pixels.
            image.getexif()
        image.info.clear()
        ImageOps.exif_transpose(image, in_place=True)
    except UnidentifiedImageError:
        raise DamageError("not an image") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise errors of a dozen kinds.
        raise DamageError(f"damaged or cut short ({error})") from None
    if image.mode[0] in "IF":  # Grey of more than 8 bits, which Pillow would clip.
        if not (image.mode.startswith("I;16") or (image.mode, image.format) in _ALSO_16_BITS):
            raise DamageError("its pixels have no fixed range; save it with 8 or 16 bits")
        # The upper byte is what Pillow keeps of 16-bit colour, and OpenCV of both.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGB")
    if size:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.LANCZOS)
    return np.asarray(image)


def _without_crlf(content: bytes) -> bytes:
    """Repairs a binary PGM file that was copied as text, which Pillow would read with a shift."""
    if not content.startswith(b"P5\r\n"):
        return content
    header = re.match(rb"P5\r\n(\d+) (\d+)\r\n255\r\n", content)
    # A file that was written with CRLF in its header alone has the right number of pixels.
    if header and len(content) - header.end() == int(header[1]) * int(header[2]):
        return header[0].replace(b"\r\n", b"\n") + content[header.end() :]
    return content.replace(b"\r\n", b"\n")


def to_mxnet(pixels: NDArray[Any], ctx: mx.Context) -> mx.nd.NDArray:
    """Returns an NDArray, or in NumPy mode an ``mx.np`` array, as Gluon's own data sets do."""
    return (mx.np.array if mx.is_np_array() else mx.nd.array)(pixels, dtype=pixels.dtype, ctx=ctx)
