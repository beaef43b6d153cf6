"""Encodes lines of metrics, and reads them in bounded pieces while a run may be writing them. Every read blocks."""

import bisect
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from grpo import migrations
from grpo.supervisor.masking import masked

Line = dict[str, Any]

_CHUNK_BYTES = 1 << 18
_decode = msgspec.json.Decoder(Line).decode


class Tail:
    """Follows a file of JSON lines in step order, which grows, and which a resume may truncate."""

    def __init__(self, path: Path, first_step: int = 0) -> None:
        self.restarted = False  # the last read found the file truncated, and began again at its start
        self._path = path
        self._first_step = first_step
        self._offset = 0
        self._last_text = b""  # the line that ends at the offset; if it is no longer there, the file was truncated

    def read(self, last_step: float) -> list[Line]:
        """Returns the next chunk of whole lines up to `last_step`. Later ones may be left over from a killed run."""
        self.restarted = False
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return []
        with file:
            file.seek(self._offset - len(self._last_text))
            if file.read(len(self._last_text)) != self._last_text:
                self.restarted = True
                self._offset = 0
                self._last_text = b""
            if not self._last_text and self._first_step:  # until a line is read, a resume may move that place
                self._offset = _offset_of(file, self._first_step)
            file.seek(self._offset)
            lines = []
            for text in file.readlines(_CHUNK_BYTES):
                line = parse_line(text)
                if not line or line["step"] > last_step:
                    break
                lines.append(line)
                self._offset += len(text)
                self._last_text = text
            return lines


def as_text(lines: Iterable[Line]) -> str:
    return "".join(json.dumps(masked(line), allow_nan=False) + "\n" for line in lines)


def parse_line(text: bytes) -> Line | None:
    """Returns None for a line that a kill or a full disk has cut short."""
    try:
        line = _decode(text)
    except ValueError:
        return None
    is_whole = text.endswith(b"\n") and isinstance(line.get("step"), int)
    return migrations.line(line) if is_whole else None


def _offset_of(file: BinaryIO, step: int) -> int:
    """Returns the offset of the first line at or after `step`, by binary search."""

    def seek_line(offset: int) -> int:
        """Goes to the first line that starts at or after the offset, and returns where that is."""
        file.seek(max(offset - 1, 0))
        if offset:
            file.readline()
        return file.tell()

    def reached(offset: int) -> bool:
        seek_line(offset)
        line = parse_line(file.readline())
        return not line or line["step"] >= step

    size = file.seek(0, os.SEEK_END)
    return seek_line(bisect.bisect_left(range(size), True, key=reached))


def all_lines(path: Path) -> Iterator[Line]:
    tail = Tail(path)
    while lines := tail.read(math.inf):
        yield from lines
