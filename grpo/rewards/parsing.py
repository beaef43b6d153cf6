"""Parses a tidy answer with math-verify."""

import re
from functools import lru_cache
from typing import Any

_IMAGINARY_UNIT = re.compile(r"(?<=\d)i\b")


@lru_cache(maxsize=1024)
def parsed(answer: str) -> list[Any]:
    """Returns math-verify's readings of an answer: a sympy value if it can be parsed, and then its text."""
    from math_verify import LatexExtractionConfig, parse  # sympy takes a second to import
    from math_verify.parser import NormalizationConfig

    # Its own removal of units would make "5 h" equal "5 m", and "2ab" equal 2.
    rules = NormalizationConfig(units=False, malformed_operators=True, nits=True)
    answer = _IMAGINARY_UNIT.sub(" i", answer)  # math-verify would take the i of "2i" for another than that of "2 i"
    return list(parse(f"\\boxed{{{answer}}}", [LatexExtractionConfig(normalization_config=rules)]))
