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


BLANKS = re.compile(r"[ \t]+")

_NEAR = 200  # how many characters before a mark can still introduce it
_ADJACENT = 20  # how many characters before a mark can hold its label, or a "not"
_MARKUP = re.compile(r"\\(?:text\w*|q?quad|[()\[\],;! ])|[$*{}`]")  # \text, \quad, \(, $, ** and the like
_SENTENCE_END = re.compile(r"[.!?]\s")
_DOUBT = (
    r"\b(?:maybe|perhaps|possibly|alternatively|otherwise|(?:could|might|may|can) (?:also|well) be"
    r"|(?:another|other|alternative|second) (?:possible )?(?:answer|possibility|option|guess|candidate)"
    # "if that is wrong"
    r"|(?:if|unless|in case)\b[^.\n]{0,40}?\b(?:not|wrong|incorrect|mistaken?))\b"
    # "it could be 4", but not "it could be bought"
    r"|(?:^\W*|\b(?:it|this|that|answer|but|and|or) )(?:could|might|may) be\b(?! (?!option|choice|either)[a-z]{3})"
    # "Or" opens the sentence, but not as in "or rather" or "30 or more".
    r"|^\W*or\b(?! rather| more| less| fewer| so\b)"
    # "or" stands right before the answer, as in "or else x ="
    r"|\bor\b(?: else| even| also| it is| it's| the answer is| option)?\W*(?:\w{1,3} ?=\W*)?$"
)
_CORRECTION = re.compile(
    r"\b(?:wait|actually|oops|sorry|rather|instead|mistaken?|wrong|incorrect|error|correction|corrected|correct answer"
    r"|i meant?|scratch that|second thought|should be|not (?:right|correct)|mis(?:read|calculated|counted)"
    r"|re-?(?:check|calculat|comput|consider|count)\w*)\b|\bno ?[,:.!—-]",
    re.IGNORECASE,
)
# A later correction or ", so" in the same sentence cancels a doubt.
_CUE = re.compile(rf"(?P<doubt>{_DOUBT})|{_CORRECTION.pattern}|, so\b", re.IGNORECASE)

# These match the text that ends where a mark starts.
_LABEL = re.compile(
    r"""
    (?<![\w+\-*/^\\]) (?<![+\-*/^][ ])      # not the b of "a + b ="
    ([A-Za-z]) (?:_?\{?\d\}?)?              # x, x_1
    [ ]? = [ ]? [$\\( ]{0,4} $
    """,
    re.VERBOSE,
)
_ANNOUNCED = re.compile(r"(?P<final>final )?answer(?: is)?\W*$", re.IGNORECASE)
_CONDITIONAL = re.compile(r"\b[Ii]f\b[^.;\n]*$")  # "If order matters, we get"
_DENIED = re.compile(r"(?<!if )(?:\bnot|n't(?: be)?|rather than|instead of)[ $*(\\]{0,5}$", re.IGNORECASE)

# This one matches the text that follows a mark.
_ALSO_POSSIBLE = re.compile(r"[$\\) ]{1,5}(?:is also (?:possible|plausible)|(?:could|might|may) also be)")

# These match the text between two marks.
_LIST_WORDS = re.compile(
    r"""
      ^[ ]?[a-z]+[ ]?(?=,|and\b)            # a unit, as in "3 apples, 4 apples"
    | \b(?:and|or|also)\b
    | \n[ ]?\d+[.)]                         # the number of a list's item
    | \b(?:option|guess|candidate|possibility)[ ]?\d*
    """,
    re.IGNORECASE | re.VERBOSE,
)
_WORD_OR_OPERATOR = re.compile(r"[\w=+≈→⇒]")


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
    return bool(_CORRECTION.search(gap))


def doubts(gap: str) -> bool:
    """Returns whether the words between two answers bring in the second as a mere alternative."""
    words = _words(gap[-_NEAR:]).rstrip(". \n")
    last_sentence = _SENTENCE_END.split(words)[-1]
    cues = list(_CUE.finditer(last_sentence))
    return bool(cues and cues[-1]["doubt"])


def is_denied(text: str, mark: Mark) -> bool:
    """Returns whether the reply names the mark only to rule it out, as in "4, not 3"."""
    return bool(search_before(_DENIED, text, mark, _ADJACENT))


def label(text: str, mark: Mark) -> str:
    """Returns the variable that the mark gives the value of, as `x` in "x = 3", or an empty string."""
    found = search_before(_LABEL, text, mark, _ADJACENT)
    return found[1] if found else ""


def search_before(pattern: re.Pattern[str], text: str, mark: Mark, characters: int) -> re.Match[str] | None:
    """Searches that many characters before the mark."""
    return pattern.search(text, max(0, mark.start - characters), mark.start)


def text_before(text: str, mark: Mark, characters: int) -> str:
    """Returns that many characters from before the mark."""
    return text[max(0, mark.start - characters) : mark.start]


def _go_together(text: str, earlier: Mark, later: Mark) -> bool:
    """Returns whether the reply offers both marks, as alternatives or as members of a list."""
    gap = text[earlier.end : later.start]
    if doubts(gap) or _ALSO_POSSIBLE.match(text, later.end):
        return True
    if corrects(gap):
        return False
    if all(search_before(_CONDITIONAL, text, mark, 80) for mark in (earlier, later)):
        return True

    first_claim = _ANNOUNCED.search(_words(text_before(text, earlier, 40)))
    second_claim = _ANNOUNCED.search(_words(text_before(text, later, 40)))
    if first_claim and second_claim:  # both claim to be the answer, and a final or newly worked one outranks the other
        only_second_is_final = second_claim["final"] and not first_claim["final"]
        is_newly_worked = "=" in gap
        return not (only_second_is_final or is_newly_worked)

    if name := label(text, later):
        is_new_step = "." in gap or "\n" in gap
        if is_new_step and name != label(text, earlier):
            return False
        gap = gap[:-_ADJACENT] + _LABEL.sub("", gap[-_ADJACENT:])
    beyond_a_list = _LIST_WORDS.sub("", _words(gap))
    return not _WORD_OR_OPERATOR.search(beyond_a_list)


def _words(text: str) -> str:
    return BLANKS.sub(" ", _MARKUP.sub(" ", text))
