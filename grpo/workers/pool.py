"""Runs the worker processes of one reward or environment, and replaces any that times out or dies, children and all.

The standard library's pools can't kill one call, and none of them runs async calls side by side.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any

from grpo.errors import InputError, RunError
from grpo.storage.paths import RunPaths
from grpo.supervisor import Child, Condition, Supervisor, Wait, clock
from grpo.workers.budget import FailureBudget, Job
from grpo.workers.wire import SHOW_STACK, Outcome, WorkerInfo, receive, send
from grpo.workers.worker import serve

log = logging.getLogger(__name__)

_ASYNC_CALLS = 64  # at once, in each worker
_GRACE_SECONDS = 1.0  # for a worker to end a timed-out call, which it can't while the call blocks it
_STACK_SECONDS = 0.3  # for its stack to reach the log
_MAX_IDLE_DEATHS = 3


class Worker:
    """Keeps one process of the pool running, and starts a new one whenever it dies."""

    def __init__(self, job: Job, log_file: Path) -> None:
        self.info = WorkerInfo(False, 0, False, None)
        self.open_episodes = 0  # episodes whose state it holds
        self._job, self._log_file = job, log_file
        self._process: tuple[Child, asyncio.StreamWriter] | None = None  # None between processes
        self._open_calls: dict[int, asyncio.Future[Outcome | None]] = {}
        self._call_ids = itertools.count()
        self._idle_deaths = 0
        self._changed = Condition()

    async def keep_running(self) -> None:
        environment = {"OMP_NUM_THREADS": "1", **os.environ}
        while True:
            async with Child.calling(serve, self._log_file, environment) as (child, channel):
                reader, writer = await asyncio.open_connection(sock=channel)
                try:
                    self.info = await self._load(child, reader, writer)
                    self._process = child, writer
                    self._changed.notify()
                    while reply := await receive(reader):
                        if (future := self._open_calls.get(reply[0])) and not future.done():
                            future.set_result(reply[1])
                    killed_by_us, self._process = self._process is None, None
                finally:
                    writer.transport.abort()
            self._report_death(child, killed_by_us)

    async def ready(self) -> None:
        await self._changed.until(lambda: self._process)

    async def call(self, request: Any, seed: int) -> Outcome:
        # Try again if another async call in the same process may have killed it.
        outcome = await self.call_once(request, seed) or await self.call_once(request, seed)
        return outcome or Outcome("died", detail="Its worker was lost twice while this call was open.")

    async def call_once(self, request: Any, seed: int) -> Outcome | None:
        """Returns the call's outcome, or None if the process was lost and another call may be to blame."""
        await self.ready()
        assert self._process is not None
        child, writer = self._process
        call_id, self._idle_deaths = next(self._call_ids), 0
        self._open_calls[call_id] = asyncio.get_running_loop().create_future()
        try:
            send(writer, (call_id, request, seed))
            return await self._reply(self._open_calls[call_id])
        except TimeoutError:
            if self._process and self._process[0] is child:
                self._process = None
                child.release()
                for future in self._open_calls.values():
                    if not future.done():
                        future.set_result(None)
            return Outcome("timed out", detail=_log_tail(child))
        finally:
            del self._open_calls[call_id]

    async def _reply(self, reply: asyncio.Future[Outcome | None]) -> Outcome | None:
        """Waits for the reply, and raises TimeoutError if the call is late and the worker does not end it."""
        with contextlib.suppress(TimeoutError):
            async with clock.timeout(self._job.config.timeout):
                return await asyncio.shield(reply)
        if self.info.is_interruptible and not reply.done():
            self._signal(signal.SIGALRM)
        with contextlib.suppress(TimeoutError):
            async with clock.timeout(_GRACE_SECONDS if self.info.is_interruptible or self.info.is_async else 0):
                return await asyncio.shield(reply)
        if not self.info.is_async:
            self._signal(SHOW_STACK)
            await asyncio.sleep(_STACK_SECONDS)
        raise TimeoutError

    def _signal(self, number: int) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):  # then its death is the reply
                os.kill(self.info.pid, number)

    async def _load(self, child: Child, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> WorkerInfo:
        job = self._job
        send(writer, sys.path)
        send(writer, (job.load, job.config.timeout))
        reply: WorkerInfo | str | None = await receive(reader)
        if isinstance(reply, str):
            raise InputError(f"{job.key}: {reply}")
        if reply is None:
            await child.wait()
            ended = f"its worker {child.how_it_ended()} while importing {job.config.use or 'its code'}"
            raise InputError(f"{job.key}: {ended}.\n{_log_tail(child)}")
        return reply

    def _report_death(self, child: Child, killed_by_us: bool) -> None:
        death = Outcome("died", detail=f"Its worker {child.how_it_ended()}.\n{_log_tail(child)}")
        waiting = [future for future in self._open_calls.values() if not future.done()]
        for future in waiting:
            future.set_result(death if len(waiting) == 1 else None)
        if not waiting and not killed_by_us:
            self._idle_deaths += 1
            if self._idle_deaths > _MAX_IDLE_DEATHS:
                raise RunError(f"The {self._job.title} keeps dying between calls. {death.detail}")
            log.warning("A worker of the %s %s; replacing it.", self._job.title, child.how_it_ended())


def _log_tail(child: Child) -> str:
    lines = child.log_lines()[-12:]
    return "\n  ".join([f"The end of {child.log_file}:", *lines]) if lines else ""


class Pool:
    def __init__(self, job: Job, supervisor: Supervisor, paths: RunPaths) -> None:
        count = job.config.workers or min(max(len(os.sched_getaffinity(0)) // 4, 2), 8)
        name = job.title.replace(" of ", "-of-").replace(" ", "-", 1)
        self.budget = FailureBudget(job)
        self._job, self._supervisor = job, supervisor
        self._workers = [Worker(job, paths.log_of(f"{name}-{n}")) for n in range(count)]
        # Slots for calls, by worker and for the whole pool. A call's time-out starts once it has a slot.
        self._slots: dict[Worker, asyncio.Semaphore] = {}
        self._free: asyncio.Queue[Worker] = asyncio.Queue(count * _ASYNC_CALLS)
        self._calls_open = Wait(
            f"the {job.title} has had {{count}} calls open for {{seconds}} s",
            f"Make it faster, lower {job.key}.timeout or raise {job.key}.workers.",
        )

    @property
    def metadata(self) -> Any:
        return self._workers[0].info.metadata

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        running = [worker.keep_running() for worker in self._workers]
        await stack.enter_async_context(self._supervisor.service(self._job.title, *running))

    async def ready(self) -> None:
        wait = Wait(f"the {self._job.title} has been loading for {{seconds}} s", "Look at what its file runs.")
        with self._supervisor.watch.waiting(wait):
            for worker in self._workers:
                await worker.ready()
        if not self._slots:
            width = _ASYNC_CALLS if self._workers[0].info.is_async else 1
            self._slots = {worker: asyncio.Semaphore(width) for worker in self._workers}
            for worker in self._workers * width:
                self._free.put_nowait(worker)

    async def call(self, request: Any, seed: int, host: Worker | None = None) -> Outcome:
        """Runs the request in `host`, or else in the first worker that is free."""
        with self._supervisor.watch.waiting(self._calls_open):
            if host:
                async with self._slots[host]:
                    return await host.call(request, seed)
            worker = await self._free.get()
            try:
                return await worker.call(request, seed)
            finally:
                self._free.put_nowait(worker)

    def least_busy(self) -> Worker:
        return min(self._workers, key=lambda worker: worker.open_episodes)
