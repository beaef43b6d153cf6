"""Reads Parquet, a batch at a time, as plain Python values."""

import bisect
import contextlib
import itertools
import os
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from grpo.data.record import MAX_DEPTH, MAX_SIZE, TOO_DEEP, TOO_LARGE, Record, normalize_name
from grpo.errors import InputError, RunError, shorten

_BATCH_BYTES = 1 << 20
_HELD_BYTES = 32 << 20  # of a table's images; more are left on the disk
_LARGE_PAGE_BYTES = 16 << 20
_IMAGES_IN_A_BATCH = 8
_STAMPED_BYTES = 1 << 16  # at a file's end, where Parquet describes its contents
AFTER_A_CHANGE = "Leave the data alone while a run reads it. Put the old file back and resume, or start a new run."


class StoredColumn(NamedTuple):
    """Names a column whose values were left in their file."""

    path: Path
    name: str
    rows: int
    stamp: int  # of the file, as the run first read it


class StoredCell(NamedTuple):
    """Stands for a value that was left in its file."""

    column: StoredColumn
    row: int


class RowGroup(NamedTuple):
    """Describes one column's part of a row group."""

    first: int
    rows: int
    size: int  # in bytes, without compression


class ColumnReader:
    """Reads a column's values. Reading them in their order, with or without gaps, decodes the file only once."""

    def __init__(self, column: StoredColumn) -> None:
        self.column = column
        self._firsts = [group.first for group in row_groups_of(column)]
        self._stack = contextlib.ExitStack()
        self._file = self._stack.enter_context(_opened(column.path))
        self._values: Iterator[Any] = iter(())
        self._ahead = range(0)  # the rows that `_values` has yet to give

    def read(self, row: int) -> Any:
        ahead = self._ahead
        self._ahead = range(0)  # so that a stream which fails is not used again
        with _reading(self.column.path):
            if row not in ahead:
                group = bisect.bisect_right(self._firsts, row) - 1
                first = self._firsts[group]
                ahead = range(first, first + self._file.metadata.row_group(group).num_rows)
                self._values = _values_of(self._file, group, self.column.name)
            value = next(itertools.islice(self._values, row - ahead.start, None)).as_py()
        self._ahead = range(row + 1, ahead.stop)
        return value

    def close(self) -> None:
        self._values = iter(())
        self._stack.close()


def row_groups_of(column: StoredColumn) -> list[RowGroup]:
    groups = []
    first = 0
    with _opened(column.path) as file:
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            groups.append(RowGroup(first, group.num_rows, _bytes_of(group, [column.name])))
            first += group.num_rows
    return groups


def _stamp(path: Path) -> int:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        file.seek(max(status.st_size - _STAMPED_BYTES, 0))
        return zlib.crc32(b"%d %d " % (status.st_size, status.st_mtime_ns) + file.read())


def check_is_unchanged(column: StoredColumn) -> None:
    try:
        stamp = _stamp(column.path)
    except OSError as error:
        raise RunError(f"{column.path} can no longer be read ({error.strerror}). {AFTER_A_CHANGE}") from None
    if stamp != column.stamp:
        raise RunError(f"{column.path} has changed since the run read its rows. {AFTER_A_CHANGE}")


def heavy_columns(paths: list[Path], names: Collection[str]) -> set[str]:
    """Returns those of the named columns, in lower case, that hold too many raw bytes to keep in memory."""
    sizes = Counter[str]()
    for path in paths:
        with _opened(path) as file:
            for index, leaf in enumerate(file.schema):
                name = normalize_name(leaf.path.partition(".")[0])
                if name in names and leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE":
                    groups = map(file.metadata.row_group, range(file.num_row_groups))
                    sizes[name] += sum(group.column(index).total_uncompressed_size for group in groups)
    return {name for name, size in sizes.items() if size > _HELD_BYTES}


def read_parquet(path: Path, left_on_disk: Collection[str] = ()) -> Iterator[tuple[int, Record]]:
    stamp = _stamp(path) if left_on_disk else 0
    with _opened(path) as file:
        left = [name for name in file.schema_arrow.names if normalize_name(name) in left_on_disk]
        fields = [field for field in file.schema_arrow if field.name not in left]
        to_convert = [field.name for field in fields if _needs_conversion(field.type, 1, path)]
        size = _batch_size(file.metadata, path, left)
        names = [field.name for field in fields] if left else None
        stored = [StoredColumn(path, name, file.metadata.num_rows, stamp) for name in left]
        number = 0
        for batch in _batches(file, size, names):
            # maps_as_pydicts makes this several times slower, so it is set only if needed.
            for record in batch.to_pylist(maps_as_pydicts="lossy" if to_convert else None):
                for name in to_convert:
                    record[name] = _to_builtins(record[name])
                for column in stored:
                    record[column.name] = StoredCell(column, number)
                yield number, record
                number += 1


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow.parquet as pq

    # With these options, a row group is streamed a page at a time, however large it is.
    with _reading(path), pq.ParquetFile(path, buffer_size=_BATCH_BYTES, pre_buffer=False) as file:
        yield file
    _release_memory()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError, ValueError, TypeError, OverflowError) as error:
        cause = shorten(" ".join(str(error).split()), 200)
        raise InputError(f"{path}: can't be read as Parquet. Write or download it again. {cause}") from None


def _release_memory() -> None:
    """Gives back what Arrow's allocator would keep. pyarrow writes pages of 1,024 values, however large those are."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()


def _batches(file: Any, size: int, columns: list[str] | None, groups: list[int] | None = None) -> Iterator[Any]:
    import pyarrow as pa

    allocated = 0
    for batch in file.iter_batches(size, groups, columns, use_threads=False):
        if abs(pa.total_allocated_bytes() - allocated) > _LARGE_PAGE_BYTES:  # so a large buffer has been replaced
            allocated = pa.total_allocated_bytes()
            _release_memory()
        yield batch


def _values_of(file: Any, group: int, column: str) -> Iterator[Any]:
    """Yields Arrow's scalars, which cost little to skip."""
    for batch in _batches(file, _IMAGES_IN_A_BATCH, [column], [group]):
        yield from batch.column(0)


def _bytes_of(group: Any, columns: list[str]) -> int:
    chunks = map(group.column, range(group.num_columns)) if columns else ()
    return sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema.partition(".")[0] in columns)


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
        unread = _bytes_of(group, left_out)
        widest = max(widest, (group.total_byte_size - unread) // max(group.num_rows, 1))
        if widest > MAX_SIZE:  # refused before anything is decompressed
            raise InputError(f"{path}, row {first} (from 0) or one after it: {TOO_LARGE}. Shorten it.")
        first += group.num_rows
    return min(max(_BATCH_BYTES // widest, 1), 256)
