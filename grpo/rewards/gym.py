"""Scores the problems of reasoning-gym, by each data set's own scorer but without its partial credit."""

import ast
import functools
import importlib.util
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from grpo.errors import InputError
from grpo.rewards.final import Completions, final_answers
from grpo.rewards.final_number import gives_number
from grpo.rewards.gym_checks import Problem, is_right
from grpo.rewards.stated import marked, unmarked
from grpo.types import Chat

_DECIMAL = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?")


def reasoning_gym(completions: Completions, reasoning_gym: Sequence[str | None], **_: Any) -> list[float | None]:
    """Gives 1 if the final answer solves the row's problem from reasoning-gym, and 0 for anything less."""
    if not importlib.util.find_spec("reasoning_gym"):
        raise InputError("it needs a library. Install it: pip install 'reasoning-gym>=0.1.25'")
    importlib.import_module("reasoning_gym")  # as the reward is loaded, since it takes seconds
    return [
        None if problem is None else float(_solves(completion, _read(problem)))
        for completion, problem in zip(completions, reasoning_gym, strict=True)
    ]


@functools.lru_cache(maxsize=1)  # a group's completions have one problem
def _read(column: str) -> Problem:
    return Problem(**ast.literal_eval(column))


def _solves(completion: str | Chat, problem: Problem) -> bool:
    texts = final_answers(completion)
    return bool(texts) and all(_gives_a_solution(text.strip(), problem) for text in texts)


def _gives_a_solution(text: str, problem: Problem) -> bool:
    """Tries the whole text, and then the answers that it states. If it offers several, all must be right."""
    if _is_right_but_for_its_end(text, problem):
        return True
    is_a_number = _DECIMAL.fullmatch(str(problem.answer))
    if is_a_number and gives_number(text, Decimal(str(problem.answer))):
        return True
    stated = marked(text) if is_a_number else marked(text) or unmarked(text, 1, wants_words=True)
    return bool(stated) and all(_is_right_but_for_its_end(answer.strip(), problem) for answer in stated)


def _is_right_but_for_its_end(answer: str, problem: Problem) -> bool:
    return is_right(answer, problem) or (answer.endswith(".") and is_right(answer[:-1], problem))
