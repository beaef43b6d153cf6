"""Scores the model's Python by running it in the sandbox, against the row's tests."""

import functools
from dataclasses import replace
from typing import Any

from grpo.errors import InputError
from grpo.rewards import code_cases, code_tests
from grpo.rewards.assembly import assemble, assemble_script
from grpo.rewards.code_cases import Case
from grpo.rewards.code_tests import RowTests
from grpo.rewards.final import Completions, content_of, final_answers
from grpo.rewards.form import require_positive
from grpo.sandbox.client import run_to_its_end
from grpo.sandbox.python import grading
from grpo.sandbox.python.program import Program
from grpo.sandbox.wire import Limits
from grpo.types import Chat

# The limit is on CPU time, so that a busy machine fails no program. This wall-time factor ends programs that sleep.
_WALL_FACTOR = 4
_SECONDS_FOR_A_TRIAL = 60
_ABOUT_THE_TESTS = ("test_imports", "test_setup_code", "entry_point", "metadata")  # columns that are read with them
# This stub exports every name, so tests that only import the solution pass with it and are caught as empty.
_NO_PROGRAM = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *_, **__: None
"""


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
    require_positive(seconds=seconds, memory_mb=memory_mb)
    names = _columns_of_tests(column, columns)
    limits = Limits(seconds, seconds * _WALL_FACTOR + 1, memory_mb, insists=run_untrusted_code is True)
    _check_limits(limits)
    graders: dict[tuple[int, ...], _Grader] = {}
    scores: list[float | None] = []
    for index, completion in enumerate(completions):
        row = {name: values[index] for name, values in columns.items() if isinstance(values, list | tuple) and values}
        # The completions of a row share its very objects. Tests can be megabytes long, and have no hash.
        identity = tuple(id(row.get(name)) for name in (*names, *_ABOUT_THE_TESTS))
        if identity not in graders:
            graders[identity] = _Grader(limits, [row[name] for name in names], row)
        scores.append(graders[identity].score(completion, row.get("prompt") or row.get("prompts") or ""))
    return scores


def _columns_of_tests(column: str, columns: dict[str, Any]) -> list[str]:
    if column in columns:
        return [column]
    of_a_data_set = [name for name in code_cases.COLUMNS if name in columns]
    if column != "tests" or not of_a_data_set:
        raise InputError(f"the data has no column `{column}`. Name that of the tests with `args: {{column: NAME}}`.")
    return of_a_data_set


class _Grader:
    """Scores the completions of one row. It reads the tests once, and runs equal programs once."""

    def __init__(self, limits: Limits, given: list[Any], row: dict[str, Any]) -> None:
        self._limits = limits
        self._cases = code_cases.read(given, row)
        self._tests_for = functools.cache(functools.partial(code_tests.read, given[0], row))  # by the prompt
        self._passes_tests = functools.cache(functools.partial(_passes_tests, limits))
        self._verdicts_of_cases: dict[tuple[str, ...], bool] = {}

    def score(self, completion: str | Chat, prompt: str | Chat) -> float | None:
        if self._cases is None:
            return self._score_by_tests(completion, _prompt_text(prompt))
        return self._score_by_cases(completion, self._cases) if self._cases else None

    def _score_by_tests(self, completion: str | Chat, prompt: str) -> float | None:
        tests = self._tests_for(prompt)
        if not tests:
            return None
        _check_imports(self._limits, tests.all_imports)
        if _pass_without_a_program(self._limits, tests):
            raise ValueError("the tests pass without any program, so they check nothing")
        programs = {assemble(text, prompt, tests.source) for text in final_answers(completion)}
        if len(programs) != 1:  # two programs side by side are a hedge
            return 0.0
        return float(self._passes_tests(programs.pop(), tests))

    def _score_by_cases(self, completion: str | Chat, cases: list[Case]) -> float:
        if not any(case.expects_something for case in cases):
            raise ValueError("every expected output is empty, so the tests check nothing")
        function = cases[0].function
        answers = final_answers(completion)
        programs = {
            assemble(text, "", f"Solution, {function}") if function else assemble_script(text) for text in answers
        }
        if len(programs) != 1:
            return 0.0
        pieces = programs.pop()
        if pieces not in self._verdicts_of_cases:
            program = Program(pieces=pieces, has_a_judge=True)
            self._verdicts_of_cases[pieces] = all(_passes_case(self._limits, program, case) for case in cases)
        return float(self._verdicts_of_cases[pieces])


def _passes_tests(limits: Limits, pieces: tuple[str, ...], tests: RowTests) -> bool:
    program = Program(pieces=(*tests.lent_to_the_program(pieces), *pieces), has_a_judge=tests.has_a_judge)
    return grading.passes(program, tests.for_the_sandbox(), tests.use_a_framework, limits)


@functools.lru_cache(maxsize=1024)
def _pass_without_a_program(limits: Limits, tests: RowTests) -> bool:
    return _passes_tests(limits, (_NO_PROGRAM,), tests)


def _passes_case(limits: Limits, program: Program, case: Case) -> bool:
    """Runs the program afresh for one case. The expected output never enters the sandbox."""
    if case.function:
        ending, printed, _ = run_to_its_end("function", (program, case.function, case.given), b"", limits)
    else:
        ending, printed, _ = run_to_its_end("script", program, case.given.encode(errors="replace"), limits)
    return ending.code == 0 and case.is_met_by(printed)


def _prompt_text(prompt: str | Chat) -> str:
    """Returns the prompt's text from its last user's message on, which includes an assistant's to be continued."""
    if isinstance(prompt, str):
        return prompt
    start = max((index for index, message in enumerate(prompt) if message.get("role") == "user"), default=0)
    return "\n".join(map(content_of, prompt[start:]))


@functools.lru_cache(maxsize=1024)
def _check_imports(limits: Limits, imports: str) -> None:
    """Raises if the tests need a module that the sandbox does not have. Every program would silently fail."""
    if not imports:
        return
    program = Program(pieces=(imports,), has_a_judge=False)
    patient = replace(limits, cpu_seconds=_SECONDS_FOR_A_TRIAL, wall_seconds=_SECONDS_FOR_A_TRIAL)
    _, _, errors = run_to_its_end("script", program, b"", patient)
    cause = errors.strip().rpartition("\n")[2]
    if cause.startswith(("ModuleNotFoundError", "ImportError")):
        raise ValueError(
            f"the row's tests can't run: {cause}. They can import installed packages, and the program as `solution`."
        )


@functools.cache
def _check_limits(limits: Limits) -> None:
    """Raises unless a trivial program works here. Otherwise every program would silently fail."""
    program = Program(pieces=("import calendar",), has_a_judge=False)  # a module that the sandbox has yet to read
    ending, _, errors = run_to_its_end("script", program, b"", replace(limits, wall_seconds=_SECONDS_FOR_A_TRIAL))
    if ending.code:
        cause = f"It passes the limit on {ending.limit}" if ending.limit else errors.strip().rpartition("\n")[2]
        raise InputError(f"a trivial program fails in the sandbox. {cause}. Raise `memory_mb` or `seconds`.")
