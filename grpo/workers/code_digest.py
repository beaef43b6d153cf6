"""Hashes users' code without running it, so that a resume notices an edit. Comments and docstrings don't count."""

import ast
import hashlib
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from grpo.types import OBJECT_DIGEST_FILE, OBJECT_FILE

_MAX_FILES = 200


def digest_of(uses: Iterable[str]) -> str | None:
    """Takes names such as `file.py:name` or `package.module:name`. Returns None if none of them is a user's code.

    The hash covers each file, and the files near it that it imports.
    """
    texts = [text for use in uses for text in _texts_of(use.rpartition(":")[0] or use)]
    return hashlib.sha256(b"\0".join(texts)).hexdigest()[:16] if texts else None


def _texts_of(source: str) -> list[bytes]:
    if source.endswith(OBJECT_FILE):
        digest = Path(source).with_name(OBJECT_DIGEST_FILE)
        return [digest.read_bytes()] if digest.is_file() else []
    if source.endswith(".py"):
        return _with_imports([Path(source)] if Path(source).is_file() else [], Path(source).parent)
    for root in map(Path, [*sys.path, "."]):
        if file := _module_file(root, source):
            return _with_imports([file], Path.cwd())
    return []


def _with_imports(files: list[Path], root: Path) -> list[bytes]:
    """Returns the code of the files, and of those under `root` that they import. The list grows as it is read."""
    texts = []
    for file in files:
        try:
            with warnings.catch_warnings(action="ignore"):  # the worker that imports the file shows them
                tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):  # that worker reports this too, with the line
            continue
        texts.append(ast.unparse(_WithoutDocstrings().visit(tree)).encode())
        for imported in _imported_files(tree, file, root):
            if imported not in files and len(files) < _MAX_FILES:
                files.append(imported)
    return texts


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _imported_files(tree: ast.AST, file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found = [_module_file(root, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folder = file.parent.joinpath(*[".."] * (node.level - 1)).resolve() if node.level else root
            package = node.module or ""
            modules = [package, *(f"{package}.{alias.name}" for alias in node.names)]
            found = [_module_file(folder, module) for module in modules]
        else:
            continue
        yield from filter(None, found)


def _module_file(root: Path, module: str) -> Path | None:
    if module.partition(".")[0] == "grpo":  # an upgrade of grpo is no edit
        return None
    path = root.joinpath(*module.split("."))
    return next(filter(Path.is_file, [path / "__init__.py", Path(f"{path}.py")]), None)
