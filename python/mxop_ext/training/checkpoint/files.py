"""The files of a checkpoint: writes format 3, and reads formats 1 to 3.

Nothing here knows of MXNet or MPI. Errors are CheckpointErrors that name the file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...errors import CheckpointError

FORMAT = 3
MANIFEST = "checkpoint.json"
#: How the names of the head's own parameters begin.
OF_HEAD = "head."
#: The name of the centres in messages and settings.
CENTRES = OF_HEAD + "weight"
# A block is what one checksum covers, so also the least that is read.
BLOCK_BYTES = 1 << 20
BFLOAT16 = np.dtype([("bfloat16", "<u2")])  # As MXNet presents it to NumPy.
_CHECKSUM = np.dtype("<u4")
_EXTRA, _PARAMETERS = "extra.bin", "parameters.npz"
# Not the manifest's own name, which a checkpoint of the user's in that subfolder would have.
_NEW_MANIFEST = "checkpoint.json.new"
#: All that a save writes into its subfolder.
OWN_FILE = re.compile("|".join([r"shard-[0-9]{5,}\.bin", _EXTRA, _PARAMETERS, _NEW_MANIFEST]))
_MOST_OPEN_AHEAD = 256  # A quarter of Linux's usual limit.

#: The values that one rank saves of each parameter.
Copies = Mapping[str, Sequence[NDArray[Any]]]


def type_name(dtype: Any) -> str:
    """Returns NumPy's name for a type, or "bfloat16"."""
    return "bfloat16" if np.dtype(dtype) == BFLOAT16 else np.dtype(dtype).name


@dataclasses.dataclass(frozen=True)
class Column:
    """One of the arrays that have a row for each centre: the weight, or a part of its state."""

    name: str
    dtype: str
    row_shape: list[int]

    @property
    def stored_type(self) -> np.dtype[Any]:
        """The type in the file."""
        return BFLOAT16 if self.dtype == "bfloat16" else np.dtype(self.dtype).newbyteorder("<")

    @property
    def row_bytes(self) -> int:
        """The size of one row."""
        return math.prod(self.row_shape) * self.stored_type.itemsize


@dataclasses.dataclass(frozen=True)
class ShardEntry:
    """The rows that one file holds, and the checksum of its table of checksums."""

    start: int
    stop: int
    crc32: int


@dataclasses.dataclass(frozen=True)
class ParameterEntry:
    """A parameter other than the centres."""

    #: How many copies each rank saved. Empty if it had no value yet.
    copies: list[int]
    optimizer: dict[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Everything about a checkpoint but its bulk. Earlier formats may lack what has a default."""

    save: int
    step: int
    sub_centers: int
    block_rows: int
    columns: list[Column]
    shards: list[ShardEntry]
    optimizer: dict[str, Any] | None
    extra_bytes: int
    extra_crc32: int
    has_backbone: bool = False
    parameters: dict[str, ParameterEntry] = dataclasses.field(default_factory=dict)
    parameters_bytes: int = 0
    parameters_crc32: int = 0
    settings: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @property
    def rows(self) -> int:
        """The number of all centres."""
        return self.shards[-1].stop

    @property
    def optimizers(self) -> dict[str, dict[str, Any] | None]:
        """The optimiser's counters for the centres and for each other parameter."""
        return {CENTRES: self.optimizer, **{n: e.optimizer for n, e in self.parameters.items()}}

    def shard_bytes(self, index: int) -> int:
        """Returns the size of a shard's file."""
        rows = self.shards[index].stop - self.shards[index].start
        table = math.ceil(rows / self.block_rows) * _CHECKSUM.itemsize
        return sum(rows * column.row_bytes + table for column in self.columns)


def save_folder(folder: Path, save: int) -> Path:
    """Returns where a save keeps its files."""
    return folder / f"save-{save:06d}"


def shard_path(folder: Path, save: int, index: int) -> Path:
    """Returns where a save keeps one shard's rows."""
    return save_folder(folder, save) / f"shard-{index:05d}.bin"


def value_name(parameter: str, rank: int, copy: int) -> str:
    """Returns the name of one copy of a parameter among the packed arrays."""
    return f"{parameter}:{rank}:{copy}"


def state_name(parameter: str) -> str:
    """Returns how the names of a parameter's optimiser's arrays begin."""
    return f"{parameter}:state"


def pack(values: Sequence[Copies], states: Mapping[str, NDArray[Any]]) -> bytes:
    """Returns each rank's values, and the optimisers' arrays, as an .npz file."""
    arrays = {}
    for rank, of_rank in enumerate(values):
        for name, copies in of_rank.items():
            arrays.update({value_name(name, rank, n): copy for n, copy in enumerate(copies)})
        if rank == 0:
            arrays.update(states)
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def write_shard(path: Path, blocks: Iterable[NDArray[Any]]) -> int:
    """Writes the blocks and the table of their checksums. Returns the table's checksum."""
    checksums = []
    with _durable(path) as file:
        for block in blocks:
            stored = np.ascontiguousarray(block, block.dtype.newbyteorder("<")).data
            checksums.append(zlib.crc32(stored))
            file.write(stored)
        table = np.array(checksums, _CHECKSUM).tobytes()
        file.write(table)
    return zlib.crc32(table)


def commit(folder: Path, manifest: Manifest, extra: bytes, parameters: bytes) -> None:
    """Makes a save the current one, in one rename, once all of it is on the disk."""
    subfolder = save_folder(folder, manifest.save)
    for index in range(len(manifest.shards)):
        with _open(shard_path(folder, manifest.save, index)) as shard:
            _require_size(shard, manifest.shard_bytes(index))
    content = {"format": FORMAT, **dataclasses.asdict(manifest)}
    text = json.dumps({**content, "crc32": _checksum(content)}, indent=1).encode() + b"\n"
    for name, data in ((_EXTRA, extra), (_PARAMETERS, parameters), (_NEW_MANIFEST, text)):
        with _durable(subfolder / name) as file:
            file.write(data)
    _sync_folder(subfolder)
    if (folder / MANIFEST).exists():
        try:
            read_manifest(folder)
        except CheckpointError:  # It may be another program's, or a later release's.
            os.replace(folder / MANIFEST, folder / f"{MANIFEST}.before-{subfolder.name}")
    _sync_folder(folder)
    os.replace(subfolder / _NEW_MANIFEST, folder / MANIFEST)
    _sync_folder(folder)


def read_manifest(folder: Path) -> Manifest:
    """Returns the current save's manifest."""
    path = folder / MANIFEST
    try:
        content = json.loads(path.read_bytes())
        if content["format"] not in range(1, FORMAT + 1):
            raise CheckpointError(
                f"{path} has format {content['format']!r}, and this release reads 1 to {FORMAT}"
            )
        if content.pop("crc32") != _checksum(content):
            raise CheckpointError(f"{path} is corrupted: its checksum is wrong")
        del content["format"]
        content["columns"] = [Column(**column) for column in content["columns"]]
        content["shards"] = [ShardEntry(**shard) for shard in content["shards"]]
        entries = content.get("parameters", {})
        content["parameters"] = {name: ParameterEntry(**entries[name]) for name in entries}
        return Manifest(**content)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is cut off or not a manifest: {error!r}") from error


class Reader(contextlib.ExitStack):
    """Reads the current save, of whose centres it will be asked for `rows` at most.

    It opens its files at once. They then stay readable when a later save removes them.
    """

    def __init__(self, folder: Path, rows: range) -> None:
        super().__init__()
        self.folder, self.manifest = folder, read_manifest(folder)
        self._subfolder = save_folder(folder, self.manifest.save)
        paths = [self._subfolder / _EXTRA, self._subfolder / _PARAMETERS]
        paths += [shard_path(folder, self.manifest.save, i) for i, _ in self._shards_with(rows)]
        self._ahead: dict[Path, BinaryIO] = {}
        for path in paths[:_MOST_OPEN_AHEAD]:
            with contextlib.suppress(OSError):  # It is reported if the file is needed.
                self._ahead[path] = self.enter_context(path.open("rb"))

    def extra(self) -> bytes:
        """Returns the user's own bytes."""
        return self._whole(_EXTRA, self.manifest.extra_bytes, self.manifest.extra_crc32)

    def parameters(self) -> Mapping[str, NDArray[Any]]:
        """Returns the arrays of all but the centres. Each is decoded when it is asked for."""
        size, checksum = self.manifest.parameters_bytes, self.manifest.parameters_crc32
        return np.load(io.BytesIO(self._whole(_PARAMETERS, size, checksum)), allow_pickle=False)

    def rows(self, column: int, rows: range) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yields some rows of a column in pieces, each with its offset from the first of them."""
        for index, own in self._shards_with(rows):
            path = shard_path(self.folder, self.manifest.save, index)
            with self._file(path, self.manifest.shard_bytes(index)) as file:
                for first, block in self._blocks(file, self.manifest.shards[index], column, own):
                    skipped = max(own.start - first, 0)
                    yield first + skipped - rows.start, block[skipped : own.stop - first]

    def _shards_with(self, rows: range) -> Iterator[tuple[int, range]]:
        for index, shard in enumerate(self.manifest.shards):
            if own := range(max(rows.start, shard.start), min(rows.stop, shard.stop)):
                yield index, own

    @contextlib.contextmanager
    def _file(self, path: Path, size: int) -> Iterator[BinaryIO]:
        ahead = self._ahead.get(path)
        with contextlib.nullcontext(ahead) if ahead else _open(path) as file:
            _require_size(file, size)
            file.seek(0)
            yield file

    def _whole(self, name: str, size: int, checksum: int) -> bytes:
        with self._file(self._subfolder / name, size) as file:
            content = file.read()
        if zlib.crc32(content) != checksum:
            raise CheckpointError(f"{file.name} is corrupted: its checksum is wrong")
        return content

    def _blocks(
        self, file: BinaryIO, shard: ShardEntry, column: int, rows: range
    ) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yields the checked blocks that hold the rows, each with the number of its first row."""
        columns, step = self.manifest.columns, self.manifest.block_rows
        count, wanted = shard.stop - shard.start, columns[column]
        *starts, end = itertools.accumulate((count * c.row_bytes for c in columns), initial=0)
        file.seek(end)
        table = file.read()
        if zlib.crc32(table) != shard.crc32:
            raise CheckpointError(
                f"{file.name} is corrupted or from another save: its checksums are not the "
                "manifest's"
            )
        checksums = np.frombuffer(table, _CHECKSUM).reshape(len(columns), -1)[column]
        for first in range(rows.start - (rows.start - shard.start) % step, rows.stop, step):
            offset, length = first - shard.start, min(step, shard.stop - first)
            file.seek(starts[column] + offset * wanted.row_bytes)
            block = file.read(length * wanted.row_bytes)
            if zlib.crc32(block) != checksums[offset // step]:
                raise CheckpointError(
                    f"{file.name} is corrupted: the checksum of rows {first} to "
                    f"{first + length - 1} of {wanted.name} is wrong"
                )
            yield first, np.frombuffer(block, wanted.stored_type).reshape(-1, *wanted.row_shape)


def _sync_folder(folder: Path) -> None:
    """Waits until the names in a folder are on the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None


def _require_size(file: BinaryIO, expected: int) -> None:
    size = os.fstat(file.fileno()).st_size
    if size != expected:
        fault = "cut off" if size < expected else "too long"
        raise CheckpointError(f"{file.name} is {fault}: it has {size} bytes, not {expected}")


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


@contextlib.contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:  # That of a full disk names no file.
        hint = "" if path.parent.exists() else "; all ranks must see the same folder"
        raise CheckpointError(f"cannot write {path}: {error.strerror}{hint}") from error
