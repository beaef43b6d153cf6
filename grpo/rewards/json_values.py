"""Compares the JSON in a reply with a gold object: as a whole, or field by field for partial credit."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from grpo.rewards.final import Completions, final_answers
from grpo.types import Chat

_MAX_ATTEMPTS = 100  # at reading JSON from a bracket in one reply
_OPENING_BRACKET = re.compile(r"[{\[]")
_DECODER = json.JSONDecoder()

Field = tuple[tuple[str | int, ...], str, Any]  # a value's path, its kind, and the value


def json_match(completions: Completions, answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Gives 1 if the final answer is only JSON, and equals the gold one. Order of keys and null fields don't count."""
    scores: list[float | None] = []
    for completion, given in zip(completions, answer, strict=True):
        texts = final_answers(completion)
        gold = as_json(given)
        if gold is None:
            scores.append(None)
        else:
            value = as_json(texts[0]) if len(texts) == 1 else None
            scores.append(float(value is not None and _overlap(value, gold) == 1))
    return scores


def json_fields(completions: Completions, answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Gives the F1 score of the fields of the final answer's JSON, which may stand in prose or in a code block."""
    return [field_score(completion, gold) for completion, gold in zip(completions, answer, strict=True)]


def field_score(completion: str | Chat, answer: Any) -> float | None:
    """Scores one completion as `json_fields` does. Two different objects in it are a hedge, and get 0."""
    gold = as_json(answer)
    if gold is None:
        return None
    values = [value for text in final_answers(completion) for value in json_in(text) if type(value) is type(gold)]
    if not values or any(_overlap(value, values[0]) < 1 for value in values):
        return 0.0
    return _overlap(values[0], gold)


def as_json(value: Any) -> dict[str, Any] | list[Any] | None:
    """Returns an object or a list, parsed if it is text, or None if the value is neither."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, dict | list) else None


def json_in(text: str) -> Iterator[Any]:
    """Yields the outermost objects and lists in a text."""
    position = 0
    for _ in range(_MAX_ATTEMPTS):
        bracket = _OPENING_BRACKET.search(text, position)
        if not bracket:
            return
        try:
            value, position = _DECODER.raw_decode(text, bracket.start())
        except json.JSONDecodeError as error:
            position = max(error.pos, bracket.start() + 1)
        except (ValueError, RecursionError):  # a number or a nesting beyond Python's limits
            return
        else:
            yield value


def _overlap(value: Any, gold: Any) -> float:
    """Returns the F1 score of the value's fields against the gold ones."""
    ours = Counter(_fields(value))
    theirs = Counter(_fields(gold))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _fields(whole: Any) -> Iterator[Field]:
    """Yields each plain value with its path. It does not recurse, as a model may nest lists very deeply."""
    left: list[tuple[tuple[str | int, ...], Any]] = [((), whole)]
    while left:
        path, value = left.pop()
        if isinstance(value, dict):
            members = [((*path, key), item) for key, item in value.items() if item is not None]
        elif isinstance(value, list):
            members = [((*path, index), item) for index, item in enumerate(value)]
        else:
            kind = "truth" if isinstance(value, bool) else "value"  # in Python, True equals 1
            yield path, kind, value
            continue
        left += members
        if not members:
            yield path, "empty", type(value)
