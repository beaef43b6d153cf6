"""Replaces two parts of `verifiers` 0.4, so that an episode installs nothing and starts in milliseconds.

The library's runtime has `uv` build a Python environment for its chat program, and starts that program for each turn of
the user's. Its client for the model is made once for each key and never closed, and here each episode has a key.
"""

import contextlib
import functools
import sys
import tempfile
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openai
from verifiers.v1 import runtimes
from verifiers.v1.clients import resolve_client
from verifiers.v1.clients.eval import EvalClient
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.interception import server

KEY_OF_THE_EPISODE = "GRPO_KEY_OF_THE_EPISODE"  # marks the policy's client; no variable has this name

_MESSAGES_FILE = "--initial-messages-file="
_PORT_FILE = "/tmp/vf-port-"  # where a server of tools is to write its port, which the sandbox would deny
_keys: dict[str, str] = {}  # by the id of each open trace


def install() -> None:
    runtimes.SubprocessRuntime = LocalRuntime
    server.resolve_client = _client_for


@contextlib.contextmanager
def keyed(api_key: str) -> Iterator[Callable[[Any], None]]:
    """Yields a function that has a trace's calls of the model sent with this key."""
    with contextlib.ExitStack() as stack:

        def on_trace(trace: Any) -> None:
            _keys[trace.id] = api_key
            stack.callback(_keys.pop, trace.id)

        yield on_trace


def _client_for(config: Any) -> Any:
    return _PolicyClient(config) if config.api_key_var == KEY_OF_THE_EPISODE else resolve_client(config)


class _PolicyClient(EvalClient):  # type: ignore[misc]
    def _headers(self, dialect: Any, incoming: Any, session_id: str | None) -> Any:
        headers = super()._headers(dialect, incoming, session_id)
        if session_id in _keys:
            headers.update(dialect.auth_headers(_keys[session_id]))
        return headers


class LocalRuntime(runtimes.SubprocessRuntime):  # type: ignore[misc]
    """Runs the chat program with this Python: in this process, unless it gives the model a shell."""

    async def prepare_uv_script(self, script: str | bytes, *arguments: Any, **options: Any) -> Any:
        if script == CHAT_PROGRAM_SOURCE:
            return [sys.executable, _chat_program_file()]
        return await super().prepare_uv_script(script, *arguments, **options)

    async def run_program(self, argv: list[str], env: dict[str, str]) -> Any:
        if argv[1:2] != [_chat_program_file()] or "--bash" in argv:
            return await super().run_program(argv, env)
        program = _chat_program()
        in_the_workdir = f"{_MESSAGES_FILE}{self.workdir}/"
        # `main` reads these before it first waits, so another episode can't come between.
        sys.argv = [in_the_workdir + w.partition("=")[2] if w.startswith(_MESSAGES_FILE) else w for w in argv[1:]]
        try:
            await program.main()
        except (Exception, SystemExit):  # noqa: BLE001 (reported as a process would report it)
            return runtimes.ProgramResult(1, "", traceback.format_exc())
        return runtimes.ProgramResult(0, "", "")

    async def run_background(self, argv: list[str], env: dict[str, str], log: str) -> None:
        await super().run_background(argv, {name: self._moved(value) for name, value in env.items()}, log)

    async def read(self, path: str, max_bytes: int | None = None) -> Any:
        return await super().read(self._moved(path), max_bytes)

    def _moved(self, path: str) -> str:
        return str(self.workdir / Path(path).name) if path.startswith(_PORT_FILE) else path


@functools.cache
def _chat_program_file() -> str:
    file = Path(tempfile.mkdtemp()) / "chat.py"
    file.write_text(CHAT_PROGRAM_SOURCE)
    return str(file)


@functools.cache
def _chat_program() -> Any:
    program = types.ModuleType("chat")
    sys.modules[program.__name__] = program
    exec(compile(CHAT_PROGRAM_SOURCE, _chat_program_file(), "exec"), vars(program))
    connections = openai.DefaultAsyncHttpxClient()  # a new one for each episode would load the certificates
    vars(program)["DefaultAsyncHttpxClient"] = lambda **_: connections
    return program
