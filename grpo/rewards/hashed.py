"""Reads the answer on a `####` line, as GSM8K writes it, and tells such a line from a Markdown heading."""

import re

from grpo.rewards.hedges import Mark, offered
from grpo.rewards.notation import FORMULA, plain_fractions, plain_numbers
from grpo.rewards.units import leading_measure

_LINE = re.compile(
    r"(?<!#)####[ \t]*\$?(?P<number>-?\$?\d[\d,]*(?:[./]\d+)?)(?P<rest>.{0,200})"
)  # #### $1,200.50 a day
_NUMBER_END = re.compile(r"(?<=\d)(?![\d,]*\d|[./]\d)")  # after a digit that no more of the number follows
_FORMULA_END = re.compile(r"[$<]|\*\*|[.,]? [^\W\d]{2}")  # at markup, or at the first word
_MORE_NUMBERS = re.compile(r"(?:(?:,| and| or|, or|, and) (?:maybe )?-?\d+(?:\.\d+)?)+(?=[.*]* $)")  # ", 4 or maybe 5"
_OPERATOR = re.compile(r" ?[-+*/÷\N{MULTIPLICATION SIGN}] ?[\d(]")  # as in "6 + 5 = 11"
_TITLE = re.compile(" [A-Z]")  # as in "1.1 Setup"
_ITEM = re.compile(r"[.)] \S")  # as in "1. Add"


def hashed_marks(text: str) -> list[Mark]:
    """Returns the number or formula that starts the last `####` line, with any that is offered along with it."""
    marks = []
    for line in _LINE.finditer(text):
        if answer := _answer_on(line):
            marks.append(Mark(answer, *line.span()))
    return offered(text, marks)


def _answer_on(line: re.Match[str]) -> str | None:
    content = plain_fractions(plain_numbers(line["number"].replace("$", "") + line["rest"]))
    if content == line["number"]:
        number = content
        rest = ""
    else:
        number, rest = _NUMBER_END.split(content + " ", maxsplit=1)
    if content.startswith(("\\frac", "-\\frac")) or FORMULA.match(rest.lstrip()) or _OPERATOR.match(rest):
        return _FORMULA_END.split(content)[0].rstrip(". ")
    if more := _MORE_NUMBERS.match(rest):
        return number + more[0]
    if _is_heading(line, number, rest):
        return None
    return number.rstrip(",") + leading_measure(rest)


def _is_heading(line: re.Match[str], number: str, rest: str) -> bool:
    if "/" in number:
        return False
    if number.count(".") > 1 or _ITEM.match(rest):
        return True
    has_text_below = bool(line.string[line.end() : line.end() + 100].strip())
    return "." in number and has_text_below and bool(_TITLE.match(rest))
