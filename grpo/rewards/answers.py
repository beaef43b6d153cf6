"""Compares final answers with gold ones. Each reward gives 1 or 0, or None for a row with no gold answer."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from grpo.rewards.choices import as_option, picked
from grpo.rewards.equality import equal, is_words, members, size
from grpo.rewards.final import Completions, final_answers
from grpo.rewards.hedges import offered
from grpo.rewards.last_numbers import NUMBER, ending, is_hedged, last_numbers
from grpo.rewards.notation import plain_numbers
from grpo.rewards.stated import BOX, FORMULA, boxes_in, marked, unmarked
from grpo.types import Chat

T = TypeVar("T")

_SENTENCE_WITH_FORMULA = re.compile(r"[^$]*?\b[A-Za-z]{2,}:? \$[^$]+\$")


def exact_match(
    completions: Completions, answer: Sequence[Any], *, ignore_case: bool = False, **_: Any
) -> list[float | None]:
    """Gives 1 if the final answer equals the gold one, or one of a list of them, ignoring outer white space."""

    def normal(text: str) -> str:
        return text.strip().casefold() if ignore_case else text.strip()

    def read_gold(given: Any) -> set[str] | None:
        golds = given if isinstance(given, list) else [given]
        # pandas turns a column of whole numbers into floats when one is missing.
        golds = [*golds, *(int(gold) for gold in golds if isinstance(gold, float) and gold.is_integer())]
        return {normal(text) for gold in golds for text in final_answers(_as_text(gold))} - {""} or None

    def matches(completion: str | Chat, golds: set[str]) -> bool:
        texts = final_answers(completion)
        return bool(texts) and all(normal(text) in golds for text in texts)

    return _compare(completions, answer, read_gold, matches)


def last_number(completions: Completions, answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Gives 1 if the final answer's last number equals the gold one by value, so that "1,000.0" matches 1000."""

    def read_gold(given: Any) -> Decimal | None:
        if (text := _as_text(given)).isdecimal():
            return Decimal(text)
        word = next((word for word in reversed(plain_numbers(text).split()) if NUMBER.search(word)), "")
        return _last_value(word) if len(NUMBER.findall(word)) == 1 and not FORMULA.search(word) else None

    def matches(completion: str | Chat, gold: Decimal) -> bool:
        texts = final_answers(completion)
        return bool(texts) and all(_ends_with_only(text, gold) for text in texts)

    return _compare(completions, answer, read_gold, matches)


def math_answer(completions: Completions, answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Gives 1 if the final answer is mathematically equal to the gold one, or picks the gold option."""

    def read_gold(given: Any) -> list[str] | None:
        text = _as_text(given)
        if not (answers := marked(text)):
            is_sentence = "$" in text and _SENTENCE_WITH_FORMULA.match(text) and re.match("[A-Za-z]{2}", text)
            answers = unmarked(text, 1, wants_words=False) if is_sentence else [text]
        return answers if len(answers) == 1 and as_option(answers[0]) else members(answers) or None

    def matches(completion: str | Chat, gold: list[str]) -> bool:
        options = [option for member in gold if (option := as_option(member))]
        texts = final_answers(completion, parts := size(gold))
        if len(options) == len(gold):
            letters = [picked(answer) for text in texts for answer in marked(text, parts) or [text]]
            if any(letters):
                return set().union(*letters) == {letter for letter, _ in options}
            # With no letter, the option's own text counts. A bare gold letter may be a symbol too, such as e.
            gold = members([text or member for (_, text), member in zip(options, gold, strict=True)])
        return equal(gold, _stated_members(texts, gold))

    return _compare(completions, answer, read_gold, matches)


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


def _stated_members(texts: list[str], gold: list[str]) -> list[str]:
    parts, wants_words = size(gold), all(map(is_words, gold))
    if len(texts) > parts + 5:  # a hedge for certain, and too slow to read
        return []
    answers = [marked(text, parts) or unmarked(text, parts, wants_words) for text in texts]
    return members([answer for found in answers for answer in found]) if all(answers) else []


def _last_value(text: str) -> Decimal | None:
    numbers = last_numbers(text)
    return Decimal(numbers[-1].content) if numbers else None


def _ends_with_only(text: str, gold: Decimal) -> bool:
    """Returns whether the last number is the gold one, with no other on offer beside it."""
    numbers = last_numbers(end := plain_numbers(ending(text)))
    if not numbers or Decimal(numbers[-1].content) != gold or is_hedged(end, numbers):
        return False
    if len(BOX.findall(text)) < 2:  # matching their braces takes longer than all the rest
        return True
    boxes = [box.content for box in offered(text, boxes_in(text)) if NUMBER.fullmatch(box.content)]
    return len(boxes) < 2 or len(set(map(_last_value, boxes))) == 1
