"""Puts together the one program that an answer gives, from its blocks of code and the prompt's.

It decides by reading alone. Running several candidates would give the model several tries.
"""

import ast
import re
import textwrap
import warnings

from grpo.rewards.fences import python_blocks

_DEFINITION = re.compile(r"^(?:(?:async )?def|class) +(\w+)|^(\w+) ?= ?lambda\b", re.MULTILINE)
_CODE_LINE = re.compile(r"^(?:(?:async )?def \w+\(|class \w+[(:]|import \w|from [\w.]+ import |@\w)", re.MULTILINE)
_UNINDENTED = re.compile(r"^\S", re.MULTILINE)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_MOST_CUTS = 20  # how many lines of prose may follow the prompt's code


def assemble(answer: str, prompt: str, tests: str) -> tuple[str, ...]:
    """Returns the pieces of source to run in turn: what the program borrows, the program, and later repairs to it."""
    tested = _free_names(ast.parse(tests))
    raw = python_blocks(answer)
    blocks = [textwrap.dedent(block) for block in raw]
    stub = _stub(prompt)
    defining = [index for index, block in enumerate(blocks) if _defined(block) & tested]
    if not defining and stub:
        for block in reversed(raw):
            if program := _continued(stub, block):
                return (program,)
    # With nothing to go by, a block that defines something is still likelier than a usage example.
    main = (defining or [index for index, block in enumerate(blocks) if _defined(block)] or [len(blocks) - 1])[-1]
    if not (tree := _parse(blocks[main])):
        return (blocks[main],)
    earlier, own = _statements(blocks[:main]), _bound_names(tree.body)
    # Only a prompt that leaves a function to write may serve the tests. Another may hold a whole solution.
    given = _statements([_with_body(stub)])[:-1] if stub else _statements(_prompt_code(prompt))
    given = [s for s in given if stub or isinstance(s, _IMPORTS) or not _bound_names([s]) & tested]
    repairs = [s for s in _statements(blocks[main + 1 :]) if isinstance(s, (*_FUNCTIONS, ast.ClassDef))]
    used = _loaded_names(tree)
    repairs = [statement for statement in repairs if _bound_names([statement]) & used]
    used = used.union(*map(_loaded_names, repairs))
    borrowed = _needed([*given, *earlier], (used | tested) - own)
    return (*map(ast.unparse, borrowed), blocks[main], *map(ast.unparse, repairs))


def _parse(source: str) -> ast.Module | None:
    """Returns the tree of source that compiles as a module, or None."""
    with warnings.catch_warnings(action="ignore"):  # they are about the model's code
        try:
            compile(source, "solution", "exec", dont_inherit=True)
            tree = ast.parse(source)
            ast.unparse(tree)  # it has a lower limit on nesting than the compiler
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
    return tree


def _defined(block: str) -> set[str]:
    """Returns the functions and classes that a block defines, even if it doesn't compile."""
    return {found[1] or found[2] for found in _DEFINITION.finditer(block)}


def _loaded_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _free_names(tests: ast.Module) -> set[str]:
    """Returns the names that the tests may expect of the program."""
    names = _loaded_names(tests) - _bound_names([s for s in tests.body if not isinstance(s, _IMPORTS)])
    for node in ast.walk(tests):
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "solution":
            names.add(node.attr)
    return names


def _bound_names(statements: list[ast.stmt]) -> set[str]:
    names: set[str] = set()
    for statement in statements:
        if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
            names.add(statement.name)
        elif isinstance(statement, _IMPORTS):
            names |= {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            names |= {n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return names


def _statements(blocks: list[str]) -> list[ast.stmt]:
    return [statement for block in blocks if (tree := _parse(block)) for statement in tree.body]


def _needed(statements: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    """Returns the last statement that binds each name, and those that they need in turn, in their order."""
    binding = {name: index for index, statement in enumerate(statements) for name in _bound_names([statement])}
    chosen, waiting = set(), [*names, "*"]  # there is no telling what `import *` binds
    while waiting:
        if (index := binding.pop(waiting.pop(), None)) is not None and index not in chosen:
            chosen.add(index)
            waiting += _loaded_names(statements[index])
    return [statements[index] for index in sorted(chosen)]


def _prompt_code(prompt: str) -> list[str]:
    """Returns the prompt's pieces of code, without the prose around them."""
    pieces = []
    for block in python_blocks(prompt):
        if not (start := _CODE_LINE.search(block)):
            continue
        code = (block if _parse(_with_body(block)) else block[start.start() :]).rstrip()
        cuts = [len(code), *reversed([line.start() for line in _UNINDENTED.finditer(code)])][:_MOST_CUTS]
        candidates = (code[:cut].rstrip() for cut in cuts)
        pieces.append(next((candidate for candidate in candidates if _parse(_with_body(candidate))), ""))
    return pieces


def _stub(prompt: str) -> str:
    """Returns the prompt's last code that ends in a function which is still to be written, or an empty string."""
    for code in reversed(_prompt_code(prompt)):
        tree = _parse(_with_body(code))
        last = tree.body[-1] if tree and tree.body else None
        last = last.body[-1] if isinstance(last, ast.ClassDef) else last
        if isinstance(last, _FUNCTIONS) and not any(
            isinstance(node, ast.Return | ast.Yield) for node in ast.walk(last)
        ):
            return re.sub(r"\n[ \t]++raise NotImplementedError.*$", "", code)
    return ""


def _body_margin(code: str) -> str:
    """Returns the indentation of the body of the code's last function."""
    headers = re.findall(r"^([ \t]*+)(?:async )?def ", code, re.MULTILINE)
    return (headers[-1] if headers else "") + ("\t" if "\n\t" in code else "    ")


def _with_body(code: str) -> str:
    return code if _parse(code) else f"{code.rstrip()}\n{_body_margin(code)}pass"


def _continued(stub: str, block: str) -> str | None:
    """Returns the prompt's function with the block as its body, or None if the block is no body."""
    block, margin = block.lstrip("\r\n"), _body_margin(stub)
    is_indented = block.startswith((" ", "\t"))
    if not block.strip() or (not is_indented and _parse(block)):  # a usage example compiles by itself
        return None
    body = _UNINDENTED.split(block, maxsplit=1)[0] if is_indented else block  # without any prose that follows
    # A chat model may leave out the indentation, of all lines or of only the first.
    spellings = [block] * is_indented + [textwrap.indent(textwrap.dedent(body), margin), margin + block.lstrip()]
    return next((program for spelling in spellings if _parse(program := f"{stub}\n{spelling}")), None)
