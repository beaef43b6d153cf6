"""Defines a record, which is a row as its file stores it, and the limits on its size and depth."""

import unicodedata
from functools import partial
from typing import Any

Record = dict[str, Any]

MAX_SIZE = 16 << 20
MAX_DEPTH = 64
TOO_LARGE = "is over the limit of 16 MiB for a row"
TOO_DEEP = f"is nested over the limit of {MAX_DEPTH} levels. Flatten it"

# macOS stores an accent apart from its letter; models read and write the two as one character.
normalize_accents = partial(unicodedata.normalize, "NFC")


def normalize_name(name: str) -> str:
    """Returns the form in which names are compared, so that neither letter case nor stray spaces matter."""
    return name.strip().lower()


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for held in level for item in (held.values() if isinstance(held, dict) else held))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True
