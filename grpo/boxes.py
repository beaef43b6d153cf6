"""Finds the `\\boxed{}` answers in a text, by matching their braces."""

import re
from typing import NamedTuple

BOX_OPENING = re.compile(r"\\(?:boxed|fbox) *\{")
_WITHOUT_BRACES = re.compile(r"\\boxed +([^\s${][^\s$]*)")  # MATH has a few, as in $\boxed 2$
# The middle part passes over \{, \} and \\, which neither open nor close anything.
_BRACE = re.compile(rf"(?P<box>{BOX_OPENING.pattern})|\\[{{}}\\]|[{{}}]")


class Box(NamedTuple):
    """Holds what is in a box, and where the whole box starts and ends."""

    content: str
    start: int
    end: int


def boxes_in(text: str) -> list[Box]:
    """Returns the innermost closed boxes of a text that hold something."""
    first = BOX_OPENING.search(text)
    if not first:
        return []
    boxes: list[Box] = []
    opened = []
    for brace in _BRACE.finditer(text, first.start()):
        if brace["box"] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened:
            opening = opened.pop()
            is_innermost = not boxes or boxes[-1].start < opening.start()
            if opening["box"] and is_innermost:
                content = text[opening.end() : brace.start()].strip()
                if content:
                    boxes.append(Box(content, opening.start(), brace.end()))
    return boxes


def last_boxed(solution: str) -> str | None:
    """Returns what a worked solution's last box holds, or None if that box is empty or never closed."""
    start = max(solution.rfind("\\boxed"), solution.rfind("\\fbox"))
    if start < 0:
        return None
    if bare := _WITHOUT_BRACES.match(solution, start):
        return bare[1]
    boxes = boxes_in(solution[start:])
    return boxes[0].content if boxes else None
