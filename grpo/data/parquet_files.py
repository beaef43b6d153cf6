"""Reads Parquet, a batch at a time, as plain Python values."""

import contextlib
import itertools
import logging
import os
import threading
import zlib
from collections import Counter
from collections.abc import Collection, Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from grpo.data.record import MAX_DEPTH, MAX_SIZE, TOO_DEEP, TOO_LARGE, Record, normalize_name
from grpo.errors import InputError, RunError, shorten

log = logging.getLogger(__name__)

_BATCH_BYTES = 1 << 20
_HELD_BYTES = 32 << 20  # of a table's images; more are left on the disk
_SLOW_GROUP_BYTES = 1 << 30
_STAMPED_BYTES = 1 << 16  # at a file's end, where Parquet describes its contents
_MOST_SKIPPED_ROWS = 100  # to stream on to a later row; beyond that, its row group is looked up
AFTER_A_CHANGE = "Leave the data alone while a run reads it. Put the old file back and resume, or start a new run."


class StoredCell(NamedTuple):
    """Stands for a value that was left in its file."""

    path: Path
    column: str
    row: int
    stamp: int  # of the file, as the run first read it


class StoredCells:
    """Reads values that were left in their files, and streams on from the last one if a row soon after is wanted."""

    def __init__(self) -> None:
        self._next: StoredCell | None = None
        self._values: Iterator[Any] = iter(())
        self._lock = threading.Lock()

    def read(self, cell: StoredCell) -> Any:
        """Raises RunError if the file has changed, since its values may then belong to other rows."""
        with self._lock:
            _check_stamp(cell)
            to_skip = self._rows_before(cell)
            self._next = None  # so that a stream which fails is not used again
            if to_skip is None:
                self._values = _values_from(cell)
            value = next(itertools.islice(self._values, to_skip, None), None)
            _check_stamp(cell)
            self._next = cell._replace(row=cell.row + 1)
            return value

    def _rows_before(self, cell: StoredCell) -> int | None:
        """Returns how many values the open stream has before that cell, or None if the stream does not lead there."""
        if not self._next or self._next._replace(row=cell.row) != cell:
            return None
        rows = cell.row - self._next.row
        return rows if 0 <= rows <= _MOST_SKIPPED_ROWS else None


def _stamp(path: Path) -> int:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        file.seek(max(status.st_size - _STAMPED_BYTES, 0))
        return zlib.crc32(b"%d %d " % (status.st_size, status.st_mtime_ns) + file.read())


def _check_stamp(cell: StoredCell) -> None:
    try:
        stamp = _stamp(cell.path)
    except OSError as error:
        raise RunError(f"{cell.path} can no longer be read ({error.strerror}). {AFTER_A_CHANGE}") from None
    if stamp != cell.stamp:
        raise RunError(f"{cell.path} has changed since the run read its rows. {AFTER_A_CHANGE}")


def heavy_columns(paths: list[Path], names: Collection[str]) -> set[str]:
    """Returns those of the named columns, in lower case, that hold too many raw bytes to keep in memory."""
    sizes = Counter[str]()
    largest = 0
    for path in paths:
        with _opened(path) as file:
            for index, leaf in enumerate(file.schema):
                name = normalize_name(leaf.path.partition(".")[0])
                if name in names and leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE":
                    groups = map(file.metadata.row_group, range(file.num_row_groups))
                    chunks = [group.column(index).total_uncompressed_size for group in groups]
                    sizes[name] += sum(chunks)
                    largest = max([largest, *chunks])
    if largest > _SLOW_GROUP_BYTES:
        message = (
            "%s has %.1f GB of images in one row group, so each is slow to find. Write it with row_group_size=100."
        )
        log.warning(message, paths[0], largest / 1e9)
    return {name for name, size in sizes.items() if size > _HELD_BYTES}


def read_parquet(path: Path, left_on_disk: Collection[str] = ()) -> Iterator[tuple[int, Record]]:
    stamp = _stamp(path) if left_on_disk else 0
    with _opened(path) as file:
        left = [name for name in file.schema_arrow.names if normalize_name(name) in left_on_disk]
        fields = [field for field in file.schema_arrow if field.name not in left]
        to_convert = [field.name for field in fields if _needs_conversion(field.type, 1, path)]
        size = _batch_size(file.metadata, path, left)
        names = [field.name for field in fields] if left else None
        number = 0
        for batch in file.iter_batches(size, columns=names, use_threads=False):
            # maps_as_pydicts makes this several times slower, so it is set only if needed.
            for record in batch.to_pylist(maps_as_pydicts="lossy" if to_convert else None):
                for name in to_convert:
                    record[name] = _to_builtins(record[name])
                for name in left:
                    record[name] = StoredCell(path, name, number, stamp)
                yield number, record
                number += 1


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # With these options, a row group is streamed, however large it is.
        with pq.ParquetFile(path, buffer_size=_BATCH_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, ValueError, TypeError, OverflowError) as error:
        cause = shorten(" ".join(str(error).split()), 200)
        raise InputError(f"{path}: can't be read as Parquet. Write or download it again. {cause}") from None


def _values_from(cell: StoredCell) -> Generator[Any, None, None]:
    with _opened(cell.path) as file:
        to_skip = cell.row
        for group in range(file.num_row_groups):
            rows = file.metadata.row_group(group).num_rows
            if to_skip >= rows:
                to_skip -= rows
                continue
            for batch in file.iter_batches(8, [group], [cell.column], use_threads=False):
                yield from batch.column(0)[to_skip:].to_pylist()
                to_skip = max(to_skip - len(batch), 0)


def _needs_conversion(kind: Any, depth: int, path: Path) -> bool:
    """Returns whether the Arrow type holds dates, times, decimals or a map's keys, which become text."""
    import pyarrow as pa

    if depth > MAX_DEPTH:
        raise InputError(f"{path}: a column {TOO_DEEP}.")
    inner = [_needs_conversion(kind.field(index).type, depth + 1, path) for index in range(kind.num_fields)]
    return any(inner) or pa.types.is_temporal(kind) or pa.types.is_decimal(kind) or pa.types.is_map(kind)


def _to_builtins(value: Any) -> Any:
    return msgspec.to_builtins(value, builtin_types=[bytes], str_keys=True, enc_hook=str)


def _batch_size(metadata: Any, path: Path, left_out: list[str]) -> int:
    """Returns how many rows make about `_BATCH_BYTES`, going by the row group with the largest rows."""
    widest = 1
    first = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = map(group.column, range(group.num_columns)) if left_out else ()
        unread = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema.partition(".")[0] in left_out)
        widest = max(widest, (group.total_byte_size - unread) // max(group.num_rows, 1))
        if widest > MAX_SIZE:  # refused before anything is decompressed
            raise InputError(f"{path}, row {first} (from 0) or one after it: {TOO_LARGE}. Shorten it.")
        first += group.num_rows
    return min(max(_BATCH_BYTES // widest, 1), 256)
