"""A text file's lines, however it was saved."""

import codecs
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from grpo.errors import InputError

MAX_ROW_CHARACTERS = 16 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def lines(path: Path) -> Iterator[str]:
    """Each line with its ending, which is "\\n" whatever the file has."""
    try:
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, _encoding(file, path))
            for number, line in enumerate(iter(partial(text.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise InputError(f"{path}, line {number}: is over the limit of 16 MiB. Put one row on a line.")
                yield line
    except UnicodeError as error:
        raise InputError(f"{path}: is not text ({error}). Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror or error}.") from None


def _encoding(file: IO[bytes], path: Path) -> str:
    try:
        start = file.read(4)
        for mark, encoding in _MARKS.items():
            if start.startswith(mark):
                return encoding
        if len(start) == 4 and start.count(0) == 2 and 0 in start[:2]:
            return "utf-16-le" if start[0] else "utf-16-be"
        file.seek(0)
        return _utf8_or_windows(file, path)
    finally:
        file.seek(0)


def _utf8_or_windows(file: IO[bytes], path: Path) -> str:
    decoder = codecs.getincrementaldecoder("utf-8")()
    line, beyond_ascii = 1, False
    while block := file.read(1 << 20):
        try:
            decoder.decode(block)
        except UnicodeDecodeError as error:
            if not beyond_ascii and block[: error.start].isascii():
                return "cp1252"
            # UTF-8 came first, so a code page would garble that part.
            line += block.count(b"\n", 0, error.start)
            raise InputError(
                f"{path}, line {line}: is not UTF-8, though earlier text is. Save it all as UTF-8."
            ) from None
        line += block.count(b"\n")
        beyond_ascii = beyond_ascii or not block.isascii()
    return "utf-8"
