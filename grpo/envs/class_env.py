"""Plays episodes against a users' class with `reset` and `step`. Its instances live in class_worker.py."""

import asyncio
import logging
import math
from contextlib import AsyncExitStack

from grpo.config import DataConfig
from grpo.envs.class_worker import Close, Step, StepRequest
from grpo.envs.multi_turn import EpisodeState, MultiTurn, may_fit
from grpo.types import Chat, Tokenizer
from grpo.workers.wire import Outcome

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 2.0  # at the run's end, which has a deadline of its own


class ClassEnvironment(MultiTurn):
    async def start(self, stack: AsyncExitStack) -> None:
        await super().start(stack)
        self._closing: set[asyncio.Task[None]] = set()
        stack.push_async_callback(self._finish_closing)

    def prepare_for_model(
        self, tokenizer: Tokenizer, stop_ids: frozenset[int], data: DataConfig, model_context: int | None = None
    ) -> DataConfig:
        super().prepare_for_model(tokenizer, stop_ids, data)
        self._template.check({}, {"role": "user"})
        return data

    async def _begin(self, state: EpisodeState) -> None:
        state.worker = self._pool.least_busy()
        state.worker.open_episodes += 1
        if (step := await self._step(state)) and (text := step.observations[0]):
            opening = None
            if may_fit(step, self._max_tokens):
                opening = await self.tokenizer_thread.call(self._template.prompt_with, state.prompt, text)
            if opening and len(opening) < state.max_context:
                state.context = opening
                state.episode.turns.append({"role": "user", "content": text})
            else:
                state.failure = Outcome("raised", detail="`reset` returned more text than environment.max_tokens.")
        if state.failure:
            await self._end(state)

    async def _respond(self, state: EpisodeState) -> Chat:
        state.actions.append(state.episode.text)
        step = await self._step(state)
        return [{"role": "user", "content": text} for text in step.observations] if step else []

    async def _step(self, state: EpisodeState) -> Step | None:
        """Calls `reset` at first, and afterwards `step` with the model's last turn."""
        inputs = {"prompt": state.prompt.content, "seed": state.seed % 2**32, **state.prompt.columns}
        request = StepRequest(state.id, state.seed, inputs, state.actions, state.steps)
        return await self._call_worker(state, request)

    async def _end(self, state: EpisodeState) -> None:
        await super()._end(state)
        if not state.failure:
            state.episode.rewards["environment"] = math.fsum(step.reward for step in state.steps)
        if worker := state.worker:
            outcome = await self._pool.call(Close(state.id), state.seed, worker)
            worker.open_episodes -= 1
            state.worker, state.failure_to_close = None, None if outcome.kind == "returned" else outcome

    def _abandon(self, episodes: list[EpisodeState]) -> None:
        for state in episodes:
            if state.worker:
                self._closing.add(task := self._supervisor.spawn("environment", self._end(state)))
                task.add_done_callback(self._closing.discard)

    async def _finish_closing(self) -> None:
        if self._closing:
            _, late = await asyncio.wait(self._closing, timeout=_CLOSE_SECONDS)
            if late:
                log.warning("%d of the environment's episodes had not closed when the run ended.", len(late))
                await self._supervisor.cancel(*late)
