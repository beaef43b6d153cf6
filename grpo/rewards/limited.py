"""Runs a program and its tests under resource limits, and prints the request's random `proof` if they pass.

It is run as a script, on the standard library alone, in an empty folder, with the request as JSON on standard input.
"""

import ctypes
import json
import math
import os
import resource
import signal
import sys
import types
from typing import Any

_NOBODY = 65534
_FILE_BYTES = 1 << 20
_PR_SET_KEEPCAPS = 8
_CAPABILITIES_VERSION = 0x20080522
_CAP_DAC_READ_SEARCH = 1 << 2


def _drop_root() -> None:
    """Becomes the user nobody, as limits don't bind root. It keeps read access, since Python may be in root's home."""
    libc = ctypes.CDLL(None)
    os.chown(".", _NOBODY, _NOBODY)
    libc.prctl(_PR_SET_KEEPCAPS, 1, 0, 0, 0)
    os.setgroups([])
    os.setgid(_NOBODY)
    os.setuid(_NOBODY)
    header = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0)
    for kept in (_CAP_DAC_READ_SEARCH, 0):  # where read access can't be kept, nothing is
        capabilities = (ctypes.c_uint32 * 6)(kept, kept)
        if libc.capset(header, capabilities) == 0:
            return
    sys.exit("Can't give up root's rights.")


def _limit(seconds: float, memory_mb: float) -> None:
    if os.geteuid() == 0:
        _drop_root()
    for kind, most in (
        (resource.RLIMIT_CPU, math.ceil(seconds) + 1),  # in case the program turns the timer off
        (resource.RLIMIT_AS, int(memory_mb * 2**20)),
        (resource.RLIMIT_NPROC, 0),
        (resource.RLIMIT_FSIZE, _FILE_BYTES),
        (resource.RLIMIT_NOFILE, 64),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (most, most))
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _run(program: list[str], tests: str) -> None:
    module = types.ModuleType("solution")  # not __main__, so its example code is skipped
    sys.modules["solution"] = module
    names: dict[str, Any] = vars(module)
    for piece in program:  # compiled apart, as each may start with an import from __future__
        exec(compile(piece, "solution", "exec"), names)
    before = dict(names)
    exec(compile(tests, "tests", "exec"), names)
    for name, test in list(names.items()):
        if test is before.get(name) or getattr(test, "__module__", None) != "solution":
            continue
        if isinstance(test, types.FunctionType) and name.startswith("test"):
            _call(test)
        elif isinstance(test, type):
            unittest = sys.modules.get("unittest")
            if unittest and issubclass(test, unittest.TestCase):
                suite = unittest.defaultTestLoader.loadTestsFromTestCase(test)
                assert suite.run(unittest.TestResult()).wasSuccessful()
            elif name.startswith("Test"):
                _run_class(test)


def _run_class(tests: Any) -> None:
    """Runs a class of tests in pytest's style."""
    if set_up_class := getattr(tests, "setup_class", None):
        if isinstance(set_up_class, types.FunctionType):  # it need not be a classmethod
            set_up_class(tests)
        else:
            set_up_class()
    for name in dir(tests):
        if not name.startswith("test"):
            continue
        instance = tests()
        test = getattr(instance, name)
        if not callable(test):
            continue
        if set_up := getattr(instance, "setup_method", None):
            if set_up.__code__.co_argcount > 1:  # the argument after `self` is optional
                set_up(test)
            else:
                set_up()
        _call(test)


def _call(test: Any) -> None:
    result = test()
    if isinstance(result, types.CoroutineType):
        import asyncio  # it would double the time of every other program

        asyncio.run(result)


def main() -> None:
    request = json.load(sys.stdin)
    verdict = os.dup(1)
    _limit(request["seconds"], request["memory_mb"])
    for stream in (1, 2):  # until here, an error of ours goes to the reward's log
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    _run(request["program"], request["tests"])
    os.write(verdict, request["proof"].encode())
    os._exit(0)


if __name__ == "__main__":
    main()
