"""Runs a row's tests in a sandbox of their own, beside the program's. The exit code is the verdict."""

import builtins
import importlib
import sys
import types
from collections import ChainMap
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from grpo.sandbox.python import supplied
from grpo.sandbox.python.peer import Peer
from grpo.sandbox.python.program import open_standard_streams
from grpo.sandbox.python.stand_ins import Leeway
from grpo.sandbox.python.surroundings import Mirror
from grpo.sandbox.python.values import Nodes


class Tests(TypedDict):
    """Describes a row's tests for their sandbox."""

    pieces: tuple[str, ...]  # of source, run in turn
    programs_names: list[str]  # those that the tests take from the program; it can replace no other
    modules: dict[str, str]  # by the name that the tests use without importing it
    tested_classes: list[str]
    node_classes: list[str]  # those whose objects cross as copies
    expects_stop_iteration: bool
    patched: list[str] | None  # the dotted names that they may replace; None if they change nothing around them
    helper_functions: list[str]  # they are named like tests, but the source itself calls them with arguments
    has_a_judge: bool  # their data set's judge supplies the usual imports


class _Names(dict[str, Any]):
    """Is the tests' built-in names. Behind them it looks into the program, each time, since a variable may change."""

    def __init__(self, peer: Peer, tests: Tests) -> None:
        super().__init__()
        self._peer = peer
        self._modules = tests["modules"]
        # Without a judge, `gcd` or `Counter` may be the very thing that the program was to define.
        supplied_names = supplied.BY_A_JUDGE | supplied.NODES if tests["has_a_judge"] else {}
        self._defaults = supplied_names | vars(builtins)
        self.update({name: held for name, held in self._defaults.items() if name not in tests["programs_names"]})

    def __missing__(self, name: str) -> Any:
        if name in self._modules:
            return importlib.import_module(self._modules[name])
        try:
            return self._peer.ask("global", name)
        except KeyError:
            return self._defaults[name]


def main(tests: Tests) -> int:
    return run(tests, lambda _: True)


def run(tests: Tests, collected_tests_pass: Callable[[types.ModuleType], bool]) -> int:
    """Runs the tests' source as a script, and then has the functions and classes of tests in it run."""
    open_standard_streams()
    module = types.ModuleType("__main__")
    peer = _connect(tests, module)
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


def _connect(tests: Tests, module: types.ModuleType) -> Peer:
    def pass_on_changes() -> None:
        if mirror:
            mirror.pass_on_changes()

    services = {"read a line": _read_a_line, "read all": lambda: sys.stdin.read()}
    nodes = Nodes(tests["node_classes"], ChainMap(vars(module), supplied.NODES).get)
    leeway = Leeway(tests["tested_classes"], tests["expects_stop_iteration"])
    peer = Peer(services, nodes, leeway, pass_on_changes)
    mirror = None if tests["patched"] is None else Mirror(peer.ask, tests["patched"])
    return peer


def _solution(peer: Peer, tests: Tests) -> types.ModuleType:
    """Returns the module from which tests may import the program's names, and in which they may replace them."""

    class Solution(types.ModuleType):
        """Stands in for the program's module."""

        def __getattr__(self, name: str) -> Any:
            if name == "__all__":
                return [name for name in tests["programs_names"] if hasattr(self, name)]
            if name.startswith("__"):
                raise AttributeError(name)
            return peer.ask("attribute", name)

        def __setattr__(self, name: str, value: Any) -> None:
            peer.ask("set an attribute", name, value)

        def __delattr__(self, name: str) -> None:
            peer.ask("delete an attribute", name)

    return Solution("solution")


def _read_a_line() -> str:
    try:
        return f"{builtins.input()}\n"
    except EOFError:
        return ""
