"""Shares a few worker processes out among the calls of some jobs.

The standard library's pools can't kill one call, and none of them runs async calls side by side.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from grpo.supervisor import Supervisor
from grpo.workers.job import Job
from grpo.workers.worker_process import WorkerProcess
from grpo.workers.workplace import Launch

_ASYNC_CALLS = 64  # at once, in each worker


class Pool:
    """Gives each call a slot in a worker. A call's time-out starts once it has one."""

    def __init__(self, jobs: list[Job], launches: list[Launch], supervisor: Supervisor) -> None:
        self.jobs = jobs
        self.workers = [WorkerProcess(jobs, launch, supervisor.watch) for launch in launches]
        self._supervisor = supervisor
        # Either all of a pool's jobs hold state and name their worker, or none does. So only one of these is used.
        self._slots: dict[WorkerProcess, asyncio.Semaphore] = {}
        self._free: asyncio.Queue[WorkerProcess] = asyncio.Queue(len(launches) * _ASYNC_CALLS)

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        name = self.jobs[0].title if len(self.jobs) == 1 else f"{self.jobs[0].role} workers"
        return self._supervisor.service(name, *(worker.keep_running() for worker in self.workers))

    async def ready(self) -> None:
        for worker in self.workers:
            await worker.ready()
        calls_at_once = _ASYNC_CALLS if self.workers[0].mode.is_async else 1
        self._slots = {worker: asyncio.Semaphore(calls_at_once) for worker in self.workers}
        for worker in self.workers * calls_at_once:
            self._free.put_nowait(worker)

    @contextlib.asynccontextmanager
    async def slot(self, host: WorkerProcess | None) -> AsyncIterator[WorkerProcess]:
        """Waits until `host`, or else any worker, can take one more call."""
        if host:
            async with self._slots[host]:
                yield host
            return
        worker = await self._free.get()
        try:
            yield worker
        finally:
            self._free.put_nowait(worker)
