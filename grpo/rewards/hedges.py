"""Tells a hedge from a correction or an earlier step, where a reply marks several answers.

The words between two marks decide. "3 or maybe 4" offers both, while "3. Wait, no: 4" and "3. So the total is 4"
offer only the last.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class Mark(NamedTuple):
    """Holds an answer that a reply marks, such as a box, and where the whole mark starts and ends."""

    content: str
    start: int
    end: int


_NEAR = 200  # how many characters before a mark can still introduce it
_MARKUP = re.compile(r"\\(?:text\w*|q?quad|[()\[\],;! ])|[$*{}`]")
_SENTENCE_END = re.compile(r"[.!?]\s")
_DOUBT = (
    r"\b(?:maybe|perhaps|possibly|alternatively|otherwise|(?:could|might|may|can) (?:also|well) be"
    r"|(?:another|other|alternative|second) (?:possible )?(?:answer|possibility|option|guess|candidate)"
    r"|(?:if|unless|in case)\b[^.\n]{0,40}?\b(?:not|wrong|incorrect|mistaken?))\b"
    r"|(?:^\W*|\b(?:it|this|that|answer|but|and|or) )(?:could|might|may) be\b(?! (?!option|choice|either)[a-z]{3})"
    r"|^\W*or\b(?! rather| more| less| fewer| so\b)"
    r"|\bor\b(?: else| even| also| it is| it's| the answer is| option)?\W*(?:\w{1,3} ?=\W*)?$"
)
_CORRECTION = (
    r"\b(?:wait|actually|oops|sorry|rather|instead|mistaken?|wrong|incorrect|error|correction|corrected|correct answer"
    r"|i meant?|scratch that|second thought|should be|not (?:right|correct)|mis(?:read|calculated|counted)"
    r"|re-?(?:check|calculat|comput|consider|count)\w*)\b|\bno ?[,:.!—-]"
)
_CUE = re.compile(rf"(?P<doubt>{_DOUBT})|{_CORRECTION}|, so\b", re.IGNORECASE)
_CORRECTS = re.compile(_CORRECTION, re.IGNORECASE)
_LABEL = re.compile(r"(?<![\w+\-*/^\\])(?<![+\-*/^] )([A-Za-z])(_?\{?\d\}?)? ?= ?[$\\( ]{0,4}$")
_LIST_WORDS = re.compile(
    r"^ ?[a-z]+ ?(?=,|and\b)|\b(?:and|or|also)\b|\n ?\d+[.)]|\b(?:option|guess|candidate|possibility) ?\d*",
    re.IGNORECASE,
)
_ANNOUNCED = re.compile(r"(final )?answer(?: is)?\W*$", re.IGNORECASE)
_ALSO_POSSIBLE = re.compile(r"[$\\) ]{1,5}(?:is also (?:possible|plausible)|(?:could|might|may) also be)")
_CONDITIONAL = re.compile(r"\b[Ii]f\b[^.;\n]*$")
_DENIED = re.compile(r"(?<!if )(?:\bnot|n't(?: be)?|rather than|instead of)[ $*(\\]{0,5}$", re.IGNORECASE)


def offered(text: str, marks: Sequence[Mark], at_least: int = 1) -> list[Mark]:
    """Returns the last mark, with those that the reply offers along with it.

    For an answer that has `at_least` parts, earlier steps supply the missing ones, back to the last correction.
    """
    marks = [mark for mark in marks if not is_denied(text, mark)]
    kept = marks[-1:]
    contents = {mark.content for mark in kept}
    for later, earlier in pairwise(reversed(marks)):
        is_part = len(contents) < at_least and not corrects(text[earlier.end : later.start])
        if not (is_part or _go_together(text, earlier, later)):
            break
        kept.append(earlier)
        contents.add(earlier.content)
    return kept[::-1]


def corrects(gap: str) -> bool:
    """Returns whether the words between two answers take the first one back."""
    return bool(_CORRECTS.search(gap))


def doubts(gap: str) -> bool:
    """Returns whether the words between two answers bring in the second as a mere alternative."""
    sentence = _SENTENCE_END.split(_words(gap[-_NEAR:]).rstrip(". \n"))[-1]
    cues = list(_CUE.finditer(sentence))
    return bool(cues and cues[-1]["doubt"])


def is_denied(text: str, mark: Mark) -> bool:
    """Returns whether the reply names the mark only to rule it out, as in "4, not 3"."""
    return bool(_DENIED.search(text, max(0, mark.start - 20), mark.start))


def label(text: str, mark: Mark) -> str:
    """Returns the variable that the mark gives the value of, as `x` in "x = 3", or an empty string."""
    found = _LABEL.search(text, max(0, mark.start - 20), mark.start)
    return found[1] if found else ""


def _go_together(text: str, earlier: Mark, later: Mark) -> bool:
    gap = text[earlier.end : later.start]
    if doubts(gap) or _ALSO_POSSIBLE.match(text, later.end):
        return True
    if corrects(gap):
        return False
    if all(_CONDITIONAL.search(text, max(0, mark.start - 80), mark.start) for mark in (earlier, later)):
        return True
    first, second = (_ANNOUNCED.search(_words(text[max(0, m.start - 40) : m.start])) for m in (earlier, later))
    if first and second:  # two claims to be the answer, of which a final or newly worked one outranks the other
        return bool(first[1] or not second[1]) and "=" not in gap
    if name := label(text, later):
        if name != label(text, earlier) and re.search(r"[.\n]", gap):  # a new step, about something else
            return False
        gap = gap[: -_NEAR // 10] + _LABEL.sub("", gap[-_NEAR // 10 :])
    return not re.search(r"[\w=+≈→⇒]", _LIST_WORDS.sub("", _words(gap)))


def _words(text: str) -> str:
    return re.sub(r"[ \t]+", " ", _MARKUP.sub(" ", text))
