"""Pays for the start-up of `python script.py` once, and not in each episode.

Nearly all of that time goes to importing libraries. So the launcher imports those that the script begins with, and an
episode runs the script in a fork. The script and the user's own modules still run afresh each time.
"""

import ast
import atexit  # noqa: TID251 (the script's own)
import contextlib
import gc
import importlib.util
import os
import runpy
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Collection, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import psutil

from grpo.sandbox.wire import SIGNALS_OF_A_JOB

_WITHOUT_EFFECT = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def can_be_forked(command: list[str], variables: Collection[str]) -> bool:
    """Imports the command's libraries, and says whether a fork then acts as a new process would.

    `variables` are those that each episode sets.
    """
    arguments = _script_and_arguments(command)
    if not arguments:
        return False
    script = Path(arguments[0]).resolve()
    threads = psutil.Process().num_threads()
    try:
        with _noting_reads_of(variables) as read:
            _import_libraries(script, script.parent, set())
    except (Exception, SystemExit) as error:  # noqa: BLE001 (the script's own process will report it)
        return _starts_afresh(f"importing its libraries raised {error!r}")
    if read:
        return _starts_afresh(f"one of its libraries reads {read[0]} as it is imported")
    if psutil.Process().num_threads() > threads:
        return _starts_afresh("one of its libraries starts a thread as it is imported")
    for name in list(sys.modules):
        if "." not in name and _file_beside(name, script.parent):
            return _starts_afresh(f"its module {name} has the name of one that is already imported")
    return True


def _starts_afresh(why: str) -> bool:
    print(f"The agent's script starts in a new interpreter for each episode, as {why}.", flush=True)
    return False


def _script_and_arguments(command: list[str]) -> list[str]:
    """Returns the words from the script on, or none unless the command runs a script with this process's Python."""
    program = Path(shutil.which(command[0]) or "").absolute()
    is_this_python = program.parent == Path(sys.executable).parent and program.samefile(sys.executable)
    words = command[2:] if command[1:2] == ["-u"] else command[1:]
    return words if is_this_python and words and words[0].endswith(".py") else []


def _import_libraries(file: Path, folder: Path, seen: set[Path]) -> bool:
    """Imports the libraries that the file would, up to its first statement that might change what an import does.

    Returns whether it has come to the file's end. It looks into the user's modules in the folder, and runs none.
    """
    if file in seen:
        return True
    seen.add(file)
    for statement in ast.parse(file.read_bytes()).body:
        imports: list[tuple[str, list[str]]]  # each module, and the names that are taken from it
        if isinstance(statement, ast.Import):
            imports = [(alias.name, []) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            imports = [(statement.module, [alias.name for alias in statement.names])]
        elif _has_no_effect(statement):
            continue
        else:
            return False
        for module, names in imports:
            package = module.partition(".")[0]
            own_file = _file_beside(package, folder)
            if not own_file and _is_a_library(package):
                __import__(module, fromlist=names)
            elif not own_file or not _import_libraries(own_file, folder, seen):
                return False
    return True


def _has_no_effect(statement: ast.stmt) -> bool:
    """Says whether it is a definition, a docstring or a constant."""
    is_simple = isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign)
    may_act = any(isinstance(node, ast.Call | ast.Subscript | ast.Attribute) for node in ast.walk(statement))
    return isinstance(statement, _WITHOUT_EFFECT) or (is_simple and not may_act)


def _file_beside(name: str, folder: Path) -> Path | None:
    spec = PathFinder.find_spec(name, [str(folder)])
    return Path(spec.origin) if spec and spec.origin else None


def _is_a_library(package: str) -> bool:
    if package in sys.stdlib_module_names:
        return True
    spec = importlib.util.find_spec(package)
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)


@contextlib.contextmanager
def _noting_reads_of(names: Collection[str]) -> Iterator[list[str]]:
    read = []
    usual = type(os.environ)

    class Noting(usual):  # type: ignore[valid-type,misc]
        def __getitem__(self, name: str) -> Any:
            if name in names:
                read.append(name)
            return super().__getitem__(name)

        def __iter__(self) -> Any:
            read.append("all variables")
            return super().__iter__()

    os.environ.__class__ = Noting
    try:
        yield read
    finally:
        os.environ.__class__ = usual


class ForkedScript:
    """Runs a Python script in a fork of this process, with the little of `subprocess.Popen` that an agent needs."""

    def __init__(self, command: list[str], stdin: int, stdout: int, stderr: int, env: dict[str, str]) -> None:
        self._exit_code: int | None = None
        sys.stdout.flush()  # or the fork would write it again, as its own output
        self._pid = os.fork()
        if self._pid == 0:
            code = 1
            try:
                for standard, descriptor in enumerate((stdin, stdout, stderr)):
                    os.dup2(descriptor, standard)
                os.environ.update(env)
                code = _run_as_main(_script_and_arguments(command))
            finally:
                os._exit(code)

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int | None:
        return self._reap(0)

    def _reap(self, options: int) -> int | None:
        if self._exit_code is None:
            pid, status = os.waitpid(self._pid, options)
            self._exit_code = os.waitstatus_to_exitcode(status) if pid else None
        return self._exit_code


def _run_as_main(arguments: list[str]) -> int:
    """Does what the interpreter does before and after a script. Returns the exit code."""
    for number in SIGNALS_OF_A_JOB:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    if "numpy.random" in sys.modules:  # Python's own `random` is seeded anew in each fork
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].seed()
    sys.stdin = open(0, closefd=False)  # noqa: SIM115 (it stays open)
    sys.argv = arguments
    sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
    code = 0
    try:
        runpy.run_path(str(Path(arguments[0]).absolute()), run_name="__main__")
    except SystemExit as ending:
        code = _exit_code_of(ending)
    except BaseException:  # noqa: BLE001 (printed, as the interpreter would)
        traceback.print_exc()
        code = 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    gc.collect()  # which closes the files that the script has left open
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            stream.flush()
    return code


def _exit_code_of(ending: SystemExit) -> int:
    if ending.code is None or isinstance(ending.code, int):
        return ending.code or 0
    print(ending.code, file=sys.stderr)
    return 1
