"""Runs a command in the sandbox, for users' own rewards and tools."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from grpo.errors import InputError
from grpo.sandbox.client import run_to_its_end
from grpo.sandbox.wire import SIGNALS_OF_A_JOB, Limit, Limits


@dataclass(frozen=True)
class Finished:
    """Holds what a command printed, and how it ended."""

    returncode: int
    """As in `subprocess`: 0 for success, and negative for a signal. It is never 0 after a limit was passed."""
    stdout: str
    stderr: str
    limit: Limit | None
    """The limit that it passed, if any: "time", "memory", "processes", "output" or "disk"."""


def run(
    command: str | Sequence[str | os.PathLike[str]],
    *,
    stdin: str | bytes = "",
    files: Mapping[str, str | bytes] | None = None,
    seconds: float = 10,
    memory_mb: float = 1024,
    run_untrusted_code: bool = False,
) -> Finished:
    """Runs a command in a new folder that holds `files`, with no network, secrets or other files of yours.

    The command is a list of words, or a line for `sh`. `python` is the one that runs grpo.
    Where the kernel can't confine it, this raises InputError, unless `run_untrusted_code` insists.
    """
    words = ["sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]
    if not words:
        raise InputError('grpo.sandbox.run got no command. Give one, such as ["python", "main.py"].')
    for name, value in {"seconds": seconds, "memory_mb": memory_mb}.items():
        if not 0 < value < math.inf:
            raise InputError(f"grpo.sandbox.run got {name}={value}. Give a finite number above 0.")
    contents = {_inside_the_folder(name): _as_bytes(content) for name, content in (files or {}).items()}
    limits = Limits(seconds, seconds, memory_mb, may_start_processes=True, insists=run_untrusted_code)
    attempt = functools.partial(run_to_its_end, "command", (words, contents), _as_bytes(stdin), limits)
    ending, output, errors = attempt()
    if -ending.code in SIGNALS_OF_A_JOB:  # it was probably meant for the run, and the command has left no trace
        ending, output, errors = attempt()
    return Finished(ending.code, output, errors, ending.limit)


def _inside_the_folder(name: str) -> str:
    path = PurePath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise InputError(f"grpo.sandbox.run can't make the file {name!r}. Give a name inside the command's folder.")
    return str(path)


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content
