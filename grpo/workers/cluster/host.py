"""Runs on a node, where it starts and confines workers as the run does on its own machine. It has no Ray in it."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo.errors import InputError
from grpo.sandbox import paths
from grpo.storage.paths import RunPaths
from grpo.supervisor import Child, clock
from grpo.supervisor.process import allow_many_connections
from grpo.workers.cluster import messages
from grpo.workers.cluster.messages import Close, Data, Ended, FilesWanted, Logged, Ping, Plan, Prepared, Signal, Start
from grpo.workers.machine import ThisMachine
from grpo.workers.process import LocalProcess
from grpo.workers.wire import receive, send

_CONNECT_SECONDS = 10.0
_CHUNK_BYTES = 1 << 20
_MOST_OUTPUT_BYTES = 1_000_000  # of a worker, between two pings
_PATIENCE = 2  # times workers.node_timeout, so that the run gives up on the node before the node does on the run


@dataclass
class _Output:
    """Follows a worker's log."""

    file: Path
    sent_bytes: int = 0

    def take_new(self) -> bytes:
        size = self.file.stat().st_size
        if size == self.sent_bytes:
            return b""
        unsent_from = self.sent_bytes if self.sent_bytes < size else 0  # the keeper may have cut the file
        start = max(unsent_from, size - _MOST_OUTPUT_BYTES)
        self.sent_bytes = size
        with self.file.open("rb") as file:
            new = os.pread(file.fileno(), size - start, start)
        return new if start == unsent_from else b"\n[Lines are missing here, as they came too fast.]\n" + new


class _Host:
    """Starts the workers that the run asks for, and passes on their calls, replies and output."""

    def __init__(self, plan: Plan, machine: ThisMachine, folder: RunPaths, writer: asyncio.StreamWriter) -> None:
        self._jobs = {job.key: job for job in plan.jobs}
        self._silence = _PATIENCE * plan.bounds.workers.node_timeout
        self._machine = machine
        self._folder = folder
        self._writer = writer
        self._processes: dict[int, LocalProcess] = {}  # by stream, as are the next two
        self._outputs: dict[int, _Output] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}

    async def serve(self, reader: asyncio.StreamReader) -> None:
        """Returns when the run says so, or has gone, or is out of reach."""
        async with asyncio.TaskGroup() as tasks:
            while message := await _next_message(reader, self._silence):
                match message:
                    case Start(stream):
                        self._tasks[stream] = tasks.create_task(self._run(message))
                    case Ping():
                        for stream in self._outputs:
                            self._send_output(stream)
                        send(self._writer, message)
                    case Data(stream, data) if stream in self._processes:  # or else it has just ended
                        self._processes[stream].write(data)
                    case Signal(stream, pid, number) if stream in self._processes:
                        self._processes[stream].signal(pid, number)
                    case Close(stream) if stream in self._processes:
                        self._processes[stream].release()
                    case messages.Quit():
                        break
            for task in self._tasks.values():
                task.cancel()

    async def _run(self, start: Start) -> None:
        stream = start.stream
        log_file = self._folder.log_of(start.name)
        log_file.write_bytes(b"")
        self._outputs[stream] = _Output(log_file)
        try:
            async with self._machine.start([self._jobs[key] for key in start.keys], log_file) as process:
                self._processes[stream] = process
                with contextlib.suppress(ConnectionError):  # the worker has died, or the relay has
                    while data := await process.replies.read(_CHUNK_BYTES):
                        send(self._writer, Data(stream, data))
                        await self._writer.drain()
                del self._processes[stream]
        finally:
            self._send_output(stream)
        del self._outputs[stream]
        del self._tasks[stream]
        send(self._writer, Ended(stream, process.how_it_ended()))

    def _send_output(self, stream: int) -> None:
        if new := self._outputs[stream].take_new():
            send(self._writer, Logged(stream, new))


async def _next_message(reader: asyncio.StreamReader, seconds: float) -> Any:
    """Returns None if the run has gone, or says nothing for so long."""
    with contextlib.suppress(TimeoutError):
        async with clock.timeout(seconds):
            return await receive(reader)
    return None


@contextlib.asynccontextmanager
async def _own_folder() -> AsyncIterator[RunPaths]:
    """Yields what stands in for the run folder here. It is removed however this process ends."""
    folder = RunPaths(Path(tempfile.gettempdir(), f"grpo-node-{secrets.token_hex(8)}"))
    async with Child.removing(folder.root, Path(os.devnull)):
        folder.root.mkdir(0o700)
        folder.logs.mkdir()
        yield folder


def _enter_project(plan: Plan, contents: dict[Path, bytes] | None, root: Path) -> Plan:
    """Makes the users' project this process's, or a copy of it. Returns the plan with the paths that hold here."""
    shipment = plan.shipment
    folders = [shipment.working_folder, *shipment.import_folders]
    if contents is not None:
        copy = shipment.unpack(contents, root)
        folders = list(map(copy.path_of, folders))
        # What is in `write` stays as it is, since whatever was written to the copy would be lost.
        sandbox = plan.bounds.settings.model_copy(update={"read": copy.pointing_here(plan.bounds.settings.read)})
        plan = replace(plan, jobs=copy.pointing_here(plan.jobs), bounds=replace(plan.bounds, settings=sandbox))
    working_folder, *import_folders = folders
    os.chdir(working_folder)
    sys.path[:0] = [str(folder) for folder in import_folders if str(folder) not in sys.path]
    return plan


def _set_variables(plan: Plan) -> None:
    """Leaves the workers none of Ray's variables, with which they could start code outside their sandbox."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.pop("PYTHONBREAKPOINT", None)  # Ray has set it to its own debugger
    os.environ.update(plan.variables)
    os.environ["PWD"] = str(Path.cwd())
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")  # no proxy may stand before the endpoint
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = f"{exempt},{plan.own_address}" if exempt else plan.own_address


def _check_the_way_back(plan: Plan) -> None:
    try:
        socket.create_connection((plan.own_address, plan.open_port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise InputError(
            f"agents there can't reach the run at {plan.own_address} ({error}). Open this machine's ports to the "
            "nodes, or give its Ray another address with --node-ip-address."
        ) from error


async def _work(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    send(writer, messages.build())
    plan: Plan | None = await _next_message(reader, messages.START_SECONDS)
    if not isinstance(plan, Plan):
        return
    if any(job.role == "agent" for job in plan.jobs):
        _check_the_way_back(plan)
    contents = None
    if not plan.shipment.is_here():
        send(writer, FilesWanted())
        contents = await _next_message(reader, messages.START_SECONDS)
        if not isinstance(contents, dict):
            return
    async with _own_folder() as folder:
        plan = _enter_project(plan, contents, folder.inputs)
        private = [*plan.bounds.private, *paths.private_on_this_machine()]  # while Ray's variables still name its token
        _set_variables(plan)
        machine = ThisMachine(plan.jobs, replace(plan.bounds, private=private), folder.root)
        async with machine.open():
            send(writer, Prepared(has_a_copy=contents is not None))
            del contents
            await _Host(plan, machine, folder, writer).serve(reader)


async def _main() -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=sys.stdin.fileno()))
    try:
        await _work(reader, writer)
    except InputError as error:
        send(writer, str(error))
    writer.close()
    with contextlib.suppress(ConnectionError, TimeoutError):  # the relay has gone, or nobody reads from it
        async with clock.timeout(_CONNECT_SECONDS):
            await writer.wait_closed()


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the workers would inherit what Ray's threads block
    allow_many_connections()
    asyncio.run(_main())
