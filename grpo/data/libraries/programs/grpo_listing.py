"""Runs a program that lists a library's problems for data/libraries/table.py."""

import ctypes
import json
import os
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any

_PR_SET_PDEATHSIG = 1


class Refusal(Exception):
    """Says what is wrong with the settings. The user is also shown which of the `known` words is like the `word`."""

    def __init__(self, message: str, word: str = "", known: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.told = {"message": message, "word": word, "known": sorted(known)}


def list_rows(rows_of: Callable[[dict[str, Any]], Iterable[dict[str, Any]]]) -> None:
    """Reads the job from standard input, and writes its rows to the open file that the job names."""
    if sys.platform == "linux":  # a run that is stopped does not wait for its data
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    job = json.load(sys.stdin)
    try:
        with os.fdopen(job["rows"], "w") as file:
            for row in rows_of(job):
                print(json.dumps(row), file=file)
    except Refusal as refusal:
        print(f"\nrefused: {json.dumps(refusal.told)}")
        sys.exit(2)
