"""Compares final answers with gold ones. Each reward gives 1 or 0, or None for a row with no gold answer."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from grpo.boxes import BOX_OPENING
from grpo.rewards.choices import as_option, picked
from grpo.rewards.equality import equal, is_words, members, size
from grpo.rewards.final import Completions, final_answers
from grpo.rewards.last_numbers import NUMBER, ending, is_hedged, last_numbers
from grpo.rewards.notation import FORMULA, plain_numbers
from grpo.rewards.stated import marked, offered_boxes, unmarked
from grpo.types import Chat

T = TypeVar("T")

# It starts with a word, and a word stands right before the first formula, as in "Hence we get $5$".
_SENTENCE_WITH_FORMULA = re.compile(r"(?=[A-Za-z]{2})[^$]*?\b[A-Za-z]{2,}:? \$[^$]+\$")


def exact_match(
    completions: Completions, answer: Sequence[Any], *, ignore_case: bool = False, **_: Any
) -> list[float | None]:
    """Gives 1 if the final answer equals the gold one, or one of a list of them, ignoring outer white space."""

    def normal(text: str) -> str:
        return text.strip().casefold() if ignore_case else text.strip()

    def read_gold(given: Any) -> set[str] | None:
        golds = given if isinstance(given, list) else [given]
        # pandas turns a column of whole numbers into floats when one is missing.
        whole_numbers = [int(gold) for gold in golds if isinstance(gold, float) and gold.is_integer()]
        texts = {normal(text) for gold in [*golds, *whole_numbers] for text in final_answers(_as_text(gold))}
        texts.discard("")
        return texts or None

    def matches(completion: str | Chat, golds: set[str]) -> bool:
        texts = final_answers(completion)
        return bool(texts) and all(normal(text) in golds for text in texts)

    return _compare(completions, answer, read_gold, matches)


def last_number(completions: Completions, answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Gives 1 if the final answer's last number equals the gold one by value, so that "1,000.0" matches 1000."""
    return _compare(completions, answer, _gold_number, _ends_with_number)


def math_answer(completions: Completions, answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Gives 1 if the final answer is mathematically equal to the gold one, or picks the gold option."""
    return _compare(completions, answer, _gold_members, _gives_members)


def _compare(
    completions: Completions,
    answers: Sequence[Any],
    read_gold: Callable[[Any], T | None],
    matches: Callable[[str | Chat, T], bool],
) -> list[float | None]:
    scores: list[float | None] = []
    for completion, answer in zip(completions, answers, strict=True):
        gold = read_gold(answer)
        scores.append(None if gold is None else float(matches(completion, gold)))
    return scores


def _as_text(answer: Any) -> str:
    if answer is None:
        return ""
    return format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer)


def _gold_number(answer: Any) -> Decimal | None:
    """Returns the last number of a gold value, or None if that number is only a part of a fraction or a formula."""
    text = _as_text(answer)
    if text.isdecimal():
        return Decimal(text)
    for word in reversed(plain_numbers(text).split()):
        if numbers := NUMBER.findall(word):
            is_plain = len(numbers) == 1 and not FORMULA.search(word)
            return _last_value(word) if is_plain else None
    return None


def _last_value(text: str) -> Decimal | None:
    numbers = last_numbers(text)
    return Decimal(numbers[-1].content) if numbers else None


def _ends_with_number(completion: str | Chat, gold: Decimal) -> bool:
    texts = final_answers(completion)
    return bool(texts) and all(_ends_with_only(text, gold) for text in texts)


def _ends_with_only(text: str, gold: Decimal) -> bool:
    """Returns whether the last number is the gold one, with no other on offer beside it."""
    end = plain_numbers(ending(text))
    numbers = last_numbers(end)
    if not numbers or Decimal(numbers[-1].content) != gold or is_hedged(end, numbers):
        return False
    if len(BOX_OPENING.findall(text)) < 2:  # matching their braces takes longer than all the rest
        return True
    boxed_values = {_last_value(box.content) for box in offered_boxes(text) if NUMBER.fullmatch(box.content)}
    return len(boxed_values) < 2


def _gold_members(answer: Any) -> list[str] | None:
    """Returns the members of a gold value, which may be a bare answer, a sentence or a worked solution."""
    text = _as_text(answer)
    answers = marked(text)
    if not answers:
        is_sentence = "$" in text and _SENTENCE_WITH_FORMULA.match(text)
        answers = unmarked(text, 1, wants_words=False) if is_sentence else [text]
    if len(answers) == 1 and as_option(answers[0]):
        return answers
    return members(answers) or None


def _gives_members(completion: str | Chat, gold: list[str]) -> bool:
    parts = size(gold)
    texts = final_answers(completion, parts)
    options = list(filter(None, map(as_option, gold)))
    if len(options) == len(gold):
        if letters := _picked_letters(texts, parts):
            return letters == {letter for letter, _ in options}
        # With no letter, the option's own text counts. A bare gold letter may be a symbol too, such as e.
        gold = members([text or member for (_, text), member in zip(options, gold, strict=True)])
    return equal(gold, _stated_members(texts, gold))


def _picked_letters(texts: list[str], parts: int) -> set[str]:
    letters: set[str] = set()
    for text in texts:
        for answer in marked(text, parts) or [text]:
            letters |= picked(answer)
    return letters


def _stated_members(texts: list[str], gold: list[str]) -> list[str]:
    parts = size(gold)
    if len(texts) > parts + 5:  # a hedge for certain, and too slow to read
        return []
    wants_words = all(map(is_words, gold))
    answers = [marked(text, parts) or unmarked(text, parts, wants_words) for text in texts]
    if not all(answers):
        return []
    return members([answer for found in answers for answer in found])
