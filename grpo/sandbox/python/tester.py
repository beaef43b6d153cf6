"""Runs a row's tests in a sandbox of their own, beside the program's. The exit code is the verdict."""

import builtins
import importlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from grpo.sandbox.python import supplied
from grpo.sandbox.python.peer import Peer
from grpo.sandbox.python.program import open_standard_streams


class Tests(TypedDict):
    """Describes a row's tests for their sandbox."""

    pieces: tuple[str, ...]  # of source, run in turn
    programs_names: list[str]  # those that the tests take from the program; it can replace no other
    modules: dict[str, str]  # by the name that the tests use without importing it
    tested_classes: list[str]
    has_a_judge: bool  # their data set's judge supplies the usual imports


class _Names(dict[str, Any]):
    """Is the tests' built-in names. Behind them it looks into the program, each time, since a variable may change."""

    def __init__(self, peer: Peer, tests: Tests) -> None:
        super().__init__({name: held for name, held in vars(builtins).items() if name not in tests["programs_names"]})
        self._peer = peer
        self._tests = tests

    def __missing__(self, name: str) -> Any:
        if name in self._tests["modules"]:
            return importlib.import_module(self._tests["modules"][name])
        try:
            return self._peer.ask("global", name)
        except KeyError:
            # Without a judge, `gcd` or `Counter` may be the very thing that the program was to define.
            given = supplied.BY_A_JUDGE if self._tests["has_a_judge"] else {}
            return (given | vars(builtins))[name]


def main(tests: Tests) -> int:
    return run(tests, lambda _: True)


def run(tests: Tests, collected_tests_pass: Callable[[types.ModuleType], bool]) -> int:
    """Runs the tests' source as a script, and then has the functions and classes of tests in it run."""
    open_standard_streams()
    peer = Peer({"read a line": _read_a_line, "read all": lambda: sys.stdin.read()}, tests["tested_classes"])
    module = types.ModuleType("__main__")
    module.__file__ = str(Path.home() / "test_program.py")
    vars(module)["__builtins__"] = _Names(peer, tests)
    sys.modules["__main__"] = module
    sys.modules["solution"] = _solution(peer, tests)
    sys.argv = [module.__file__]
    try:
        for piece in tests["pieces"]:
            exec(compile(piece, module.__file__, "exec", dont_inherit=True), vars(module))
    except SystemExit as request:
        if peer.is_theirs(request) or request.code not in (None, 0):
            return 1
    return 0 if collected_tests_pass(module) else 1


def _solution(peer: Peer, tests: Tests) -> types.ModuleType:
    """Returns the module from which tests may import the program's names."""

    def attribute(name: str) -> Any:
        if name == "__all__":
            return [name for name in tests["programs_names"] if hasattr(module, name)]
        if name.startswith("__"):
            raise AttributeError(name)
        return peer.ask("attribute", name)

    module = types.ModuleType("solution")
    vars(module)["__getattr__"] = attribute
    return module


def _read_a_line() -> str:
    try:
        return f"{builtins.input()}\n"
    except EOFError:
        return ""
