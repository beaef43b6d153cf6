"""Finds the plain numbers that end a text, and whether the last one is hedged with another."""

import re
from collections import deque
from decimal import Decimal

from grpo.rewards.hedges import Mark, doubts

# A sign counts only where it can't be a subtraction or a range, as in "7-3".
NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})++(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")

_DIGIT = re.compile(r"\d")
_LEAD = 80
_UNIT = re.compile(r"[ $*}]{0,3}(\\?%|(?!(?:or|but|maybe|perhaps|possibly|and|if)\b)[a-z]+|)")
_IN_FORMULA = re.compile(r"[/^:]\{?$|\}\{$|sqrt\{$|[-+*=\N{MULTIPLICATION SIGN}] ?$")
_ONLY_WORDS = re.compile(r"[^=+/<>\\]{1,50}|[\W]*or\W*[a-z] ?= ?")


def last_numbers(text: str, count: int = 2) -> list[Mark]:
    """Returns up to `count` plain numbers from a text's end, without their commas and dollar signs."""
    last = deque(NUMBER.finditer(text), maxlen=count)
    return [Mark(found[0].replace(",", "").replace("$", ""), *found.span()) for found in last]


def ending(text: str) -> str:
    """Returns enough of a text's end to hold its last number and what leads to it, as reading all of it is slow."""
    digit = _DIGIT.search(text[::-1])
    lead = len(text) - digit.start() - _LEAD if digit else len(text)
    return text[text.rfind(" ", 0, max(0, lead)) + 1 :]


def is_hedged(text: str, numbers: list[Mark]) -> bool:
    """Returns whether the last number is one of two on offer, as in "3 or 4" but not in "90 minutes or 1.5 hours"."""
    if len(numbers) < 2:
        return False
    earlier, last = numbers[-2:]
    gap = re.sub(r"\\(?:boxed|text|[()$])", "", text[earlier.end : last.start])
    if Decimal(earlier.content) == Decimal(last.content) or not (_ONLY_WORDS.fullmatch(gap) and doubts(gap)):
        return False
    before = text[max(0, earlier.start - 6) : earlier.start]
    if (_IN_FORMULA.search(before) and "=" not in before) or text.startswith("/", last.end):  # as in "1/2 or 0.5"
        return False
    first_unit, last_unit = (_unit_after(text, number) for number in (earlier, last))
    if "%" in first_unit + last_unit and first_unit != last_unit:
        values = sorted(abs(Decimal(number.content)) for number in (earlier, last))
        return values[0] * 100 != values[1]
    if before.endswith("$") and last_unit == "cent":
        return False
    return first_unit == last_unit or not first_unit or (not last_unit and not gap.endswith("$"))


def _unit_after(text: str, number: Mark) -> str:
    found = _UNIT.match(text, number.end)
    return found[1].removesuffix("s") if found else ""
