"""Decides whether two answers are equal. math-verify compares the values; this adds what it lacks.

That is lists, units, percents, words, and numbers too small for its six decimal places. It also refuses an answer
that has the right value but is not worked out.
"""

import re
import string
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

from grpo.rewards.notation import TEXT, coordinates, has_vowel, split, tidy, without_text
from grpo.rewards.parsing import parsed
from grpo.rewards.units import split_unit

_LONGEST = 2000  # a longer answer is only compared as text, as parsing it would run into math-verify's time-out
_MOST_MEMBERS = 50
_MOST_DIGITS = 100
_ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z])(?:_?\{?\d\}?)? ?= ?(?P<value>[^=]+)")  # x = 2, x_1 = 2
_WORDS = re.compile(r"[^\W\d_]{2}(?:[^\W\d_]|[ '-](?=[^\W\d_]))*")  # east, New York, forty-two
_DECIMAL = re.compile(r"-?\d+(?:\.\d+)?")


def members(answers: Sequence[str]) -> list[str]:
    """Returns the tidy members of answers that stand together, each of which may itself be a list."""
    found = []
    for answer in answers:
        if len(answer) > _LONGEST:
            found.append(answer)
        else:
            found += split(tidy(answer))
    return found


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
    if gold_in_order := _in_order(gold):
        given_in_order = _in_order(given) or given
        if len(given_in_order) == len(gold_in_order) and not _names_differ(gold, given):
            return all(map(_same, gold_in_order, given_in_order))
    elif len(gold) > 1 and len(given) == 1:
        given_tuple = coordinates(given[0])
        if given_tuple:
            return len(given_tuple) == len(gold) and all(map(_same, gold, given_tuple))
    if _same_members(gold, distinct):
        return True
    if len(gold) == len(distinct) or min(len(gold), len(distinct)) > 1:
        return False
    # "x < 1 or x > 3" is a union of two intervals.
    if any("\\cup" in member for member in [*gold, *distinct]) and _same_members(_united(gold), _united(distinct)):
        return True
    # Only math-verify can tell that a list is a set that is written in another way.
    whole_gold = ",".join(gold)
    whole = ",".join(distinct)
    return _verify(whole_gold, whole) and _is_worked_out(whole_gold, whole)


def is_words(answer: str) -> bool:
    """Returns whether a tidy answer is a name or words, such as "ABC" or "east", and no product such as "xy"."""
    text = without_text(answer)
    if not _WORDS.fullmatch(text) or text.lower() in ("pi", "inf", "infinity"):
        return False
    if TEXT.search(answer) or not text.islower() or not text.isascii() or text in ("no", "on"):
        return True
    is_run = "".join(sorted(text)) in string.ascii_lowercase  # as "abc" and "cab" are
    ends_in_a_spoken_y = text.endswith("y") and not text.endswith("xy")
    return len(text) > 2 and (has_vowel(text) or ends_in_a_spoken_y) and not is_run


def _in_order(answer: Sequence[str]) -> list[str]:
    """Returns the values of an answer whose order matters, such as "(1, 2)" or "x = 1, y = 2", or else none."""
    if len(answer) == 1:
        return coordinates(answer[0])
    values = _named_values(answer)
    names = sorted(values) if values.keys() <= set("xyz") else list(values)
    return [values[name] for name in names]


def _named_values(answer: Sequence[str]) -> dict[str, str]:
    """Returns the values by their variables, or none unless each member gives a variable of its own."""
    assignments = filter(None, map(_ASSIGNMENT.fullmatch, answer))
    values = {assignment["name"]: assignment["value"] for assignment in assignments}
    return values if len(values) == len(answer) else {}


def _names_differ(gold: Sequence[str], given: Sequence[str]) -> bool:
    gold_names = list(_named_values(gold))
    given_names = list(_named_values(given))
    return bool(gold_names and given_names) and gold_names != given_names


def _same_members(gold: Sequence[str], given: Sequence[str]) -> bool:
    """Returns whether two lists have the same members, in any order."""
    if len(gold) == len(given) == 1:
        return _same(gold[0], given[0])
    none_is_missing = all(any(_same(wanted, one) for one in given) for wanted in gold)
    # A member may be given once more in any form, as in "2^{10}, or 1024".
    return none_is_missing and all(any(_same(wanted, one, any_form=True) for wanted in gold) for one in given)


def _united(answer: Sequence[str]) -> list[str]:
    return [part.strip() for member in answer for part in member.split("\\cup")]


def _same(gold: str, given: str, any_form: bool = False) -> bool:
    if without_text(gold).rstrip(".") == without_text(given).rstrip("."):
        return True
    if is_words(gold):
        return _letters(gold) == _letters(given.rpartition("=")[2])
    if assignment := _ASSIGNMENT.fullmatch(given):
        gold_assignment = _ASSIGNMENT.fullmatch(gold)
        if gold_assignment and gold_assignment["name"] == assignment["name"]:
            gold = gold_assignment["value"]
        if "=" not in gold:
            given = assignment["value"]
    values = _equal_values(gold, given)
    return values is not None and (any_form or _is_worked_out(*values))


def _equal_values(gold: str, given: str) -> tuple[str, str] | None:
    """Returns the values of two equal quantities, without their units, or None if they differ."""
    gold_value, gold_unit = split_unit(gold)
    value, unit = split_unit(given)
    if not gold_unit.agrees_with(unit):
        return None
    # A percent sign or "million" on one side may be left out on the other, or be worked in.
    may_ignore_scales = gold_unit.scale == unit.scale or 1 in (gold_unit.scale, unit.scale)
    if may_ignore_scales and _verify(gold_value, value):
        return gold_value, value
    if gold_unit.scale != unit.scale:
        is_equal = _verify(_scaled(gold_value, gold_unit.scale), _scaled(value, unit.scale))
        return (gold_value, value) if is_equal else None
    only_one_has_a_unit = (gold_value == gold) != (value == given)
    if only_one_has_a_unit and _verify(gold, given):  # the m of "3m" may be a variable
        return gold, given
    return None


@lru_cache(maxsize=1024)
def _is_worked_out(gold: str, given: str) -> bool:
    if gold == given or _DECIMAL.fullmatch(given):
        return True
    from grpo.rewards.undone import is_worked_out  # it imports sympy

    return is_worked_out(without_text(gold), without_text(given))


def _letters(answer: str) -> str:
    return "".join(without_text(answer).casefold().strip("\"'()").split())


def _scaled(value: str, scale: Fraction) -> str:
    value = value.rpartition("=")[2]
    return value if scale == 1 else f"({value}) \\cdot \\frac{{{scale.numerator}}}{{{scale.denominator}}}"


def _is_integer(answer: str) -> bool:
    digits = answer.removeprefix("-")
    return digits.isdecimal() and len(digits) <= _MOST_DIGITS


@lru_cache(maxsize=1024)
def _verify(gold: str, given: str) -> bool:
    if _is_integer(gold) and _is_integer(given):  # the usual case, which is far quicker without sympy
        return int(gold) == int(given)
    from math_verify import verify

    expected = parsed(without_text(gold))
    found = parsed(without_text(given))
    # An inequality may stand for an interval, since one that is not solved is refused later.
    is_equal = verify(expected, found, allow_set_relation_comp=True)
    return bool(is_equal) and not _far_apart(expected[0], found[0])


def _far_apart(gold: Any, given: Any) -> bool:
    """Returns whether two numbers that math-verify finds equal differ in their leading digits."""
    if hasattr(gold, "rhs") and hasattr(given, "rhs"):  # equal equations may have any right sides
        return False
    gold = getattr(gold, "rhs", gold)
    given = getattr(given, "rhs", given)
    if gold == given or not all(getattr(value, "is_number", False) for value in (gold, given)):
        return False
    # Six decimal places of 1/300 are only four digits, so a decimal gets more room against an exact value.
    tolerance = 1e-6 if gold.is_Float == given.is_Float else 5e-4
    first = gold.doit().evalf(30)
    second = given.doit().evalf(30)
    if not all(value.is_comparable and value.is_finite for value in (first, second)):
        return False
    return bool(abs(first - second) > tolerance * max(abs(first), abs(second)))
