"""InsightFace's data sets: train.rec, train.idx and perhaps `property`."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ._faces import Faces
from ._images import require_whole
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

    The index's keys may be in any order and have gaps. It takes 16 bytes of memory for each record,
    and ``labels`` 4 more. The size in ``property`` is not checked, since ``RecBuilder`` writes 112
    unless it is told otherwise.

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
        self._records, self._has_header = _layout(self._file)
        # The number of classes once it is known, and what gave it.
        self._classes: tuple[int, object] | None = None
        if (stated := self._file.path.with_name("property")).is_file():
            self._classes = _read_property(stated), stated
        super().__init__(self._file.path, len(self._records), size, max_damaged)
        # Most sets end with their highest label, so a wrong `property` shows before any training.
        self.label(-1)

    @property
    def num_classes(self) -> int:
        """What ``property`` says, or else one more than the highest label.

        That takes three records of each person if a header lists the people, and otherwise all.
        """
        if self._classes is None:
            labels = self._labels_by_person() or self.labels
            self._classes = int(np.max(labels)) + 1, "the header's list of people"
        return self._classes[0]

    def _labels_by_person(self) -> list[int] | None:
        """Returns every person's label, if the people's records divide the images by label."""
        if not self._has_header:
            return None
        labels, covered = [], 0
        for first, end, slack in _people(self._file, self._records):
            # Wherever rounding has moved the bounds, the person's first image is among these.
            indices = range(max(first - slack, 0), min(first + slack + 1, len(self)))
            found = [self.label(index) for index in indices]
            last = min(end - slack, len(self)) - 1
            if first != covered or -1 in found:
                return None
            if first + slack < last and self.label(last) != found[-1]:
                return None
            labels += found
            covered = end
        return labels if covered >= len(self) else None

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
        elif self._classes and label >= self._classes[0]:
            count, source = self._classes
            fault = f"has label {label:.0f}, but {source} says that there are {count} classes"
        else:
            return content, int(label)
        require_whole(content)  # If the image is damaged, so is the label: nobody wrote it wrong.
        raise DataError(f"{self._name_of(index)} {fault}")


def _read_property(path: Path) -> int:
    """Returns the classes. The size is not used: RecBuilder writes 112 whatever its images have."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(1000).strip()  # Far more than the line, whatever else the file holds.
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


def _layout(file: RecordFile) -> tuple[range, bool]:
    """Returns the records of the images, and whether there is a header.

    A header is record 0, without an image. Its two labels bound the people's records, which follow
    the images and hold none.
    """
    is_header = file.keys[0] == 0 and _holds_image(file, 0) is False
    if not is_header or len(bounds := file.read(0)[0]) != 2:
        return range(len(file.keys)), False
    end = bounds[0]
    # Beyond _EXACT the header is rounded. Losing an image or two is better than reading past them.
    slack = _rounding(end)
    stop = file.position(end - slack)
    if not (end.is_integer() and stop > 1 and end - slack <= file.keys[-1] + 1):
        raise DataError(
            f"{file.path} and {file.index_path.name} do not match: the header says that the images "
            f"are the records from 1 to {end - 1:.10g}, but the last key is {file.keys[-1]}"
        )
    if not slack and stop < len(file.keys) and _holds_image(file, stop):
        raise DataError(f"{file.name(stop)} is an image, but the header says that they end before")
    return range(1, stop), True


def _rounding(key: float) -> int:
    """Returns a bound on how far float32 has moved a key that is stored as a label."""
    return int(key) // (_EXACT // 2) if _EXACT <= key < math.inf else 0


def _people(file: RecordFile, images: range) -> Iterator[tuple[int, int, int]]:
    """Yields the index of each person's first image, that after the last, and their rounding.

    A record that is no person's is passed over. If it should have been one, that leaves a gap.
    """
    for record in range(images.stop, len(file.keys)):
        with contextlib.suppress(DamageError):
            bounds, content = file.read(record)
            if len(bounds) == 2 and len(content) < _SHORTEST_IMAGE:
                first, end = (file.position(key) - images.start for key in bounds)
                yield first, end, min(_rounding(bounds[1]), len(images))
