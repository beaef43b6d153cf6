"""Rewrites the many spellings of a mathematical answer as the few that math-verify reads, and splits lists."""

import re
from decimal import Decimal
from fractions import Fraction

from grpo.rewards.number_words import as_number

_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"  # with two more levels of braces at most
TEXT = re.compile(rf"\\(?:text(?:rm|it|normal)?|math(?:rm|it)|mbox) ?{_BRACED}")  # \text{cm}, \mathrm{m\,s^{-1}}
FORMULA = re.compile(r"\\(?:sqrt|pi|[dt]?frac|cdot|times)|[\^√π]")  # what no plain number has

# These find numbers.
_SUPERSCRIPT = re.compile("[⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_LOWERED = str.maketrans("⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹", "-+0123456789")
_FRACTIONS = {"½": "1/2", "⅓": "1/3", "⅔": "2/3", "¼": "1/4", "¾": "3/4", "⅕": "1/5", "⅛": "1/8", "⅜": "3/8"}
_FRACTION_CHARACTER = re.compile(rf"(?:(\d) ?)?([{''.join(_FRACTIONS)}])")  # ¼, 2¼
# It finds what parts the digits in 1{,}200, in 1,\!200 and in 1\,200.
_DIGIT_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\! ?|\\,|\N{NARROW NO-BREAK SPACE})(?=\d{3}(?!\d))")
_GROUPED_IN_A_FORMULA = re.compile(r"(?:(?<=frac\{)|(?<=sqrt\{)|(?<=\}\{))\d{1,3}(?:,\d{3})+(?=\})")  # \frac{1,000}{3}
_SCIENTIFIC = re.compile(
    r"""
    (?<![\w.^/]) (?<!sqrt[ ])                           # not the 2 of 1/2 or of \sqrt 2
    (\d{1,30} (?:\.\d{1,30})? | \.\d{1,30})             # 1.6
    (?:
        [eE] ([-+]?\d{1,3})                             # e-19
      | (?:[ ]|\\,){0,2} (?:\\times|\\cdot|[x*·⋅\N{MULTIPLICATION SIGN}]) (?:[ ]|\\,){0,2}
        10 [ ]? (?:\^|\*\*) [ ]?                        # \times 10^
        (?: \{[ ]?([-+]?\d{1,3})[ ]?\} | \(([-+]?\d{1,3})\) | ([-+]?\d{1,3}) )  # {-19}, (-19) or -19
    )
    (?!\.?\d|\^)
    """,
    re.VERBOSE,
)
_MIXED_NUMBER = re.compile(
    r"""
    (?<![\w.^/}]) (\d{1,9})                             # the whole part
    (?:
        (?:[ ]|[ ]and[ ]) (\d{1,9})/(\d{1,9})           # 2 1/4, 2 and 1/4
      | (?:[ ]|\\[, ]){0,2} \\[dt]?frac
        (?: \{(\d{1,9})\}\{(\d{1,9})\} | (\d)(\d) )     # 2\frac{1}{4}, 2\frac14
    )
    (?!\.?\d|\^)
    """,
    re.VERBOSE,
)
_DOTTED = r"(?:\\dot[ ]?(?:\{\d\}|\d)|\d\N{COMBINING DOT ABOVE})"
_REPEATING = re.compile(
    rf"""
    (?<![\d.]) (?P<whole>\d{{0,30}}) \. (?P<fixed>\d{{0,60}}?)
    (?:
        (?P<period>
            \\(?:overline|bar) [ ]? (?:\{{\d{{1,60}}\}}|\d)           # 0.1\overline{{6}}
          | {_DOTTED} (?:\d{{0,60}}?{_DOTTED}){{0,9}}                 # a dot on its first digit and on its last
          | (?:\d[\N{{COMBINING OVERLINE}}\N{{COMBINING MACRON}}]){{1,60}}
          | \(\d{{1,60}}\)                                            # 0.1(6)
        )
      | (?<=\d) [ ]? (?P<goes_on>\.\.\.|…|\\[lc]?dots\b)              # 0.1666...
      | (?<=\d) [ ]{{0,2}} (?P<text>\\text\{{[ ]?)? \(?(?:repeating|recurring)\)? (?(text)\}})
    )
    """,
    re.VERBOSE,
)
_REPEATED_END = re.compile(r"(\d+?)\1+$")
_PI_WITHOUT_BRACES = re.compile(r"(\\(?:[dt]?frac|sqrt)) ?\\pi(?![a-z])")  # \frac\pi2, which math-verify misreads
_ROOT_SIGN = re.compile(r"√ ?(\d+|[a-z])")

# These find markup.
_EMPHASIS = re.compile(rf"\\(?:textbf|mathbf|boldsymbol|bm|boxed) ?{_BRACED}")
_DECORATION = re.compile(
    r"""
      \\(?:left|right)(?![a-z]) | \\displaystyle | \\!
    | (?<!\\) \\[()\[\]]                                # the ends of \( x \) and of \[ x \]
    | (?<![\w)]) \*\* | \*\* (?![\w(-])                 # the stars of **8**, but not those of 2**3
    """,
    re.VERBOSE,
)
_DOLLAR = re.compile(r"(?<!\\)\$")
_SPACE = re.compile(r"(?:\s|~|(?<!\\)\\[,;: ]|\\q?quad)+")  # LaTeX's spaces too
_LEAD_IN = re.compile(r"^(?:\\text\{)?[A-Z][a-z ]{2,40}(?: is|:) ?\}? ?(?=[-\d\\$])")  # as in "Total: 45"
_NUMBER_OR_LIST = re.compile(r"[\d,]|\b(?:and|or)\b")

# These find lists and tuples.
_LIST_PIECE = re.compile(
    r"""
      (?P<thousands> (?<![\d.,]) [1-9]\d{0,2} (?:[, ]\d{3})+ (?!,?\d) )  # 1,200 is one number
    | (?P<opening> [(\[{] )
    | (?P<closing> [)\]}] )
    | (?P<separator> [,;] | \b(?:and|or)\b (?:[ ]maybe|[ ]perhaps|[ ]possibly)? )
    """,
    re.VERBOSE,
)
# It finds "(2, 5)" and "(x, y) = (2, 5)". The lookahead refuses "(a, b) \cup (c, d)".
_TUPLE = re.compile(r"(?:\([a-z, ]+\) ?= ?)?\((?![^(]*[)\]].)(.*)\)")


def plain_numbers(text: str) -> str:
    """Writes out scientific notation, superscripts and digit groups, in prose or in a formula."""
    text = text.replace("\N{MINUS SIGN}", "-")
    text = _DIGIT_SEPARATOR.sub("", text)
    text = _GROUPED_IN_A_FORMULA.sub(lambda number: number[0].replace(",", ""), text)
    text = _SUPERSCRIPT.sub(_as_power, text)
    return _SCIENTIFIC.sub(_as_decimal, text)


def plain_fractions(text: str) -> str:
    """Writes mixed numbers and repeating decimals as fractions, so that "2 1/4" becomes "9/4"."""
    if "." in text:
        text = _REPEATING.sub(_as_exact_fraction, text)
    text = _FRACTION_CHARACTER.sub(_with_slash, text)
    return _MIXED_NUMBER.sub(_as_improper_fraction, text)


def tidy(answer: str) -> str:
    """Returns an answer without its markup, with its numbers in plain form."""
    answer = _EMPHASIS.sub(r"\1", answer)
    answer = _DECORATION.sub("", answer)
    answer = answer.replace("\\varnothing", "\\emptyset")
    if len(_DOLLAR.findall(answer)) % 2 == 0:  # an odd one is money
        answer = _DOLLAR.sub("", answer)
    answer = TEXT.sub(_unwrapped_unless_a_name, answer)
    answer = _SPACE.sub(" ", plain_numbers(answer))
    answer = answer.replace("±", "\\pm ").replace("π", "\\pi ")
    answer = _PI_WITHOUT_BRACES.sub(r"\1{\\pi}", answer)
    answer = _ROOT_SIGN.sub(r"\\sqrt{\1}", answer)
    answer = plain_fractions(answer).strip().rstrip(". ")
    answer = _LEAD_IN.sub("", answer)
    return answer if answer.isdecimal() else as_number(without_text(answer)) or answer


def without_text(answer: str) -> str:
    """Returns an answer with what its `\\text{}` commands hold in their place."""
    return " ".join(TEXT.sub(r" \1 ", answer).split())


def has_vowel(letters: str) -> bool:
    """Returns whether some letters have a small vowel, which makes them likelier a word than a product."""
    return any(vowel in letters for vowel in "aeiou")


def split(answer: str) -> list[str]:
    """Returns the members of a list or set, such as "2, 5", "2 or 5" or "\\pm 2". Any other answer is one member."""
    is_one_set = answer.startswith("\\{") and answer.endswith("\\}") and answer.count("\\{") == 1
    if is_one_set and answer != "\\{\\}":
        answer = answer[2:-2]
    members = [""]
    depth = 0
    start = 0
    for piece in _LIST_PIECE.finditer(answer):
        if piece["opening"]:
            depth += 1
        elif piece["closing"]:
            depth -= 1
        elif depth == 0:
            members[-1] += answer[start : piece.start()]
            start = piece.end()
            if piece["separator"]:
                members.append("")
            else:
                members[-1] += piece["thousands"].replace(",", "").replace(" ", "")
    members[-1] += answer[start:]
    return [signed.strip() for member in members if member.strip() for signed in _both_signs(member)]


def coordinates(answer: str) -> list[str]:
    """Returns the members of a tuple such as "(2, 5)", or an empty list for any other answer."""
    found = _TUPLE.fullmatch(answer)
    if not found:
        return []
    inside = found[1]
    if ", " not in inside:  # then (1,200) is a pair, and not one number
        inside = inside.replace(",", ", ")
    members = split(inside)
    return members if len(members) > 1 else []


def _as_power(superscript: re.Match[str]) -> str:
    return "^{" + superscript[0].translate(_LOWERED) + "}"


def _as_decimal(scientific: re.Match[str]) -> str:
    digits, exponent = filter(None, scientific.groups())
    return format(Decimal(f"{digits}e{exponent}"), "f")


def _with_slash(found: re.Match[str]) -> str:
    whole, character = found.groups()
    fraction = _FRACTIONS[character]
    return f"{whole} {fraction}" if whole else fraction


def _as_improper_fraction(mixed: re.Match[str]) -> str:
    whole, numerator, denominator = map(int, filter(None, mixed.groups()))
    if numerator >= denominator:
        return mixed[0]
    numerator += whole * denominator
    if "frac" in mixed[0]:
        return f"\\frac{{{numerator}}}{{{denominator}}}"
    return f"{numerator}/{denominator}"


def _as_exact_fraction(repeating: re.Match[str]) -> str:
    fixed = repeating["fixed"]
    repeated = _REPEATED_END.search(fixed)
    if repeating["period"]:
        period = "".join(filter(str.isdecimal, repeating["period"]))
    elif repeating["goes_on"]:
        if not (repeated and (len(repeated[0]) > 2 or fixed in ("33", "66"))):  # as 3.14159... has no period
            return repeating[0]
        period = repeated[1]
    else:
        period = repeated[1] if repeated else fixed
    digits = int(f"0{repeating['whole']}{fixed}") + Fraction(int(period), 10 ** len(period) - 1)
    value = digits / 10 ** len(fixed)
    return str(value) if value.denominator == 1 else f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _unwrapped_unless_a_name(text: re.Match[str]) -> str:
    """Takes the `\\text{}` off a number or a second answer, since such text is no unit or name."""
    return f" {text[1]} " if _NUMBER_OR_LIST.search(text[1]) else text[0]


def _both_signs(member: str) -> list[str]:
    if member.count("\\pm") != 1:
        return [member]
    before, after = (side.strip() for side in member.split("\\pm"))
    plus = "" if before.endswith("=") or not before else "+"
    return [f"{before}{plus}{after}", f"{before}-{after}"]
