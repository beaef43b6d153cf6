"""Reads which options of a multiple-choice question an answer picks, in a box or in prose."""

import re
from itertools import pairwise

from grpo.rewards.hedges import BLANKS, Mark, corrects, doubts, is_denied, offered, text_before

_NEAR = 60  # how many characters before a letter can still introduce it
_LONGEST_GAP = 200  # between two letters that have to do with each other
_NOUN = r"(?:option|choice|letter)"

_TEXT_COMMAND = re.compile(r"\\text\w{0,6} ?\{([^{}]*)\}")  # \text{C}, \textbf{(C)}
_ONE_OPTION = re.compile(
    rf"(?i:(?:the )?(?:correct )?(?:answer|{_NOUN})(?: is|:)? )?"  # "The answer is "
    r"(?:\(([A-Ja-j])\)|\[([A-J])\]|([A-Ja-j])(?:[.):]|$))\.?"  # (C), [C], C) or C
    r"(?: (?![-+*/=] |\\cdot|\\times|\()(?P<text>.+))?"  # the option's text, unless it goes on as "(a) + b" does
)
_MARKUP = re.compile(r"\\(?:text\w{0,6}|math\w{2}|[()\[\],; ])|[${}`\"]")  # \textbf, \(, $ and the like, but not **
_LETTER = re.compile(
    r"""
      (?<![\w\\'/^=+-]) (?<!\w[(.])                         # not in a word or a formula, as in f(a) or i.e.
      (?: \(([A-Ja-j])\) | \[([A-J])\] | ([A-Ja-j])\)? )    # (C), [C], C) or C
      (?![\w'^=+]|[.-]\w)
    | (?<=[A-J]/) ([A-J])\b                                 # the B of A/B
    """,
    re.VERBOSE,
)

_RUN = re.compile(r"\b[A-J](?:[ ;&、\N{FULLWIDTH COMMA}]{0,3}[A-J]){1,9}\b")  # AC, A C, A & C
_WRAPPER = re.compile(r"\\boxed|</?answer>", re.IGNORECASE)

# These match the text that ends where a letter starts.
_CALLED_OPTION = re.compile(rf"{_NOUN}s?[ :*]*$", re.IGNORECASE)
_ANNOUNCED = re.compile(
    # "The correct option is therefore"
    rf"(?:(?:answers?|(?:correct|right|best|final) {_NOUN}s?|the {_NOUN}|my {_NOUN})\**"
    r"(?: to (?:the|this) question)?(?: is| are| would be| should be| must be| ?:|\n)(?: therefore| clearly| either)?"
    # "I'd go with option", or "####"
    rf"|\bI(?:'d|'ll| would| will)? (?:choose|pick|select|go with)|####)[\s:*]*(?:{_NOUN}[ *]*)?$",
    re.IGNORECASE,
)
_LINE_START = re.compile(r"(?:^|\n)[- ]*$")  # with any bullet
_LEADS_TO_A_VERDICT = re.compile(r"(?:\bis|\bbe|'s|:|\b[Ss]o,?) $")  # "It must be ", "So, "

# These match the text that follows a letter.
# A bare "A" or "I" before a word is English, unless that word can only follow a name.
_ENGLISH = re.compile(r" +(?!(?:is|was|or|and|because|since|as|seems|fits|matches|but)\b)\w")
_PRAISED = re.compile(r"\** is (?:the )?(?:correct|right|best|answer)\b")
_REJECTED = re.compile(r"[^.\n(]{0,40}?(?:\b(?:wrong|incorrect|false|not|too|cannot|fails)\b|n't)")  # " is too large"
_ENDS_AN_ITEM = re.compile(r"$|[.:,/\n]| (?:or|and|-|\()")  # "B. Paris", "B - Paris"
_ENDS_A_SENTENCE = re.compile(r"$|[.,!\n]| or ")

# These match the text between two letters.
_CONCLUDED = re.compile(r"\b(?:so|thus|therefore|hence|matches|corresponds|which is|leaves)\b[^.\n]*$", re.IGNORECASE)
_SEPARATOR = re.compile(rf"(?:[ ,;/&*(]|\band\b|\bor\b|{_NOUN})*", re.IGNORECASE)  # ", or option "
_TEXT_AND_SEPARATOR = re.compile(r"[^.\n]{0,20}(?:,| and) ")  # as in "(A) 12 and (B) 14"


def as_option(answer: str) -> tuple[str, str] | None:
    """Returns the letter and the text of an answer that is one option, such as "C" or "(B) 14", or else None."""
    answer = _TEXT_COMMAND.sub(r" \1 ", answer[:1000])
    answer = answer.replace("**", "").replace("\\ ", " ").strip("$ \n")
    found = _ONE_OPTION.fullmatch(" ".join(answer.split()))
    if not found:
        return None
    letter = found[1] or found[2] or found[3]
    return letter.upper(), found["text"] or ""


def picked(text: str) -> set[str]:
    """Returns the letters that a text puts forward as its answer. A hedge gives several."""
    return {mark.content for mark in _picked_marks(_plain(text))}


def spread(text: str) -> str:
    """Puts commas between the letters of several options, so that "AC" becomes "A, C"."""

    def with_commas(run: re.Match[str]) -> str:
        letters = re.findall("[A-J]", run[0])
        return ", ".join(letters) if len(set(letters)) == len(letters) else run[0]

    return _RUN.sub(with_commas, text)


def picks_either(answer: str) -> bool:
    """Returns whether the letters of an answer are alternatives, as in "A or C", and not all meant."""
    text = _plain(answer)
    return _are_alternatives(text, sorted(_picked_marks(text), key=lambda mark: mark.start))


def ends_with_either(reply: str, letters: set[str]) -> bool:
    """Returns whether a reply's last mentions of these letters are alternatives, even if each has its own box."""
    text = _plain(_WRAPPER.sub(" ", reply))
    marks = [mark for mark in _letters_in(text) if mark.content in letters]
    return _are_alternatives(text, marks[-len(letters) :])


def _are_alternatives(text: str, marks: list[Mark]) -> bool:
    gaps = [text[one.end : other.start] for one, other in pairwise(marks) if one.content != other.content]
    return any(doubts(gap) or gap.strip() == "/" for gap in gaps)


def _plain(text: str) -> str:
    return BLANKS.sub(" ", _MARKUP.sub(" ", text)).strip()


def _picked_marks(text: str) -> list[Mark]:
    letters = [mark for mark in _letters_in(text) if not is_denied(text, mark)]
    announced = [mark for mark in letters if _is_announced(text, mark)]
    if announced:
        chosen = offered(text, announced)
    else:
        candidates = [mark for mark in letters if _stands_out(text, mark) and not _is_rejected(text, mark)]
        chosen = _unannounced(text, candidates)
    return _with_alternatives(text, chosen, letters)


def _letters_in(text: str) -> list[Mark]:
    """Returns the letters that could name an option, in upper case."""
    marks = []
    for found in _LETTER.finditer(text):
        letter = next(filter(None, found.groups()))
        mark = Mark(letter.upper(), *found.span())
        could_be_a_word = _is_bare(mark) and (letter in "AI" or letter.islower())
        is_a_word = could_be_a_word and _ENGLISH.match(text, mark.end) and not _is_called_option(text, mark)
        if not is_a_word:
            marks.append(mark)
    return marks


def _is_bare(mark: Mark) -> bool:
    """Returns whether the letter has no bracket."""
    return mark.end - mark.start == 1


def _is_called_option(text: str, mark: Mark) -> bool:
    return bool(_CALLED_OPTION.search(text_before(text, mark, _NEAR)))


def _is_announced(text: str, mark: Mark) -> bool:
    return bool(_ANNOUNCED.search(text_before(text, mark, _NEAR)) or _PRAISED.match(text, mark.end))


def _is_rejected(text: str, mark: Mark) -> bool:
    is_opening = mark.start <= len("**") and not text.startswith(" is", mark.end)  # as in "B. It does not move"
    return not is_opening and bool(_REJECTED.match(text, mark.end))


def _stands_out(text: str, mark: Mark) -> bool:
    """Returns whether a letter is written as an option is, and not as a point or a variable in a sentence."""
    before = text_before(text, mark, _NEAR)
    if not _is_bare(mark) or before.endswith("**") or _is_called_option(text, mark):
        return True
    letter = text[mark.start]
    after = text[mark.end : mark.end + 5]
    if _LINE_START.search(before):
        is_formula = letter.islower() and after.startswith(("/", " -", " ("))  # as in "e - 1"
        return not is_formula and bool(_ENDS_AN_ITEM.match(after))
    return bool(letter.isupper() and _ENDS_A_SENTENCE.match(after) and _LEADS_TO_A_VERDICT.search(before))


def _unannounced(text: str, marks: list[Mark]) -> list[Mark]:
    """Returns the options that stand where none is called the answer: all since the last conclusion or correction."""
    for index in range(len(marks) - 1, 0, -1):
        gap = text[marks[index - 1].end : marks[index].start][-_LONGEST_GAP:]
        if not doubts(gap) and (corrects(gap) or _CONCLUDED.search(gap)):
            return marks[index:]
    return marks


def _with_alternatives(text: str, chosen: list[Mark], letters: list[Mark]) -> list[Mark]:
    """Adds the letters that are listed next to the chosen ones, or that follow as alternatives."""
    if not chosen:
        return []
    found = list(chosen)

    first = chosen[0]
    for mark in reversed(letters[: letters.index(first)]):
        if not _SEPARATOR.fullmatch(text, mark.end, first.start):
            break
        found.append(mark)
        first = mark

    last = chosen[-1]
    for mark in letters[letters.index(last) + 1 :]:
        gap = text[last.end : mark.start]
        # An option's own text may start with a letter, as in "(C) I and II".
        is_its_text = text[last.end - 1] == ")" and not gap.strip(" *") and _is_bare(mark)
        if len(gap) > _LONGEST_GAP or is_its_text or _is_rejected(text, mark):
            break
        is_listed = _SEPARATOR.fullmatch(gap) or (_TEXT_AND_SEPARATOR.fullmatch(gap) and _stands_out(text, mark))
        if is_listed or doubts(gap):
            found.append(mark)
        elif corrects(gap) and len(gap) < _NEAR and _stands_out(text, mark):
            found = [mark]
        else:
            break
        last = mark
    return found
