"""InsightFace's data sets: train.rec, train.idx and perhaps `property`."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ._faces import Faces
from ._images import decode
from ._record_file import RecordFile
from .errors import DamageError, DataError

# Labels are stored as float32, which holds every integer up to this one.
_EXACT = 2**24
# A record without an image may still have a few bytes of padding. No photograph is this short.
_SHORTEST_IMAGE = 24


class FaceRecords(Faces):
    """One of InsightFace's data sets, as a Gluon ``Dataset`` that stays on disk.

    An item is an upright RGB image, as a uint8 NDArray of shape (H, W, 3), and its stored label.
    A damaged image gets one :class:`DataWarning`, and in its place comes a whole neighbour, of the
    same person if there is one.

    Args:
        folder: It holds ``train.rec``, ``train.idx`` and perhaps ``property``.
        size: (height, width), or one number for both. Each image is cropped about its centre and
            scaled to it. By default each keeps its own size.
        max_damaged: With more damaged images than this, reading one raises :class:`DataError`. By
            default 1% of the set, within 10 to 1000, and at most a quarter of it.

    Example:
        >>> import io, tempfile, PIL.Image
        >>> jpeg = io.BytesIO()
        >>> PIL.Image.new("RGB", (112, 112)).save(jpeg, "JPEG")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = mx.recordio.MXIndexedRecordIO(
        ...         f"{folder}/train.idx", f"{folder}/train.rec", "w"
        ...     )
        ...     file.write_idx(0, mx.recordio.pack((0, 7, 0, 0), jpeg.getvalue()))
        ...     file.close()
        ...     faces = mxop_ext.data.FaceRecords(folder)
        ...     print(faces[0][0].shape, faces[0][1], faces.num_classes)
        (112, 112, 3) 7 8
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        size: int | tuple[int, int] | None = None,
        max_damaged: int | None = None,
    ) -> None:
        if not Path(folder).is_dir():
            raise DataError(f"{folder} is not a folder")
        self._file = RecordFile(Path(folder, "train.rec").absolute())
        self._records, self._people_in_header = _layout(self._file)
        self._property = self._file.path.with_name("property")
        self._stated_classes = _read_property(self._property) if self._property.exists() else None
        super().__init__(self._file.path, len(self._records), size, max_damaged)
        # Most sets end with their highest label, so a wrong `property` shows before any training.
        self.label(-1)

    @property
    def num_classes(self) -> int:
        """One more than the highest label. Without ``property`` or a header, it reads them all."""
        if self._stated_classes is not None:
            return self._stated_classes
        if self._people_in_header and self._people_in_header == self.label(-1) + 1:
            return self._people_in_header
        return int(self.labels.max()) + 1

    @functools.cached_property
    def labels(self) -> NDArray[np.int32]:
        """Each image's :meth:`label`. The first use takes a pass over the file."""
        return np.fromiter(map(self.label, range(len(self))), np.int32, len(self))

    def label(self, index: int) -> int:
        """Returns an image's label without decoding the image, or -1 if its record is damaged."""
        try:
            return self._read(self._position(index))[1]
        except DamageError as error:
            self._note_damage(self._position(index), error)
            return -1

    def _name_of(self, index: int) -> str:
        return self._file.name(self._records[index])

    def _read(self, index: int) -> tuple[bytes, int]:
        (label, *_), content = self._file.read(self._records[index])
        if len(content) < _SHORTEST_IMAGE:  # Perhaps a person's record, whose label means nothing.
            raise DamageError("it holds no image")
        if not (label.is_integer() and 0 <= label <= _EXACT):
            fault = f"must have an integer from 0 to {_EXACT} as its label, got {label}"
        elif self._stated_classes is not None and label >= self._stated_classes:
            fault = (
                f"has label {label:.0f}, but {self._property} says that there are "
                f"{self._stated_classes} classes"
            )
        else:
            return content, int(label)
        decode(content)  # If the image is damaged too, so is the label: nobody wrote a wrong one.
        raise DataError(f"{self._name_of(index)} {fault}")


def _read_property(path: Path) -> int:
    """Returns the classes. The size is not used: RecBuilder writes 112 whatever its images have."""
    text = path.read_text("utf-8-sig", errors="replace").strip()
    fields = re.match(r"(\d+)(\s*,\s*\d+){2}[ \t]*$", text, re.MULTILINE)
    if not fields:
        raise DataError(
            f"{path} must begin with a line of classes,height,width in UTF-8, got {text[:40]!r}"
        )
    return int(fields[1])


def _holds_image(file: RecordFile, record: int) -> bool | None:
    """None if the record is damaged."""
    try:
        return len(file.read(record)[1]) >= _SHORTEST_IMAGE
    except DamageError:
        return None


def _layout(file: RecordFile) -> tuple[range, int | None]:
    """Returns the records of the images, and the number of people if a header gives it.

    A header is record 0, without an image. Its two labels bound the people's records, which follow
    the images and hold none.
    """
    is_header = file.keys[0] == 0 and _holds_image(file, 0) is False
    if not is_header or len(bounds := file.read(0)[0]) != 2:
        return range(len(file.keys)), None
    end = bounds[0]
    # Beyond _EXACT the header is rounded. Losing an image or two is better than reading past them.
    slack = float(np.spacing(np.float32(end))) if end > _EXACT else 0
    stop = int(np.searchsorted(file.keys, end - slack))
    if not (end.is_integer() and stop > 1 and end - slack <= file.keys[-1] + 1):
        raise DataError(
            f"{file.path} and {file.index_path.name} do not match: the header says that the images "
            f"are the records from 1 to {end - 1:.10g}, but the last key is {file.keys[-1]}"
        )
    if not slack and stop < len(file.keys) and _holds_image(file, stop):
        raise DataError(f"{file.name(stop)} is an image, but the header says that they end before")
    return range(1, stop), int(bounds[1] - end) if bounds[1].is_integer() else None
