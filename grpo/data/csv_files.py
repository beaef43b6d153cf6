"""Reads CSV and TSV. Every cell stays text."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Literal

from grpo.data.record import MAX_SIZE, TOO_LARGE, Record, folded
from grpo.data.text import lines, open_text
from grpo.errors import InputError

_NO_SEPARATOR = "\x1f"  # for a single column, whose commas are text
_SEPARATORS = (_NO_SEPARATOR, ",", "\t", ";", "|")
_HEADER_WITHIN = 50  # lines


def records(path: Path, expected: Collection[str]) -> Iterator[tuple[int, Record]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_SIZE))
    with open_text(path) as file:
        above, separator = _find_header(list(itertools.islice(lines(file, path), _HEADER_WITHIN)), expected)

        def table() -> Iterator[str]:
            file.seek(0)
            return itertools.islice(lines(file, path), above, None)

        # Spreadsheets quote their cells. Scripts often write TSV without, and then a quote is only text.
        quoted = separator not in ("\t", _NO_SEPARATOR) or _is_well_quoted(table(), separator)
        rows = _rows(table(), separator, quoted, path, above)
        number, header = next(rows, (0, []))
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{path}, line {number}: the header has `{twice[0]}` twice. Rename one.")
        width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        for number, cells in rows:
            if len(cells) < width or any(cells[len(header) :]):
                raise InputError(
                    f"{path}, line {number}: has {len(cells)} cells, but the header (line {above + 1}) has {width}. "
                    "Give it a cell for each column, with quotes around one that holds the separator or a line break."
                )
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(first_lines: list[str], expected: Collection[str]) -> tuple[int, str]:
    """How many lines are above it, and its separator: those that show the most expected names, or else a table."""
    best, found, quotes = (0, False, 0, 0), (0, ","), 0
    for above, line in enumerate(first_lines):
        in_a_cell, quotes = quotes % 2, quotes + line.count('"')
        below = next(filter(str.strip, first_lines[above + 1 :]), "")
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = {folded(cell) for cell in cells} - {""}
            fit = (len(names.intersection(expected)), len(names) > 1, -above, len(cells))
            # A known name above may be a title. But not above a row that has another between its commas.
            heads_a_table = separator in below or '"' in below  # a quoted cell may go on for lines
            is_a_row = fit[0] == 1 and (" " in cells[0].strip() or not heads_a_table)
            if best[0] and above > found[0] and (in_a_cell or is_a_row):
                continue
            if names and (fit > best or not any(best)):
                best, found = fit, (above, separator)
    return found


def _is_well_quoted(table: Iterable[str], separator: str) -> bool:
    try:
        for _ in csv.reader(table, delimiter=separator, skipinitialspace=True, strict=True):
            pass
    except csv.Error:
        return False
    return True


def _rows(
    table: Iterable[str], separator: str, quoted: bool, path: Path, above: int
) -> Iterator[tuple[int, list[str]]]:
    """The rows that aren't empty, each with its first line."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(table, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    number = above + 1
    try:
        for row in reader:
            # A cell of several lines may be code, whose indentation counts.
            cells = [cell if "\n" in cell else cell.strip(" ") for cell in row]
            if "".join(cells).strip() not in ("", "```", "\x1a"):
                yield number, cells
            number = above + reader.line_num + 1
    except csv.Error as error:
        problem = TOO_LARGE if "field limit" in str(error) else f"has a stray quote ({error})"
        cure = 'Close each quoted cell, and write a quote inside one as "".'
        raise InputError(f"{path}, line {number}: {problem}. {cure}") from None
