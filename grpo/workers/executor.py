"""Runs the users' code of all tasks, in as few processes as it can.

Jobs share a pool of workers unless something speaks against it:
- They have different roles. A reward that crashes must not take an environment's episodes with it.
- They ask for different numbers of `workers`.
- They are run differently. A plain function blocks its process, where async ones run side by side.
- They would import different files under one name, such as a utils.py beside each.

So the number of processes does not grow with the number of tasks. They run on this machine, or on a Ray cluster.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Self

from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor, Wait
from grpo.workers.budget import FailureBudget
from grpo.workers.cluster.cluster import Cluster
from grpo.workers.code_files import CodeFiles
from grpo.workers.job import Job, Role
from grpo.workers.machine import Machines, ThisMachine
from grpo.workers.pool import Pool
from grpo.workers.wire import Outcome
from grpo.workers.worker_process import WorkerProcess
from grpo.workers.workplace import Bounds

_NODES_TO_TRY = 3  # a call that is open on so many as they are lost may be the cause


class Runner:
    """Calls one job, in the pool that has loaded it, and keeps count of its failures."""

    def __init__(self, job: Job, pool: Pool, supervisor: Supervisor) -> None:
        self.job = job
        self.budget = FailureBudget(job)
        self.metadata = pool.services[job.key].metadata  # what loading the code has shown
        self._pool = pool
        self._watch = supervisor.watch
        self._calls_open = Wait(
            f"the {job.title} has had {{count}} calls open for {{seconds}} s",
            f"Make it faster, lower {job.key}.timeout or raise {job.key}.workers.",
        )

    async def call(self, request: Any, seed: int, host: WorkerProcess | None = None) -> Outcome:
        """Runs the request in `host`, which holds its episode's state, or else in the first worker that is free.

        A call that needs no state, and is lost with its node, is made again on another.
        """
        with self._watch.waiting(self._calls_open):
            for _ in range(1 if host else _NODES_TO_TRY):
                async with self._pool.slot(host) as worker:
                    outcome = await worker.call(self.job, request, seed)
                if not outcome.with_its_node:
                    break
        return outcome

    def least_busy(self) -> WorkerProcess:
        return self._pool.least_busy()


class Executor:
    """Owns the worker processes. Entering it starts them, and `ready` waits until they have loaded every job."""

    def __init__(self, jobs: list[Job], bounds: Bounds, supervisor: Supervisor, paths: RunPaths) -> None:
        """Reads the users' files, to see which can share a process."""
        self._sharing = _that_may_share(jobs)
        self._machines: Machines
        if bounds.workers.ray and jobs:
            self._machines = Cluster(jobs, bounds, supervisor, paths)
        else:
            self._machines = ThisMachine(jobs, bounds, paths.root)
        self._supervisor = supervisor
        self._paths = paths
        self._stack = contextlib.AsyncExitStack()
        self._loading: list[Pool] = []
        self._runners: dict[str, Runner] = {}
        self._workers_by_role = Counter[Role]()

    @property
    def own_address(self) -> str:
        """Returns the address at which the workers reach this process. It is known once the executor is ready."""
        return self._machines.own_address

    async def __aenter__(self) -> Self:
        await self._stack.enter_async_context(self._machines.open())
        for jobs in self._sharing:
            await self._start_pool(jobs)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def ready(self) -> None:
        while self._loading:
            pool = self._loading.pop(0)
            await pool.ready()
            # How a job is run shows only once it is loaded. A pool keeps those that are run like its first.
            kept = pool.services
            self._runners |= {job.key: Runner(job, pool, self._supervisor) for job in pool.jobs if job.key in kept}
            others = [job for job in pool.jobs if job.key not in kept]
            if others:
                await self._start_pool(others)

    def __getitem__(self, key: str) -> Runner:
        """Returns the runner of the job that has this key in the config."""
        return self._runners[key]

    async def _start_pool(self, jobs: list[Job]) -> None:
        pool = Pool(jobs, self._machines, partial(self._next_log_file, jobs[0].role), self._supervisor)
        await self._stack.enter_async_context(pool.running())
        self._loading.append(pool)

    def _next_log_file(self, role: Role) -> Path:
        number = self._workers_by_role[role]
        self._workers_by_role[role] += 1
        return self._paths.log_of("agent" if role == "agent" and not number else f"{role}-{number}")


def _that_may_share(jobs: Iterable[Job]) -> list[list[Job]]:
    """Sorts the jobs into lists that one process can load."""
    sharing: list[list[Job]] = []
    files: dict[str, list[CodeFiles]] = {}

    def may_share(job: Job, other: Job) -> bool:
        is_alike = (job.role, job.workers) == (other.role, other.workers)
        return is_alike and not any(own.clashes_with(its) for own in files[job.key] for its in files[other.key])

    for job in jobs:
        files[job.key] = [CodeFiles(use) for use in job.uses]
        for others in sharing:
            if all(may_share(job, other) for other in others):
                others.append(job)
                break
        else:
            sharing.append([job])
    return sharing
