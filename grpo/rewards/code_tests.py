"""Reads tests that are source code, and works out from it which of their names are the program's to define."""

import ast
import builtins
import functools
import re
import sys
from dataclasses import dataclass
from typing import Any

from grpo.rewards.assembly import bound_names, free_names, helpers_for_the_tests
from grpo.sandbox.python import supplied
from grpo.sandbox.python.tester import Tests

_LIST_AS_TEXT = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)
_HUMANEVAL_CHECK = re.compile(r"^def check\(", re.MULTILINE)
_MODULES = {name: name for name in (*sys.stdlib_module_names, "numpy", "pytest", "solution")} | {"np": "numpy"}
_CHANGES_SURROUNDINGS = re.compile(r"patch|environ|chdir|seed")
_STREAMS = {"sys.stdin", "sys.stdout", "sys.stderr"}  # the program's lead to the tests' in any case
_NEED_ONE_PROCESS = {
    *("warns", "recwarn", "deprecated_call", "assertWarns", "assertWarnsRegex"),
    *("caplog", "assertLogs"),
    *("assert_frame_equal", "assert_series_equal"),
}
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

    @functools.cached_property
    def _calls(self) -> list[ast.Call]:
        return [node for node in ast.walk(self._tree) if isinstance(node, ast.Call)]

    @property
    def all_imports(self) -> str:
        """Returns the statements that must work for any program to pass."""
        statements = [node for piece in (self.imports, *self.helpers) for node in ast.parse(piece).body]
        imports = [node for node in statements + self._tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        lines = [line for line in map(ast.unparse, imports) if not re.search(r"\b(solution|__future__)\b", line)]
        return "\n".join(lines)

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

    def obstacle(self) -> str | None:
        """Returns what in the tests would fail even a right program, if anything is known to."""
        definitions = [node for node in ast.walk(self._tree) if isinstance(node, ast.ClassDef)]
        bases = {base.id for definition in definitions for base in definition.bases if isinstance(base, ast.Name)}
        not_the_programs = bound_names([node for node in self._tree.body if not _imports_the_solution(node)])
        not_the_programs |= self._judges_names() | {definition.name for definition in definitions}
        if extended := (bases & self._programs_names()) - not_the_programs:
            return f"extend the program's class {min(extended)}"
        used = {getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(self._tree)}
        needing = sorted(_NEED_ONE_PROCESS & used)
        return f"use `{needing[0]}`" if needing else None

    def for_the_sandbox(self) -> Tests:
        modules = self._modules()
        names = self._programs_names() - modules.keys() - self._judges_names()
        called_with_arguments = [call.func for call in self._calls if call.args or call.keywords]
        return Tests(
            pieces=(self.imports, *self.helpers, self.source),
            programs_names=sorted(names),
            modules=modules,
            tested_classes=[name for name in names if name[0].isupper()],
            node_classes=[node.name for node in self._node_classes()] + list(self._judges_names() & {*supplied.NODES}),
            expects_stop_iteration="StopIteration" in self.source,
            patched=self._patched() if _CHANGES_SURROUNDINGS.search(self.source) else None,
            helper_functions=[function.id for function in called_with_arguments if isinstance(function, ast.Name)],
            has_a_judge=self.has_a_judge,
        )

    def lent_to_the_program(self, program: tuple[str, ...]) -> list[str]:
        """Returns the imports, the tests' classes of nodes, and other classes of data if the program names them."""
        nodes = self._node_classes()
        classes = [
            ast.unparse(definition)
            for definition in self._data_classes()
            if definition in nodes or any(definition.name in piece for piece in program)
        ]
        return [self.imports, "from dataclasses import dataclass, field" if classes else "", *classes]

    def _data_classes(self) -> list[ast.ClassDef]:
        return [node for node in self._tree.body if isinstance(node, ast.ClassDef) and _only_holds_data(node)]

    def _node_classes(self) -> list[ast.ClassDef]:
        """Returns the classes of data that a program can define too, as they need nothing else of the tests."""
        lendable = vars(builtins).keys() | supplied.FOR_ANNOTATIONS.keys() | {"dataclass", "field"}
        nodes = []
        for definition in self._data_classes():
            is_all_fields = not any(isinstance(statement, ast.Assign) for statement in definition.body)
            parameters = {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)}
            needed = free_names(ast.Module([definition], [])) - parameters
            if is_all_fields and needed <= lendable:
                nodes.append(definition)
        return nodes

    def _judges_names(self) -> set[str]:
        """Returns those that the judge supplies to the tests, so that the program can't replace `Counter`."""
        if not self.has_a_judge:
            return set()
        imports = [node for node in ast.walk(self._tree) if isinstance(node, ast.stmt) and _imports_the_solution(node)]
        of_the_program = bound_names(imports) | {self.entry_point}
        if "*" in of_the_program:  # then the task may be to write the nodes
            of_the_program |= supplied.NODES.keys()
        return {*supplied.BY_A_JUDGE, *supplied.NODES} - of_the_program

    def _patched(self) -> list[str]:
        """Returns the dotted names outside the program that `mock.patch` or `monkeypatch.setattr` is given."""
        targets = set()
        for call in self._calls:
            if not ast.unparse(call.func).endswith(("patch", "patch.object", ".setattr")):
                continue
            match call.args:
                case [ast.Constant(str(target)), *_]:
                    targets.add(target)
                case [owner, ast.Constant(str(name)), *_]:
                    targets.add(f"{ast.unparse(owner)}.{name}")
        return sorted(target for target in targets - _STREAMS if not target.startswith("solution."))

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
        innermost = [call for call in self._calls if sum(isinstance(node, ast.Call) for node in ast.walk(call)) == 1]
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
    row_tests = RowTests(imports, helpers_for_the_tests(prompt, source, entry_point), source, entry_point)
    if obstacle := row_tests.obstacle():
        raise ValueError(
            f"the tests {obstacle}, which can't work from outside the program's process. "
            "Leave the row out, or run such tests with grpo.sandbox.run."
        )
    return row_tests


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
