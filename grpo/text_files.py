"""Opens a user's text file, be it data or a config. It is UTF-8, UTF-16 or UTF-32, and may be gzipped.

Any other encoding is refused. Nothing in a file says which Windows code page it is in, and a guess from a few accents
is often wrong, so that a model would train on garbled text.
"""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from grpo.errors import InputError

_GZIP_START = b"\x1f\x8b"
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte that is not UTF-8


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Streams the file as text. Whatever goes wrong while it is read becomes an InputError."""
    try:
        try:
            with _opened(path, errors="strict") as text:
                yield text
        except UnicodeDecodeError as error:
            if error.encoding == "utf-8":
                raise _not_utf8(path, error.object[error.start]) from None
            raise
    except UnicodeError as error:
        raise InputError(f"{path}: is not text ({error}). Save it as UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: is cut short or damaged ({error}). Compress or download it again.") from None
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror or error}.") from None


@contextlib.contextmanager
def _opened(path: Path, errors: str) -> Iterator[IO[str]]:
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_START) else raw
        with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors) as text:
            yield text


def _not_utf8(path: Path, byte: int) -> InputError:
    return InputError(
        f"{path}, line {_line_of_first_bad_byte(path)}: is not UTF-8. What its byte 0x{byte:02X} means depends on the "
        'code page, which the file does not name. Save it as UTF-8 ("CSV UTF-8" in Excel), or convert it with '
        "`iconv -f CODE_PAGE -t utf-8`; the code page of Windows in Western Europe and the Americas is cp1252."
    )


def _line_of_first_bad_byte(path: Path) -> int:
    """Reads the file again, since a decoder's error gives only a place in the decoder's own buffer."""
    number = 1
    with _opened(path, errors="surrogateescape") as text:
        while chunk := text.read(1 << 16):
            if bad := _ESCAPED_BYTE.search(chunk):
                return number + chunk.count("\n", 0, bad.start())
            number += chunk.count("\n")
    return number
