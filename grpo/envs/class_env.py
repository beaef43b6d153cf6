"""Plays episodes against a users' class with `reset` and `step`. Its instances live in class_worker.py."""

import asyncio
import logging
import math
from contextlib import AsyncExitStack

from grpo.config import DataConfig
from grpo.envs.class_worker import Close, Step, StepRequest
from grpo.envs.multi_turn import MultiTurn, Ongoing, may_fit
from grpo.types import Chat, Tokenizer
from grpo.workers.wire import Outcome

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 2.0  # at the run's end, which has a deadline of its own


class ClassEnvironment(MultiTurn):
    async def start(self, stack: AsyncExitStack) -> None:
        await super().start(stack)
        self._closing: set[asyncio.Task[None]] = set()
        stack.push_async_callback(self._finish_closing)

    def bind(self, tokenizer: Tokenizer, stop_ids: frozenset[int], data: DataConfig) -> DataConfig:
        super().bind(tokenizer, stop_ids, data)
        self._template.check({}, {"role": "user"})
        return data

    async def _begin(self, ongoing: Ongoing) -> None:
        ongoing.worker = self._pool.least_busy()
        ongoing.worker.open_episodes += 1
        if (step := await self._step(ongoing)) and (text := step.observations[0]):
            opening = None
            if may_fit(step, self._max_tokens):
                opening = await self.tokenizer_thread.call(self._template.prompt_with, ongoing.prompt, text)
            if opening and len(opening) < ongoing.max_context:
                ongoing.context = opening
                ongoing.episode.turns.append({"role": "user", "content": text})
            else:
                ongoing.failure = Outcome("raised", detail="`reset` returned more text than environment.max_tokens.")
        if ongoing.failure:
            await self._end(ongoing)

    async def _respond(self, ongoing: Ongoing) -> Chat:
        ongoing.actions.append(ongoing.episode.text)
        step = await self._step(ongoing)
        return [{"role": "user", "content": text} for text in step.observations] if step else []

    async def _step(self, ongoing: Ongoing) -> Step | None:
        """Calls `reset` at first, and afterwards `step` with the model's last turn."""
        inputs = {"prompt": ongoing.prompt.content, "seed": ongoing.seed % 2**32, **ongoing.prompt.columns}
        request = StepRequest(ongoing.id, ongoing.seed, inputs, ongoing.actions, ongoing.steps)
        return await self._call_worker(ongoing, request)

    async def _end(self, ongoing: Ongoing) -> None:
        await super()._end(ongoing)
        if not ongoing.failure:
            ongoing.episode.rewards["environment"] = math.fsum(step.reward for step in ongoing.steps)
        if worker := ongoing.worker:
            outcome = await self._pool.call(Close(ongoing.id), ongoing.seed, worker)
            worker.open_episodes -= 1
            ongoing.worker, ongoing.failure_to_close = None, None if outcome.kind == "returned" else outcome

    def _abandon(self, episodes: list[Ongoing]) -> None:
        for ongoing in episodes:
            if ongoing.worker:
                self._closing.add(task := self._supervisor.spawn("environment", self._end(ongoing)))
                task.add_done_callback(self._closing.discard)

    async def _finish_closing(self) -> None:
        if self._closing:
            _, late = await asyncio.wait(self._closing, timeout=_CLOSE_SECONDS)
            if late:
                log.warning("%d of the environment's episodes had not closed when the run ended.", len(late))
                await self._supervisor.cancel(*late)
