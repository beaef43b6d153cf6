"""Writes English number words and scales in digits, as "twenty-one" and "1.5 million"."""

import re
from decimal import Decimal
from fractions import Fraction

_BELOW_20 = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_BELOW_20.split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), start=2)}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "eighth": 8, "tenth": 10}
_SUFFIXES = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "bn": 10**9}

_DIGIT = "(?:{})".format("|".join(_BELOW_20.split()[:10]))
_SMALL = r"(?:(?:{})(?:[ -]{})?|{})\b".format("|".join(_TENS.split()), _DIGIT, "|".join(_BELOW_20.split()))
_SCALE = r"(?:{})\b".format("|".join(_SCALES))
_FIGURES = r"(?<![\d.,/^])\d{1,15}(?:,\d{3}){0,5}(?:\.\d{1,15})?"
_PHRASE = re.compile(
    rf"""
    \b(?P<minus>(?:negative|minus)[ ])?
    (?:
        # "three quarters" may be coins, and "three-quarters" is not
        (?P<count>{_SMALL}) (?:-|[ ](?!quarters(?![ ]of))) (?P<part>{"|".join(_PARTS)})s?\b
      | (?P<words>
            (?: {_SMALL} (?:[ ]point(?:[ ]{_DIGIT}\b){{1,15}})? | (?:half[ ]a|a|{_FIGURES})(?=[ ]{_SCALE}) )
            (?:[ ]and[ ]a[ ]half)?
            (?: [ -]{_SCALE} (?:(?:,?[ ]|[ ]and[ ]|-){_SMALL} | [ ]\d{{1,3}}(?=[ ]{_SCALE}))? ){{0,9}}
        )
    )
    """,
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_SCALED = re.compile(rf"(?=\d){_FIGURES}(?: {_SCALE})", re.IGNORECASE)
# Only money has a capital for its scale, as 5M may be molar.
_WITH_SUFFIX = re.compile(rf"(?=\d)({_FIGURES})(k|bn)\b|(?<=[$€£])({_FIGURES})([KMB])\b")
_HAS_A_DIGIT = re.compile(r"\d")
_LEADS_TO_A_RESULT = re.compile(
    r"(?:\b(?:is|are|be|was|were|equals?|makes?|has|have|gets?|gives?|leaves|leaving|total of|so|or|maybe)|[=:])"
    r"(?: about| exactly| only)?[ *]+$",
    re.IGNORECASE,
)
_ENDS_A_CLAUSE = re.compile(r"\**(?:[.,!\n]|\s*$| or )")
_OR_A_DIGIT = re.compile(r",? or \d")


def as_number(text: str) -> str | None:
    """Returns the digits of a text that is nothing but a number in words, or else None."""
    phrase = _PHRASE.fullmatch(text) if text[:1].isalpha() else None
    return _in_digits(phrase) if phrase else None


def with_digits(text: str) -> str:
    """Writes in digits the number words that may be a text's result.

    Beside digits, that takes a word such as "is" before them: the result of "$18 in two days" is 18.
    """
    has_digits = bool(_HAS_A_DIGIT.search(text))

    def replacement(phrase: re.Match[str]) -> str:
        if _HAS_A_DIGIT.search(phrase[0]):
            return phrase[0]
        before = text[max(0, phrase.start() - 30) : phrase.start()]
        is_result = bool(_LEADS_TO_A_RESULT.search(before) or _OR_A_DIGIT.match(text, phrase.end()))
        if phrase[0].lower() != "one":
            is_meant = is_result or not has_digits
        elif _ENDS_A_CLAUSE.match(text, phrase.end()):  # "one" is often no number, as in "this one" or "one of them"
            is_meant = is_result or not before.strip(" *\n")
        else:
            is_meant = is_result and not has_digits and not text.startswith((" of", " way"), phrase.end())
        return _in_digits(phrase) if is_meant else phrase[0]

    return _PHRASE.sub(replacement, text)


def with_scales(text: str) -> str:
    """Works the scales into the numbers, so that "1.5 million" and "$1.5M" both have 1500000."""
    if _SCALED.search(text):
        text = _PHRASE.sub(lambda phrase: _in_digits(phrase) if _SCALED.search(phrase[0]) else phrase[0], text)
    return _WITH_SUFFIX.sub(_without_suffix, text)


def _without_suffix(found: re.Match[str]) -> str:
    figures, suffix = filter(None, found.groups())
    return _written(Fraction(figures.replace(",", "")) * _SUFFIXES[suffix])


def _in_digits(phrase: re.Match[str]) -> str:
    sign = "-" if phrase["minus"] else ""
    if phrase["part"]:
        return f"{sign}{_value(phrase['count'])}/{_PARTS[phrase['part'].casefold()]}"
    return sign + _written(_value(phrase["words"]))


def _value(words: str) -> Fraction:
    words = words.casefold().replace("half a", "0.5").replace("and a half", "0.5").replace(",", "")
    total = Fraction(0)  # of the thousands, millions and so on that are complete
    group = Fraction(0)
    place = Fraction(1)  # of the last digit, after "point"
    for word in re.split("[ -]", words):
        if word in _SCALES:
            group *= _SCALES[word]
            place = Fraction(1)
            if _SCALES[word] >= _SCALES["thousand"]:
                is_larger = total < _SCALES[word]  # as in "two thousand million"
                total = total * _SCALES[word] + group if is_larger else total + group
                group = Fraction(0)
        elif word == "point":
            place = Fraction(1, 10)
        elif word in _VALUES:
            group += _VALUES[word] * place
            if place < 1:
                place /= 10
        elif word != "and":
            group += Fraction(1 if word == "a" else word)
    return total + group


def _written(value: Fraction) -> str:
    return format(Decimal(value.numerator) / value.denominator, "f")
