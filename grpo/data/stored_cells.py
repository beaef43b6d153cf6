"""Reads the images that were left in their Parquet files, at a cost that does not depend on the files' row groups.

Parquet finds a row only by decoding its row group from the start, and pyarrow puts up to a million rows in one group.
That suits whatever reads in order. A run reads in a shuffled order, so it first copies the values to the spill.
"""

import logging
import pickle
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo.data.parquet_files import ColumnReader, StoredCell, StoredColumn, check_is_unchanged, row_groups_of
from grpo.data.spill import Place, Spill

log = logging.getLogger(__name__)

_ALWAYS_COPIED_BYTES = 2 << 30  # in a few seconds; of a larger set, the row groups that are small stay where they are
_SMALL_GROUP_ROWS = 128  # the Hub's sets of images have 100
_SMALL_GROUP_BYTES = 16 << 20
_ROWS_AT_A_TIME = 64


@dataclass(frozen=True)
class _Part:
    """Holds the rows that are wanted from one row group."""

    column: StoredColumn
    rows: NDArray[np.int64]
    size: int  # in bytes, by estimate
    is_slow: bool  # to read in a shuffled order


class StoredCells:
    """Reads values from their copies, or else from their files."""

    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self._places: dict[StoredColumn, NDArray[np.int64]] = {}  # for each row; with a length of 0 if it has no copy
        self._reader: ColumnReader | None = None  # only one is open, since each holds a page of its file
        self._lock = threading.Lock()

    def read(self, cell: StoredCell) -> Any:
        """Raises RunError if the file has changed, since its values may then belong to other rows."""
        check_is_unchanged(cell.column)
        if place := self._place_of(cell):
            return pickle.loads(self._spill.read(place))
        value = self._read_from_the_file(cell)
        check_is_unchanged(cell.column)
        return value

    def copying(self, cells: Iterable[StoredCell]) -> Iterator[bool]:
        """Makes these cells quick to read in any order. It yields True every few rows, so that it can be stopped."""
        parts = self._worth_copying(list(_parts_of(cells)))
        if parts:
            log.info("Copying %s MB of images to the run's disk, to read them in any order.", _megabytes(parts))
        for part in parts:
            for first in range(0, len(part.rows), _ROWS_AT_A_TIME):
                self._copy(part.column, part.rows[first : first + _ROWS_AT_A_TIME].tolist())
                yield True
        self.close_the_file()

    def close_the_file(self) -> None:
        """Frees the memory of the page that was read last."""
        with self._lock:
            self._close_the_reader()

    def _worth_copying(self, parts: list[_Part]) -> list[_Part]:
        room = self._spill.free_bytes // 2  # the checkpoints need the other half
        if _size_of(parts) <= min(_ALWAYS_COPIED_BYTES, room):
            return parts
        slow = [part for part in parts if part.is_slow]
        if _size_of(slow) <= room:
            return slow
        log.warning(
            "%s has large row groups, and a copy of its %s MB of images would take over half of what is free in %s. So "
            "each image is slow to read. Free space there, or write the file with row_group_size=100.",
            slow[0].column.path,
            _megabytes(slow),
            self._spill.folder,
        )
        return []

    def _copy(self, column: StoredColumn, rows: list[int]) -> None:
        if column not in self._places:
            self._places[column] = np.zeros((column.rows, 2), np.int64)
        check_is_unchanged(column)
        for row in rows:
            cell = StoredCell(column, row)
            if not self._place_of(cell):
                value = self._read_from_the_file(cell)
                self._places[column][row] = self._spill.write(pickle.dumps(value))
        check_is_unchanged(column)

    def _place_of(self, cell: StoredCell) -> Place | None:
        if cell.column not in self._places:
            return None
        place = Place(*self._places[cell.column][cell.row].tolist())
        return place if place.length else None

    def _read_from_the_file(self, cell: StoredCell) -> Any:
        with self._lock:
            if not self._reader or self._reader.column != cell.column:
                self._close_the_reader()
                self._reader = ColumnReader(cell.column)
            return self._reader.read(cell.row)

    def _close_the_reader(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None


@dataclass
class RowStore:
    """Holds what a run's tables keep outside its memory. All tasks share one, so a file is copied only once."""

    spill: Spill = field(default_factory=Spill)
    cells: StoredCells = field(init=False)

    def __post_init__(self) -> None:
        self.cells = StoredCells(self.spill)


def _parts_of(cells: Iterable[StoredCell]) -> Iterator[_Part]:
    is_wanted: dict[StoredColumn, NDArray[np.bool_]] = {}
    for column, row in cells:
        if column not in is_wanted:
            is_wanted[column] = np.zeros(column.rows, np.bool_)
        is_wanted[column][row] = True
    for column, of_column in is_wanted.items():
        for group in row_groups_of(column):
            rows = group.first + np.flatnonzero(of_column[group.first : group.first + group.rows])
            if len(rows):
                is_slow = group.rows > _SMALL_GROUP_ROWS and group.size > _SMALL_GROUP_BYTES
                yield _Part(column, rows, group.size * len(rows) // group.rows, is_slow)


def _size_of(parts: list[_Part]) -> int:
    return sum(part.size for part in parts)


def _megabytes(parts: list[_Part]) -> str:
    return f"{_size_of(parts) / 1e6:,.0f}"
