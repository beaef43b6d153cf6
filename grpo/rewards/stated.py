"""Finds the mathematical answer that a text states: in boxes, after `####`, or else in its prose."""

import re

from grpo.boxes import boxes_in
from grpo.rewards.equality import is_words, members
from grpo.rewards.hashed import hashed_marks
from grpo.rewards.hedges import Mark, label, offered, search_before
from grpo.rewards.last_numbers import ending, is_hedged, last_numbers
from grpo.rewards.notation import plain_fractions, plain_numbers, without_text
from grpo.rewards.number_words import with_digits
from grpo.rewards.parsing import parsed
from grpo.rewards.units import leading_measure, split_unit

_DECIMAL = re.compile(r"-?\d+(?:\.\d+)?")
_FRACTION = re.compile(r"-?(?:\d+/\d+|\\[dt]?frac\{\d+\}\{\d+\})")  # 1/2, \frac{1}{2}
_QUANTITY = re.compile(rf"(?:[a-z] ?= ?)?{_DECIMAL.pattern}(?:/\d+)?")  # 2.5, x = 1/2

_RIVAL = rf"\$?({_FRACTION.pattern}|{_DECIMAL.pattern})\$?"
_OR = r"[ ,(]{1,3}or (?:maybe |perhaps |possibly )?"
_RIVAL_BEFORE = re.compile(rf"(?<!\S){_RIVAL}{_OR}(?:\$|\\\()?$")  # "3 or "
_RIVAL_AFTER = re.compile(rf"(?:\$|\\\))?{_OR}{_RIVAL}(?=\)|[.,]?(?:\n|$)|[.,] )")  # " (or maybe 4)", " or 4."

# It finds the rest of the sentence after "answer is", "answers are" or "Answer:".
_ANNOUNCED = re.compile(r"answers?\**(?: is| are|:)[\s:*]{0,10}+(?:either )?([^\n]{1,200}?)(?:\. |\n|$)", re.IGNORECASE)
_BOLD = re.compile(r"\*\*([^*\n]{1,100})\*\*")
_ENGLISH_WORD = re.compile(
    r"""
    (?<![\\A-Za-z])                                                 # the start of a word that is no LaTeX command
    (?! (?:sqrt|sin|cos|tan|log|exp|inf|[bpv]?matrix) (?![a-z]) )
    (?=[a-z]*[aeiou]) [A-Za-z]{3}                                   # with a vowel, and three letters or more
    """,
    re.VERBOSE,
)
_SIGN_OF_A_SENTENCE = re.compile(r"\b(?:is|[Ss]o) |[:.] |^[=#]|!$|\n")  # "It is 4", "A: 4", "= 4", "4!"
_WINDOW = 2000  # math-verify's search takes more than linear time, so it sees this much of a text's end


def marked(text: str, parts: int = 1) -> list[str]:
    """Returns the boxes that a text offers as its answer, or else what its last `####` line gives."""
    boxes = offered_boxes(text, parts)
    if not boxes:
        return [mark.content for mark in hashed_marks(text)]
    if len(boxes) == 1:
        return [boxes[0].content, *_rivals(text, boxes[0])]
    names = [label(text, box) if "=" not in box.content else "" for box in boxes]
    if all(names):
        return [f"{name}={box.content}" for name, box in zip(names, boxes, strict=True)]
    return [box.content for box in boxes]


def offered_boxes(text: str, parts: int = 1) -> list[Mark]:
    """Returns the last box, with those that the text offers along with it."""
    return offered(text, [Mark(*box) for box in boxes_in(text)], parts)


def unmarked(text: str, parts: int, wants_words: bool) -> list[str]:
    """Returns the answer of a text that marks none. It gives nothing for a hedge between two numbers."""
    text = plain_fractions(plain_numbers(_window(text.strip())))
    if not wants_words:
        end = ending(text)
        text = text.removesuffix(end) + with_digits(end)
    if _is_bare(text):
        return [text]
    statements = [Mark(found[1], *found.span(1)) for found in _ANNOUNCED.finditer(text)]
    announced = [mark.content for mark in offered(text, statements)]
    if wants_words:
        bold = [Mark(found[1], *found.span()) for found in _BOLD.finditer(text)]
        return announced or [mark.content for mark in offered(text, bold)] or [text]

    numbers = last_numbers(text, parts + 1)
    if parts == 1 and is_hedged(text, numbers):
        return []
    quantities = [split_unit(member) for member in members(announced)]
    if quantities and all(_QUANTITY.fullmatch(value) for value, _ in quantities):
        units = [unit for _, unit in quantities]
        is_restated = parts == 1 and not units[0].agrees_with(units[-1])  # "90 minutes, or 1.5 hours"
        return members(announced)[:1] if is_restated else announced
    chosen = _math_verifys_choice(text)
    if parts > 1 and all(_QUANTITY.fullmatch(split_unit(one)[0]) for one in chosen):
        return [number.content for number in offered(text, numbers)]
    return chosen


def _rivals(text: str, mark: Mark) -> list[str]:
    """Returns the numbers offered right beside a number, as in "\\boxed{3} or 4". "2/3 or 0.67" only restates one."""
    form = _DECIMAL if _DECIMAL.fullmatch(mark.content) else _FRACTION
    if not form.fullmatch(mark.content):
        return []
    before = search_before(_RIVAL_BEFORE, text, mark, 50)
    after = _RIVAL_AFTER.match(text, mark.end)
    return [rival[1] for rival in (before, after) if rival and form.fullmatch(rival[1])]


def _window(text: str) -> str:
    """Returns the end of a long text, after the last passage before it that speaks of the answer."""
    if len(text) <= _WINDOW:
        return text
    tail = text[-_WINDOW:]
    line_start = tail.find("\n", 0, _WINDOW // 2) + 1  # whole lines keep their dollar signs in pairs
    tail = tail[line_start:]
    mention = max(text.rfind(word, 0, len(text) - len(tail)) for word in ("answer", "Answer"))
    passage = text[max(0, mention - len("final ")) : mention + 200] if mention >= 0 else ""
    return f"{passage}\n{tail}"


def _is_bare(text: str) -> bool:
    """Returns whether a text is nothing but an answer, as the content of `<answer>` tags usually is."""
    if len(text) > 200 or _SIGN_OF_A_SENTENCE.search(text):
        return False
    values = [split_unit(member)[0] for member in members([text])]
    if len(values) == 1 and is_words(values[0]):
        return " " not in without_text(values[0])
    return all(_QUANTITY.fullmatch(value) or _is_formula(value) for value in values)


def _is_formula(value: str) -> bool:
    return not _ENGLISH_WORD.search(value) and len(parsed(value)) == 2


def _math_verifys_choice(text: str) -> list[str]:
    """Returns what math-verify takes for the answer in prose, with the unit and any rivals that stand beside it."""
    from math_verify import parse
    from sympy import UnevaluatedExpr, latex

    found = parse(text.replace("\\boxed", " "))  # a box that is left is empty or unclosed
    if len(found) < 2:
        return [str(reading) for reading in found]
    value = found[0]
    spelling = found[1].strip().rstrip(". ")
    readings = parsed(spelling)
    is_spelt_as_number = _FRACTION.fullmatch(spelling) or _DECIMAL.fullmatch(spelling)
    is_number = getattr(value, "is_Number", False)
    # The spelling may be that of another match, which math-verify could not parse.
    if len(readings) < 2 or (is_number and not is_spelt_as_number and readings[0] != value):
        is_computed = is_number and value.is_Integer and str(abs(value)) not in text.replace(",", "")
        return [] if is_computed else [latex(value)]
    if value.has(UnevaluatedExpr) and "%" not in spelling:  # that is how math-verify holds a percent
        return [spelling + "%"]
    start = text.rfind(spelling)
    if start < 0:
        return [spelling]
    mark = Mark(spelling, start, start + len(spelling))
    return [spelling + leading_measure(text[mark.end :]), *_rivals(text, mark)]
