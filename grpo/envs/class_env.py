"""Plays episodes against a users' class with `step`, with tools, or both. Its instances live in class_worker.py."""

import asyncio
import logging
import math

from grpo.config import TaskSettings
from grpo.envs.environment import Shared
from grpo.envs.multi_turn import EpisodeState, may_fit
from grpo.envs.step import Action, Close, Step, StepRequest
from grpo.envs.tool_env import ToolEnvironment
from grpo.errors import InputError, RunError
from grpo.supervisor import clock
from grpo.workers.wire import Outcome

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 2.0  # at the run's end, which has a deadline of its own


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
        self._closing: set[asyncio.Task[None]] = set()

    async def _begin(self, state: EpisodeState) -> None:
        state.worker = self._runner.least_busy()
        state.worker.open_episodes += 1
        step = await self._step(state)
        if step and step.observations:
            await self._add_to_prompt(state, step)
        elif step and not self._has_data:
            raise RunError("The environment's `reset` returned no prompt. Have it return one, or set data.train.")
        if state.failure:
            await self._end(state)

    async def _add_to_prompt(self, state: EpisodeState, step: Step) -> None:
        """Adds what `reset` has returned to the episode's prompt, or fails the episode if that does not fit."""
        opening = None
        if may_fit(step, self._max_tokens):
            joint = "\n\n" if self._runner.metadata.has_step else ""  # TRL puts nothing between the two
            opening = await self._tokens_of(state, self._template.prompt_with, state.prompt, step.observations, joint)
        if opening and len(opening) < state.max_context:
            state.context = opening
            state.episode.turns += step.messages
        elif not state.failure:
            state.failure = Outcome("raised", detail="`reset` returned more tokens than environment.max_tokens.")

    async def _act(self, state: EpisodeState, action: Action) -> Step | None:
        state.actions.append(action)
        return await self._step(state)

    async def _step(self, state: EpisodeState) -> Step | None:
        """Calls `reset` at first, and afterwards the method that the last action is for."""
        inputs = {"prompt": state.prompt.content, "seed": state.seed % 2**32, **state.prompt.columns}
        request = StepRequest(state.id, state.seed, inputs, state.actions, state.steps)
        return await self._call_worker(state, request)

    async def _end(self, state: EpisodeState) -> None:
        if not state.failure:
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
            state.failure_to_close = None if outcome.kind == "returned" else outcome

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
