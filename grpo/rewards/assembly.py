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
_FUNCTION_MARGIN = re.compile(r"^([ \t]*+)(?:async )?def ", re.MULTILINE)
_PLACEHOLDER = re.compile(r"\n[ \t]++raise NotImplementedError.*$")
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\b(?:open|read)\(0")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_MOST_CUTS = 20  # how many lines of prose may follow the prompt's code


def assemble(answer: str, prompt: str, tests: str) -> tuple[str, ...]:
    """Returns the pieces of source to run in turn: what the program borrows, the program, and later repairs to it."""
    tested = free_names(ast.parse(tests))
    indented_blocks = python_blocks(answer)
    blocks = [textwrap.dedent(block) for block in indented_blocks]
    stub = _stub(prompt)
    if stub and not any(_defined(block) & tested for block in blocks):
        for block in reversed(indented_blocks):
            if program := _continued(stub, block):
                return (program,)

    main = _main_block(blocks, tested)
    tree = _parse(blocks[main])
    if not tree:
        return (blocks[main],)
    used = _loaded_names(tree)
    repairs = _repairs(blocks[main + 1 :], used)
    used = used.union(*map(_loaded_names, repairs))
    missing = (used | tested) - bound_names(tree.body)
    available = [*_given(prompt, stub, tested), *_statements(blocks[:main])]
    borrowed = _needed(available, missing)
    return (*map(ast.unparse, borrowed), blocks[main], *map(ast.unparse, repairs))


def assemble_script(answer: str) -> tuple[str, ...]:
    """Returns the pieces of a program that reads standard input: the last block that does, after what it borrows."""
    blocks = [textwrap.dedent(block) for block in python_blocks(answer)]
    compiling = [index for index, block in enumerate(blocks) if _parse(block)]
    reading = [index for index, block in enumerate(blocks) if _READS_INPUT.search(block)]
    main = (reading or compiling or [len(blocks) - 1])[-1]
    tree = _parse(blocks[main])
    missing = _loaded_names(tree) - bound_names(tree.body) if tree else set()
    borrowed = _needed(_statements(blocks[:main]), missing)
    return (*map(ast.unparse, borrowed), blocks[main])


def helpers_for_the_tests(prompt: str, tests: str, entry_point: str | None) -> tuple[str, ...]:
    """Returns the prompt's finished functions that the tests call, with what those need.

    The tests run their own copies, since the program could replace a helper with one that suits it.
    """
    stub = _stub(prompt)
    if stub:
        given = _statements([_with_body(stub)])[:-1]
    elif entry_point:  # then the prompt's code is a preamble, as in LeetCodeDataset, and the task is known by name
        given = _statements(_prompt_code(prompt))
    else:
        return ()
    finished = [
        statement
        for statement in given
        if not isinstance(statement, ast.ClassDef)
        and not _is_unfinished(statement)
        and entry_point not in bound_names([statement])
    ]
    return tuple(map(ast.unparse, _needed(finished, free_names(ast.parse(tests)))))


def _main_block(blocks: list[str], tested: set[str]) -> int:
    """Returns the index of the last block that defines what the tests use."""
    defining_tested = [index for index, block in enumerate(blocks) if _defined(block) & tested]
    if defining_tested:
        return defining_tested[-1]
    # With nothing to go by, a block that defines something is still likelier than a usage example.
    defining = [index for index, block in enumerate(blocks) if _defined(block)]
    return defining[-1] if defining else len(blocks) - 1


def _repairs(later_blocks: list[str], used: set[str]) -> list[ast.stmt]:
    """Returns the later definitions of functions and classes that the program uses."""
    statements = _statements(later_blocks)
    return [statement for statement in statements if isinstance(statement, _DEFINITIONS) and statement.name in used]


def _given(prompt: str, stub: str, tested: set[str]) -> list[ast.stmt]:
    """Returns the prompt's statements that the program may borrow."""
    # Only a prompt that leaves a function to write may serve the tests. Another may hold a whole solution.
    if stub:
        return _statements([_with_body(stub)])[:-1]
    return [
        statement
        for statement in _statements(_prompt_code(prompt))
        if isinstance(statement, _IMPORTS) or not bound_names([statement]) & tested
    ]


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


def _names(tree: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def _loaded_names(tree: ast.AST) -> set[str]:
    return _names(tree, ast.Load)


def free_names(tests: ast.Module) -> set[str]:
    """Returns the names that the tests may expect of the program."""
    own = bound_names([statement for statement in tests.body if not isinstance(statement, _IMPORTS)])
    names = _loaded_names(tests) - own
    for node in ast.walk(tests):
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "solution":
            names.add(node.attr)
    return names


def bound_names(statements: list[ast.stmt]) -> set[str]:
    names: set[str] = set()
    for statement in statements:
        if isinstance(statement, _DEFINITIONS):
            names.add(statement.name)
        elif isinstance(statement, _IMPORTS):
            names |= {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            names |= _names(statement, ast.Store)
    return names


def _statements(blocks: list[str]) -> list[ast.stmt]:
    trees = filter(None, map(_parse, blocks))
    return [statement for tree in trees for statement in tree.body]


def _needed(statements: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    """Returns the last statement that binds each name, and those that they need in turn, in their order."""
    binding = {name: index for index, statement in enumerate(statements) for name in bound_names([statement])}
    chosen = set()
    waiting = [*names, "*"]  # there is no telling what `import *` binds
    while waiting:
        index = binding.pop(waiting.pop(), None)
        if index is not None and index not in chosen:
            chosen.add(index)
            waiting += _loaded_names(statements[index])
    return [statements[index] for index in sorted(chosen)]


def _prompt_code(prompt: str) -> list[str]:
    """Returns the prompt's pieces of code, without the prose around them."""
    pieces = []
    for block in python_blocks(prompt):
        if start := _CODE_LINE.search(block):
            code = block if _parse(_with_body(block)) else block[start.start() :]
            pieces.append(_without_prose_after(code.rstrip()))
    return pieces


def _without_prose_after(code: str) -> str:
    """Cuts the code before one unindented line after another, from the end, until it compiles."""
    line_starts = [line.start() for line in _UNINDENTED.finditer(code)]
    cuts = [len(code), *reversed(line_starts)]
    for cut in cuts[:_MOST_CUTS]:
        candidate = code[:cut].rstrip()
        if _parse(_with_body(candidate)):
            return candidate
    return ""


def _stub(prompt: str) -> str:
    """Returns the prompt's last code that ends in a function which is still to be written, or an empty string."""
    for code in reversed(_prompt_code(prompt)):
        tree = _parse(_with_body(code))
        if tree and tree.body and _is_unfinished(tree.body[-1]):
            return _PLACEHOLDER.sub("", code)
    return ""


def _is_unfinished(statement: ast.stmt) -> bool:
    """Returns whether the statement is a function that returns nothing, or a class that ends in one."""
    if isinstance(statement, ast.ClassDef):
        statement = statement.body[-1]
    if not isinstance(statement, _FUNCTIONS):
        return False
    return not any(isinstance(node, ast.Return | ast.Yield) for node in ast.walk(statement))


def _body_margin(code: str) -> str:
    """Returns the indentation of the body of the code's last function."""
    margins = _FUNCTION_MARGIN.findall(code)
    header_margin = margins[-1] if margins else ""
    one_level = "\t" if "\n\t" in code else "    "
    return header_margin + one_level


def _with_body(code: str) -> str:
    return code if _parse(code) else f"{code.rstrip()}\n{_body_margin(code)}pass"


def _continued(stub: str, block: str) -> str | None:
    """Returns the prompt's function with the block as its body, or None if the block is no body."""
    block = block.lstrip("\r\n")
    is_indented = block.startswith((" ", "\t"))
    if not block.strip() or (not is_indented and _parse(block)):  # a usage example compiles by itself
        return None
    spellings = []
    body = block
    if is_indented:
        spellings.append(block)
        body = _UNINDENTED.split(block, maxsplit=1)[0]  # without any prose that follows
    # A chat model may leave out the indentation, of all lines or of only the first.
    margin = _body_margin(stub)
    spellings.append(textwrap.indent(textwrap.dedent(body), margin))
    spellings.append(margin + block.lstrip())
    for spelling in spellings:
        program = f"{stub}\n{spelling}"
        if _parse(program):
            return program
    return None
