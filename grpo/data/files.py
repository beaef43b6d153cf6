"""Reads a JSONL file's records."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo.data.text import lines
from grpo.errors import InputError, shorten

Record = dict[str, Any]


def records(path: Path) -> Iterator[tuple[str, Record]]:
    """Each record, with its place in words, for errors."""
    for number, line in enumerate(lines(path), start=1):
        if not (line := line.strip("\ufeff\x1a \t\n")):
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except RecursionError:
            raise InputError(f"{place}: is nested too deeply. Flatten it.") from None
        except ValueError as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{place}: not valid JSON: {cause}. Put one whole object on each line.") from None
        if not isinstance(record, dict):
            raise InputError(f'{place}: is {shorten(line, 40)}, not an object like {{"prompt": "..."}}.')
        yield place, record
