"""Speaks OpenEnv's protocol, since its package can't be installed beside ours. This runs in a worker.

A session is one WebSocket, for which the server makes an instance of its environment. Each message gets one answer.
"""

import contextlib
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
from typing import Any

from grpo.config.libraries import OpenEnvArgs
from grpo.errors import InputError, how_it_ended, shorten
from grpo.http_client import HttpClient, HttpError, Unavailable, WebSocket, retrying
from grpo.workers.wire import ServiceLost

NAME = "The OpenEnv server"
MOST_BYTES = 64 << 20  # of one message


class Full(Unavailable):
    """Reports that the server has as many sessions as it takes."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"{NAME} takes {limit} sessions at once, and has none free")
        self.limit = limit


class InvalidAction(Exception):
    """Reports that an action does not fit the server's schema. Its message is for the model."""


class ServerError(Exception):
    """Reports that the server's environment has raised."""


class Session:
    """Holds one instance of the server's environment."""

    def __init__(self, connection: WebSocket) -> None:
        self._connection = connection

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        """Sends a message of the kind `reset`, `step` or `state`, and returns the data of its answer."""
        message = {"type": kind} if data is None else {"type": kind, "data": data}
        match await self._connection.exchange(message):
            case {"type": "observation" | "state", "data": dict(answer)}:
                return answer
            case {"data": {"code": "CAPACITY_REACHED", "max_sessions": int(limit)}}:
                raise Full(limit)
            case {"data": {"code": "FACTORY_ERROR", "message": cause}}:
                raise HttpError(f"{NAME} can't make its environment: {shorten(str(cause), 2000)}")
            case {"data": {"code": "VALIDATION_ERROR", "errors": list(faults)}} if kind == "step":
                raise InvalidAction("; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in faults))
            case {"type": "error", "data": {"message": cause}}:
                raise ServerError(f"{NAME} raised in `{kind}`: {shorten(str(cause), 2000)}")
            case other:
                raise ServerError(f"{NAME} answered `{kind}` with {shorten(json.dumps(other), 200)}")

    async def close(self) -> None:
        """Returns once the server has room for another session."""
        try:
            with contextlib.suppress(Unavailable):  # its answer is to close the connection
                while True:  # the answer to a call that was given up may come first
                    await self._connection.exchange({"type": "close"})
        finally:
            await self._connection.close()


class Server:
    """Knows where the server listens. One that a command starts is started again if it has ended."""

    def __init__(self, args: OpenEnvArgs) -> None:
        self._command = args.command
        self._process: subprocess.Popen[bytes] | None = None  # noqa: TID251
        self._url = re.sub(r"^ws", "http", args.url or "").rstrip("/").removesuffix("/ws")

    async def action_schema(self, client: HttpClient, patience: float) -> dict[str, Any]:
        """Waits for the server, and returns the JSON schema of its actions."""
        self._start_unless_running()
        try:
            async for attempt in retrying(patience, may_help=lambda _: not self._has_ended):
                with attempt:
                    body = await client.call("GET", f"{self._url}/schema", name="it", seconds=patience)
            schema: dict[str, Any] = json.loads(body)["action"]
        except (HttpError, KeyError, TypeError, ValueError) as error:
            raise InputError(self._why_there_is_none(error)) from error
        return schema

    async def open(self, client: HttpClient) -> Session:
        """Returns a new session. Raises Full, or Unavailable if the server is away."""
        self._start_unless_running()
        connection = await client.connect(f"{self._url}/ws", name=NAME)
        session = Session(connection)
        try:
            await session.ask("state")  # a server that is full says so only now
        except ServerError:  # an environment need have no state before `reset`
            pass
        except BaseException:
            await connection.close()
            raise
        return session

    async def open_patiently(self, client: HttpClient, patience: float) -> Session:
        try:
            session: Session = await retrying(patience)(self.open, client)
        except HttpError as error:
            raise ServiceLost(f"{error}.") from None
        return session

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    @property
    def _has_ended(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def _start_unless_running(self) -> None:
        if not self._command or (self._process and not self._has_ended):
            return
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        program, *words = (word.replace("{port}", str(port)) for word in self._command)
        found = shutil.which(sys.executable if program == "python" else program)
        if not found:
            raise InputError(f"there is no program {program}. Install it, or give its path in `command`.")
        self._process = subprocess.Popen([found, *words], stdin=subprocess.DEVNULL)  # noqa: TID251 (in a worker)
        self._url = f"http://127.0.0.1:{port}"

    def _why_there_is_none(self, error: Exception) -> str:
        if self._process and self._has_ended:
            return (
                f"its command {how_it_ended(self._process.returncode)}: {shlex.join(self._command)}. Run it to see "
                "why. If it works by itself, the sandbox may deny it something: see `sandbox.read`, `write`, `env`."
            )
        cause = str(error) if isinstance(error, HttpError) else "its /schema describes no action"
        cure = "Check that its command listens at {port}" if self._command else "Start it, and check `url`"
        return f"no OpenEnv server answers: {cause}. {cure}."
