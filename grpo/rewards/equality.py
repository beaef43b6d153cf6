"""Decides whether two answers are equal. math-verify compares the values; this adds what it lacks.

That is lists, units, percents, words, and numbers too small for its six decimal places.
"""

import re
import string
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

from grpo.rewards.notation import TEXT, coordinates, split, tidy, without_text
from grpo.rewards.units import split_unit

_LONGEST = 2000  # a longer answer is only compared as text, as parsing it would run into math-verify's time-out
_MOST_MEMBERS = 50
_INTEGER = re.compile(r"-?\d{1,100}")
_ASSIGNMENT = re.compile(r"([A-Za-z])(?:_?\{?\d\}?)? ?= ?([^=]+)")
_WORDS = re.compile(r"[^\W\d_]{2}(?:[^\W\d_]|[ '-](?=[^\W\d_]))*")


def members(answers: Sequence[str]) -> list[str]:
    """Returns the tidy members of answers that stand together, each of which may itself be a list."""
    return [member for answer in answers for member in ([answer] if len(answer) > _LONGEST else split(tidy(answer)))]


def size(gold: Sequence[str]) -> int:
    """Returns how many separate answers it may take to give the gold members."""
    return len(_in_order(gold) or gold)


def equal(gold: Sequence[str], given: Sequence[str]) -> bool:
    """Returns whether the given members are the gold ones, with none missing and none added."""
    if list(gold) == list(given):
        return True
    distinct = list(dict.fromkeys(given))
    if not 0 < len(distinct) <= _MOST_MEMBERS + len(gold) or max(map(len, [*gold, *given])) > _LONGEST:
        return False
    if expected := _in_order(gold):
        if len(found := _in_order(given) or given) == len(expected) and not _names_differ(gold, given):
            return all(map(_same, expected, found))
    elif len(gold) > 1 and (found := _in_order(given)) and len(given) == 1:
        return len(found) == len(gold) and all(map(_same, gold, found))
    is_complete = all(any(_same(wanted, one) for one in distinct) for wanted in gold)
    if is_complete and (len(gold) == len(distinct) == 1 or all(any(_same(w, one) for w in gold) for one in distinct)):
        return True
    # Only math-verify can tell that a list is a union or a set that is written in another way.
    return (
        len(gold) != len(distinct)
        and min(len(gold), len(distinct)) == 1
        and _verify(",".join(gold), ",".join(distinct))
    )


def is_words(answer: str) -> bool:
    """Returns whether a tidy answer is a name or words, such as "ABC" or "east", and no product such as "xy"."""
    text = without_text(answer)
    if not _WORDS.fullmatch(text) or text.lower() in ("pi", "inf", "infinity"):
        return False
    if TEXT.search(answer) or not text.islower() or not text.isascii() or text in ("no", "on"):
        return True
    is_run = "".join(sorted(text)) in string.ascii_lowercase
    return len(text) > 2 and bool(re.search("[aeiou]|[^x]y$", text)) and not is_run


@lru_cache(maxsize=1024)
def parsed(answer: str) -> list[Any]:
    """Returns math-verify's readings of an answer: a sympy value if it can be parsed, and then its text."""
    from math_verify import LatexExtractionConfig, parse  # sympy takes a second to import
    from math_verify.parser import NormalizationConfig

    # Its own removal of units would make "5 h" equal "5 m", and "2ab" equal 2.
    rules = NormalizationConfig(units=False, malformed_operators=True, nits=True)
    answer = re.sub(r"(?<=\d)i\b", " i", answer)  # it would take the i of "2i" for another than that of "2 i"
    return list(parse(f"\\boxed{{{answer}}}", [LatexExtractionConfig(normalization_config=rules)]))


def _in_order(answer: Sequence[str]) -> list[str]:
    """Returns the values of an answer whose order matters, such as "(1, 2)" or "x = 1, y = 2", or else none."""
    if len(answer) == 1:
        return coordinates(answer[0])
    values = _named_values(answer)
    return [values[name] for name in (sorted(values) if values.keys() <= set("xyz") else values)]


def _named_values(answer: Sequence[str]) -> dict[str, str]:
    values = {found[1]: found[2] for member in answer if (found := _ASSIGNMENT.fullmatch(member))}
    return values if len(values) == len(answer) else {}


def _names_differ(gold: Sequence[str], given: Sequence[str]) -> bool:
    first, second = list(_named_values(gold)), list(_named_values(given))
    return bool(first and second) and first != second


def _same(gold: str, given: str) -> bool:
    if without_text(gold).rstrip(".") == without_text(given).rstrip("."):
        return True
    if is_words(gold):
        return _letters(gold) == _letters(given.rpartition("=")[2])
    first, second = _ASSIGNMENT.fullmatch(gold), _ASSIGNMENT.fullmatch(given)
    if first and second and first[1] == second[1]:
        gold, given = first[2], second[2]
    elif second and "=" not in gold:
        given = second[2]
    (gold_value, gold_unit), (value, unit) = split_unit(gold), split_unit(given)
    if not gold_unit.agrees_with(unit):
        return False
    # A percent sign or "million" on one side may be left out on the other, or be worked in.
    if (gold_unit.scale == unit.scale or 1 in (gold_unit.scale, unit.scale)) and _verify(gold_value, value):
        return True
    if gold_unit.scale != unit.scale:
        return _verify(_scaled(gold_value, gold_unit.scale), _scaled(value, unit.scale))
    return (gold_value == gold) != (value == given) and _verify(gold, given)  # the m of "3m" may be a variable


def _letters(answer: str) -> str:
    return "".join(without_text(answer).casefold().strip("\"'()").split())


def _scaled(value: str, scale: Fraction) -> str:
    value = value.rpartition("=")[2]
    return value if scale == 1 else f"({value}) \\cdot \\frac{{{scale.numerator}}}{{{scale.denominator}}}"


@lru_cache(maxsize=1024)
def _verify(gold: str, given: str) -> bool:
    if _INTEGER.fullmatch(gold) and _INTEGER.fullmatch(given):
        return int(gold) == int(given)
    from math_verify import verify

    expected, found = parsed(without_text(gold)), parsed(without_text(given))
    return bool(verify(expected, found)) and not _far_apart(expected[0], found[0])


def _far_apart(gold: Any, given: Any) -> bool:
    """Returns whether two numbers that math-verify finds equal differ in their leading digits."""
    if hasattr(gold, "rhs") and hasattr(given, "rhs"):  # equal equations may have any right sides
        return False
    gold, given = (getattr(value, "rhs", value) for value in (gold, given))
    if gold == given or not all(getattr(value, "is_number", False) for value in (gold, given)):
        return False
    # Six decimal places of 1/300 are only four digits, so a decimal gets more room against an exact value.
    tolerance = 1e-6 if gold.is_Float == given.is_Float else 5e-4
    first, second = (value.doit().evalf(30) for value in (gold, given))
    if not all(value.is_comparable and value.is_finite for value in (first, second)):
        return False
    return bool(abs(first - second) > tolerance * max(abs(first), abs(second)))
