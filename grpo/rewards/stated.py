"""Finds the mathematical answer that a text states: in boxes, after `####`, or else in its prose."""

import re

from grpo.rewards.equality import is_words, members, parsed
from grpo.rewards.hedges import Mark, label, offered
from grpo.rewards.last_numbers import is_hedged, last_numbers
from grpo.rewards.notation import plain_fractions, plain_numbers, without_text
from grpo.rewards.units import leading_measure, split_unit

FORMULA = re.compile(r"\\(?:sqrt|pi|[dt]?frac|cdot|times)|[\^√π]")

BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile(rf"(?P<box>{BOX.pattern})|\\[{{}}\\]|[{{}}]")
_HASHED = re.compile(r"(?<!#)####[ \t]*\$?(-?\$?\d[\d,]*(?:[./]\d+)?)(.{0,200})")
_DECIMAL = r"-?\d+(?:\.\d+)?"
_FRACTION = r"-?(?:\d+/\d+|\\[dt]?frac\{\d+\}\{\d+\})"
_OR = r"[ ,(]{1,3}or (?:maybe |perhaps |possibly )?"
_RIVAL_AFTER = re.compile(rf"(?:\$|\\\))?{_OR}\$?({_FRACTION}|{_DECIMAL})\$?(?=\)|[.,]?(?:\n|$)|[.,] )")
_RIVAL_BEFORE = re.compile(rf"(?<!\S)\$?({_FRACTION}|{_DECIMAL})\$?{_OR}(?:\$|\\\()?$")
_ANNOUNCED = re.compile(r"answers?\**(?: is| are|:)[\s:*]{0,10}+(?:either )?([^\n]{1,200}?)(?:\. |\n|$)", re.IGNORECASE)
_BOLD = re.compile(r"\*\*([^*\n]{1,100})\*\*")
_QUANTITY = re.compile(rf"(?:[a-z] ?= ?)?{_DECIMAL}(?:/\d+)?")
_PROSE = re.compile(
    r"(?<![\\A-Za-z])(?!(?:sqrt|sin|cos|tan|log|exp|inf|[bpv]?matrix)(?![a-z]))(?=[a-z]*[aeiou])[A-Za-z]{3}"
)
_SENTENCE = re.compile(r"\b(?:is|[Ss]o) |[:.] |^[=#]|!$|\n")
_WINDOW = 2000  # math-verify's search takes more than linear time, so it sees this much of a text's end


def marked(text: str, parts: int = 1) -> list[str]:
    """Returns the boxes that a text offers as its answer, or else what its last `####` line gives."""
    boxes = offered(text, boxes_in(text), parts)
    if len(boxes) > 1:
        names = [label(text, box) if "=" not in box.content else "" for box in boxes]
        return [f"{name}={box.content}" if all(names) else box.content for name, box in zip(names, boxes, strict=True)]
    if boxes:
        return [boxes[0].content, *_rivals(text, boxes[0])]
    return _hashed(text)


def boxes_in(text: str) -> list[Mark]:
    """Returns the innermost closed `\\boxed{}` of a text that hold something."""
    if not (first := BOX.search(text)):
        return []
    boxes: list[Mark] = []
    opened = []
    for brace in _BRACE.finditer(text, first.start()):
        if brace["box"] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (box := opened.pop())["box"]:
            is_innermost = not boxes or boxes[-1].start < box.start()
            if is_innermost and (content := text[box.end() : brace.start()].strip()):
                boxes.append(Mark(content, box.start(), brace.end()))
    return boxes


def unmarked(text: str, parts: int, wants_words: bool) -> list[str]:
    """Returns the answer of a text that marks none. It gives nothing for a hedge between two numbers."""
    text = plain_fractions(plain_numbers(_window(text.strip())))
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
        is_restated = parts == 1 and not quantities[0][1].agrees_with(quantities[-1][1])  # "90 minutes, or 1.5 hours"
        return members(announced)[:1] if is_restated else announced
    chosen = _math_verifys_choice(text)
    if parts > 1 and all(_QUANTITY.fullmatch(split_unit(one)[0]) for one in chosen):
        return [number.content for number in offered(text, numbers)]
    return chosen


def _rivals(text: str, mark: Mark) -> list[str]:
    """Returns the numbers offered right beside a number, as in "\\boxed{3} or 4". "2/3 or 0.67" only restates one."""
    form = _DECIMAL if re.fullmatch(_DECIMAL, mark.content) else _FRACTION
    around = _RIVAL_BEFORE.search(text, max(0, mark.start - 50), mark.start), _RIVAL_AFTER.match(text, mark.end)
    return [rival[1] for rival in around if rival and re.fullmatch(form, rival[1]) and re.fullmatch(form, mark.content)]


def _hashed(text: str) -> list[str]:
    """Returns the number or formula that starts the last `####` line, with any that is offered along with it."""
    lines = [Mark(answer, *line.span()) for line in _HASHED.finditer(text) if (answer := _hashed_answer(line))]
    return [line.content for line in offered(text, lines)]


def _hashed_answer(line: re.Match[str]) -> str | None:
    start = plain_fractions(plain_numbers(line[1].replace("$", "") + line[2]))
    number, rest = re.split(r"(?<=\d)(?![\d,]*\d|[./]\d)", start + " ", maxsplit=1) if start != line[1] else (start, "")
    if start.startswith(("\\frac", "-\\frac")) or FORMULA.match(rest.lstrip()):
        return re.split(r"[$<]|\*\*|[.,]? [^\W\d]{2}", start)[0].rstrip(". ")
    if listed := re.match(rf"(?:(?:,| and| or|, or|, and) (?:maybe )?{_DECIMAL})+(?=[.*]* $)", rest):
        return number + listed[0]
    # Markdown's headings start with #### too, as in "1. Add" and "1.1 Setup".
    is_last = not line.string[line.end() : line.end() + 100].strip()
    is_section = "." in number and (number.count(".") > 1 or (re.match(" [A-Z]", rest) and not is_last))
    if "/" not in number and (is_section or re.match(r"[.)] \S", rest)):
        return None
    return number.rstrip(",") + leading_measure(rest)


def _window(text: str) -> str:
    """Returns the end of a long text, after the last passage before it that speaks of the answer."""
    if len(text) <= _WINDOW:
        return text
    head, tail = text[:-_WINDOW], text[-_WINDOW:]
    cut = tail.find("\n", 0, _WINDOW // 2) + 1  # whole lines keep their dollar signs in pairs
    start = max(text.rfind(word, 0, len(head) + cut) for word in ("answer", "Answer"))
    passage = text[max(0, start - len("final ")) : start + 200] if start >= 0 else ""
    return f"{passage}\n{tail[cut:]}"


def _is_bare(text: str) -> bool:
    """Returns whether a text is nothing but an answer, as the content of `<answer>` tags usually is."""
    if len(text) > 200 or _SENTENCE.search(text):
        return False
    values = [split_unit(member)[0] for member in members([text])]
    if len(values) == 1 and is_words(values[0]):
        return " " not in without_text(values[0])
    return all(_QUANTITY.fullmatch(value) or (not _PROSE.search(value) and len(parsed(value)) == 2) for value in values)


def _math_verifys_choice(text: str) -> list[str]:
    from math_verify import parse
    from sympy import UnevaluatedExpr, latex  # type: ignore[import-untyped]

    found = parse(text.replace("\\boxed", " "))  # a box that is left is empty or unclosed
    if len(found) < 2:
        return [str(reading) for reading in found]
    value, spelling = found[0], found[1].strip().rstrip(". ")
    if len(parsed(spelling)) < 2:  # the spelling is that of a match which it could not parse
        return [latex(value)]
    if getattr(value, "is_Number", False) and not re.fullmatch(f"{_FRACTION}|{_DECIMAL}", spelling):
        return [latex(value)]
    if value.has(UnevaluatedExpr) and "%" not in spelling:
        return [spelling + "%"]
    if (start := text.rfind(spelling)) < 0:
        return [spelling]
    mark = Mark(spelling, start, start + len(spelling))
    return [spelling + leading_measure(text[mark.end :]), *_rivals(text, mark)]
