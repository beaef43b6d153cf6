"""Reads CSV and TSV. Every cell stays text."""

import csv
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from grpo.data.record import MAX_SIZE, TOO_LARGE, Record, normalize_name
from grpo.data.text import read_lines
from grpo.errors import InputError
from grpo.text_files import open_text

log = logging.getLogger(__name__)

_NO_SEPARATOR = "\x1f"  # for a single column, whose commas are text
_SEPARATORS = (_NO_SEPARATOR, ",", "\t", ";", "|")
_HEADER_WITHIN = 50  # lines
_NO_NAME = re.compile(r"[?!+=]|\.$|^[\d.,]+$|(\s\S+){4}")  # a sentence, a sum or a number
_PLAIN_NAME = re.compile(r"[a-z_][a-z\d_.]*")  # as a program names a column, and nobody writes a title


class _Score(NamedTuple):
    """Rates a line, split at one separator, as the header. An earlier field counts before a later one."""

    expected_names: int = 0
    has_several_names: bool = False
    earliness: int = 0
    cells: int = 0


def read_csv(path: Path, expected: Collection[str]) -> Iterator[tuple[int, Record]]:
    """Yields each row with the number of its first line. The `expected` column names help to find the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_SIZE))
    with open_text(path) as file:
        first_lines = list(itertools.islice(read_lines(file, path), _HEADER_WITHIN))
        above, separator = _find_header(first_lines, expected)

        def lines_from_header() -> Iterator[str]:
            file.seek(0)
            return itertools.islice(read_lines(file, path), above, None)

        # Spreadsheets quote their cells. Scripts often write TSV without, and then a quote is only text.
        quoted = separator not in ("\t", _NO_SEPARATOR) or _is_well_quoted(lines_from_header(), separator)
        rows = _rows(lines_from_header(), separator, quoted, path, above)
        number, header = next(rows, (0, []))
        if any(map(str.strip, first_lines[:above])):
            log.info("%s: line %d is the header, so what stands above it is not read.", path, number)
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
    """Returns the header's line index and separator: those that give the most expected names, or else a table."""
    best = _Score()
    header: list[str] = []
    header_index = 0
    header_separator = ","
    quotes = 0
    for index, line in enumerate(first_lines):
        starts_in_a_cell = quotes % 2 == 1
        quotes += line.count('"')
        below = next(filter(str.strip, first_lines[index + 1 :]), "")
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = _names_in(cells)
            score = _Score(len(names.intersection(expected)), len(names) > 1, -index, len(cells))
            if index > header_index:
                # An expected name on an earlier line may be a title, but a data row that mentions one is no header.
                heads_a_table = separator in below or '"' in below  # a quoted cell may go on for lines
                is_a_row = score.expected_names == 1 and (" " in cells[0].strip() or not heads_a_table)
                if best.expected_names and (starts_in_a_cell or is_a_row):
                    continue
                if separator == header_separator and _is_a_row_under(header, cells, expected):
                    continue
            if names and (score > best or not header):
                best = score
                header = cells
                header_index = index
                header_separator = separator
    return header_index, header_separator


def _names_in(cells: list[str]) -> set[str]:
    return {normalize_name(cell) for cell in cells} - {""}


def _is_a_row_under(header: list[str], cells: list[str], expected: Collection[str]) -> bool:
    """Says whether the cells are data under that header, though some of them may be a column's name."""
    width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
    if width < 2 or len(cells) < width or any(cell.strip() for cell in cells[width:]):
        return False  # the earlier line is a title
    above = _names_in(header)
    below = _names_in(cells)
    if normalize_name(cells[0]) not in expected and any(_NO_NAME.search(name) for name in below):
        return True
    if "prompt" in above or all(_PLAIN_NAME.fullmatch(name.strip()) for name in header if name.strip()):
        return True
    if above.isdisjoint(expected):
        return False
    # What is left is a title such as `Problem,Arithmetic`, or a header with capitals. Only a sure header beats that.
    is_sure = "prompt" in below or not below.isdisjoint(above) or any(_NO_NAME.search(name) for name in above)
    return not (is_sure and below.issubset(expected))


def _is_well_quoted(lines: Iterable[str], separator: str) -> bool:
    try:
        for _ in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            pass
    except csv.Error:
        return False
    return True


def _rows(
    lines: Iterable[str], separator: str, quoted: bool, path: Path, above: int
) -> Iterator[tuple[int, list[str]]]:
    """Yields the cells of each row that isn't empty, with the number of the row's first line."""
    reader = csv.reader(
        lines, delimiter=separator, quotechar='"' if quoted else None, skipinitialspace=True, strict=True
    )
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
