"""Defines a record, which is a row as its file stores it, with its limits and the ways to read its cells."""

import ast
import json
import unicodedata
from functools import partial
from typing import Any

from grpo.errors import shorten

Record = dict[str, Any]

MAX_SIZE = 16 << 20
MAX_DEPTH = 64
TOO_LARGE = "is over the limit of 16 MiB for a row"
TOO_DEEP = f"is nested over the limit of {MAX_DEPTH} levels. Flatten it"

# macOS stores an accent apart from its letter; models read and write the two as one character.
normalize_accents = partial(unicodedata.normalize, "NFC")


class BadRow(Exception):
    """Says what is wrong with a row and how to fix it. The caller adds the file and line."""


def normalize_name(name: str) -> str:
    """Returns the form in which names are compared, so that neither letter case nor stray spaces matter."""
    return name.strip().lower()


def is_empty(value: Any) -> bool:
    """Says whether a cell holds nothing. NaN is how pandas writes a missing value."""
    return value in (None, "", [], {}, "[]", "{}") or value != value


def parse_cell(text: str, column: str) -> Any:
    """Parses a list or an object that a cell holds as text: JSON, or Python's own notation if pandas wrote it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        if isinstance(value, dict | list) and not is_too_deep(value):
            return value
    raise BadRow(f"`{column}` is {shorten(text, 60)}, which is not a list or an object in valid JSON. Mend it")


def without_nulls(value: Any) -> Any:
    """Drops every key whose value is null. Parquet gives each object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for held in level for item in (held.values() if isinstance(held, dict) else held))
        level = [item for item in inner if isinstance(item, dict | list)]
        if not level:
            return False
    return True
