"""Runs the model's program in its sandbox, in one of three ways. Nothing here is trusted: the program can change it."""

import atexit  # noqa: TID251 (it is the program that may use it)
import builtins
import contextlib
import functools
import gc
import io
import json
import os
import resource
import sys
import threading
import types
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from grpo.sandbox.python import supplied, surroundings
from grpo.sandbox.python.peer import Peer
from grpo.sandbox.python.values import Nodes

_STACK_BYTES = 128 * 2**20  # contests allow deep recursion; the kernel leaves this much room for a stack to grow
_JUDGES_RECURSION_LIMIT = 50_000
_MOST_PRINTED_BYTES = 1 << 20  # in one call, for the tests to see


class Program(TypedDict):
    """Describes a program for its sandbox."""

    pieces: tuple[str, ...]  # of source, run in turn
    has_a_judge: bool  # its data set's judge supplies the usual imports


def run_as_a_script(program: Program) -> int:
    """Runs a program that reads standard input, and ends as Python would."""
    open_standard_streams()
    module = _empty_module("__main__", program)
    code = 0
    try:
        _run(program, module)
    except SystemExit as request:
        code = int(request.code not in (None, 0))
    threading._shutdown()  # type: ignore[attr-defined]  # it waits for threads, in which programs get a larger stack
    atexit._run_exitfuncs()
    _flush(sys.stdout)  # which may be an object of the program's, and need its variables
    vars(module).clear()  # which flushes the files that the program has left open
    gc.collect()
    _flush(sys.__stdout__)
    return code


def _flush(stream: Any) -> None:
    with contextlib.suppress(ValueError):  # the program has closed it, or taken its buffer
        stream.flush()


def call_a_function(payload: tuple[Program, str, list[Any]]) -> int:
    """Calls a function, or a method of the class `Solution`, and prints its result as JSON."""
    program, name, arguments = payload
    result_file = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # for what the program prints
    open_standard_streams()
    module = _empty_module("solution", program)
    _run(program, module)
    is_a_method = hasattr(getattr(module, "Solution", None), name)
    function = getattr(module.Solution() if is_a_method else module, name)
    with result_file:
        json.dump(function(*arguments), result_file, default=_as_json)
    return 0


def serve_the_tests(payload: tuple[Program, list[str]]) -> int:
    """Loads the program, and then does what the tests' process asks."""
    program, node_classes = payload
    open_standard_streams()
    module = _empty_module("solution", program)  # not __main__, so that its example code is skipped
    printed = io.BytesIO()
    capture = io.TextIOWrapper(printed, "utf-8", "replace", write_through=True)
    sys.stdout = capture

    def take_printed() -> str:
        text = printed.getvalue()[:_MOST_PRINTED_BYTES].decode(errors="replace")
        printed.seek(0)
        printed.truncate()
        return text

    names = ChainMap(vars(module), supplied.NODES)
    services: dict[str, Callable[..., Any]] = {
        **surroundings.SERVICES,
        "global": names.__getitem__,
        "attribute": functools.partial(getattr, module),
        "set an attribute": functools.partial(setattr, module),
        "delete an attribute": functools.partial(delattr, module),
    }
    peer = Peer(services, Nodes(node_classes, names.get), printed=take_printed)
    _run(program, module)
    take_printed()
    sys.stdin = _InputOfTheTests(peer)
    peer.serve()
    return 0


class _InputOfTheTests(io.TextIOBase):
    """Reads from the tests' process, since tests replace `input` or `sys.stdin` there."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return str(self._peer.ask("read a line"))

    def read(self, size: int | None = -1, /) -> str:
        return str(self._peer.ask("read all"))


def open_standard_streams() -> None:
    """Replaces the server's, which know the wrong things about their files."""
    sys.stdin = sys.__stdin__ = os.fdopen(0, encoding="utf-8", closefd=False)  # type: ignore[misc]
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", encoding="utf-8", closefd=False)  # type: ignore[misc]
    sys.set_int_max_str_digits(0)


def _empty_module(name: str, program: Program) -> types.ModuleType:
    """Prepares this process for the program, and returns the module to run it in."""
    _, most = resource.getrlimit(resource.RLIMIT_STACK)
    if most == resource.RLIM_INFINITY or most >= _STACK_BYTES:
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, most))
    given = supplied.FOR_ANNOTATIONS
    if program["has_a_judge"]:
        given = supplied.BY_A_JUDGE | supplied.NODES
        sys.setrecursionlimit(_JUDGES_RECURSION_LIMIT)
    vars(builtins).update(given | vars(builtins))  # so the program's own names come first, and `pow` stays Python's
    module = types.ModuleType(name)
    module.__file__ = f"{name}.py"
    sys.modules[name] = module
    sys.argv = [module.__file__]
    return module


def _run(program: Program, module: types.ModuleType) -> None:
    for piece in program["pieces"]:  # compiled apart, as each may start with an import from __future__
        exec(compile(piece, "solution", "exec", dont_inherit=True), vars(module))


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's
        return value.tolist()
    if isinstance(value, Iterator | range) or type(value).__name__ == "deque":
        return list(value)
    raise TypeError(f"a {type(value).__name__} can't be a test's output")
