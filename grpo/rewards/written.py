"""Gives the expression tree of an answer as it is written, with nothing worked out.

The parser would compute 48/2, a binomial or a determinant as it reads them. So each numeral is first replaced by a
symbol that is named after it. The only true numbers in a tree are then the parser's own: the -1 of a minus sign or of a
division, and the 1/2 of a root.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

import sympy

from grpo.rewards.parsing import parsed

Tree = Any  # sympy has no type annotations

_NUMERAL = re.compile(r"(\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)(?:_\d|_\{\d+\})?")  # 1,200.5, or 4210_5 in base 5
_NUMERAL_NAME = re.compile(r"n([\dp]+)")  # n1200p5


def tree_of(answer: str) -> Tree | None:
    """Returns the tree of a tidy answer, or None if it can't be parsed."""
    readings = parsed(answer)
    if len(readings) < 2:
        return None
    value, text = readings
    sides = text.split("\\approx")  # the parser keeps only one of them
    if len(sides) > 1:
        text = next((side for side in sides if parsed(side)[:1] == [value]), sides[0])
    text = _NUMERAL.sub(_as_symbol, text).replace("e^", "{e}^")  # it would compute a power of a bare e too
    readings = parsed(text)
    return readings[0] if len(readings) == 2 else None


def nodes(tree: Tree) -> Iterator[Tree]:
    """Yields the tree and all that is in it. A product comes whole, without the products that are its parts."""
    yield tree
    if isinstance(tree, sympy.MatrixBase):
        parts = list(tree)
    elif is_product(tree):
        above, below = factors(tree)
        parts = above + below
    else:
        parts = list(tree.args)
    for part in parts:
        yield from nodes(part)


def is_product(tree: Tree) -> bool:
    """Says whether it is a product, a quotient or a negation, and not one of matrices."""
    return type(tree) is sympy.Mul or (type(tree) is sympy.Pow and tree.exp == -1)


def factors(tree: Tree) -> tuple[list[Tree], list[Tree]]:
    """Returns the factors above and below the line, without any signs."""
    if not is_product(tree):
        return ([] if tree in (1, -1) else [tree]), []
    if tree.is_Pow:
        above, below = factors(tree.base)
        return below, above
    parts = [factors(part) for part in tree.args]
    return [one for above, _ in parts for one in above], [one for _, below in parts for one in below]


def numeral(tree: Tree) -> Fraction | None:
    """Returns the value of a numeral, or None for any other tree."""
    found = _NUMERAL_NAME.fullmatch(tree.name) if isinstance(tree, sympy.Symbol) else None
    return Fraction(Decimal(found[1].replace("p", "."))) if found else None


def magnitude(tree: Tree) -> Fraction | None:
    """Returns the absolute value of a number or a fraction, or None for any other tree."""
    if isinstance(tree, sympy.Rational):
        return abs(Fraction(tree.p, tree.q))
    value = Fraction(1)
    for side, power in zip(factors(tree), (1, -1), strict=True):
        for number in map(numeral, side):
            if number is None or (power < 0 and not number):
                return None
            value *= number**power
    return value


def variables(tree: Tree) -> set[Tree]:
    return {node for node in nodes(tree) if isinstance(node, sympy.Symbol) and numeral(node) is None}


def _as_symbol(found: re.Match[str]) -> str:
    name = found[1].replace(",", "").replace(".", "p")
    return f"\\variable{{n{name}}}"
