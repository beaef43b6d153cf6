"""Decides whether an answer solves a problem of reasoning-gym.

Each data set's own scorer decides, and only full marks count. There are two exceptions. Some scorers give full marks
to wrong answers, and are replaced here. Others run the answer as Python, and get nothing but a plain formula.
"""

import ast
import copy
import functools
import inspect
import json
import operator
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

_FULL_MARKS = 1 - 1e-9
_RUNS_THE_ANSWER = re.compile(r"\b(?:eval|exec|parse_expr|sympify)\(\s*answer")
_FUNCTIONS = {"exp", "log", "ln", "sqrt", "Abs", "sin", "cos", "tan", "sec", "csc", "cot", "asin", "acos", "atan"}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:/\d+|[eE][-+]?\d{1,3})?")
_LONGEST_FORMULA = 5000
_HIGHEST_POWER = 200


@dataclass(frozen=True)
class Problem:
    """Holds one problem, with the name and the arguments of its data set."""

    name: str
    args: dict[str, Any]
    answer: Any  # None where there are many
    metadata: dict[str, Any]


def is_right(answer: str, problem: Problem) -> bool:
    if not answer:
        return False
    if problem.answer is not None and answer == str(problem.answer).strip():
        return True
    scorer, runs_the_answer = _scorer(problem.name, json.dumps(problem.args))
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about the model's answer
            if problem.name in _OWN_CHECKS:
                return _OWN_CHECKS[problem.name](answer, problem)
            if runs_the_answer and _highest_power(_formula(answer)) > _HIGHEST_POWER:
                return False
            entry = {"answer": problem.answer, "metadata": copy.deepcopy(problem.metadata)}  # some scorers change it
            return bool(scorer(answer, entry) >= _FULL_MARKS) and not _repeats_a_premise(answer, problem)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError):
        return False  # scorers raise these on an answer that they can't read


@functools.cache
def _scorer(name: str, args: str) -> tuple[Callable[[str, dict[str, Any]], float], bool]:
    """Returns a data set's scorer, and whether that runs the answer as Python."""
    import pydantic
    from reasoning_gym.factory import DATASETS, create_dataset

    _, config = DATASETS[name]
    kinds = config.__annotations__
    given = {key: value for key, value in json.loads(args).items() if value is not None}
    typed = {key: pydantic.TypeAdapter(kinds.get(key, Any)).validate_python(value) for key, value in given.items()}
    scorer = create_dataset(name, seed=0, size=1, **typed).score_answer
    return scorer, bool(_RUNS_THE_ANSWER.search(inspect.getsource(scorer)))


def _formula(answer: str) -> ast.expr:
    if len(answer) > _LONGEST_FORMULA or "#" in answer:
        raise ValueError("it is no plain formula")
    return ast.parse(answer, mode="eval").body


def _highest_power(node: ast.expr) -> float:
    """Returns the highest power that the formula raises a number to. Raises ValueError if it is more than a formula."""
    match node:
        case ast.Constant(int() | float()):
            return 1
        case ast.Name(name) if len(name) == 1 or name == "pi":
            return 1
        case ast.UnaryOp(ast.USub() | ast.UAdd(), operand):
            return _highest_power(operand)
        case ast.Call(ast.Name(function), [argument], []) if function in _FUNCTIONS:
            return _highest_power(argument)
        case ast.BinOp(base, ast.Pow(), exponent):
            return _highest_power(base) * max(abs(float(_value(exponent, unknown=1))), 1)
        case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
            return max(_highest_power(left), _highest_power(right))
    raise ValueError("it is no plain formula")


def _value(node: ast.expr, unknown: int | None = None) -> Fraction:
    """Works out a formula of + - * and /, in which a letter stands for `unknown`. Raises ValueError for any other."""
    match node:
        case ast.Constant(int(number) | float(number)) if not isinstance(number, bool):
            return Fraction(number)
        case ast.Name(name) if len(name) == 1 and unknown:
            return Fraction(unknown)
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, unknown)
        case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
            result: Fraction = _ARITHMETIC[type(operation)](_value(left, unknown), _value(right, unknown))
            return result
    raise ValueError("it is no arithmetic")


def _number(text: Any) -> Fraction:
    plain = str(text).replace(",", "").strip()
    if not _PLAIN_NUMBER.fullmatch(plain):
        raise ValueError("it is no number")
    return Fraction(plain)


def _reaches_the_target(answer: str, problem: Problem) -> bool:
    formula = _formula(answer)
    used = [node.value for node in ast.walk(formula) if isinstance(node, ast.Constant)]
    is_on_target = _value(formula) == problem.metadata.get("target", 24)
    return is_on_target and sorted(map(repr, used)) == sorted(map(repr, problem.metadata["numbers"]))


def _is_the_same_word(answer: str, problem: Problem) -> bool:
    return answer.replace(" ", "").casefold() == str(problem.answer).replace(" ", "").casefold()


def _is_the_same_number(answer: str, problem: Problem) -> bool:
    return _number(answer) == _number(problem.answer)


def _is_nearly_the_same_number(answer: str, problem: Problem) -> bool:
    gold = _number(problem.answer)
    return abs(_number(answer) - gold) <= min(Fraction(1, 10_000), gold / 10)


def _is_the_same_list(answer: str, problem: Problem) -> bool:
    given, gold = (json.loads(text.replace("'", '"')) for text in (answer, problem.answer))
    return isinstance(given, list) and list(map(_number, given)) == list(map(_number, gold))


def _is_a_listed_solution(answer: str, problem: Problem) -> bool:
    return answer in problem.metadata["valid_answers"]


def _repeats_a_premise(answer: str, problem: Problem) -> bool:
    """Says whether a conclusion is only a copy of a premise, which propositional_logic would accept."""
    premises = problem.metadata["premises"] if problem.name == "propositional_logic" else []
    answer_alone, *others = (re.sub(r"[\s()]", "", text) for text in (answer, *premises))
    return answer_alone in others


# With each, what the data set's own scorer gives full marks.
_OWN_CHECKS: dict[str, Callable[[str, Problem], bool]] = {
    "coin_flip": _is_nearly_the_same_number,  # "0" for 0.25
    "countdown": _reaches_the_target,  # operators that the problem does not allow
    "figlet_font": _is_the_same_word,  # a word's first ten letters
    "game_of_life_halting": _is_the_same_word,  # any text
    "gsm_symbolic": _is_the_same_number,  # a hedge, and the number with the wrong sign
    "n_queens": _is_a_listed_solution,  # it runs any other answer as Python
    "number_sorting": _is_the_same_list,  # numbers that are off by 1
    "puzzle24": _reaches_the_target,  # other numbers than the problem's, and 24.9
}
