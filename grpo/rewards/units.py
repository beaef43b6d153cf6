"""Separates a value from its unit or trailing words, and tells whether two units can be the same."""

import re
import string
from dataclasses import dataclass
from fractions import Fraction

from grpo.rewards.notation import TEXT, has_vowel, without_text

# Each entry holds the spellings of one measure, in the singular. The first names it.
_SPELLINGS = """
m meter metre, cm centimeter centimetre, mm millimeter millimetre, km kilometer kilometre, nm nanometer, in inch inche,
ft foot feet, yd yard, mi mile, g gram gm, kg kilogram kilo, mg milligram, lb pound, oz ounce, ton tonne, l liter litre,
ml milliliter millilitre, gal gallon, cup, s sec second, ms millisecond, min minute, h hr hour, day, week wk, month,
year yr, dollar usd, cent, euro eur, rupee rs, yen, degree deg, rad radian, celsius, fahrenheit, kelvin, newton, joule,
kj kilojoule, watt, kw kilowatt, kwh, volt, amp ampere, ohm, hz hertz, pa pascal, kpa, atm, ev, mol mole, cal calorie,
kcal, coulomb, ^2 square squared sq, ^3 cubic cubed cu
"""
_MEASURES = {word: entry.split()[0] for entry in _SPELLINGS.split(",") for word in entry.split()}
# In lower case these are variables far more often than units.
_CAPITALS = {"N": "newton", "J": "joule", "W": "watt", "V": "volt", "A": "amp", "K": "kelvin", "F": "fahrenheit"}
_SCALES = {
    "percent": Fraction(1, 100),
    "thousand": Fraction(10**3),
    "million": Fraction(10**6),
    "billion": Fraction(10**9),
    "trillion": Fraction(10**12),
}
_MONEY = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}
_CURRENCIES = ("dollar", "euro", "cent", "rupee", "yen")
_ABBREVIATIONS = {"mph": ["mi", "per", "h"], "kph": ["km", "per", "h"], "kmph": ["km", "per", "h"]}

_PERCENT = re.compile(r"\\?%|\bper cent\b|\bpct\b|\bpercentage\b")
_DEGREE = re.compile(r"\^ ?\{? ?\\circ ?\}?|°|\\degree")  # ^\circ, ^{\circ}
_DEGREES_C = re.compile(r"\bdegrees? +C\b")
_DEGREES_OF_A_SCALE = re.compile(r"\bdegrees? +(?=F\b|[Cc]elsius|[Ff]ahrenheit)")
_INVERSE = re.compile(r"([^\W\d_]+) ?\^ ?\{? ?-(?:1|([23])) ?\}?")  # as in s^{-1} and s^{-2}
_POWER = re.compile(r"\^ ?\{? ?([23]) ?\}?")  # as in cm^2
_QUOTIENT = re.compile(r"\\[dt]?frac ?\{([^{}]*)\} ?\{([^{}]*)\}")  # as in \frac{m}{s}
_DIVIDING = {"per", "a", "an", "each", "every"}  # as in "miles an hour"
_FILLERS = {*_DIVIDING, "the", "of", "unit", "total"}
_FUNCTIONS = {"sin", "cos", "tan", "cot", "csc", "log", "exp", "sqrt", "mod", "theta", "alpha", "beta", "factorial"}
_CURRENCY_SIGN = re.compile(r"^(-?) ?\\?([$€£¥₹]) ?")  # as in $18 and -\$18
_UNIT_START = re.compile(
    r"""
      (?:\\[dt]?frac\{)? \\(?:text|math|mbox|Omega|degree) | \\?% | ° | Ω | \^[ ]?\{?[ ]?\\circ
    | (?<=[ ]) \(                   # as in "9 (pears)"
    | (?<![A-Za-z\\]) [A-Za-z]      # a word that is no LaTeX command
    """,
    re.VERBOSE,
)
_UNIT_IN_PROSE = re.compile(r" ?(?:\\?%|[A-Za-z]+(?:/[a-z]+| per [a-z]+)?(?:\^\{?[23]\}?)?)")  # %, m/s^2, km per hour
_WORD = re.compile(r"\^[23]|[^\W\d_]+")  # a power counts as a word
_VALUE_END = re.compile(r"[\w})\]!] ?$")  # so not an operator
_LATEX_COMMAND = re.compile(r"\\[A-Za-z]+")
_LONGEST_UNIT = 80


@dataclass(frozen=True)
class Unit:
    """Holds what follows a value: known measures such as `cm`, other words, and a factor such as a percent's."""

    measures: frozenset[str] = frozenset()
    words: frozenset[str] = frozenset()
    scale: Fraction = Fraction(1)

    def agrees_with(self, other: "Unit") -> bool:
        """Returns whether both can describe one answer. A missing unit agrees with any."""
        if self.measures and other.measures:
            return self.measures == other.measures
        mine = self.measures | self.words
        theirs = other.measures | other.words
        return not mine or not theirs or bool(mine & theirs)


def split_unit(answer: str) -> tuple[str, Unit]:
    """Returns the value and the unit of a tidy answer, such as "5 cm", "$18" or "9 (pears)"."""
    words = []
    if currency := _CURRENCY_SIGN.match(answer):
        minus, symbol = currency.groups()
        words.append(_MONEY[symbol])
        answer = minus + answer[currency.end() :]
    for start in _UNIT_START.finditer(answer, max(1, len(answer) - _LONGEST_UNIT)):
        value = answer[: start.start()]
        rest = answer[start.start() :]
        found = _unit_words(rest)
        if found and _is_unit(value, rest, found[0]):
            return value.strip(), _unit(words + found)
    return answer, _unit(words)


def leading_measure(text: str) -> str:
    """Returns the known unit that prose starts with, or an empty string."""
    found = _UNIT_IN_PROSE.match(text)
    if not found:
        return ""
    words = _unit_words(found[0])
    is_known = words and words[0] != "in" and (_measure(words[0]) or words[0] in _SCALES)
    return found[0] if is_known else ""


def _unit_words(text: str) -> list[str]:
    """Returns the words of the text, or none if it holds anything that no unit has."""
    text = _symbols_as_words(without_text(text))
    if _WORD.sub("", text).strip(" /().'-"):
        return []
    return [part for word in _WORD.findall(text) for part in _ABBREVIATIONS.get(word, [word])]


def _symbols_as_words(text: str) -> str:
    text = _PERCENT.sub(" percent ", text)
    text = _DEGREE.sub(" degree ", text)
    text = _DEGREES_C.sub(" celsius ", text)
    text = _DEGREES_OF_A_SCALE.sub(" ", text)
    text = text.replace("\\Omega", " ohm ").replace("Ω", " ohm ")
    text = text.replace("\\cdot", " ").replace("·", " ")
    text = _INVERSE.sub(_as_per, text)
    text = _POWER.sub(r" ^\1 ", text)
    return _QUOTIENT.sub(r" \1/\2 ", text).replace("/", " per ")


def _as_per(inverse: re.Match[str]) -> str:
    measure, power = inverse.groups()
    return f" per {measure} ^{power} " if power else f" per {measure} "


def _is_unit(value: str, rest: str, first_word: str) -> bool:
    """Returns whether `rest` is a unit, and no factor of a product such as "2x" or "a + 3m"."""
    if not _VALUE_END.search(value) or value.count("{") != value.count("}"):
        return False
    if not without_text(value) or first_word.lower() in _FUNCTIONS or first_word in ("i", "e", "pi"):
        return False
    if not rest[0].isalpha() and not rest.startswith("("):  # a symbol, or text
        return not TEXT.fullmatch(value.strip())
    if _has_variables(value.rpartition("=")[2]):
        return False
    if _measure(first_word) or first_word == "C":
        return first_word.islower() or len(first_word) > 1 or value.endswith(" ") or first_word == "L"
    is_word = len(first_word) > 2 and has_vowel(first_word) and first_word not in string.ascii_lowercase
    return value.endswith(" ") and (is_word or rest.startswith(("a ", "an ", "of ")))


def _has_variables(value: str) -> bool:
    return any(character in string.ascii_letters for character in _LATEX_COMMAND.sub("", value))


def _measure(word: str) -> str | None:
    lower = word.lower()
    singular = lower.removesuffix("s") if len(lower) > 2 else lower
    return _CAPITALS.get(word) or _MEASURES.get(lower) or _MEASURES.get(singular)


def _unit(words: list[str]) -> Unit:
    measures = []
    others = set()
    scale = Fraction(1)
    for index, word in enumerate(words):
        stem = word.lower().removesuffix("s") or "s"
        if word == "in" and index < len(words) - 1 and not words[index + 1].startswith("^"):  # as in "5 in all"
            continue
        if stem in _SCALES:
            scale *= _SCALES[stem]
            if stem == "percent":
                measures.append("percent")
        elif measure := _measure(word):
            is_divided_by = bool(measures) and not _DIVIDING.isdisjoint(words[:index]) and measure[0] != "^"
            measures.append(f"per {measure}" if is_divided_by else measure)
        elif stem not in _FILLERS:
            others.add(stem.removesuffix("e"))  # so that "boxes" is "box"
    if measures and measures[0] in _CURRENCIES:  # $18 is also 18 dollars a day
        measures = measures[:1]
    if set(measures) <= {"^2", "^3"}:  # "square units" may stand for any area
        measures = []
    return Unit(frozenset(measures), frozenset(others), scale)
