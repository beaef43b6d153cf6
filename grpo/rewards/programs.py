"""Scores the model's Python by running the row's tests. limited.py limits its resources, but is no sandbox."""

import functools
import json
import re
import secrets
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from grpo.errors import InputError
from grpo.rewards.answers import Completions, text_of
from grpo.rewards.form import require_positive

_COMMAND = [sys.executable, "-I", "-B", str(Path(__file__).with_name("limited.py"))]
# Threads count as processes, so numpy must start none.
_VARIABLES = {"LC_ALL": "C.UTF-8", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_BLOCK = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)(?:^ *```|\Z)", re.DOTALL | re.MULTILINE)
# The limit is on CPU time, so that a busy machine fails no program. This wall-time factor ends programs that sleep.
_WALL_FACTOR = 4
# This stub exports every name, so tests that only import the solution pass with it and are caught as empty.
_NO_PROGRAM = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *_, **__: None
"""
_PROBE = """
import fractions, os, sys
assert all(os.listdir(folder) is not None for folder in sys.path if os.path.exists(folder))
try:
    child = os.fork()
except OSError:
    pass
else:
    os._exit(0)
"""


@dataclass(frozen=True)
class _Limits:
    seconds: float
    memory_mb: float


def python_tests(
    completions: Completions,
    *,
    run_untrusted_code: bool = False,
    column: str = "tests",
    seconds: float = 2,
    memory_mb: float = 1024,
    **columns: Any,
) -> list[float | None]:
    """Gives 1 if the completion's last block of Python passes all of the row's tests."""
    if run_untrusted_code is not True:
        raise InputError(
            "it runs what the model writes on this machine, where that can read files and reach the network "
            "(docs/rewards.md). To allow it, set `args: {run_untrusted_code: true}`."
        )
    require_positive(seconds=seconds, memory_mb=memory_mb)
    if column not in columns:
        raise InputError(f"the data has no column `{column}`. Name that of the tests with `args: {{column: NAME}}`.")
    _check_limits(limits := _Limits(seconds, memory_mb))
    passes = functools.cache(functools.partial(_passes, limits))
    scores: list[float | None] = []
    entry_points = columns.get("entry_point") or [None] * len(completions)
    for completion, given, entry_point in zip(completions, columns[column], entry_points, strict=True):
        if not (tests := _source(given, entry_point)):
            scores.append(None)
        elif passes(_NO_PROGRAM, tests):
            raise ValueError("the tests pass without any program, so they check nothing")
        else:
            scores.append(float(passes(_program(text_of(completion)), tests)))
    return scores


def _source(tests: Any, entry_point: str | None) -> str:
    source = "\n".join(tests) if isinstance(tests, list) else tests or ""
    compile(source, "the row's tests", "exec")  # broken tests are the data's fault, and no reason for a 0
    if entry_point and re.search(r"^def check\(", source, re.MULTILINE):  # HumanEval's layout
        return f"{source}\ncheck({entry_point})"
    return source.strip()


def _program(text: str) -> str:
    text = text.rpartition("</think>")[2]
    blocks = _BLOCK.findall(text)
    python = [code for language, code in blocks if language.lower() in ("python", "python3", "py")]
    return textwrap.dedent((python or [code for language, code in blocks if not language] or [text])[-1])


@functools.cache
def _check_limits(limits: _Limits) -> None:
    """Raises unless the limits work here. Otherwise every program would silently fail, or run without limits."""
    if not _passes(limits, "", _PROBE):
        raise InputError(
            "a trivial program fails under its limits, or they don't hold here. Raise `memory_mb` or `seconds`. "
            "Under root it runs as nobody, who must be able to read Python: run grpo as another user."
        )


def _passes(limits: _Limits, program: str, tests: str) -> bool:
    """Returns whether the program passes. It must print a random proof, since it could exit with 0 before any test."""
    proof = secrets.token_hex(16)
    request = json.dumps({"program": program, "tests": tests, "proof": proof, **asdict(limits)})
    with tempfile.TemporaryDirectory(prefix="grpo-tests-") as folder, tempfile.TemporaryFile() as verdict:
        try:
            subprocess.run(  # under the worker's keeper
                _COMMAND,
                input=request.encode(),
                stdout=verdict,
                cwd=folder,
                env=_VARIABLES | {"HOME": folder, "TMPDIR": folder},
                timeout=limits.seconds * _WALL_FACTOR + 1,
                start_new_session=True,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return False
        verdict.seek(0)
        return verdict.read(len(proof) + 1) == proof.encode()
