"""Reads which options of a multiple-choice question an answer picks, in a box or in prose."""

import re

from grpo.rewards.hedges import Mark, corrects, doubts, is_denied, offered

_MARKUP = re.compile(r"\\(?:text\w{0,6}|math\w{2}|[()\[\],; ])|[${}`\"]")
_LETTER = re.compile(
    r"(?<![\w\\'/^=+-])(?<!\w[(.])(?:\(([A-Ja-j])\)|\[([A-J])\]|([A-Ja-j])\)?)(?![\w'^=+]|[.-]\w)|(?<=[A-J]/)([A-J])\b"
)
# A bare "A" or "I" before a word is English, unless that word can only follow a name.
_ENGLISH = re.compile(r" +(?!(?:is|was|or|and|because|since|as|seems|fits|matches|but)\b)\w")
_NOUN = r"(?:option|choice|letter)"
_CALLED_OPTION = re.compile(rf"{_NOUN}s?[ :*]*$", re.IGNORECASE)
_ANNOUNCED = re.compile(
    rf"(?:(?:answers?|(?:correct|right|best|final) {_NOUN}s?|the {_NOUN}|my {_NOUN})\**"
    r"(?: to (?:the|this) question)?(?: is| are| would be| should be| must be| ?:|\n)(?: therefore| clearly| either)?"
    rf"|\bI(?:'d|'ll| would| will)? (?:choose|pick|select|go with)|####)[\s:*]*(?:{_NOUN}[ *]*)?$",
    re.IGNORECASE,
)
_PRAISED = re.compile(r"\** is (?:the )?(?:correct|right|best|answer)\b")
_REJECTED = re.compile(r"[^.\n(]{0,40}?(?:\b(?:wrong|incorrect|false|not|too|cannot|fails)\b|n't)")
_CONCLUDED = re.compile(r"\b(?:so|thus|therefore|hence|matches|corresponds|which is|leaves)\b[^.\n]*$", re.IGNORECASE)
_SEPARATOR = re.compile(rf"(?:[ ,;/&*(]|\band\b|\bor\b|{_NOUN})*", re.IGNORECASE)
_GOLD = re.compile(
    rf"(?i:(?:the )?(?:correct )?(?:answer|{_NOUN})(?: is|:)? )?"
    r"(?:\(([A-Ja-j])\)|\[([A-J])\]|([A-Ja-j])(?:[.):]|$))\.?(?: (?![-+*/=] |\\cdot|\\times|\()(.+))?"
)
_NEAR = 60


def as_option(answer: str) -> tuple[str, str] | None:
    """Returns the letter and the text of an answer that is one option, such as "C" or "(B) 14", or else None."""
    answer = re.sub(r"\\text\w{0,6} ?\{([^{}]*)\}", r" \1 ", answer[:1000]).replace("**", "")
    found = _GOLD.fullmatch(" ".join(answer.replace("\\ ", " ").strip("$ \n").split()))
    return ((found[1] or found[2] or found[3]).upper(), found[4] or "") if found else None


def picked(text: str) -> set[str]:
    """Returns the letters that a text puts forward as its answer. A hedge gives several."""
    text = re.sub(r"[ \t]+", " ", _MARKUP.sub(" ", text)).strip()
    letters = [mark for found in _LETTER.finditer(text) if (mark := _as_mark(found)) and not is_denied(text, mark)]
    announced = [m for m in letters if _ANNOUNCED.search(_before(text, m)) or _PRAISED.match(text, m.end)]
    if announced:
        chosen = offered(text, announced)
    else:
        chosen = _unannounced(text, [m for m in letters if _stands_out(text, m) and not _is_rejected(text, m)])
    return {mark.content for mark in _with_alternatives(text, chosen, letters)}


def _as_mark(found: re.Match[str]) -> Mark | None:
    text, letter = found.string, next(filter(None, found.groups()))
    mark = Mark(letter.upper(), *found.span())
    could_be_english = found[0] == letter and (letter in "AI" or letter.islower())
    if could_be_english and _ENGLISH.match(text, mark.end) and not _CALLED_OPTION.search(_before(text, mark)):
        return None
    return mark


def _before(text: str, mark: Mark) -> str:
    return text[max(0, mark.start - _NEAR) : mark.start]


def _is_rejected(text: str, mark: Mark) -> bool:
    is_opening = mark.start <= len("**") and not text.startswith(" is", mark.end)  # as in "B. It does not move"
    return not is_opening and bool(_REJECTED.match(text, mark.end))


def _stands_out(text: str, mark: Mark) -> bool:
    """Returns whether a letter is written as an option is, and not as a point or a variable in a sentence."""
    before, after = _before(text, mark), text[mark.end : mark.end + 5]
    if mark.end - mark.start > 1 or before.endswith("**") or _CALLED_OPTION.search(before):
        return True
    if re.search(r"(?:^|\n)[- ]*$", before):
        is_formula = text[mark.start].islower() and re.match(r"/| [-(]", after)  # as in "e - 1"
        return not is_formula and bool(re.match(r"$|[.:,/\n]| (?:or|and|-|\()", after))
    ends_sentence = text[mark.start].isupper() and re.match(r"$|[.,!\n]| or ", after)
    return bool(ends_sentence and re.search(r"(?:\bis|\bbe|'s|:|\b[Ss]o,?) $", before))


def _unannounced(text: str, marks: list[Mark]) -> list[Mark]:
    """Returns the options that stand where none is called the answer: all since the last conclusion or correction."""
    for index in range(len(marks) - 1, 0, -1):
        gap = text[marks[index - 1].end : marks[index].start][-200:]
        if not doubts(gap) and (corrects(gap) or _CONCLUDED.search(gap)):
            return marks[index:]
    return marks


def _with_alternatives(text: str, chosen: list[Mark], letters: list[Mark]) -> list[Mark]:
    """Adds the letters that are listed next to the chosen ones, or that follow as alternatives."""
    if not chosen:
        return []
    found, first, last = list(chosen), chosen[0], chosen[-1]
    for mark in reversed(letters[: letters.index(first)]):
        if not _SEPARATOR.fullmatch(text, mark.end, first.start):
            break
        found.append(first := mark)
    for mark in letters[letters.index(last) + 1 :]:
        gap = text[last.end : mark.start]
        is_listed = _SEPARATOR.fullmatch(gap) or (
            re.fullmatch(r"[^.\n]{0,20}(?:,| and) ", gap) and _stands_out(text, mark)
        )
        # An option's own text may start with a letter, as in "(C) I and II".
        is_its_text = text[last.end - 1] == ")" and not gap.strip(" *") and mark.end - mark.start == 1
        if len(gap) > 200 or is_its_text or _is_rejected(text, mark):
            break
        if is_listed or doubts(gap):
            found.append(mark)
        elif corrects(gap) and len(gap) < _NEAR and _stands_out(text, mark):
            found = [mark]
        else:
            break
        last = mark
    return found
