"""All the records of a source's files, each with its place."""

import bisect
import itertools
import logging
from array import array
from collections.abc import Collection, Iterator
from pathlib import Path

from grpo.data import files
from grpo.data.compressed_list import CompressedList
from grpo.data.record import Record, folded
from grpo.errors import InputError

log = logging.getLogger(__name__)

_SLOW_BYTES = 32 << 20
_MAX_COLUMNS = 1000


class Table:
    def __init__(self, paths: list[Path], expected: Collection[str], limit: int | None) -> None:
        self.records: CompressedList[Record] = CompressedList()
        self.names: list[str] = []
        self._paths = paths
        self._first_rows: list[int] = []
        self._numbers = array("q")
        if not limit and (size := sum(path.stat().st_size for path in paths if path.exists())) > _SLOW_BYTES:
            log.info("Reading %s MB of data.", f"{size // 10**6:,}")
        for record in itertools.islice(self._read(expected), limit):
            self.records.append(record)

    def place(self, row: int) -> str:
        return files.place(self._paths[bisect.bisect_right(self._first_rows, row) - 1], self._numbers[row])

    def _read(self, expected: Collection[str]) -> Iterator[Record]:
        known: set[str] = set()
        for path in self._paths:
            self._first_rows.append(len(self._numbers))
            for number, record in files.records(path, expected):
                if not any(record.values()) and all(value in (None, "") for value in record.values()):
                    continue
                self._numbers.append(number)
                if not known.issuperset(record):
                    record = self._respell(record)
                    known.update(record)
                yield record

    def _respell(self, record: Record) -> Record:
        """A column keeps the spelling that it was first seen in."""
        spellings = {folded(name): name for name in self.names}
        respelled: Record = {}
        for given, value in record.items():
            name = given if given in self.names else spellings.get(folded(given), given.strip())
            if name != given and (name in record or name in respelled):  # the row has both: two columns
                name = given
            respelled[name] = value
            if name not in self.names:
                self.names.append(name)
            if len(self.names) > _MAX_COLUMNS:
                raise InputError(
                    f"{self.place(len(self._numbers) - 1)}: takes the data over the limit of {_MAX_COLUMNS:,} "
                    "columns. Give all rows the same few columns."
                )
        return respelled
