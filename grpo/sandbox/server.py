"""Starts sandboxed processes by forking, which takes a few milliseconds where a new Python takes tens.

For each caller it forks an overseer, which forks the process, holds it to its limits, and cleans up after it.
A fork can read all that the server has in memory. So the server never sees a program, a test or an input.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import struct
import sys
import tempfile
import traceback
from pathlib import Path

from grpo.sandbox import folders, wire
from grpo.sandbox.overseer import Main, Overseer, Sandbox

_ENTRIES = {
    "command": "grpo.sandbox.execute:main",
    "script": "grpo.sandbox.python.program:run_as_a_script",
    "function": "grpo.sandbox.python.program:call_a_function",
    "program": "grpo.sandbox.python.program:serve_the_tests",
    "tests": "grpo.sandbox.python.tester:main",
    "pytest": "grpo.sandbox.python.with_pytest:main",
}
_CALLER_SECONDS = 10.0  # for a caller's first message
_STDIN = 0


def serve(listening: int, scratch: str, readable: list[str]) -> None:
    """Answers callers until standard input closes."""
    for number in wire.SIGNALS_OF_A_JOB:
        signal.signal(number, lambda *_: None)  # forks keep this. Unlike SIG_IGN, it is not passed on to a command
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps the overseers
    root = Path(tempfile.mkdtemp(prefix="grpo-sandbox-", dir=scratch)).resolve()
    sandbox = Sandbox(root, readable)
    with socket.socket(fileno=listening) as listener:
        while _STDIN not in select.select([listening, _STDIN], [], [])[0]:
            with listener.accept()[0] as caller:
                main = _entry_for(caller)
                if main and os.fork() == 0:
                    listener.close()
                    _oversee(sandbox, caller, main)
    with contextlib.suppress(ChildProcessError):  # raised once the last overseer has ended, at its limit at the latest
        os.wait()
    folders.remove(root)


def _entry_for(caller: socket.socket) -> Main | None:
    """Returns the function that the caller wants to have run, or None if it is a stranger or has gone."""
    _pid, user, _group = struct.unpack("iII", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        return None
    caller.settimeout(_CALLER_SECONDS)
    try:
        entry, _ = wire.receive(caller)
    except (TimeoutError, ConnectionError):
        return None
    if entry is None:
        return None
    module, _, name = _ENTRIES[entry].partition(":")
    if module not in sys.modules:
        importlib.import_module(module)
        gc.freeze()  # a collection in a fork would write to every object, and so copy every page
    main: Main = getattr(sys.modules[module], name)
    return main


def _oversee(sandbox: Sandbox, caller: socket.socket, main: Main) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with contextlib.suppress(ConnectionError):  # the caller has gone
            Overseer(sandbox, caller).run(main)
    except BaseException:  # noqa: BLE001 (the caller sees its connection close, and this must not return)
        traceback.print_exc()
    finally:
        os._exit(0)
