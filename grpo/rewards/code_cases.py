"""Reads tests that are pairs of an input and an output, and compares a program's output with the expected one.

It knows the layouts of APPS, TACO, CodeContests and LiveCodeBench.
"""

import ast
import base64
import binascii
import io
import json
import math
import pickle
import re
import zlib
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn

# Without a column `tests`, all of these that the data has are used.
COLUMNS = (
    "input_output",  # APPS and TACO
    *("public_tests", "private_tests", "generated_tests"),  # CodeContests
    *("public_test_cases", "private_test_cases"),  # LiveCodeBench
)
_TOLERANCE = 1e-6  # absolute or relative, as most contests have it
_MOST_UNPACKED_BYTES = 1 << 30
_LOOKS_LIKE_CASES = re.compile(r"""\s*(\[\s*)?\{\s*["']|\s*\[\s*\]\s*$""")
_PACKED = re.compile(r"e[AFJN][A-Za-z0-9+/]{14,}={0,2}")  # zlib's header, in base64
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_LAYOUTS = 'Write them as {"inputs": [...], "outputs": [...]}, or as [{"input": ..., "output": ...}].'


@dataclass(frozen=True)
class Case:
    """Is one input of a program, with the output that it must give."""

    given: Any  # the text of standard input, or the list of a function's arguments
    expected: Any  # the text of standard output, or the function's result
    function: str | None = None
    may_be_wrapped: bool = False  # APPS and TACO put many results into a list of one

    @property
    def expects_something(self) -> bool:
        return bool(self.function or self.expected.strip())

    def is_met_by(self, printed: str) -> bool:
        """Takes what the program printed, which for a function is its result as JSON."""
        if not self.function:
            words = printed.split()
            expected = self.expected.split()
            return words == expected or (len(words) == len(expected) and all(map(_is_same_word, words, expected)))
        try:
            result = json.loads(printed, parse_int=_long_integer)
        except (ValueError, RecursionError):
            return False
        return _is_same_value(result, self.expected) or (
            self.may_be_wrapped and _is_same_value([result], self.expected)
        )


def read(given: list[Any], row: dict[str, Any]) -> list[Case] | None:
    """Returns the cases in the row's columns of tests, or None if the tests are source code."""
    parsed = [_parsed(value) for value in given]
    if any(_is_source(value) for value in parsed):
        return None
    function = _function_of(row)
    return [case for value in parsed if value for case in _cases(value, function)]


def _is_source(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, str) and bool(first.strip())


def _parsed(value: Any) -> Any:
    """Returns the object that text stands for. Source code, and what is an object already, stay as they are."""
    if not isinstance(value, str):
        return value
    if _PACKED.fullmatch(value):
        value = _unpacked(value)
    if not _LOOKS_LIKE_CASES.match(value):
        return value.strip()
    try:
        return json.loads(value, parse_int=_long_integer)
    except ValueError as error:
        try:
            return ast.literal_eval(value.strip())  # as pandas writes an object into a CSV file
        except (ValueError, SyntaxError):
            raise ValueError(f"the row's tests are no JSON: {error}. {_LAYOUTS}") from None


def _long_integer(digits: str) -> int:
    """Reads a number of any length. `int` refuses over 4,300 digits, and APPS has longer ones."""
    return int(digits) if len(digits) < 1000 else int(Decimal(digits))


class _TextOnly(pickle.Unpickler):
    """Unpickles without running any code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, where only text may be")


def _unpacked(text: str) -> str:
    """Returns LiveCodeBench's private tests, which are JSON that is pickled, compressed and put into base64."""
    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_UNPACKED_BYTES)
        return str(_TextOnly(io.BytesIO(pickled)).load())
    except (binascii.Error, zlib.error, pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"the row's tests look compressed, but can't be unpacked: {error}") from None


def _function_of(row: dict[str, Any]) -> str | None:
    metadata = row.get("metadata")
    if isinstance(metadata, str) and _LOOKS_LIKE_CASES.match(metadata):
        metadata = _parsed(metadata)
    return metadata.get("func_name") if isinstance(metadata, dict) else None


def _cases(tests: Any, function: str | None) -> list[Case]:
    match tests:
        case {"inputs": [*inputs], "outputs": [*outputs]} | {"input": [*inputs], "output": [*outputs]}:
            if len(inputs) != len(outputs):
                raise ValueError(f"the row's tests have {len(inputs)} inputs and {len(outputs)} outputs")
            name = tests.get("fn_name") or function
            return [_case(given, expected, name) for given, expected in zip(inputs, outputs, strict=True)]
        case {"input": given, "output": expected}:
            is_a_call = tests.get("testtype") in ("functional", None)
            if tests.get("testtype") == "functional" and not function:
                raise ValueError("the row's tests call a function, but its `metadata` has no `func_name`")
            return [_case(given, expected, function if is_a_call else None)]
        case [*listed] if all(isinstance(case, dict) for case in listed):
            return [case for one in listed for case in _cases(one, function)]
    raise ValueError(f"the row's tests are in no layout that is known. {_LAYOUTS}")


def _case(given: Any, expected: Any, function: str | None) -> Case:
    if not function:
        return Case(_as_lines(given), _as_lines(expected))
    if not function.isidentifier():
        raise ValueError(f"the row's tests call {function!r}, which is no function's name")
    if isinstance(given, str):  # LiveCodeBench has a line of JSON for each argument
        arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
        return Case(arguments, json.loads(expected) if isinstance(expected, str) else expected, function)
    arguments = list(map(_with_whole_numbers_as_keys, given if isinstance(given, list) else [given]))
    return Case(arguments, expected, function, may_be_wrapped=True)


def _as_lines(value: Any) -> str:
    text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
    return text.replace("\r\n", "\n").removesuffix("\n") + "\n"


def _with_whole_numbers_as_keys(value: Any) -> Any:
    """Undoes JSON's turning of keys into text, as the judge of APPS does."""
    if isinstance(value, dict) and all(re.fullmatch(r"-?\d+", key) for key in value):
        return {int(key): held for key, held in value.items()}
    return value


def _is_same_word(word: str, expected: str) -> bool:
    """Allows a relative tolerance only where the expected number has decimals, or a large whole one could be off."""
    if word == expected or (expected.lower() in ("yes", "no") and word.lower() == expected.lower()):
        return True
    if not (_NUMBER.fullmatch(word) and _NUMBER.fullmatch(expected)):
        return False
    if "." in expected:
        return _is_close(float(word), float(expected))
    has_decimals = "." in word or "e-" in word  # 3.0 is 3, but a string of digits keeps its zeros
    return has_decimals and abs(Decimal(word) - Decimal(expected)) <= _TOLERANCE


def _is_same_value(result: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        return isinstance(result, list) and len(result) == len(expected) and all(map(_is_same_value, result, expected))
    if isinstance(expected, dict):
        has_its_keys = isinstance(result, dict) and result.keys() == expected.keys()
        return has_its_keys and all(_is_same_value(result[key], held) for key, held in expected.items())
    if isinstance(expected, float) and isinstance(result, int | float) and abs(result) < 1e300:
        return _is_close(result, expected)
    return bool(result == expected)


def _is_close(number: float, expected: float) -> bool:
    return math.isfinite(expected) and math.isclose(number, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
