"""Finds the plain numbers that end a text, and whether the last one is hedged with another."""

import re
from collections import deque
from decimal import Decimal

from grpo.rewards.hedges import Mark, doubts, text_before

NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?"  # a sign counts only where it can't be a subtraction or a range, as in "7-3"
    r"(?:(?:\d{1,3}(?:,\d{3})++(?!\d)|\d+)(?:\.\d+)?"  # 1,200.50 or 1200.50
    r"|(?<![\w.])\.\d+)"  # .5
)

_DIGIT = re.compile(r"\d")
_LEAD = 80  # how many characters before the last digit are read
_LEAD_OF_WORDS = 1000  # how many are read of a text that has no digit
# It finds the percent sign or the word that follows a number.
_UNIT = re.compile(r"[ $*}]{0,3}(\\?%|(?!(?:or|but|maybe|perhaps|possibly|and|if)\b)[a-z]+)")
# It finds what comes before the 2 of 1/2, \frac{1}{2}, \sqrt{2} or 1 + 2.
_IN_FORMULA = re.compile(r"[/^:]\{?$|\}\{$|sqrt\{$|[-+*=\N{MULTIPLICATION SIGN}] ?$")
_MARKUP = re.compile(r"\\(?:boxed|text|[()$])")
_ONLY_WORDS = re.compile(r"[^=+/<>\\]{1,50}|[\W]*or\W*[a-z] ?= ?")  # a few words with no operator, or "or x ="


def last_numbers(text: str, count: int = 2) -> list[Mark]:
    """Returns up to `count` plain numbers from a text's end, without their commas and dollar signs."""
    last = deque(NUMBER.finditer(text), maxlen=count)
    return [Mark(found[0].replace(",", "").replace("$", ""), *found.span()) for found in last]


def ending(text: str) -> str:
    """Returns enough of a text's end to hold its last number and what leads to it, as reading all of it is slow."""
    start = max(0, len(text) - _LEAD_OF_WORDS)
    if last_digit := _DIGIT.search(text[::-1]):
        start = max(0, len(text) - last_digit.start() - _LEAD)
    word_start = text.rfind(" ", 0, start) + 1
    return text[word_start:]


def is_hedged(text: str, numbers: list[Mark]) -> bool:
    """Returns whether the last number is one of two on offer, as in "3 or 4" but not in "90 minutes or 1.5 hours"."""
    if len(numbers) < 2:
        return False
    earlier, last = numbers[-2:]
    if Decimal(earlier.content) == Decimal(last.content):
        return False
    gap = _MARKUP.sub("", text[earlier.end : last.start])
    if not (_ONLY_WORDS.fullmatch(gap) and doubts(gap)):
        return False

    before = text_before(text, earlier, 6)
    earlier_ends_a_formula = _IN_FORMULA.search(before) and "=" not in before  # as in "1/2 or 0.5"
    last_starts_a_fraction = text.startswith("/", last.end)
    if earlier_ends_a_formula or last_starts_a_fraction:
        return False

    # The same amount in another unit is no hedge.
    earlier_unit = _unit_after(text, earlier)
    last_unit = _unit_after(text, last)
    if "%" in earlier_unit + last_unit and earlier_unit != last_unit:
        smaller, larger = sorted(abs(Decimal(number.content)) for number in (earlier, last))
        return smaller * 100 != larger
    if before.endswith("$") and last_unit == "cent":
        return False
    last_has_unit = bool(last_unit) or gap.endswith("$")
    are_in_different_units = earlier_unit and last_has_unit and earlier_unit != last_unit
    return not are_in_different_units


def _unit_after(text: str, number: Mark) -> str:
    found = _UNIT.match(text, number.end)
    return found[1].removesuffix("s") if found else ""
