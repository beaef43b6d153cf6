"""Reads a text file's lines, and refuses one that is too long for a row before it fills the memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from grpo.data.record import MAX_SIZE, TOO_LARGE
from grpo.errors import InputError


def read_lines(file: IO[str], path: Path) -> Iterator[str]:
    read_line = partial(file.readline, MAX_SIZE + 1)
    for number, line in enumerate(iter(read_line, ""), start=1):
        if len(line) > MAX_SIZE:
            raise InputError(f"{path}, line {number}: {TOO_LARGE}. Put one row on a line, or shorten it.")
        yield line
