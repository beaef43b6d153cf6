"""Starts a program and its tests in their sandboxes. This alone runs outside, in the reward's process."""

import contextlib
import os
import socket
from dataclasses import replace
from pathlib import Path

from grpo.sandbox.client import Sandboxed
from grpo.sandbox.python.program import Program
from grpo.sandbox.python.tester import Tests
from grpo.sandbox.wire import BUSY_FACTOR, Entry, Limits

_SECONDS_FOR_THE_TESTS = 3  # beyond the program's, for pytest and for imports such as numpy's
_MB_FOR_THE_TESTS = 512


def passes(program: Program, tests: Tests, uses_pytest: bool, limits: Limits) -> bool:
    """Says whether the tests pass, with the program inside its limits."""
    wall_seconds = limits.wall_seconds + 4 * _SECONDS_FOR_THE_TESTS * uses_pytest
    # The clock is the tests' to watch: only their overseer knows how long both processes have waited for a core.
    programs_limits = replace(limits, wall_seconds=wall_seconds * BUSY_FACTOR)
    tests_limits = replace(
        limits,
        wall_seconds=wall_seconds,
        cpu_seconds=limits.cpu_seconds + _SECONDS_FOR_THE_TESTS,
        memory_mb=limits.memory_mb + _MB_FOR_THE_TESTS,
    )
    entry: Entry = "pytest" if uses_pytest else "tests"
    with contextlib.ExitStack() as stack:
        programs_end, tests_end = socket.socketpair()
        with programs_end, tests_end, Path(os.devnull).open("r+b") as nothing:
            streams = [nothing.fileno()] * 3
            payload = (program, tests["node_classes"])
            of_the_program = Sandboxed("program", payload, programs_limits, [*streams, programs_end.fileno()])
            stack.callback(of_the_program.close)
            # They share the program's folder, so that a test can give it a file, or read one that it wrote.
            of_the_tests = Sandboxed(entry, tests, tests_limits, [*streams, tests_end.fileno()], of_the_program)
            stack.callback(of_the_tests.close)
        return of_the_tests.wait().code == 0 and of_the_program.wait().code == 0
