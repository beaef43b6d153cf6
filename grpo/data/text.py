"""Opens a text file, which may be gzipped and in any common encoding."""

import contextlib
import gzip
import io
import json
import logging
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from grpo.data.record import MAX_SIZE, TOO_LARGE
from grpo.errors import InputError

log = logging.getLogger(__name__)

_SAMPLE_BYTES = 1 << 16
_CODE_PAGES = [*(f"cp125{n}" for n in range(8)), "cp874", "cp932", "gb18030", "cp949", "cp950"]


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Opens the file as text. An invalid byte becomes a lone surrogate, so that a later error can name its row."""
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            encoding = _detect_encoding(file, path)
            file.seek(0)
            with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
                yield text
    except UnicodeError as error:
        raise InputError(f"{path}: is not text ({error}). Save it as UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: is cut short or damaged ({error}). Compress or download it again.") from None
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror or error}.") from None


def read_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_SIZE + 1), ""), start=1):
        if len(line) > MAX_SIZE:
            raise InputError(f"{path}, line {number}: {TOO_LARGE}. Put one row on a line, or shorten it.")
        yield line


def _detect_encoding(file: IO[bytes], path: Path) -> str:
    """Returns the file's encoding, which is UTF-8 if its first line with a non-ASCII byte is valid UTF-8."""
    sample = file.read(_SAMPLE_BYTES)
    if (encoding := json.detect_encoding(sample)) != "utf-8":  # a byte-order mark, or the zero bytes of UTF-16 or -32
        return encoding
    while sample.isascii():
        if not (sample := file.read(_SAMPLE_BYTES)):
            return "utf-8"
    non_ascii = [line for line in (sample + file.readline(MAX_SIZE * 4)).splitlines() if not line.isascii()]
    try:
        non_ascii[0].decode()
    except UnicodeDecodeError:
        return _guess_code_page(b"\n".join(non_ascii), path)
    return "utf-8"


def _guess_code_page(sample: bytes, path: Path) -> str:
    import charset_normalizer

    # Text with many symbols looks garbled in any code page, so the threshold rules none out.
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_CODE_PAGES, threshold=100, preemptive_behaviour=False)
    # A few accents fit several code pages equally well. Then the most common one is the best guess.
    best = min(matches, key=lambda match: (match.chaos, "cp1252" not in match.could_be_from_charset), default=None)
    if best is None:
        raise InputError(f"{path}: is not text in any known encoding. Save it as UTF-8.")
    encoding = "cp1252" if "cp1252" in best.could_be_from_charset else best.encoding
    log.warning("%s: is not UTF-8, and is read as %s. If that is wrong, save it as UTF-8.", path, encoding)
    return encoding
