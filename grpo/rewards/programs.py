"""Scores the model's Python by running the row's tests. limited.py limits its resources, but is no sandbox."""

import ast
import contextlib
import functools
import json
import re
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from grpo.errors import InputError
from grpo.rewards.assembly import assemble
from grpo.rewards.final import Completions, content_of, final_answers
from grpo.rewards.form import require_positive
from grpo.supervisor import clock
from grpo.types import Chat

_COMMAND = [sys.executable, "-I", "-B", str(Path(__file__).with_name("limited.py"))]
# Threads count as processes, so numpy must start none.
_VARIABLES = {"LC_ALL": "C.UTF-8", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_LIST_AS_TEXT = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)
_HUMANEVAL_CHECK = re.compile(r"^def check\(", re.MULTILINE)
_OPTIONAL_COLUMNS = ("entry_point", "test_imports", "test_setup_code", "prompt", "prompts")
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
    """Gives 1 if the program in the final answer passes all of the row's tests."""
    if run_untrusted_code is not True:
        raise InputError(
            "it runs what the model writes on this machine, where that can read files and reach the network "
            "(docs/reference/rewards.md). To allow it, set `args: {run_untrusted_code: true}`."
        )
    require_positive(seconds=seconds, memory_mb=memory_mb)
    if column not in columns:
        raise InputError(f"the data has no column `{column}`. Name that of the tests with `args: {{column: NAME}}`.")
    limits = _Limits(seconds, memory_mb)
    _check_limits(limits)
    passes = functools.cache(functools.partial(_passes, limits))
    scores: list[float | None] = []
    for index, (completion, given) in enumerate(zip(completions, columns[column], strict=True)):
        row = {name: columns[name][index] for name in _OPTIONAL_COLUMNS if columns.get(name)}
        scores.append(_score(completion, given, row, passes))
    return scores


def _score(
    completion: str | Chat,
    given_tests: str | list[str] | None,
    row: dict[str, Any],
    passes: Callable[[tuple[str, ...], str], bool],
) -> float | None:
    imports = _source(row.get("test_imports"), "test_imports")
    set_up = _source(row.get("test_setup_code"), "test_setup_code")
    tests = _tests(given_tests, row.get("entry_point"))
    if not tests:
        return None
    if passes((imports, _NO_PROGRAM, set_up), tests):
        raise ValueError("the tests pass without any program, so they check nothing")
    prompt = _prompt_text(row.get("prompt") or row.get("prompts") or "")
    programs = {assemble(text, prompt, f"{set_up}\n{tests}") for text in final_answers(completion)}
    if len(programs) != 1:  # two programs side by side are a hedge
        return 0.0
    [program] = programs
    # The set-up comes last, as MBPP's uses the program's classes.
    return float(passes((imports, *program, set_up), tests))


def _source(code: str | list[str] | None, name: str) -> str:
    if isinstance(code, str) and _LIST_AS_TEXT.fullmatch(code):  # as a CSV file holds a list
        code = ast.literal_eval(code)
    source = "\n".join(code) if isinstance(code, list) else code or ""
    compile(source, f"the row's {name}", "exec")  # broken code here is the data's fault, and no reason for a 0
    return source.strip()


def _tests(code: str | list[str] | None, entry_point: str | None) -> str:
    source = _source(code, "tests")
    if entry_point and _HUMANEVAL_CHECK.search(source):
        return f"{source}\ncheck({entry_point})"
    return source


def _prompt_text(prompt: str | Chat) -> str:
    """Returns the prompt's text from its last user's message on, which includes an assistant's to be continued."""
    if isinstance(prompt, str):
        return prompt
    start = max((index for index, message in enumerate(prompt) if message.get("role") == "user"), default=0)
    return "\n".join(map(content_of, prompt[start:]))


@functools.cache
def _check_limits(limits: _Limits) -> None:
    """Raises unless the limits work here. Otherwise every program would silently fail, or run without limits."""
    if not _passes(limits, (), _PROBE):
        raise InputError(
            "a trivial program fails under its limits, or they don't hold here. Raise `memory_mb` or `seconds`. "
            "Under root it runs as nobody, who must be able to read Python: run grpo as another user."
        )


def _passes(limits: _Limits, program: tuple[str, ...], tests: str) -> bool:
    """Returns whether the program passes. It must print a random proof, since it could exit with 0 before any test."""
    proof = secrets.token_hex(16)
    request = json.dumps({"program": program, "tests": tests, "proof": proof, **asdict(limits)})
    with tempfile.TemporaryDirectory(prefix="grpo-tests-") as folder, tempfile.TemporaryFile() as verdict:
        with subprocess.Popen(  # noqa: TID251 (it is under the worker's keeper)
            _COMMAND,
            stdin=subprocess.PIPE,
            stdout=verdict,
            cwd=folder,
            env=_VARIABLES | {"HOME": folder, "TMPDIR": folder},
            start_new_session=True,
        ) as child:
            with contextlib.suppress(BrokenPipeError):  # it has ended already, and so gives no proof
                assert child.stdin
                with child.stdin:
                    child.stdin.write(request.encode())
            stopwatch = clock.Stopwatch()
            while child.returncode is None and stopwatch.read() < limits.seconds * _WALL_FACTOR + 1:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(clock.POLL_SECONDS)
            if child.returncode is None:
                child.kill()
                return False
        verdict.seek(0)
        return verdict.read(len(proof) + 1) == proof.encode()
