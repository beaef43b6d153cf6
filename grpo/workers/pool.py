"""Shares some worker processes out among the calls of some jobs, and keeps up their number as machines come and go.

The standard library's pools can't kill one call, and none of them runs async calls side by side.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from grpo.errors import InputError, RunError
from grpo.supervisor import Condition, Supervisor
from grpo.workers.job import Job
from grpo.workers.machine import Machine, Machines
from grpo.workers.wire import Loaded
from grpo.workers.worker_process import WorkerProcess


class Pool:
    """Gives each call a slot in a worker. A call's time-out starts once it has one."""

    def __init__(
        self, jobs: list[Job], machines: Machines, next_log_file: Callable[[], Path], supervisor: Supervisor
    ) -> None:
        self.jobs = jobs
        self.services: dict[str, Loaded] = {}  # by key, those of the jobs that it runs
        self._name = jobs[0].title if len(jobs) == 1 else f"{jobs[0].role} workers"
        self._machines = machines
        self._next_log_file = next_log_file
        self._supervisor = supervisor
        self._tasks: dict[WorkerProcess, asyncio.Task[None]] = {}
        self._placed = Counter[Machine]()  # the number of workers on each machine
        self._has_been_ready = False
        self._changed = Condition()
        # These are of the workers that have loaded, and count only calls that name no worker.
        self._open_calls: dict[WorkerProcess, int] = {}  # the worker that has waited longest for a call is first
        self._free_slots = asyncio.Semaphore(0)  # for a while it also counts those of workers that are lost

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._supervisor.service(self._name, self._keep_up_the_number())

    async def ready(self) -> None:
        """Waits until each worker that has been started has loaded the jobs."""

        def all_have_loaded() -> bool:
            loading = [worker for worker in self._tasks if not worker.services and not worker.machine.is_lost]
            return bool(self._open_calls) and not loading

        await self._changed.until(all_have_loaded)
        self._has_been_ready = True

    def least_busy(self) -> WorkerProcess:
        """Returns, of the workers that are up, the one with the fewest episodes for its share of its machine.

        While no machine is left, that is a lost one, whose calls return as lost once there is another.
        """

        def load(worker: WorkerProcess) -> tuple[bool, float]:
            machine = worker.machine
            return not worker.is_up, worker.open_episodes * self._placed[machine] / machine.usual_workers

        return min(self._open_calls or [worker for worker in self._tasks if worker.services], key=load)

    @contextlib.asynccontextmanager
    async def slot(self, host: WorkerProcess | None) -> AsyncIterator[WorkerProcess]:
        """Waits until `host`, or else any worker, can take one more call."""
        if host:  # either all of a pool's jobs hold state and name their worker, or none does
            async with host.slots:
                yield host
            return
        worker = await self._free_worker()
        self._open_calls[worker] = self._open_calls.pop(worker) + 1
        try:
            yield worker
        finally:
            if worker in self._open_calls:
                self._open_calls[worker] -= 1
                self._free_slots.release()

    async def _free_worker(self) -> WorkerProcess:
        while True:
            await self._free_slots.acquire()
            worker = min(self._open_calls, key=self._open_calls.__getitem__, default=None)
            if worker and self._open_calls[worker] < worker.mode.calls_at_once:  # or else the slot was a lost one's
                return worker

    async def _keep_up_the_number(self) -> None:
        try:
            while True:
                await self._machines.changed.until(self._lacks_a_worker)
                machine = min(self._machines.available, key=lambda one: self._placed[one] / self._usual_on(one))
                worker = WorkerProcess(self.jobs, machine, self._next_log_file(), self._supervisor.watch, self._admit)
                self._placed[machine] += 1
                self._tasks[worker] = self._supervisor.spawn(self._name, self._keep(worker))
        finally:
            await self._supervisor.cancel(*self._tasks.values())

    def _lacks_a_worker(self) -> bool:
        available = self._machines.available
        wanted = self.jobs[0].workers or sum(map(self._usual_on, available))
        return bool(available) and sum(self._placed[machine] for machine in available) < wanted

    def _usual_on(self, machine: Machine) -> int:
        return 1 if self.jobs[0].role == "agent" else machine.usual_workers  # an agent's worker forks the processes

    def _admit(self, worker: WorkerProcess) -> None:
        self.services = worker.services
        self._open_calls[worker] = 0
        for _ in range(worker.mode.calls_at_once):
            self._free_slots.release()
        self._changed.notify()

    async def _keep(self, worker: WorkerProcess) -> None:
        """Runs the worker for as long as its machine lasts. Its calls then wait until there is another to turn to."""
        try:
            await worker.keep_running()
        except (InputError, RunError) as error:
            if self._supervisor.stop:  # Slurm signals the workers too, and saving needs none
                return
            if isinstance(error, RunError) or not self._has_been_ready:
                raise
            worker.machine.leave_out(error)
        self._open_calls.pop(worker, None)
        self._changed.notify()
        await self._changed.until(lambda: self._open_calls)
        worker.give_up()
        del self._tasks[worker]
