"""Defines the two errors that the command prints without a traceback, and helpers for their messages."""

import difflib
import signal
from collections.abc import Iterable


class InputError(Exception):
    """Reports a bad config, data file or run folder. The message says where, what is wrong, and how to fix it."""


class BadGrammar(InputError):
    """Reports that a generator can't follow one request's grammar. Other requests are not affected."""


class RunError(Exception):
    """Reports that a run can't go on, for a known reason. The message gives the reason and how to fix it."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest of the known words, or else lists them."""
    known = list(known)
    if nearest := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(known)}."


def how_it_ended(code: int) -> str:
    """Puts a process's exit code into words. A negative one is a signal's number, as in `subprocess`."""
    if -code in set(signal.Signals):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with code {code}"


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}... ({len(text):,} characters)"
