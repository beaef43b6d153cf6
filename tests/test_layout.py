"""The rules of docs/explanation/code.md that import-linter can't see."""

import ast
from pathlib import Path

from grpo.storage.paths import RunPaths
from tests.support.project import ROOT

PACKAGE = ROOT / "grpo"


def test_the_manual_names_each_module_at_the_top_of_the_package():
    table = (ROOT / "docs" / "explanation" / "code.md").read_text()
    modules = {file.name for file in PACKAGE.glob("*.py")} - {"__init__.py"}
    assert [name for name in modules if f"`{name}`" not in table] == []


def test_only_storage_builds_paths_in_the_run_folder():
    names = {path.name for path in vars(RunPaths("run")).values()} - {"run"}
    assert {"metrics.jsonl", "logs", "token"} < names
    found = [
        f"{file.relative_to(ROOT)}:{node.lineno}"
        for file in PACKAGE.rglob("*.py")
        if file.parent.name != "storage"
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and isinstance(node.right, ast.Constant)
        if Path(str(node.right.value)).parts[0] in names
    ]
    assert found == []
