"""Reads JSONL and JSON. The standard parser keeps integers of any size, and NaN as Python writes it."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from grpo.data.record import MAX_DEPTH, TOO_DEEP, Record, is_too_deep, normalize_name
from grpo.data.text import read_lines
from grpo.errors import InputError, shorten
from grpo.text_files import open_text

_MAX_DOCUMENT = 1 << 30
_PIECE = 1 << 20
# What people and editors leave between rows: commas, comments, code fences, the byte-order marks of joined files.
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff\x1a]+|//.*|```.*)*+")
_DECODER = json.JSONDecoder()


def read_jsonl(path: Path, expected: Collection[str]) -> Iterator[tuple[int, Record]]:
    with open_text(path) as file:
        start = file.read(4096)
        if re.match(r"\[|\{\s*\n", start[_skip_filler(start, 0) :]):  # one array, or objects that span lines
            yield from read_json(path, expected)
            return
        file.seek(0)
        for number, line in enumerate(read_lines(file, path), start=1):
            at = _skip_filler(line, 0)
            while at < len(line):
                value, end = _parse_value(line, at, path, number)
                yield number, _as_record(value, line[at:end], path, number)
                at = _skip_filler(line, end)


def read_json(path: Path, expected: Collection[str]) -> Iterator[tuple[int, Record]]:
    """Yields each row of a JSON document with its line. An array is parsed item by item, to know those lines."""
    text = _read_document(path)
    first = _skip_filler(text, 0)
    at = first
    number = 1
    counted = 0  # the place in the text up to which `number` has counted the lines
    in_array = False
    while at < len(text):
        bracket = "]" if in_array else "["
        if text[at] == bracket:
            in_array = not in_array
            at = _skip_filler(text, at + 1)
            continue
        number += text.count("\n", counted, at)
        counted = at
        value, end = _parse_value(text, at, path)
        following = _skip_filler(text, end)
        is_only_value = at == first and following == len(text)
        rows = _unwrap_rows(value, expected) if is_only_value and isinstance(value, dict) else []
        if rows:
            yield from ((number, _as_record(row, None, path, number)) for row in rows)
        else:
            yield number, _as_record(value, text[at:end], path, number)
        at = following
    if in_array:
        raise InputError(f"{path}: ends after the row at line {number}, with no closing ]. Is the file cut short?")


def _read_document(path: Path) -> str:
    """Returns the whole text of the file, unless it is over the limit."""
    with open_text(path) as file:
        pieces = [file.read(_PIECE) for _ in range(_MAX_DOCUMENT // _PIECE)]
        if file.read(1):
            raise InputError(f"{path}: is over the limit of 1 GiB for a JSON document. Save it as .jsonl.")
    return "".join(pieces)


def _skip_filler(text: str, at: int) -> int:
    between = _BETWEEN_ROWS.match(text, at)
    return between.end() if between else at


def _parse_value(text: str, at: int, path: Path, number: int | None = None) -> tuple[Any, int]:
    """Returns the JSON value that starts at `at`, and its end. Pass the line's `number` if the text is one line."""
    try:
        return _DECODER.raw_decode(text, at)
    except json.JSONDecodeError as error:
        cause = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        cure = "Put one whole object on each line" if number else "Check its quotes, commas and brackets"
        if text.startswith(("}", "]"), error.pos) and text[at : error.pos].rstrip().endswith(","):
            cause = f"not valid JSON: a comma before the {text[error.pos]} at column {error.colno}"
            cure = "Remove it"
        problem = f"{cause}. {cure}"
        at = error.pos
    except RecursionError:
        problem = TOO_DEEP
    except ValueError:
        problem = "has a number with thousands of digits. Put it in quotes"
    number = number or text.count("\n", 0, at) + 1
    raise InputError(f"{path}, line {number}: {problem}.")


def _as_record(value: Any, source: str | None, path: Path, number: int) -> Record:
    if not isinstance(value, dict):
        shown = shorten(source or repr(value), 40)
        raise InputError(f'{path}, line {number}: is {shown}, not an object like {{"prompt": "..."}}.')
    # Counting brackets is much faster than walking the value.
    may_be_too_deep = not source or source.count("{") + source.count("[") > MAX_DEPTH
    if may_be_too_deep and is_too_deep(value):
        raise InputError(f"{path}, line {number}: {TOO_DEEP}.")
    return value


def _unwrap_rows(whole: Record, expected: Collection[str]) -> list[Any]:
    """Returns the rows of {"data": [...]} or of a table saved by columns, or none if the object is one row itself."""
    columns = list(whole.values())
    if all(isinstance(column, dict) and all(key.isdigit() for key in column) for column in columns):
        keys = {key: None for column in columns for key in column}
        return [{name: column.get(key) for name, column in whole.items()} for key in keys]
    lists = [column for column in columns if isinstance(column, list) and column]
    if not any(normalize_name(name) in expected for name in whole):
        tables = [column for column in lists if isinstance(column[0], dict)]
        return tables[0] if len(tables) == 1 else []
    is_chat = any(isinstance(column[0], dict) and {"role", "from"} & column[0].keys() for column in lists)
    if len(lists) == len(columns) and len({len(column) for column in lists}) == 1 and not is_chat:
        return [dict(zip(whole, values, strict=True)) for values in zip(*lists, strict=True)]
    return []
