"""Plays episodes in which the model and the users' code take turns, until one of them or a limit ends it.

An episode's context only grows. The model's tokens stay in it as they were sampled, and are never encoded again.
"""

import asyncio
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from grpo.config import DataConfig, TaskSettings
from grpo.data.rendering import is_text
from grpo.envs.environment import MAX_NEW_TOKENS, MOST_CHARACTERS, Environment, Shared, require_chat_template
from grpo.envs.failures import Ending, Failures
from grpo.envs.step import Action, Step
from grpo.envs.template import MEDIA_LIMIT, Template
from grpo.errors import InputError
from grpo.generator.protocol import Generator, Request, Session
from grpo.media import BadMedia, ModelInput
from grpo.supervisor.masking import masked_for_the_model
from grpo.types import Chat, Completion, Episode, Group, Prompt, hashed_seed
from grpo.workers.wire import Outcome
from grpo.workers.worker_process import WorkerProcess

log = logging.getLogger(__name__)

_MAX_TOKENS = "environment.max_tokens, which counts observations too"


@dataclass
class EpisodeState:
    """Holds an episode that is being played."""

    id: int
    index: int  # in its group
    seed: int  # a group shares it, so that its rewards differ by what the model did and not by luck
    prompt: Prompt
    context: ModelInput  # what the model reads next; it is replaced and never changed, as episodes may share it
    max_context: int
    token_limit: str = _MAX_TOKENS  # the setting that `max_context` comes of
    episode: Episode = field(default_factory=Episode)
    recorded: int = 0  # how much of the context the episode's completions hold
    actions: list[Action] = field(default_factory=list)  # what the users' code has been sent
    steps: list[Step] = field(default_factory=list)  # that code's answers
    worker: WorkerProcess | None = None  # the one that holds its state, if it has any
    failure: Outcome | None = None
    failure_to_close: Outcome | None = None  # which costs the episode nothing
    generation_seconds: float = 0.0  # in which it has waited for the model
    ended_at: float | None = None  # by the monotonic clock

    @property
    def tokens_left(self) -> int:
        return self.max_context - len(self.context)


class MultiTurn(Environment):
    """Runs the turns, the limits and the failure budget. A subclass says how the users' code answers a turn."""

    def __init__(self, task: TaskSettings, shared: Shared) -> None:
        assert task.environment
        super().__init__(task, shared)
        require_chat_template("environment", shared.encoder.tokenizer, task.data)
        self._config = task.environment
        self._max_tokens = task.max_episode_tokens
        self._supervisor = shared.supervisor
        self._encoder = shared.encoder
        self._runner = shared.executor[task.key("environment")]
        self.data_settings = _with_tools(task.data, self._runner.metadata.tools)
        self._template = Template(shared.encoder, self.data_settings.chat_template_args)
        self._episode_ids = itertools.count()
        self._failures = Failures(self._runner, task.environment.on_error)
        self._counts = Counter[str]()
        self._inform_once = cache(log.info)

    def max_requests(self, group_size: int) -> int:
        return group_size

    def pop_metrics(self) -> dict[str, int]:
        counts = dict(self._counts)
        self._counts = Counter(dict.fromkeys(counts, 0))
        return self._failures.pop_metrics() | counts

    async def play(self, group: Group, request: Request, generator: Generator) -> None:
        number = self._failures.next_group()
        began = time.monotonic()
        prompt = group.prompt
        limit = len(prompt.token_ids) + self._max_tokens
        episodes = [
            EpisodeState(next(self._episode_ids), index, request.seed, prompt, prompt.model_input, limit)
            for index in range(request.samples)
        ]
        try:
            await self._all(map(self._begin, episodes))
            openings = [state.context for state in episodes]
            with Session() as session:
                await self._play_on(episodes, replace(request, session=session), generator)
        finally:
            self._abandon(episodes)
        self._failures.settle(number, group, list(map(_ending, episodes)))
        slowest = max(episodes, key=lambda state: state.ended_at or 0.0)
        group.environment_seconds = time.monotonic() - began - slowest.generation_seconds
        # The group's prompt is what all of its episodes begin with, which is not the row's if `reset` added to it.
        group.prompt = prompt.read_as(ModelInput.shared_start(openings))
        group.episodes = [state.episode for state in episodes]

    async def _play_on(self, episodes: list[EpisodeState], request: Request, generator: Generator) -> None:
        """Plays the episodes together while they are alike. Once they differ, each branch goes on by itself."""
        branches = _by_context(episodes)
        while len(branches) == 1:
            await self._take_turn(branches[0], request, generator)
            branches = _by_context(episodes)
        await self._all(self._play_on(branch, request, generator) for branch in branches)

    async def _take_turn(self, alike: list[EpisodeState], request: Request, generator: Generator) -> None:
        """Samples a turn for each of the episodes, which have the same context, and has each turn answered."""
        first = alike[0]
        seed = hashed_seed(request.seed, first.index, len(first.episode.completions))
        room = min(request.max_new_tokens, first.tokens_left)
        own = replace(request.with_prompt(first.context), samples=len(alike), max_new_tokens=room, seed=seed)
        began = time.monotonic()
        completions = await generator.generate(replace(own, recorded=first.recorded))
        for state in alike:
            state.generation_seconds += time.monotonic() - began
        await self._all(map(self._after_turn, alike, completions))

    async def _begin(self, state: EpisodeState) -> None:
        """Prepares an episode for the model's first turn."""

    async def _respond(self, state: EpisodeState) -> Chat:
        """Returns the messages that answer the model's last turn, or none if the episode ends there."""
        raise NotImplementedError

    async def _end(self, state: EpisodeState) -> None:
        state.ended_at = time.monotonic()

    def _abandon(self, episodes: list[EpisodeState]) -> None:
        """Releases, without waiting, whatever the episodes of a cancelled group still hold."""

    async def _send(self, state: EpisodeState, message: Any) -> Outcome:
        return await self._runner.call(message, state.seed + len(state.steps), state.worker)

    async def _call_worker(self, state: EpisodeState, message: Any) -> Step | None:
        """Returns the answer of the users' code, or None if that failed, and the episode with it."""
        outcome = await self._send(state, message)
        if outcome.kind != "returned":
            state.failure = outcome
            return None
        step: Step = outcome.value
        state.steps.append(step)
        return self._template.readable(replace(step, observations=masked_for_the_model(step.observations)))

    async def _tokens_of(self, state: EpisodeState, render: Callable[..., ModelInput], *arguments: Any) -> ModelInput:
        """Returns the tokens of what the users' code has answered, or none if it has bad media, which fail it."""
        try:
            return await self.tokenizer_thread.call(render, *arguments)
        except BadMedia as error:
            state.failure = Outcome("raised", detail=f"In what it returned, {error}.")
            return ModelInput([])

    async def _after_turn(self, state: EpisodeState, completion: Completion) -> None:
        episode = state.episode
        reply_start = "" if episode.completions else state.prompt.reply_start
        unseen = state.context[state.recorded :]
        episode.completions.append(completion.with_context(unseen, continues=bool(episode.completions)))
        state.context = state.context + ModelInput(completion.token_ids)
        state.recorded = len(state.context)
        episode.text = await self.tokenizer_thread.call(self._decode, completion, reply_start)
        episode.turns.append({"role": "assistant", "content": episode.text})
        if completion.finish_reason == "length":  # half of an action is not acted on
            self._cut(episode, MAX_NEW_TOKENS if state.tokens_left else state.token_limit)
        else:
            observations = await self._respond(state)
            if observations and await self._observe(state, observations):
                return
        await self._end(state)

    async def _observe(self, state: EpisodeState, observations: Chat) -> bool:
        """Adds the observations to the context, and returns whether the episode goes on.

        If a limit leaves no room for another turn, the episode ends with the model's last one.
        """
        episode = state.episode
        if limit := await self._limit_reached(state, observations):
            self._cut(episode, limit)
            return False
        between = partial(self._template.between_turns, **state.prompt.template_args)
        last_token = state.context.token_ids[-1]
        observed = await self._tokens_of(state, between, last_token, episode.turns[-1], observations)
        if state.failure:
            return False
        if len(observed) >= state.tokens_left:
            self._cut(episode, state.token_limit)
            return False
        state.context = state.context + observed
        episode.turns += observations
        return True

    async def _limit_reached(self, state: EpisodeState, observations: Chat) -> str | None:
        """Returns the limit that ends the episode, if that shows before the observations are tokenised."""
        completions = state.episode.completions
        if len(completions) == self._config.max_turns:
            return "environment.max_turns"
        if math.fsum(step.seconds for step in state.steps) >= self._config.max_seconds:
            return "environment.max_seconds"
        if not is_text(observations):
            can_show = await self.tokenizer_thread.call(self._encoder.can_show_media_after, completions)
            if not can_show:
                return MEDIA_LIMIT
        if not may_fit(state.steps[-1], state.tokens_left):
            return state.token_limit
        return None

    def _cut(self, episode: Episode, limit: str) -> None:
        episode.cut_by = limit
        # `truncated_share` does not say which limit to raise.
        self._inform_once("For the first time, an episode was cut by %s.", limit)

    async def _all(self, works: Iterable[Coroutine[Any, Any, None]]) -> None:
        await asyncio.gather(*(self._supervisor.spawn("environment", work) for work in works))


def _ending(state: EpisodeState) -> Ending:
    actions = [action for action in state.actions if action]
    return Ending(state.episode, actions, state.failure, state.failure_to_close)


def _with_tools(data: DataConfig, schemas: list[dict[str, Any]]) -> DataConfig:
    """Returns the settings with the tools among the chat template's arguments."""
    if not schemas:
        return data
    if "tools" in data.chat_template_args:
        raise InputError("data.chat_template_args.tools: the environment's tools set this. Remove it.")
    return data.model_copy(update={"chat_template_args": data.chat_template_args | {"tools": schemas}})


def may_fit(step: Step, tokens: int) -> bool:
    """Says whether the step's text is short enough to be worth tokenising, for a room of so many tokens."""
    return sum(len(message["content"]) for message in step.messages) <= MOST_CHARACTERS * tokens


def _by_context(episodes: list[EpisodeState]) -> list[list[EpisodeState]]:
    """Groups the unfinished episodes that are alike so far. Those share a request, and with it the prefill."""
    branches: dict[tuple[int, ...], list[EpisodeState]] = {}
    for state in episodes:
        if state.ended_at is None:
            branches.setdefault(tuple(state.context.comparable), []).append(state)
    return list(branches.values())
