"""Runs the rollout loop, which keeps the generator busy and the buffer full.

who                      waits for                 until
`run`                    room for a group          a weight sync ends, or a group finishes
`take_batch` (learner)   a batch that may start    `_roll_out` puts a group in the buffer
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from grpo.errors import RunError
from grpo.generator.protocol import Generator
from grpo.rollout import drops
from grpo.rollout.buffer import Batching, Buffer
from grpo.rollout.dispatcher import Dispatcher
from grpo.rollout.mix import Mix
from grpo.rollout.task import RolloutRequest, Task
from grpo.supervisor import Condition, Supervisor
from grpo.supervisor.process import rare_collections
from grpo.types import Fate, Group, Prompt

_DROPPED_IN_VAIN = 64  # groups
_WAVE = 16  # groups
_EXPLAINED_TASKS = 3  # those with the most dropped groups


class Rollout:
    """Starts groups as the dispatcher allows, and puts each in the buffer once it has its advantages."""

    def __init__(
        self, tasks: list[Task], mix: Mix, generator: Generator, batching: Batching, step: int, supervisor: Supervisor
    ) -> None:
        self.tasks = {task.name: task for task in tasks}
        self.mix = mix
        self.buffer = Buffer(batching, mix, step)
        self._dispatcher = Dispatcher(batching, mix, self.buffer)
        self._batching = batching
        self._generator = generator
        self._supervisor = supervisor
        self._changed = Condition()
        self._pauses = 0

    async def run(self) -> None:
        with rare_collections():
            await self._keep_starting_groups()

    async def _keep_starting_groups(self) -> None:
        running: set[asyncio.Task[None]] = set()
        try:
            while True:
                await self._changed.until(lambda: self._dispatcher.free_slots > 0 and not self._pauses)
                requests = self._dispatcher.start_groups()
                self._changed.notify()  # the epochs may have ended
                for wave in self._in_waves(requests):
                    prompts = await self._tokenize(wave)
                    for request in wave:
                        rollout = self._supervisor.spawn("rollout", self._roll_out(request, prompts[request]))
                        running.add(rollout)
                        rollout.add_done_callback(running.discard)
        finally:
            await self._supervisor.cancel(*running)

    def _in_waves(self, requests: list[RolloutRequest]) -> list[list[RolloutRequest]]:
        """Lets the generator begin on the first groups while later ones are tokenised, unless timing must not count."""
        if self._batching.in_lockstep:
            return [requests]
        return [requests[first : first + _WAVE] for first in range(0, len(requests), _WAVE)]

    async def _tokenize(self, requests: list[RolloutRequest]) -> dict[RolloutRequest, Prompt]:
        prompts: dict[RolloutRequest, Prompt] = {}
        for name, task in self.tasks.items():
            if own := [request for request in requests if request.ref.task == name]:
                prompts.update(zip(own, await task.tokenize(own), strict=True))
        return prompts

    async def _roll_out(self, request: RolloutRequest, prompt: Prompt) -> None:
        task = self.tasks[request.ref.task]
        group = await task.roll_out(request, prompt, self._generator)
        await task.compute_advantages(group)
        self._dispatcher.finish(group)
        self._changed.notify()

    @property
    def has_batch(self) -> bool:
        return bool(self.buffer.next_batch(self._dispatcher.in_flight))

    async def take_batch(self) -> list[Group]:
        """Waits for the next step's groups. Returns none if the epochs have ended, or every task is mastered."""
        buffer = self.buffer
        dispatcher = self._dispatcher
        await self._changed.until(
            lambda: buffer.next_batch(dispatcher.in_flight) or (buffer.is_starved and not dispatcher.in_flight)
        )
        if batch := buffer.next_batch(dispatcher.in_flight):
            buffer.start_step(batch)
            self._changed.notify()
            return batch
        if self.mix.is_used_up and buffer.step:
            return []
        dropped = [group for group in buffer.dropped if group.episodes[0].fate is not Fate.STALE]
        if all(self._is_mastered(name, groups) for name, groups in _by_task(dropped).items()):
            return []
        raise RunError(f"Nothing is left to train on: {self._explain(dropped)}")

    def _is_mastered(self, name: str, dropped: list[Group]) -> bool:
        source = self.mix.sources[name]
        weights = self.tasks[name].scorer.positive_weights
        return drops.mastered(dropped, source.best_reward, source.worst_reward, weights)

    def _explain(self, dropped: list[Group]) -> str:
        parts = []
        by_task = sorted(_by_task(dropped).items(), key=lambda of_task: -len(of_task[1]))
        for name, groups in by_task[:_EXPLAINED_TASKS]:
            if len(self.tasks) > 1:
                parts.append(f"\nIn the task {name}, ")
            parts.append(drops.explain(groups, self.tasks[name].scorer.task_settings))
        if len(by_task) > _EXPLAINED_TASKS:
            parts.append(f"\nIn all, {len(by_task)} tasks have had groups dropped.")
        return "".join(parts)

    def pop_metrics(self) -> dict[str, Any]:
        """Returns the tasks' counts since the last call: their sums, and under `tasks` each one's."""
        sums = Counter[str]()
        logged: dict[str, float] = {}  # by the rewards themselves
        by_task = {}
        for name, task in self.tasks.items():
            counts = task.pop_metrics()
            if task.settings.curriculum:
                source = self.mix.sources[name]
                counts["prompts_put_off"] = source.skipped
                source.skipped = 0
            prefix = f"{name}/" if len(self.tasks) > 1 else ""
            for key, value in counts.pop("logged", {}).items():
                logged[prefix + key] = value
            sums.update(counts)
            by_task[name] = {"share": self.mix.shares[name], **counts}
        metrics: dict[str, Any] = {**sums, "tasks": by_task}
        if logged:
            metrics["logged"] = logged
        return metrics

    async def wait_until_idle(self) -> None:
        """Waits for the groups in flight. Call it while `paused`."""
        await self._changed.until(lambda: not self._dispatcher.in_flight)

    def go_back(self, mix: Mix, step: int) -> None:
        """Forgets every group, and goes on from where the data stood at that step. It must be idle."""
        self.mix = mix
        self.buffer = Buffer(self._batching, mix, step)
        self._dispatcher = Dispatcher(self._batching, mix, self.buffer)
        self.pop_metrics()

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
        scoring = sum(task.groups_being_scored for task in self.tasks.values())
        return {
            "generating": len(self._dispatcher.in_flight) - scoring,
            "scoring": scoring,
            "buffered": len(self.buffer.ready),
            "training": len(self.buffer.batch),
        }

    def samples_in_vain(self) -> bool:
        """Says whether this step has dropped many groups and kept none, so that more tokens are no progress."""
        return len(self.buffer.dropped) >= _DROPPED_IN_VAIN and not (self.buffer.ready or self.buffer.batch)

    def explain_drops(self) -> str | None:
        """Says why groups were dropped, if that is what the next step waits for. The stall watch's thread calls it."""
        dropped = self.buffer.dropped.copy()
        return self._explain(dropped) if len(dropped) > len(self.buffer.ready) else None


def _by_task(groups: list[Group]) -> dict[str, list[Group]]:
    by_task: dict[str, list[Group]] = {}
    for group in groups:
        by_task.setdefault(group.ref.task, []).append(group)
    return by_task
