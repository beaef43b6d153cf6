"""Reads CSV and TSV. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from grpo.data.record import MAX_SIZE, TOO_LARGE, Record, normalize_name
from grpo.data.text import read_lines
from grpo.errors import InputError
from grpo.text_files import open_text

_NO_SEPARATOR = "\x1f"  # for a single column, whose commas are text
_SEPARATORS = (_NO_SEPARATOR, ",", "\t", ";", "|")
_HEADER_WITHIN = 50  # lines
_NO_NAME = re.compile(r"[?!+=]|\.$|^[\d.,]+$|(\s\S+){4}")  # a sentence, a sum or a number


def read_csv(path: Path, expected: Collection[str]) -> Iterator[tuple[int, Record]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_SIZE))
    with open_text(path) as file:
        above, separator = _find_header(list(itertools.islice(read_lines(file, path), _HEADER_WITHIN)), expected)

        def lines_from_header() -> Iterator[str]:
            file.seek(0)
            return itertools.islice(read_lines(file, path), above, None)

        # Spreadsheets quote their cells. Scripts often write TSV without, and then a quote is only text.
        quoted = separator not in ("\t", _NO_SEPARATOR) or _is_well_quoted(lines_from_header(), separator)
        rows = _rows(lines_from_header(), separator, quoted, path, above)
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
    """Returns the header's line index and separator: those that give the most expected names, or else a table."""
    best, found, quotes, header = (0, False, 0, 0), (0, ","), 0, list[str]()
    for above, line in enumerate(first_lines):
        in_a_cell, quotes = quotes % 2, quotes + line.count('"')
        below = next(filter(str.strip, first_lines[above + 1 :]), "")
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = {normalize_name(cell) for cell in cells} - {""}
            score = (len(names.intersection(expected)), len(names) > 1, -above, len(cells))
            # An expected name on an earlier line may be a title, but a data row that mentions one is no header.
            heads_a_table = separator in below or '"' in below  # a quoted cell may go on for lines
            is_a_row = score[0] == 1 and (" " in cells[0].strip() or not heads_a_table)
            if best[0] and above > found[0] and (in_a_cell or is_a_row):
                continue
            if above > found[0] and separator == found[1] and _is_a_row_under(header, cells, expected):
                continue
            if names and (score > best or not any(best)):
                best, found, header = score, (above, separator), cells
    return found


def _is_a_row_under(header: list[str], cells: list[str], expected: Collection[str]) -> bool:
    """Says whether the cells are data under that header, though some of them may be a column's name."""
    width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
    if width < 2 or len(cells) < width or any(cell.strip() for cell in cells[width:]):
        return False  # the earlier line is a title
    above, below = ({normalize_name(cell) for cell in line} - {""} for line in (header, cells))
    if normalize_name(cells[0]) not in expected and any(_NO_NAME.search(name) for name in below):
        return True
    return "prompt" in above or (not above.isdisjoint(expected) and not below.issubset(expected))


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
