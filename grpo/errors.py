"""The two errors whose message says it all, so that the command prints them without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """A bad config, data file or run folder. The message names the place, the cause and the cure."""


class RunError(Exception):
    """A run that can't go on, for a known reason. The message names the cause and the cure."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known words, or else lists them."""
    known = list(known)
    if nearest := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(known)}."


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}... ({len(text):,} characters)"
