"""Starts a worker's process on this machine, and says what the run can do with one on any machine."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator
from typing import Protocol, Self

from grpo.supervisor import Child
from grpo.workers.job import Job
from grpo.workers.wire import send
from grpo.workers.worker import serve
from grpo.workers.workplace import Launch


class Process(Protocol):
    """Is a worker's process, which has been told to load its jobs. Its replies end when it does."""

    replies: asyncio.StreamReader

    def write(self, data: bytes) -> None: ...

    def signal(self, pid: int, number: int) -> None:
        """Signals the process that runs the users' code, which has said its id."""

    def release(self) -> None:
        """Ends it with all that it has started, without waiting for that."""

    async def wait(self) -> None:
        """Waits until it has ended."""

    async def catch_up(self) -> None:
        """Waits until the replies and the output that it has written by now have arrived, or its machine is lost."""

    def how_it_ended(self) -> str: ...

    def log_lines(self) -> list[str]: ...


class LocalProcess:
    """Is a worker's process that is a child of this one."""

    def __init__(self, child: Child, replies: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.replies = replies
        self._child = child
        self._writer = writer

    @classmethod
    @contextlib.asynccontextmanager
    async def start(cls, jobs: list[Job], launch: Launch) -> AsyncIterator[Self]:
        confinement_file = str(launch.confinement_file or "")
        async with Child.calling(serve, launch.log_file, launch.variables, confinement_file) as (child, channel):
            reader, writer = await asyncio.open_connection(sock=channel)
            try:
                send(writer, sys.path)
                send(writer, {job.key: job.load for job in jobs})
                yield cls(child, reader, writer)
            finally:
                writer.transport.abort()

    def write(self, data: bytes) -> None:
        self._writer.write(data)

    def signal(self, pid: int, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):  # then its death is the reply
            os.kill(pid, number)

    def release(self) -> None:
        self._child.release()

    async def wait(self) -> None:
        await self._child.wait()

    async def catch_up(self) -> None:
        """Returns at once, since nothing is on its way."""

    def how_it_ended(self) -> str:
        return self._child.how_it_ended()

    def log_lines(self) -> list[str]:
        return self._child.log_lines()
