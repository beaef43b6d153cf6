"""Finds the work that an answer leaves undone, such as the sum in "6 + 5".

An answer may leave only the kinds of work that the gold value leaves: 4^5 passes for 2^{10}, but not for 1024.
Nothing large is ever computed here, as no time-out guards it.
"""

import math
import re
from collections.abc import Iterator
from fractions import Fraction

import sympy
from sympy.core.relational import Relational

from grpo.rewards.written import Tree, factors, is_product, magnitude, nodes, numeral, tree_of, variables

_OPERATIONS = (
    *(sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit, sympy.Derivative),
    *(sympy.MatAdd, sympy.MatPow, sympy.Intersection),
)
_COUNTS = (sympy.factorial, sympy.binomial, sympy.gamma)
_PERCENT = sympy.UnevaluatedExpr(sympy.Rational(1, 100))
_TWO_MINUS_SIGNS = re.compile(r"-[ ({]*-")
_LARGEST_POWER_OF_A_ROOT = 9  # as the 3 of 2^{3/2}
_FEW_DECIMALS = 10**4  # a decimal with more places may be a rounded root or multiple of pi


def is_worked_out(gold: str, given: str) -> bool:
    """Says whether a tidy answer, whose value is the gold one, is as far worked out as that."""
    gold_tree = tree_of(gold)
    tree = tree_of(given)
    if gold_tree is None:
        return tree is None or not _work_in(_last_side(tree), given)
    if tree is None:
        return False
    if _is_equation(gold_tree) and _is_equation(tree):
        gold_tree = _first_and_last_side(gold_tree)
        tree = _first_and_last_side(tree)
    else:
        gold_tree = _last_side(gold_tree)
        tree = _last_side(tree)
    if not _work_in(tree, given) <= _work_in(gold_tree, gold):
        return False
    # What has a simpler value than it shows has parts that cancel.
    if _is_exact_number(gold_tree, gold):
        return _is_number(tree)
    return not isinstance(tree, sympy.Expr) or _degree(tree) <= _degree(gold_tree)


def _is_equation(tree: Tree) -> bool:
    links = tree.args if isinstance(tree, sympy.And) else [tree]
    return all(isinstance(link, sympy.Eq) for link in links)


def _links(equation: Tree) -> list[Tree]:
    """Returns the equations of a chain such as "x = 6 + 5 = 11", in their order."""
    return list(getattr(equation, "_unsorted_args", [equation]))


def _last_side(tree: Tree) -> Tree:
    """Returns an equation's result, as what comes before that is the working."""
    return _links(tree)[-1].rhs if _is_equation(tree) else tree


def _first_and_last_side(equation: Tree) -> Tree:
    return sympy.Eq(_links(equation)[0].lhs, _last_side(equation), evaluate=False)


def _work_in(tree: Tree, text: str) -> set[str]:
    """Returns the kinds of work that are left."""
    kinds = {kind for node in nodes(tree) for kind in _work_at(node)}
    if "\\div" in text.rpartition("=")[2]:  # in a tree it looks like a fraction
        kinds.add("quotient")
    if _TWO_MINUS_SIGNS.match(text.rpartition("=")[2].strip()):  # in a tree they cancel
        kinds.add("negation")
    if _is_power_of_ten(tree) and numeral(tree.exp) in (0, 1, 2):  # too small to be meant as scientific notation
        kinds.add("power")
    return kinds


def _work_at(node: Tree) -> Iterator[str]:
    if isinstance(node, _OPERATIONS):
        yield type(node).__name__
    elif isinstance(node, sympy.MatMul):
        if sum(part.is_Matrix for part in node.args) > 1:
            yield "product of matrices"
    elif isinstance(node, Relational):
        if len(variables(node)) == 1 and variables(node).isdisjoint(node.args):
            yield "solving"
    elif is_product(node):
        yield from _work_in_product(*factors(node))
    elif isinstance(node, sympy.Add):
        shapes = _shapes_of_terms(node)
        if len(set(shapes)) < len(shapes):
            yield "sum"
    elif isinstance(node, sympy.Pow):
        if _is_undone_power(node):
            yield "power"
    elif isinstance(node, sympy.UnevaluatedExpr):
        if node != _PERCENT:  # that is how the parser holds a gcd
            yield "function"
    elif isinstance(node, sympy.Function | sympy.Max | sympy.Min) and not variables(node):
        yield from _work_in_function(node)


def _work_in_function(function: Tree) -> Iterator[str]:
    if isinstance(function, _COUNTS):
        yield "counting"
    elif not isinstance(function, sympy.exp):
        yield str(type(function).__module__)  # one for logarithms, one for trigonometry, and so on


def _work_in_product(above: list[Tree], below: list[Tree]) -> Iterator[str]:
    has_variables = any(map(variables, above + below))
    for side in (above, below):
        numbers = _numerals(side)
        if has_variables:  # as in 3 \cdot \frac{1}{x}
            numbers = [number for number in numbers if number != 1]
        sums = [factor for factor in side if isinstance(factor, sympy.Add) and _is_algebraic(factor)]
        if max(len(numbers), len(sums), len(_under_square_roots(side))) > 1:
            yield "product"
    # x \sqrt{x} is finished, and x \cdot x^2 is not.
    others = [factor for factor in above + below if numeral(factor) is None and not _is_root(factor)]
    bases = [factor.base if isinstance(factor, sympy.Pow) else factor for factor in others]
    if len(set(bases)) < len(bases):
        yield "product"
    for numbers_in in (_numerals, _under_square_roots):
        if any(map(_is_undone_quotient, numbers_in(above), numbers_in(below))):
            yield "quotient"


def _is_undone_quotient(dividend: Fraction, divisor: Fraction) -> bool:
    """Says so of 48/2 and of 1.5/2. A fraction is finished even if it can be reduced, as 6/8 can."""
    if divisor in (0, 1):
        return False
    return dividend.denominator > 1 or divisor.denominator > 1 or dividend % divisor == 0


def _is_undone_power(power: Tree) -> bool:
    if power.base.is_Matrix:
        return True
    exponent = magnitude(power.exp)
    if exponent is None or variables(power.base) or _is_power_of_ten(power):
        return False
    if exponent.denominator == 1:
        return exponent == 0 or _is_algebraic(power.base) or is_product(power.base)
    if magnitude(power.base) is None:
        return False
    value = _value_of_root(power)
    return value is None or bool(value.is_Rational)


def _shapes_of_terms(term: Tree) -> list[frozenset[Tree]]:
    """Returns what each term of a sum is a multiple of. Terms of one shape can be added up."""
    if isinstance(term, sympy.Add):
        return [shape for part in term.args for shape in _shapes_of_terms(part)]
    above, below = ([factor for factor in side if not _is_number(factor)] for side in factors(term))
    if len(above) == 1 and not below and isinstance(above[0], sympy.Add) and not variables(term):
        return _shapes_of_terms(above[0])
    shape = set()
    for side, power in ((above, 1), (below, -1)):
        for factor in side:
            root = _value_of_root(factor)
            # \sqrt{8} and 1/\sqrt{2} are both multiples of \sqrt{2}.
            shape.add((factor, power) if root is None else (root**power).as_coeff_Mul()[1])
    return [frozenset(shape)]


def _degree(tree: Tree) -> float:
    """Returns the degree that a polynomial shows, and infinity for anything else that has variables."""
    if not variables(tree):
        return 0
    if isinstance(tree, sympy.Symbol):
        return 1
    if isinstance(tree, sympy.Add):
        return max(map(_degree, tree.args))
    if isinstance(tree, sympy.Mul):
        return sum(map(_degree, tree.args))
    if isinstance(tree, sympy.Pow | sympy.binomial):
        times = numeral(tree.args[1])
        if times and times.denominator == 1:
            return _degree(tree.args[0]) * times.numerator
    return math.inf


def _numerals(side: list[Tree]) -> list[Fraction]:
    return [number for number in map(numeral, side) if number is not None]


def _under_square_roots(side: list[Tree]) -> list[Fraction]:
    return _numerals([factor.base for factor in side if _is_root(factor) and magnitude(factor.exp) == Fraction(1, 2)])


def _is_root(tree: Tree) -> bool:
    exponent = magnitude(tree.exp) if isinstance(tree, sympy.Pow) else None
    return exponent is not None and exponent.denominator > 1


def _value_of_root(tree: Tree) -> Tree | None:
    """Returns the simplest form of a root of a number, whatever their signs, or None for any other tree."""
    if not _is_root(tree):
        return None
    base = magnitude(tree.base)
    exponent = magnitude(tree.exp)
    if base is None or exponent is None or exponent.numerator > _LARGEST_POWER_OF_A_ROOT:
        return None
    return sympy.Rational(base) ** sympy.Rational(exponent)


def _is_power_of_ten(tree: Tree) -> bool:
    if not isinstance(tree, sympy.Pow) or numeral(tree.base) != 10:
        return False
    above, below = factors(tree.exp)
    return len(_numerals(above)) == len(above) == 1 and not below and not _is_root(tree)


def _is_number(tree: Tree) -> bool:
    """Says whether it is written as a number is: plainly, as a fraction, as a percent or in scientific notation."""
    above, below = factors(tree)
    are_plain = [numeral(one) is not None or one == _PERCENT or _is_power_of_ten(one) for one in above + below]
    return bool(are_plain) and all(are_plain)


def _is_exact_number(tree: Tree, text: str) -> bool:
    value = magnitude(tree)
    return value is not None and ("." not in text or _FEW_DECIMALS % value.denominator == 0)


def _is_algebraic(tree: Tree) -> bool:
    """Says whether it has only numbers and their roots, with no variable, function or pi."""
    return not variables(tree) and not tree.has(sympy.NumberSymbol, sympy.Function)
