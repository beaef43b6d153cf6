"""Plays episodes against a users' class with `step`, with tools, or both. Its instances live in class_worker.py."""

import asyncio
import logging
import math
from functools import cache, partial
from typing import Any

from grpo.config import TaskSettings
from grpo.envs.environment import Shared
from grpo.envs.multi_turn import EpisodeState, may_fit
from grpo.envs.step import Action, Close, Step, StepRequest
from grpo.envs.tool_env import ToolEnvironment
from grpo.errors import InputError, RunError
from grpo.supervisor import clock
from grpo.types import Fate
from grpo.workers.wire import Outcome

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 2.0  # at the run's end, which has a deadline of its own
_MOST_NODES = 3  # that may be lost under one call
_PROMPT_ROOM = "data.max_prompt_tokens, which counts what `reset` adds too"


class ClassEnvironment(ToolEnvironment):
    """Gives each episode an instance of the users' class, in one worker, from `reset` to `close`."""

    def __init__(self, task: TaskSettings, shared: Shared) -> None:
        abilities = shared.executor[task.key("environment")].metadata
        if not (abilities.has_reward or task.rewards or task.has_teacher):
            raise InputError(
                "environment.use: nothing gives a reward. Give the class a `get_reward`, or set `rewards`."
            )
        super().__init__(task, shared)
        if abilities.has_step:
            self._template.check({}, {"role": "user"})
        self.gives_reward = abilities.has_reward
        self.shows_state = not abilities.has_step
        self._has_data = bool(task.data.train)
        self._planned_context = partial(task.context, of_the_model=shared.model_context)
        self._prompt_key = task.key("data.max_prompt_tokens")
        self._warn_once = cache(log.warning)
        self._closing: set[asyncio.Task[None]] = set()

    async def _begin(self, state: EpisodeState) -> None:
        self._place(state)
        step = await self._step(state)
        if step and step.observations:
            await self._add_to_prompt(state, step)
        elif step and not self._has_data:
            raise RunError("The environment's `reset` returned no prompt. Have it return one, or set data.train.")
        if state.failure or state.episode.fate:
            await self._end(state)

    def _place(self, state: EpisodeState) -> None:
        if state.worker:
            state.worker.open_episodes -= 1
        state.worker = self._runner.least_busy()
        state.worker.open_episodes += 1

    async def _send(self, state: EpisodeState, message: Any) -> Outcome:
        """Moves the episode to another worker if its node is lost. That one is given the earlier turns again."""
        for _ in range(_MOST_NODES):
            outcome = await super()._send(state, message)
            if not outcome.with_its_node:
                break
            self._place(state)
        return outcome

    async def _add_to_prompt(self, state: EpisodeState, step: Step) -> None:
        """Adds what `reset` has returned to the episode's prompt. The model's turns keep their own budget."""
        state.episode.opening = step.messages
        room = self._planned_context(len(state.prompt.token_ids))
        if not may_fit(step, room):
            self._leave_out(state, "far more", room)
            return
        joint = "\n\n" if self._runner.metadata.has_step else ""  # TRL puts nothing between the two
        prompt = await self._tokens_of(state, self._template.prompt_with, state.prompt, step.observations, joint)
        if len(prompt) >= room:
            self._leave_out(state, f"{len(prompt):,}", room)
        elif not state.failure:
            state.context = prompt
            state.max_context = len(prompt) + self._max_tokens
            if state.max_context > room:  # memory was planned for no more
                state.max_context = room
                state.token_limit = _PROMPT_ROOM

    def _leave_out(self, state: EpisodeState, tokens: str, room: int) -> None:
        """Drops an episode whose prompt is too long, as such a row of the data would be. Nothing has failed."""
        cure = f"Raise {self._prompt_key}, if the model's context has the room."
        self._warn_once(f"A prompt is too long with what `reset` adds, so its episode is left out. {cure}")
        state.episode.fate = Fate.FAILED
        state.episode.error = (
            f"The run has room for {room:,} tokens in an episode, and its prompt has {tokens} with what `reset` adds. "
            f"{cure}"
        )

    async def _act(self, state: EpisodeState, action: Action) -> Step | None:
        state.actions.append(action)
        return await self._step(state)

    async def _step(self, state: EpisodeState) -> Step | None:
        """Calls `reset` at first, and afterwards the method that the last action is for."""
        inputs = {"prompt": state.prompt.content, "seed": state.seed % 2**32, **state.prompt.columns}
        request = StepRequest(state.id, state.seed, inputs, state.actions, state.steps)
        return await self._call_worker(state, request)

    async def _end(self, state: EpisodeState) -> None:
        if not (state.failure or state.episode.fate):
            await self._collect_reward(state)
        await super()._end(state)
        await self._close(state)

    async def _collect_reward(self, state: EpisodeState) -> None:
        """Sums the rewards of a class with `step`. A class of tools is asked for its reward and its attributes."""
        episode = state.episode
        if not self.shows_state:
            episode.rewards["environment"] = math.fsum(step.reward or 0 for step in state.steps)
        elif last := await self._act(state, None):
            if self.gives_reward:
                episode.rewards["environment"] = last.reward
            episode.environment = last.attributes

    async def _close(self, state: EpisodeState) -> None:
        if worker := state.worker:
            outcome = await self._runner.call(Close(state.id), state.seed, worker)
            worker.open_episodes -= 1
            state.worker = None
            if outcome.kind != "returned" and not outcome.with_its_node:
                state.failure_to_close = outcome

    def _abandon(self, episodes: list[EpisodeState]) -> None:
        for state in episodes:
            if state.worker:
                task = self._supervisor.spawn("environment", self._close(state))
                self._closing.add(task)
                task.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        if self._closing:
            late = await clock.still_running(self._closing, _CLOSE_SECONDS)
            if late:
                log.warning("%d of the environment's episodes had not closed when the run ended.", len(late))
                await self._supervisor.cancel(*late)
