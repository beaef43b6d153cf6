"""One reward's worker processes. One that overruns or dies is killed, with its children, and replaced.

The standard library's pools can't kill one call, and none of them runs async calls side by side.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from grpo.config import RewardConfig
from grpo.errors import InputError, RunError
from grpo.rewards.wire import Outcome, receive, send
from grpo.supervisor import Changed, Child, Supervisor

log = logging.getLogger(__name__)

_ASYNC_CALLS = 64  # at once, in each worker
_ASYNC_GRACE = 1.0  # an async call cancels itself at its time-out, unless it blocks its loop
_MAX_IDLE_DEATHS = 3
# A checkout that is not installed is on no path that the worker knows.
_PACKAGE_PARENT = str(Path(__file__).parents[2])
_START = "import sys; sys.path.append(sys.argv[1]); from grpo.rewards.worker import main; main(int(sys.argv[2]))"


class _Worker:
    """One place in the pool, which a new process takes whenever the last has gone."""

    def __init__(self, config: RewardConfig, columns: list[str], log_file: Path) -> None:
        self.is_async = False
        self._config, self._columns, self._log_file = config, columns, log_file
        self._process: tuple[Child, asyncio.StreamWriter] | None = None  # None between processes
        self._open_calls: dict[int, asyncio.Future[Outcome | None]] = {}
        self._call_ids = itertools.count()
        self._idle_deaths = 0
        self._changed = Changed()

    async def keep_running(self) -> None:
        while True:
            async with self._started() as (child, reader, writer):
                self._process = child, writer
                self._changed.notify()
                while reply := await receive(reader):
                    if (future := self._open_calls.get(reply[0])) and not future.done():
                        future.set_result(reply[1])
                killed_by_us, self._process = self._process is None, None
            self._report_death(child, killed_by_us)

    async def ready(self) -> None:
        await self._changed.until(lambda: self._process)

    async def call(self, inputs: dict[str, Any], seed: int) -> Outcome | None:
        """None when the process was lost, and another call may be to blame."""
        await self.ready()
        assert self._process is not None
        child, writer = self._process
        call_id, self._idle_deaths = next(self._call_ids), 0
        self._open_calls[call_id] = asyncio.get_running_loop().create_future()
        try:
            send(writer, (call_id, inputs, seed))
            async with asyncio.timeout(self._config.timeout + self.is_async * _ASYNC_GRACE):
                return await self._open_calls[call_id]
        except TimeoutError:
            if self._process and self._process[0] is child:
                self._process = None
                child.release()
                for bystander in self._open_calls.values():
                    if not bystander.done():
                        bystander.set_result(None)
            return Outcome("timed out", detail=_last_words(child))
        finally:
            del self._open_calls[call_id]

    @contextlib.asynccontextmanager
    async def _started(self) -> AsyncIterator[tuple[Child, asyncio.StreamReader, asyncio.StreamWriter]]:
        config = self._config
        async with contextlib.AsyncExitStack() as stack:
            ours, theirs = socket.socketpair()
            stack.enter_context(ours)
            with theirs:
                # -P: a math.py in the working directory must not stand in for the real one.
                command = [sys.executable, "-P", "-u", "-c", _START, _PACKAGE_PARENT, str(theirs.fileno())]
                environment = {"OMP_NUM_THREADS": "1", **os.environ}
                child = Child.running(command, self._log_file, environment, theirs.fileno())
                await stack.enter_async_context(child)
            reader, writer = await asyncio.open_connection(sock=ours)
            stack.callback(writer.transport.abort)
            send(writer, (config.use, config.args, self._columns, config.timeout, sys.path))
            greeting = await receive(reader)
            if isinstance(greeting, str):
                raise InputError(f"rewards.{config.name}: {greeting}")
            if greeting is None:
                await child.wait()
                ended = f"its worker {child.how_it_ended()} while importing {config.use}"
                raise InputError(f"rewards.{config.name}: {ended}.\n{_last_words(child)}")
            self.is_async = greeting
            yield child, reader, writer

    def _report_death(self, child: Child, killed_by_us: bool) -> None:
        death = Outcome("died", detail=f"Its worker {child.how_it_ended()}.\n{_last_words(child)}")
        waiting = [future for future in self._open_calls.values() if not future.done()]
        for future in waiting:
            future.set_result(death if len(waiting) == 1 else None)
        if not waiting and not killed_by_us:
            self._idle_deaths += 1
            if self._idle_deaths > _MAX_IDLE_DEATHS:
                raise RunError(f"The reward {self._config.name} keeps dying between calls. {death.detail}")
            log.warning("A worker of the reward %s %s; replacing it.", self._config.name, child.how_it_ended())


def _last_words(child: Child) -> str:
    lines = child.log_lines()[-12:]
    return "\n  ".join([f"The end of {child.log_file}:", *lines]) if lines else ""


class Pool:
    def __init__(self, config: RewardConfig, columns: list[str], logs: Path) -> None:
        count = config.workers or min(max((os.cpu_count() or 1) // 4, 2), 8)
        stem = "".join(character if character.isalnum() else "_" for character in config.name)
        self._name = config.name
        self._workers = [_Worker(config, columns, logs / f"reward-{stem}-{n}.log") for n in range(count)]
        self._free: asyncio.Queue[_Worker] = asyncio.Queue(count * _ASYNC_CALLS)

    async def start(self, stack: contextlib.AsyncExitStack, supervisor: Supervisor) -> None:
        running = [worker.keep_running() for worker in self._workers]
        await stack.enter_async_context(supervisor.service(f"reward {self._name}", *running))

    async def ready(self) -> None:
        for worker in self._workers:
            await worker.ready()
        for worker in self._workers * (_ASYNC_CALLS if self._workers[0].is_async else 1):
            self._free.put_nowait(worker)

    async def call(self, inputs: dict[str, Any], seed: int) -> Outcome:
        worker = await self._free.get()
        try:
            # An async call that was only a bystander gets a second try.
            outcome = await worker.call(inputs, seed) or await worker.call(inputs, seed)
            return outcome or Outcome("died", detail="Its worker was lost twice while this call was open.")
        finally:
            self._free.put_nowait(worker)
