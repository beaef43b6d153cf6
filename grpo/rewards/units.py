"""Separates a value from its unit or trailing words, and tells whether two units can be the same."""

import re
import string
from dataclasses import dataclass
from fractions import Fraction

from grpo.rewards.notation import TEXT, without_text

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
}
_MONEY = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}
_SYMBOLS = [
    (re.compile(r"\\?%|\bper cent\b|\bpct\b|\bpercentage\b"), " percent "),
    (re.compile(r"\^ ?\{? ?\\circ ?\}?|°|\\degree"), " degree "),
    (re.compile(r"\bdegrees? +C\b"), " celsius "),
    (re.compile(r"\bdegrees? +(?=F\b|[Cc]elsius|[Ff]ahrenheit)"), " "),
    (re.compile(r"\bmph\b"), " mi/h "),
    (re.compile(r"\bkm?ph\b"), " km/h "),
    (re.compile(r"\\Omega|Ω"), " ohm "),
    (re.compile(r"\\cdot|·"), " "),
    (re.compile(r"\^ ?\{? ?-1 ?\}?"), " "),
    (re.compile(r"\^ ?\{? ?-?([23]) ?\}?"), r" ^\1 "),
]
_FILLERS = {"a", "an", "the", "per", "each", "of", "unit", "total"}
_FUNCTIONS = {"sin", "cos", "tan", "cot", "csc", "log", "exp", "sqrt", "mod", "theta", "alpha", "beta", "factorial"}
_CURRENCY = re.compile(r"^(-?) ?\\?([$€£¥₹]) ?")
_UNIT_START = re.compile(r"\\(?:text|math|mbox|Omega|degree)|\\?%|°|Ω|\^ ?\{? ?\\circ|(?<= )\(|(?<![A-Za-z\\])[A-Za-z]")
_WORD = re.compile(r"\^[23]|[^\W\d_]+")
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
        mine, theirs = self.measures | self.words, other.measures | other.words
        return not mine or not theirs or bool(mine & theirs)


def split_unit(answer: str) -> tuple[str, Unit]:
    """Returns the value and the unit of a tidy answer, such as "5 cm", "$18" or "9 (pears)"."""
    words = [_MONEY[currency[2]]] if (currency := _CURRENCY.match(answer)) else []
    answer = _CURRENCY.sub(r"\1", answer)
    for start in _UNIT_START.finditer(answer, max(1, len(answer) - _LONGEST_UNIT)):
        value, rest = answer[: start.start()], answer[start.start() :]
        if (found := _unit_words(rest)) and _is_unit(value, rest, found[0]):
            return value.strip(), _unit(words + found)
    return answer, _unit(words)


def leading_measure(text: str) -> str:
    """Returns the known unit that prose starts with, or an empty string."""
    found = re.match(r" ?(?:\\?%|[A-Za-z]+(?:/[a-z]+| per [a-z]+)?(?:\^\{?[23]\}?)?)", text)
    words = _unit_words(found[0]) if found else []
    is_known = words and words[0] != "in" and (_measure(words[0]) or words[0] in _SCALES)
    return found[0] if found and is_known else ""


def _unit_words(text: str) -> list[str]:
    """Returns the words of the text, or none if it holds anything that no unit has."""
    text = without_text(text)
    for symbol, word in _SYMBOLS:
        text = symbol.sub(word, text)
    return [] if _WORD.sub("", text).strip(" /().'-") else _WORD.findall(text)


def _is_unit(value: str, rest: str, first_word: str) -> bool:
    """Returns whether `rest` is a unit, and no factor of a product such as "2x" or "a + 3m"."""
    if not re.search(r"[\w})\]!] ?$", value) or value.count("{") != value.count("}"):
        return False
    if not without_text(value) or first_word.lower() in _FUNCTIONS or first_word in ("i", "e", "pi"):
        return False
    has_variables = bool(re.search(r"[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", value.rpartition("=")[2])))
    if not rest[0].isalpha() and not rest.startswith("("):  # a symbol, or text
        return not TEXT.fullmatch(value.strip())
    if has_variables:
        return False
    if _measure(first_word) or first_word == "C":
        return first_word.islower() or len(first_word) > 1 or value.endswith(" ") or first_word == "L"
    is_word = len(first_word) > 2 and re.search("[aeiou]", first_word) and first_word not in string.ascii_lowercase
    return value.endswith(" ") and bool(is_word or rest.startswith(("a ", "an ", "of ")))


def _measure(word: str) -> str | None:
    lower = word.lower()
    singular = lower.removesuffix("s") if len(lower) > 2 else lower
    return _CAPITALS.get(word) or _MEASURES.get(lower) or _MEASURES.get(singular)


def _unit(words: list[str]) -> Unit:
    measures, others, scale = [], set(), Fraction(1)
    for index, word in enumerate(words):
        stem = word.lower().removesuffix("s") or "s"
        if word == "in" and index < len(words) - 1 and not words[index + 1].startswith("^"):  # as in "5 in all"
            continue
        if stem in _SCALES:
            scale *= _SCALES[stem]
            measures += ["percent"] * (stem == "percent")
        elif measure := _measure(word):
            measures.append(measure)
        elif stem not in _FILLERS:
            others.add(stem.removesuffix("e"))  # so that "boxes" is "box"
    if measures and measures[0] in ("dollar", "euro", "cent", "rupee", "yen"):  # $18 is also 18 dollars a day
        measures = measures[:1]
    if set(measures) <= {"^2", "^3"}:  # "square units" may stand for any area
        measures = []
    return Unit(frozenset(measures), frozenset(others), scale)
