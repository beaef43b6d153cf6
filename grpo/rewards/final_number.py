"""Finds the number that a reply gives as its result: the one that it states as its answer, or else its last."""

import re
from decimal import Decimal
from fractions import Fraction

from grpo.boxes import boxes_in
from grpo.rewards.hashed import hashed_marks
from grpo.rewards.hedges import Mark, doubts, is_denied, offered, text_before
from grpo.rewards.last_numbers import NUMBER, ending, is_hedged, last_numbers
from grpo.rewards.notation import plain_fractions, plain_numbers, tidy, without_text
from grpo.rewards.number_words import with_digits, with_scales
from grpo.rewards.units import split_unit

_NEAR = 200  # how many characters after a stated answer can still doubt it or take it back
_LONGEST = 400  # of a stated answer
_SIMPLE = re.compile(r"-?\d{1,100}(?:\.\d{1,100})?")
_FRACTION = re.compile(r"(-?)(?:(\d{1,30})/(\d{1,30})|\\[dt]?frac(?:\{(\d{1,30})\}\{(\d{1,30})\}|(\d)(\d)))")
_FRACTION_AT_THE_END = re.compile(rf"(?<![\d./]){_FRACTION.pattern}\Z")
_INSIDE_A_FORMULA = re.compile(r"(?:\d/|\^[{(]?|\d\}\{|sqrt[{(]?|√)$")  # before the 2 of 3^2 or of \sqrt{2}
_POWER_OF_A_UNIT = re.compile(r"(?<=[a-z}]) ?\^\{?-?\d\}?(?!\d)")  # as in cm^2
_DOZEN = re.compile(r" dozen\b", re.IGNORECASE)

_ANNOUNCEMENT = re.compile(
    r"(?:nswer|NSWER)\**(?: is| IS|(?P<colon>:))[\s:*]{0,10}+(?:about |approximately |exactly )?"
)
_CLAUSE_END = re.compile(r"[.,;!](?!\d)|\n| \((?![^()]*\) ?[-+*/=])|\b(?:because|since|as|which|not|or|but)\b|$")
_STARTS_WITH_A_NUMBER = re.compile(r"(?:[-$€£(* ]|\\[$(\[]|[a-z] ?=){0,6}(?:\.?\d|\\[dt]?frac)")
_LIST_ITEM = re.compile(r"\d[.)] \S")
_WORDS_AFTER_A_NUMBER = re.compile(r" (?!x )(?!dozen|hundred|thousand|[mb]illion|trillion)[A-Za-z]{2,} .*")
_TAKEN_BACK = re.compile(
    r"\b(?:wait|actually|oops|sorry|correction|i meant?|scratch that|or rather|should be|(?:that|this)(?: is|'s| was)"
    r" (?:wrong|incorrect|not right)|made an? (?:mistake|error))\b|\bno ?[,:.!—]",
    re.IGNORECASE,
)


def gives_number(text: str, gold: Decimal) -> bool:
    """Returns whether the text's result is the gold number, with no other on offer beside it."""
    statements = _statements(text)
    if statements:
        last = statements[-1]
        rest = text[last.end : last.end + _NEAR]
        rival = _next_number(rest)
        if not (rival and _TAKEN_BACK.search(rest, 0, rival.start)):
            if _has_rival(text, statements, rival):
                return False
            return all(_is_value(statement.content, gold) for statement in statements)
    return _ends_with_only(text, gold)


def _statements(text: str) -> list[Mark]:
    """Returns what the text offers as its answer: in boxes, or else after `####`, or else after "answer is"."""
    if boxes := boxes_in(text):
        return offered(text, [Mark(*box) for box in boxes])
    return hashed_marks(text) or offered(text, _announced(text))


def _announced(text: str) -> list[Mark]:
    marks = []
    for announcement in _ANNOUNCEMENT.finditer(text):
        start = announcement.end()
        following = text[start : start + _NEAR]
        clause_end = _CLAUSE_END.search(following, 1)
        clause = following[: clause_end.start()] if clause_end else following
        content = clause if clause[:1].isdigit() else with_digits(clause)
        is_a_step = "\n" in announcement[0] and _LIST_ITEM.match(following)
        if is_a_step or not _STARTS_WITH_A_NUMBER.match(content):
            continue
        content = content.rpartition("=")[2].strip()
        more_words = _WORDS_AFTER_A_NUMBER.search(content)
        if more_words and NUMBER.search(more_words[0]):
            if announcement["colon"]:  # the working may follow it, as in "Answer: 3 red and 4 blue make 7"
                continue
            content = content[: more_words.start()]
        marks.append(Mark(content, start, start + len(clause.rstrip())))
    return marks


def _next_number(text: str) -> Mark | None:
    found = NUMBER.search(text)
    return Mark(found[0].replace(",", "").replace("$", ""), *found.span()) if found else None


def _has_rival(text: str, statements: list[Mark], following: Mark | None) -> bool:
    """Returns whether another number is on offer just before or after the stated ones, as in "\\boxed{7} or 8"."""
    first = statements[0]
    before = text_before(text, first, 50)
    if "or " in before and doubts(before):
        pair = plain_numbers(before + first.content)
        if is_hedged(pair, last_numbers(pair)):
            return True
    last = statements[-1]
    rest = text[last.end : last.end + _NEAR]
    if not following and not rest[3:]:
        return False
    stated = f"{last.content} "
    pair = stated + with_digits(f"0{rest}")[1:]  # beside digits, fewer words count as numbers
    numbers = last_numbers(stated, 1)
    rival = _next_number(pair[len(stated) :])
    if not (numbers and rival):
        return False
    return is_hedged(pair, [numbers[0], Mark(rival.content, len(stated) + rival.start, len(stated) + rival.end)])


def _is_value(answer: str, gold: Decimal) -> bool:
    """Returns whether a stated answer is the gold number, and neither a list nor a formula that is left undone."""
    if _SIMPLE.fullmatch(answer):
        return Decimal(answer) == gold
    if len(answer) > _LONGEST:
        return False
    result = re.split(r"=|\\approx|≈", without_text(tidy(answer)))[-1]
    value, _ = split_unit(result.strip(" *$"))
    if _FRACTION.fullmatch(value):
        return _ends_with_only(value, gold)
    result = _POWER_OF_A_UNIT.sub("", result)
    has_one_number = len(NUMBER.findall(with_scales(with_digits(result)))) == 1
    return has_one_number and not re.search(r"\\pi|\\pm|\d!", result) and _ends_with_only(result, gold)


def _ends_with_only(text: str, gold: Decimal) -> bool:
    end = with_digits(ending(text))
    if _DOZEN.search(end) and _ends_with_digits(_DOZEN.sub("", end), gold):  # a question may ask for the dozens
        return True
    return _ends_with_digits(end, gold)


def _ends_with_digits(text: str, gold: Decimal) -> bool:
    text = _POWER_OF_A_UNIT.sub("", plain_fractions(with_scales(plain_numbers(text))))
    numbers = [number for number in last_numbers(text, 3) if not is_denied(text, number)]
    if not numbers or is_hedged(text, numbers):
        return False
    last = numbers[-1]
    end = last.end + text.startswith("}", last.end)
    if fraction := _FRACTION_AT_THE_END.search(text, max(0, end - 80), end):
        dividend, divisor = map(int, filter(None, fraction.groups()[1:]))
        is_finished = divisor and dividend % divisor
        return bool(is_finished) and Fraction(dividend, -divisor if fraction[1] else divisor) == gold
    return Decimal(last.content) == gold and not _INSIDE_A_FORMULA.search(text_before(text, last, 6))
