"""Rewrites the many spellings of a mathematical answer as the few that math-verify reads, and splits lists."""

import re
from decimal import Decimal

TEXT = re.compile(r"\\(?:text(?:rm|it|normal)?|math(?:rm|it)|mbox) ?\{([^{}]*)\}")

_BOLD = re.compile(r"\\(?:textbf|mathbf|boldsymbol|bm|boxed) ?\{([^{}]*)\}")
_SUPERSCRIPT = re.compile("[⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_RAISED = str.maketrans("⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹", "-+0123456789")
_FRACTIONS = {"½": "1/2", "⅓": "1/3", "⅔": "2/3", "¼": "1/4", "¾": "3/4", "⅕": "1/5", "⅛": "1/8", "⅜": "3/8"}
_FRACTION = re.compile(rf"(?:(\d) ?)?([{''.join(_FRACTIONS)}])")
_DIGIT_GROUP = re.compile(r"(?<=\d)(?:\{,\}|,\\! ?|\\,|\N{NARROW NO-BREAK SPACE})(?=\d{3}(?!\d))")
_SCIENTIFIC = re.compile(
    r"(?<![\w.^/])(?<!sqrt )(\d{1,30}(?:\.\d{1,30})?|\.\d{1,30})"
    r"(?:[eE]([-+]?\d{1,3})"
    r"|(?: |\\,){0,2}(?:\\times|\\cdot|[x*·⋅\N{MULTIPLICATION SIGN}])(?: |\\,){0,2}10 ?(?:\^|\*\*) ?"
    r"(?:\{ ?([-+]?\d{1,3}) ?\}|\(([-+]?\d{1,3})\)|([-+]?\d{1,3})))(?!\.?\d|\^)"
)
_MIXED = re.compile(
    r"(?<![\w.^/}])(\d{1,9})"
    r"(?:(?: | and )(\d{1,9})/(\d{1,9})"
    r"|(?: |\\[, ]){0,2}\\[dt]?frac(?:\{(\d{1,9})\}\{(\d{1,9})\}|(\d)(\d)))(?!\.?\d|\^)"
)
_DECORATION = re.compile(
    r"\\(?:left|right)(?![a-z])|\\displaystyle|\\!|(?<!\\)\\[()\[\]]|(?<![\w)])\*\*|\*\*(?![\w(-])"
)
_SPACE = re.compile(r"(?:\s|~|(?<!\\)\\[,;: ]|\\q?quad)+")
_LEAD_IN = re.compile(r"^(?:\\text\{)?[A-Z][a-z ]{2,40}(?: is|:) ?\}? ?(?=[-\d\\$])")  # as in "Total: 45"
_DOLLARS = re.compile(r"(?<!\\)\$")
_PIECE = re.compile(
    r"(?P<thousands>(?<![\d.,])[1-9]\d{0,2}(?:[, ]\d{3})+(?!,?\d))|(?P<opening>[(\[{])|(?P<closing>[)\]}])"
    r"|(?P<separator>[,;]|\b(?:and|or)\b(?: maybe| perhaps| possibly)?)"
)


def plain_numbers(text: str) -> str:
    """Writes out scientific notation, superscripts and digit groups, in prose or in a formula."""
    text = _DIGIT_GROUP.sub("", text.replace("\N{MINUS SIGN}", "-"))
    text = _SUPERSCRIPT.sub(lambda raised: f"^{{{raised[0].translate(_RAISED)}}}", text)
    return _SCIENTIFIC.sub(lambda found: format(Decimal("e".join(filter(None, found.groups()))), "f"), text)


def plain_fractions(text: str) -> str:
    """Writes mixed numbers as fractions, so that "2 1/4" becomes "9/4"."""

    def improper(found: re.Match[str]) -> str:
        whole, above, below = map(int, filter(None, found.groups()))
        if above >= below:
            return found[0]
        return (
            f"\\frac{{{whole * below + above}}}{{{below}}}"
            if "frac" in found[0]
            else f"{whole * below + above}/{below}"
        )

    text = _FRACTION.sub(lambda found: f"{found[1] or ''} {_FRACTIONS[found[2]]}".lstrip(), text)
    return _MIXED.sub(improper, text)


def tidy(answer: str) -> str:
    """Returns an answer without its markup, with its numbers in plain form."""
    answer = _DECORATION.sub("", _BOLD.sub(r"\1", answer)).replace("\\varnothing", "\\emptyset")
    if len(_DOLLARS.findall(answer)) % 2 == 0:  # an odd one is money
        answer = _DOLLARS.sub("", answer)
    # Text that holds a number or a second answer is no unit or name.
    answer = TEXT.sub(lambda text: f" {text[1]} " if re.search(r"[\d,]|\b(?:and|or)\b", text[1]) else text[0], answer)
    answer = _SPACE.sub(" ", plain_numbers(answer)).replace("±", "\\pm ").replace("π", "\\pi ")
    answer = re.sub(r"√ ?(\d+|[a-z])", r"\\sqrt{\1}", answer)
    return _LEAD_IN.sub("", plain_fractions(answer).strip().rstrip(". "))


def without_text(answer: str) -> str:
    """Returns an answer with what its `\\text{}` commands hold in their place."""
    return " ".join(TEXT.sub(r" \1 ", answer).split())


def split(answer: str) -> list[str]:
    """Returns the members of a list or set, such as "2, 5", "2 or 5" or "\\pm 2". Any other answer is one member."""
    if answer.startswith("\\{") and answer.endswith("\\}") and answer.count("\\{") == 1 and answer != "\\{\\}":
        answer = answer[2:-2]
    members, depth, start = [""], 0, 0
    for piece in _PIECE.finditer(answer):
        depth += bool(piece["opening"]) - bool(piece["closing"])
        if depth == 0 and (piece["separator"] or piece["thousands"]):
            members[-1] += answer[start : piece.start()]
            start = piece.end()
            if piece["separator"]:
                members.append("")
            else:
                members[-1] += re.sub("[, ]", "", piece[0])
    members[-1] += answer[start:]
    return [signed.strip() for member in members if member.strip() for signed in _both_signs(member)]


def coordinates(answer: str) -> list[str]:
    """Returns the members of a tuple such as "(2, 5)", or an empty list for any other answer."""
    found = re.fullmatch(r"(?:\([a-z, ]+\) ?= ?)?\((.*)\)", answer)
    if not found or re.match(r"[^(]*[)\]]", found[1]):  # as in (a, b) \cup (c, d)
        return []
    members = split(found[1] if ", " in found[1] else found[1].replace(",", ", "))
    return members if len(members) > 1 else []


def _both_signs(member: str) -> list[str]:
    if member.count("\\pm") != 1:
        return [member]
    before, after = (side.strip() for side in member.split("\\pm"))
    plus = "" if before.endswith("=") or not before else "+"
    return [before + plus + after, f"{before}-{after}"]
