"""Reads a source's files into one table, and remembers the file and line that each record came from."""

import bisect
import itertools
import logging
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path, PurePath

from grpo.data import csv_files, json_files, parquet_files
from grpo.data.compressed_list import CompressedList
from grpo.data.parquet_files import StoredCell
from grpo.data.record import BadRow, Record, normalize_name
from grpo.data.stored_cells import RowStore
from grpo.errors import InputError

log = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_SLOW_BYTES = 32 << 20
_MAX_COLUMNS = 1000
_MAX_PROBLEMS = 10


class Table:
    """Holds the records of a source's files, under one spelling for each column."""

    def __init__(
        self,
        paths: list[Path],
        expected: Collection[str],
        limit: int | None,
        images: Collection[str] = (),
        can_see: Callable[[], bool] = lambda: True,
        store: RowStore | None = None,
    ) -> None:
        """Reads up to `limit` records. The `expected` column names, in lower case, help to find a header.

        A Parquet column that `images` names is left on the disk if it is large, and the model `can_see`.
        """
        self.store = store or RowStore()
        self.records: CompressedList[Record] = CompressedList(self.store.spill)
        self.names: list[str] = []
        self._paths = paths
        self._parquet = [suffix_of(path) == ".parquet" for path in paths]
        self._first_rows: list[int] = []
        self._numbers = array("q")  # each record's line in its file, or its row in Parquet
        parquet_paths = list(itertools.compress(paths, self._parquet))
        heavy = parquet_files.heavy_columns(parquet_paths, images) if images else ()
        self._left_on_disk = heavy if heavy and can_see() else ()
        if not limit and not self._left_on_disk:
            size = sum(path.stat().st_size for path in paths if path.exists())
            if size > _SLOW_BYTES:
                log.info("Reading %s MB of data.", f"{size // 10**6:,}")
        for record in itertools.islice(self._read(expected), limit):
            self.records.append(record)

    @property
    def spellings(self) -> dict[str, str]:
        """Returns the columns' names, by the form in which names are compared."""
        return {normalize_name(name): name for name in self.names}

    def check_rows(self, check: Callable[[int, Record], object], rows: Iterable[int] | None = None) -> None:
        """Calls `check` for these rows, or for all. One error lists the first few for which it raised BadRow."""
        problems = []
        for row in range(len(self.records)) if rows is None else rows:
            try:
                check(row, self.records[row])
            except BadRow as problem:
                problems.append(f"{self.location(row)}: {problem}.")
                if len(problems) == _MAX_PROBLEMS:
                    problems.append("Later rows were not checked.")
                    break
        if problems:
            raise InputError("\n".join(problems))

    def stored_cells(self, rows: Iterable[int]) -> Iterator[StoredCell]:
        """Yields the values of these rows that were left in their files."""
        for row in rows if self._left_on_disk else ():
            yield from (value for value in self.records[row].values() if type(value) is StoredCell)

    def is_parquet(self, row: int) -> bool:
        return self._parquet[bisect.bisect_right(self._first_rows, row) - 1]

    def path_of(self, row: int) -> Path:
        return self._paths[bisect.bisect_right(self._first_rows, row) - 1]

    def location(self, row: int) -> str:
        path, number = self.path_of(row), self._numbers[row]
        return f"{path}, row {number} (from 0)" if self.is_parquet(row) else f"{path}, line {number}"

    def _read(self, expected: Collection[str]) -> Iterator[Record]:
        known: set[str] = set()
        for path in self._paths:
            self._first_rows.append(len(self._numbers))
            for number, record in _read_file(path, expected, self._left_on_disk):
                # An empty row is skipped. The first test is the quick one, but it would take a 0 for empty.
                if not any(record.values()) and all(value in (None, "") for value in record.values()):
                    continue
                self._numbers.append(number)
                if not known.issuperset(record):
                    record = self._unify_names(record)
                    known.update(record)
                yield record

    def _unify_names(self, record: Record) -> Record:
        """Returns the record with each column spelled as it first was in the table, and adds new ones to `names`."""
        spellings = self.spellings
        renamed = Record()
        for given, value in record.items():
            name = given if given in self.names else spellings.get(normalize_name(given), given.strip())
            if name != given and (name in record or name in renamed):  # the row has both: two columns
                name = given
            renamed[name] = value
            if name not in self.names:
                self.names.append(name)
            if len(self.names) > _MAX_COLUMNS:
                raise InputError(
                    f"{self.location(len(self._numbers) - 1)}: takes the data over the limit of {_MAX_COLUMNS:,} "
                    "columns. Give all rows the same few columns."
                )
        return renamed


def suffix_of(path: str | PurePath) -> str:
    return PurePath(str(path).lower().removesuffix(".gzip").removesuffix(".gz")).suffix


def _read_file(path: Path, expected: Collection[str], left: Collection[str]) -> Iterator[tuple[int, Record]]:
    match suffix_of(path):
        case ".jsonl" | ".ndjson":
            return json_files.read_jsonl(path, expected)
        case ".json":
            return json_files.read_json(path, expected)
        case ".parquet":
            return parquet_files.read_parquet(path, left)
        case ".csv" | ".tsv" | ".txt":  # the last is Excel's "Unicode Text"
            return csv_files.read_csv(path, expected)
    raise InputError(f"{path}: is of no type that can be read. Save or name it as one of: {', '.join(SUFFIXES)}.")
