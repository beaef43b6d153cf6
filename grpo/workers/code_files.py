"""Finds the files that a piece of users' code is made of, without running it."""

import ast
import hashlib
import itertools
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from grpo.types import OBJECT_DIGEST_FILE, OBJECT_FILE

_MAX_FILES = 200


class CodeFiles:
    """Holds the file that a setting names, and the files near it that this one imports."""

    def __init__(self, use: str) -> None:
        """Takes `file.py:name`, `package.module:name`, or a script's path."""
        source = use.rpartition(":")[0] or use
        self._root = Path(source).parent if source.endswith(".py") else Path.cwd()  # where its imports are found
        self.code: list[bytes] = []  # of each file, without comments and docstrings
        self._imported_names: set[str] = set()  # of the modules and packages in the root
        if source.endswith(OBJECT_FILE):
            digest = Path(source).with_name(OBJECT_DIGEST_FILE)
            self.code = [digest.read_bytes()] if digest.is_file() else []
        elif source.endswith(".py"):
            self._read([Path(source)])
        else:
            self._imported_names.add(source.partition(".")[0])
            found = (_module_file(Path(folder), source) for folder in [*sys.path, "."])
            self._read(list(itertools.islice(filter(None, found), 1)))

    def clashes_with(self, other: "CodeFiles") -> bool:
        """Says whether, in one process, either could get a file from the other's folder in place of its own."""
        if self._root == other._root:
            return False
        return self._imports_a_name_in(other._root) or other._imports_a_name_in(self._root)

    def _imports_a_name_in(self, folder: Path) -> bool:
        return any((folder / name).is_dir() or (folder / f"{name}.py").exists() for name in self._imported_names)

    def _read(self, files: list[Path]) -> None:
        for file in files:  # the list grows as it is read
            try:
                with warnings.catch_warnings(action="ignore"):  # the worker that imports the file shows them
                    tree = ast.parse(file.read_bytes())
            except (OSError, SyntaxError, ValueError):  # that worker reports this too, with the line
                continue
            self.code.append(ast.unparse(_WithoutDocstrings().visit(tree)).encode())
            for imported in _imported_files(tree, file, self._root):
                if imported.is_relative_to(self._root):
                    self._imported_names.add(imported.relative_to(self._root).parts[0].removesuffix(".py"))
                if imported not in files and len(files) < _MAX_FILES:
                    files.append(imported)


def digest_of(uses: Iterable[str]) -> str | None:
    """Returns a hash by which a resume notices an edit of the code, or None if no user's code is named."""
    code = [text for use in uses for text in CodeFiles(use).code]
    return hashlib.sha256(b"\0".join(code)).hexdigest()[:16] if code else None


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
