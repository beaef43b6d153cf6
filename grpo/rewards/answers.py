"""Compares completions with gold answers. Each reward gives 1 or 0, or None for a row with no gold answer."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeVar

from grpo.types import Chat

T = TypeVar("T")
Completions = Sequence[str | Chat]

# A sign counts only where it can't be a subtraction or a range, as in "7-3".
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_PLAIN_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?")
_FORMULA = re.compile(r"\\(?:sqrt|pi|[dt]?frac|cdot|times)|[\^√π]")
_HASHED = re.compile(r"(?<!#)####[ \t]*\$?(-?\$?\d[\d,]*(?:[./]\d+)?)(.{0,200})")


def text_of(completion: str | Chat) -> str:
    return completion if isinstance(completion, str) else str(completion[-1]["content"])  # the last turn


def exact_match(
    completions: Completions, answer: Sequence[Any], *, ignore_case: bool = False, **_: Any
) -> list[float | None]:
    """Gives 1 if the whole completion equals the answer, or one of a list of answers, ignoring outer white space."""

    def normal(text: str) -> str:
        return text.strip().casefold() if ignore_case else text.strip()

    def read_gold(given: Any) -> set[str] | None:
        golds = given if isinstance(given, list) else [given]
        # pandas turns a column of whole numbers into floats when one is missing.
        golds = [*golds, *(int(gold) for gold in golds if isinstance(gold, float) and gold.is_integer())]
        return {normal(_as_text(gold)) for gold in golds} - {""} or None

    return _compare(completions, answer, read_gold, lambda text, golds: normal(text) in golds)


def last_number(completions: Completions, answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Gives 1 if the completion's last number equals the answer's by value, so that "1,000.0" matches 1000."""

    def read_gold(given: Any) -> Decimal | None:
        word = next((word for word in reversed(_as_text(given).split()) if _NUMBER.search(word)), "")
        return _last_number(word) if len(_NUMBER.findall(word)) == 1 and not _FORMULA.search(word) else None

    return _compare(completions, answer, read_gold, lambda text, gold: _last_number(text) == gold)


def math_answer(completions: Completions, answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Gives 1 if math-verify finds the completion's final answer mathematically equal to the gold one."""
    from math_verify import parse, verify  # sympy takes a second to import, and other rewards don't need it

    def read_gold(given: Any) -> list[Any] | None:
        text = _as_text(given)
        return (_parse_answer(_marked_answer(text) or text) or None) if text.strip() else None

    def matches(text: str, gold: list[Any]) -> bool:
        marked = _marked_answer(text := text.rpartition("</think>")[2])
        return bool(verify(gold, _parse_answer(marked) if marked else parse(text)))

    return _compare(completions, answer, read_gold, matches)


def _compare(
    completions: Completions,
    answers: Sequence[Any],
    read_gold: Callable[[Any], T | None],
    matches: Callable[[str, T], bool],
) -> list[float | None]:
    scores: list[float | None] = []
    for completion, answer in zip(completions, answers, strict=True):
        gold = read_gold(answer)
        scores.append(None if gold is None else float(matches(text_of(completion), gold)))
    return scores


def _as_text(answer: Any) -> str:
    if answer is None:
        return ""
    return format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer)


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(numbers[-1].replace(",", "").replace("$", "")) if numbers else None


def _marked_answer(text: str) -> str | None:
    """Returns the content of the last `\\boxed{}`, or else the number or formula that starts the last `####` line."""
    if (start := text.rfind("\\boxed{")) >= 0:
        depth = 0
        for brace in re.finditer(r"(?<!\\)[{}]", text[start:]):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return text[start + len("\\boxed{") : start + brace.start()]
    for line in reversed(list(_HASHED.finditer(text))):
        number, rest = line[1].replace("$", "").rstrip(","), line[2]
        if _FORMULA.match(rest.lstrip()):
            return number + re.split(r"[$<]|\*\*|[.,]? [^\W\d]{2}", rest)[0].rstrip(". ")
        # Markdown's headings start with #### too, as in "1. Add" and "1.1 Setup".
        is_section = "." in number and re.match(" [A-Z]", rest) and text[line.end() :].strip()
        if "/" in number or not (is_section or re.match(r"[.)] \S|\.\d", rest)):
            return number
    return None


@lru_cache(maxsize=1024)
def _parse_answer(answer: str) -> list[Any]:
    from math_verify import parse

    answer = answer.strip()
    if _PLAIN_NUMBER.fullmatch(answer):
        answer = answer.replace(",", "")  # in LaTeX, 1,000 could be a pair
    return list(parse(f"\\boxed{{{answer}}}") if "$" not in answer.replace("\\$", "") else parse(answer))
