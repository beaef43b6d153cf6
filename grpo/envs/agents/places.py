"""Limits how many episodes of agents are open at once, and chooses the launcher for each."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Hashable

from grpo.envs.agents.launcher import allow_many_open_files
from grpo.envs.agents.orders import Capacity
from grpo.supervisor import Condition
from grpo.workers.executor import Runner
from grpo.workers.worker_process import WorkerProcess

_OTHER_FILES = 256  # that the run may have open
_SOCKETS_OF_AN_EPISODE = 2  # from the agent, and to the generator


class Places:
    """Keeps the episodes of all agents within agent.workers, or else within the memory of each launcher's machine."""

    def __init__(self) -> None:
        self._by_sockets = max((allow_many_open_files() - _OTHER_FILES) // _SOCKETS_OF_AN_EPISODE, 1)
        self._open = Counter[Hashable]()  # by what is limited
        self._freed = Condition()
        # Only the first of a queue waits for a place. Else thousands would wake up whenever an episode ends.
        self._queues: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)

    @contextlib.asynccontextmanager
    async def take(self, runner: Runner, shares: bool) -> AsyncIterator[WorkerProcess]:
        """Waits until the least busy of the agent's launchers has a place for one more episode."""

        def has_a_place() -> bool:
            limits = self._limits(runner, runner.least_busy(), shares)
            return all(self._open[limited] < most for limited, most in limits.items())

        async with self._queues[runner.job.key, shares]:
            await self._freed.until(has_a_place)
        launcher = runner.least_busy()
        limited = list(self._limits(runner, launcher, shares))
        self._open.update(limited)
        launcher.open_episodes += 1
        try:
            await launcher.ready()
            yield launcher
        finally:
            launcher.open_episodes -= 1
            self._open.subtract(limited)
            self._freed.notify()

    def _limits(self, runner: Runner, launcher: WorkerProcess, shares: bool) -> dict[Hashable, int]:
        capacity: Capacity = launcher.services[runner.job.key].metadata
        workers = runner.job.config.workers
        limits: dict[Hashable, int] = {"sockets": self._by_sockets}
        if workers:
            limits[workers] = workers
        # An `async def` agent's setting may be far more than the machine holds processes.
        if not shares and (capacity.sharing or not workers):
            limits[launcher, "processes"] = capacity.processes
        if shares and not workers:
            limits[launcher, "sharing"] = capacity.sharing
        return limits
