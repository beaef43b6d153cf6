"""The rollout loop: a task for each group in flight, which samples it, scores it and puts it in the buffer.

who                waits for                 until
`run`              a free slot               `loaded` raises the version, or a group is dropped
`take` (learner)   a batch that may start    a group's task puts its group in the buffer
"""

import asyncio
import contextlib
from collections.abc import Iterator

from grpo.config.root import Config
from grpo.errors import RunError
from grpo.rollout import drops
from grpo.rollout.advantages import compute_advantages
from grpo.rollout.buffer import Buffer, RolloutRequest
from grpo.rollout.sampler import Sampler
from grpo.supervisor import Condition, Supervisor
from grpo.types import Fate, Group


class Rollout:
    def __init__(
        self, config: Config, supervisor: Supervisor, buffer: Buffer, sampler: Sampler, in_waves: bool = False
    ) -> None:
        """With `in_waves`, groups start only when none is in flight, so that timing decides nothing."""
        self.buffer = buffer
        self._config, self._supervisor, self._in_waves = config, supervisor, in_waves
        self._sampler = sampler
        self._changed, self._held = Condition(), False

    async def run(self) -> None:
        groups: set[asyncio.Task[None]] = set()
        try:
            while True:
                await self._changed.until(self._may_admit)
                while request := self.buffer.admit():
                    groups.add(task := self._supervisor.spawn("rollout", self._roll_out(request)))
                    task.add_done_callback(groups.discard)
        finally:
            await self._supervisor.cancel(*groups)

    async def take(self) -> list[Group]:
        """The next step's batch; an empty one when the model has mastered the task."""
        buffer = self.buffer
        await self._changed.until(lambda: buffer.next_batch() or buffer.exhausted)
        if buffer.ready:
            batch = buffer.take()
            self._changed.notify()
            return batch
        dropped = [group for group in buffer.settled if group.episodes[0].fate is not Fate.STALE]
        if drops.mastered(dropped, buffer.best_reward, buffer.worst_reward, self._config):
            return []
        raise RunError(f"Nothing is left to train on: {drops.explain(dropped, self._config)}")

    def loaded(self, version: int) -> None:
        """The generator has these weights, which frees the slots of the step that made them."""
        self.buffer.version = version
        self._changed.notify()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """No group starts meanwhile; those in flight go on."""
        self._held = True
        try:
            yield
        finally:
            self._held = False
            self._changed.notify()

    def stages(self) -> dict[str, int]:
        """How many groups are at each."""
        buffer, scoring = self.buffer, self._sampler.scoring
        counts = {"generating": buffer.sampling - scoring, "scoring": scoring}
        return counts | {"buffered": buffer.ready, "training": buffer.training}

    def explain_drops(self) -> str | None:
        """For the stall watch, on its thread: the drops, if they are what keeps the next step waiting."""
        dropped = self.buffer.settled.copy()
        return drops.explain(dropped, self._config) if len(dropped) > self.buffer.ready else None

    def _may_admit(self) -> bool:
        return self.buffer.free_slots > 0 and not self._held and not (self._in_waves and self.buffer.sampling)

    async def _roll_out(self, request: RolloutRequest) -> None:
        settings = self._config.rollout
        group = await self._sampler.sample(request.group_id, request.ref, settings.group_size, settings.temperature)
        compute_advantages(group.episodes, settings, scaled=self._config.learner.advantage_scaling == "std")
        self.buffer.put(group)
        self._changed.notify()
