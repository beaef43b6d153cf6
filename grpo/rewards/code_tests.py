"""Reads tests that are source code, and works out from it which of their names are the program's to define."""

import ast
import builtins
import functools
import re
import sys
from dataclasses import dataclass
from typing import Any

from grpo.rewards.assembly import bound_names, free_names, helpers_for_the_tests
from grpo.sandbox.python.tester import Tests

_LIST_AS_TEXT = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)
_HUMANEVAL_CHECK = re.compile(r"^def check\(", re.MULTILINE)
_MODULES = {name: name for name in (*sys.stdlib_module_names, "numpy", "pytest", "solution")} | {"np": "numpy"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class RowTests:
    """Holds one row's tests."""

    imports: str  # for the program too
    helpers: tuple[str, ...]  # the prompt's own functions, which the tests call
    source: str  # the set-up and the tests
    entry_point: str | None

    @functools.cached_property
    def _tree(self) -> ast.Module:
        return ast.parse(self.source)

    @property
    def use_a_framework(self) -> bool:
        """Says whether they have functions or classes that pytest must find and run."""
        for node in ast.walk(self._tree):
            if isinstance(node, _FUNCTIONS) and node.name.startswith(("test", "runTest")):
                return True
        return False

    @property
    def has_a_judge(self) -> bool:
        """Says whether the problem is in LeetCode's style, where the usual imports are supplied."""
        return "Solution" in free_names(self._tree)

    def for_the_sandbox(self) -> Tests:
        modules = self._modules()
        names = self._programs_names() - modules.keys()
        return Tests(
            pieces=(self.imports, *self.helpers, self.source),
            programs_names=sorted(names),
            modules=modules,
            tested_classes=[name for name in names if name[0].isupper()],
            has_a_judge=self.has_a_judge,
        )

    def lent_to_the_program(self, program: tuple[str, ...]) -> list[str]:
        """Returns the imports, and the tests' classes that the program names and that only hold data, such as nodes."""
        classes = [
            ast.unparse(node)
            for node in self._tree.body
            if isinstance(node, ast.ClassDef)
            and _only_holds_data(node)
            and any(node.name in piece for piece in program)
        ]
        return [self.imports, "from dataclasses import dataclass, field" if classes else "", *classes]

    def _modules(self) -> dict[str, str]:
        """Returns the modules that the tests expect the program to have imported. They get the real ones."""
        dotted = {
            node.value.id
            for node in ast.walk(self._tree)
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
        }
        return {name: _MODULES[name] for name in dotted if name in _MODULES}

    def _programs_names(self) -> set[str]:
        """Leaves out built-in names, or the program could replace `abs`, unless the task is to write one."""
        names = free_names(self._tree)
        if self.entry_point in names:
            return (names - vars(builtins).keys()) | {self.entry_point or ""}
        local = {node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
        local |= {node.arg for node in ast.walk(self._tree) if isinstance(node, ast.arg)}
        imported = bound_names([node for node in self._tree.body if not _imports_the_solution(node)])
        if names - vars(builtins).keys() - self._modules().keys() - local - imported:
            return names - vars(builtins).keys()
        return names & self._innermost_calls()

    def _innermost_calls(self) -> set[str]:
        """Returns the functions that are called with no other call among their arguments."""
        calls = [node for node in ast.walk(self._tree) if isinstance(node, ast.Call)]
        innermost = [call for call in calls if sum(isinstance(node, ast.Call) for node in ast.walk(call)) == 1]
        return {call.func.id for call in innermost if isinstance(call.func, ast.Name)}


def read(given: str | list[str] | None, row: dict[str, Any], prompt: str) -> RowTests | None:
    """Returns None for a row without tests. It raises on broken ones, which are no reason for a 0."""
    imports = _source(row.get("test_imports"), "test_imports")
    set_up = _source(row.get("test_setup_code"), "test_setup_code")
    tests = _source(given, "tests")
    if not tests:
        return None
    entry_point = row.get("entry_point")
    if entry_point and _HUMANEVAL_CHECK.search(tests):
        tests = f"{tests}\ncheck({entry_point})"
    source = f"{set_up}\n{tests}"
    return RowTests(imports, helpers_for_the_tests(prompt, source, entry_point), source, entry_point)


def _source(code: str | list[str] | None, name: str) -> str:
    if isinstance(code, str) and _LIST_AS_TEXT.fullmatch(code):  # as a CSV file holds a list
        code = ast.literal_eval(code)
    source = "\n".join(code) if isinstance(code, list | tuple) else code or ""
    compile(source, f"the row's {name}", "exec")
    return source.strip()


def _only_holds_data(definition: ast.ClassDef) -> bool:
    """Says whether a class has no public method, and so can't be a reference solution."""
    methods = [node.name for node in definition.body if isinstance(node, _FUNCTIONS)]
    return not definition.bases and set(methods) <= {"__init__", "__repr__", "__str__", "__eq__", "__lt__", "__hash__"}


def _imports_the_solution(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "solution"
