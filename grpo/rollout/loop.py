"""Runs the rollout loop, which keeps the generator busy and the buffer full.

who                      waits for                 until
`run`                    room for a group          a weight sync ends, or a group finishes
`take_batch` (learner)   a batch that may start    `_roll_out` puts a group in the buffer
"""

import asyncio
import contextlib
from collections.abc import Iterator

from grpo.errors import RunError
from grpo.generator.protocol import Generator
from grpo.rollout import drops
from grpo.rollout.buffer import Batching, Buffer
from grpo.rollout.dispatcher import Dispatcher
from grpo.rollout.prompt_source import Order, PromptSource
from grpo.rollout.task import RolloutRequest, Task
from grpo.supervisor import Condition, Supervisor
from grpo.types import DataState, Fate, Group, Prompt


class Rollout:
    def __init__(
        self,
        task: Task,
        generator: Generator,
        batching: Batching,
        order: Order,
        state: DataState,
        supervisor: Supervisor,
    ) -> None:
        source = PromptSource(order, state)
        self.task, self.buffer = task, Buffer(batching, source, state)
        self._dispatcher = Dispatcher(batching, source, self.buffer)
        self._generator, self._supervisor = generator, supervisor
        self._changed, self._pauses = Condition(), 0

    async def run(self) -> None:
        running: set[asyncio.Task[None]] = set()
        try:
            while True:
                await self._changed.until(lambda: self._dispatcher.free_slots > 0 and not self._pauses)
                requests = self._dispatcher.start_groups()
                for request, prompt in zip(requests, await self.task.tokenize(requests), strict=True):
                    running.add(rollout := self._supervisor.spawn("rollout", self._roll_out(request, prompt)))
                    rollout.add_done_callback(running.discard)
        finally:
            await self._supervisor.cancel(*running)

    async def _roll_out(self, request: RolloutRequest, prompt: Prompt) -> None:
        group = await self.task.roll_out(request, prompt, self._generator)
        await self.task.compute_advantages(group)
        self._dispatcher.finish(group)
        self._changed.notify()

    @property
    def has_batch(self) -> bool:
        return bool(self.buffer.next_batch(self._dispatcher.in_flight))

    async def take_batch(self) -> list[Group]:
        """Waits for the next step's groups. Returns none if the model has mastered the task."""
        buffer, dispatcher = self.buffer, self._dispatcher
        await self._changed.until(
            lambda: buffer.next_batch(dispatcher.in_flight) or (buffer.dropped_too_many and not dispatcher.in_flight)
        )
        if batch := buffer.next_batch(dispatcher.in_flight):
            buffer.start_step(batch)
            self._changed.notify()
            return batch
        dropped = [group for group in buffer.dropped if group.episodes[0].fate is not Fate.STALE]
        if drops.mastered(dropped, buffer.best_reward, buffer.worst_reward, self.task.scorer.positive_weights):
            return []
        raise RunError(f"Nothing is left to train on: {drops.explain(dropped, self.task.settings)}")

    def weights_synced(self, policy_version: int) -> None:
        """Notes that the generator has newer weights, which makes room for one more step's groups."""
        self._dispatcher.policy_version = policy_version
        self._changed.notify()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps new groups from starting. Those in flight go on."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self._changed.notify()

    def groups_by_stage(self) -> dict[str, int]:
        scoring = self.task.groups_being_scored
        counts = {"generating": len(self._dispatcher.in_flight) - scoring, "scoring": scoring}
        return counts | {"buffered": len(self.buffer.ready), "training": len(self.buffer.batch)}

    def explain_drops(self) -> str | None:
        """Says why groups were dropped, if that is what the next step waits for. The stall watch's thread calls it."""
        dropped = self.buffer.dropped.copy()
        return drops.explain(dropped, self.task.settings) if len(dropped) > len(self.buffer.ready) else None
