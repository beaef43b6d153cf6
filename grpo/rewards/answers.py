"""Compares final answers with gold ones. Each reward gives 1 or 0, or None for a row with no gold answer."""

import re
import string
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from grpo.rewards.choices import as_option, ends_with_either, picked, picks_either, spread
from grpo.rewards.equality import equal, is_words, members, size
from grpo.rewards.final import Completions, final_answers, text_of
from grpo.rewards.final_number import gives_number
from grpo.rewards.last_numbers import NUMBER, last_numbers
from grpo.rewards.notation import FORMULA, plain_numbers, without_text
from grpo.rewards.number_words import as_number, with_scales
from grpo.rewards.stated import marked, unmarked
from grpo.types import Chat

T = TypeVar("T")

# It starts with a word, and a word stands right before the first formula, as in "Hence we get $5$".
_SENTENCE_WITH_FORMULA = re.compile(r"(?=[A-Za-z]{2})[^$]*?\b[A-Za-z]{2,}:? \$[^$]+\$")
_LETTERS = re.compile(r"[A-J](?: ?[A-J]){1,9}")  # several options, or a name such as that of a triangle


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
    """Gives 1 if the number that is stated as the answer, or else the last one, has the gold value."""
    return _compare(completions, answer, _gold_number, _ends_with_number)


def math_answer(completions: Completions, answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Gives 1 if the final answer is worked out and equals the gold one, or picks the gold options."""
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
    for word in reversed(with_scales(plain_numbers(as_number(text) or text)).split()):
        if numbers := NUMBER.findall(word):
            is_plain = len(numbers) == 1 and not FORMULA.search(word)
            return _last_value(word) if is_plain else None
    return None


def _last_value(text: str) -> Decimal | None:
    numbers = last_numbers(text)
    return Decimal(numbers[-1].content) if numbers else None


def _ends_with_number(completion: str | Chat, gold: Decimal) -> bool:
    texts = final_answers(completion)
    return bool(texts) and all(gives_number(text, gold) for text in texts)


def _gold_members(answer: Any) -> list[str] | None:
    """Returns the members of a gold value, which may be a bare answer, a sentence or a worked solution."""
    is_list_of_options = isinstance(answer, list) and all(isinstance(one, str) and as_option(one) for one in answer)
    text = ", ".join(answer) if is_list_of_options else _as_text(answer)
    answers = marked(text)
    if not answers:
        is_sentence = "$" in text and _SENTENCE_WITH_FORMULA.match(text)
        answers = unmarked(text, 1, wants_words=False) if is_sentence else [text]
    if len(answers) == 1 and as_option(answers[0]):
        return answers
    return members(answers) or None


def _gives_members(completion: str | Chat, gold: list[str]) -> bool:
    parts = size(gold)
    options = list(filter(None, map(as_option, gold)))
    if len(options) == len(gold):
        if letters := _picked_letters(completion, parts):
            return letters == {letter for letter, _ in options} and not _picks_either(completion, letters)
        # With no letter, the option's own text counts. A bare gold letter may be a symbol too, such as e.
        gold = members([text or member for (_, text), member in zip(options, gold, strict=True)])
    if equal(gold, _stated_members(final_answers(completion, parts), gold)):
        return True
    run = _LETTERS.fullmatch(without_text(gold[0])) if len(gold) == 1 and not gold[0].isdecimal() else None
    return run is not None and _gives_run(completion, run[0].replace(" ", ""))


def _gives_run(completion: str | Chat, run: str) -> bool:
    """Returns whether a completion lists the letters of a gold value such as "AC"."""
    letters = _picked_letters(completion, len(run))
    if sorted(letters) != sorted(run) or _picks_either(completion, letters):
        return False
    # Options are given in alphabetical order. "BCA" is an ordering, and "ABC" may be one.
    may_be_an_ordering = list(run) != sorted(run) or (len(run) > 2 and string.ascii_uppercase.startswith(run))
    if not may_be_an_ordering:
        return True
    mentions = re.findall(rf"\b[{run}]\b", " ".join(_answers_with_letters(completion, len(run))))
    return "".join(mentions).endswith(run)


def _answers_with_letters(completion: str | Chat, parts: int) -> list[str]:
    answers = [answer for text in final_answers(completion, parts) for answer in marked(text, parts) or [text]]
    return list(map(spread, answers)) if parts > 1 else answers


def _picked_letters(completion: str | Chat, parts: int) -> set[str]:
    return {letter for answer in _answers_with_letters(completion, parts) for letter in picked(answer)}


def _picks_either(completion: str | Chat, letters: set[str]) -> bool:
    if len(letters) == 1:
        return False
    answers = _answers_with_letters(completion, len(letters))
    return picks_either(answers[0]) if len(answers) == 1 else ends_with_either(text_of(completion), letters)


def _stated_members(texts: list[str], gold: list[str]) -> list[str]:
    parts = size(gold)
    if len(texts) > parts + 5:  # a hedge for certain, and too slow to read
        return []
    wants_words = all(map(is_words, gold))
    answers = [marked(text, parts) or unmarked(text, parts, wants_words) for text in texts]
    if not all(answers):
        return []
    return members([answer for found in answers for answer in found])
