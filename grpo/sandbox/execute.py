"""Writes a command's files and becomes that command. This runs in the sandbox."""

import os
import signal
from pathlib import Path

_NOT_FOUND = 127  # as a shell exits


def main(payload: tuple[list[str], dict[str, bytes]]) -> int:
    words, files = payload
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
        Path(name).chmod(0o700)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    if any("\0" in word for word in words):
        os.write(2, b"Can't run a command that has a null character.\n")
        return _NOT_FOUND
    try:
        os.execvp(words[0], words)
    except OSError as error:
        os.write(2, os.fsencode(f"Can't run {words[0]}: {error.strerror}\n"))
        return _NOT_FOUND
