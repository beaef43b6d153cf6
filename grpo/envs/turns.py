"""Plays a group's episodes: the model's turn, the environment's answer, and so on until one of them ends it.

Each episode is one growing row of tokens. The model's keep their sampled ids, and those between are masked.
"""

import asyncio
import hashlib
import logging
import math
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from grpo.config import DataConfig
from grpo.config.root import Config
from grpo.envs.environment import Environment, Session
from grpo.envs.host import Step
from grpo.envs.template import Template, shared_length
from grpo.envs.tool_calls import ToolCalls
from grpo.errors import InputError
from grpo.generator.protocol import Generator, Request
from grpo.supervisor import Supervisor
from grpo.types import Chat, Episode, Fate, Group, Prompt
from grpo.workers.wire import Outcome

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_MOST_CHARACTERS = 16  # of a token, on average. Text that is longer than its room is not even encoded.
_MAX_TOKENS = "environment.max_tokens, which counts observations too"


def with_tools(data: DataConfig, environment: Environment | None) -> DataConfig:
    """The settings under which prompts show the tools. The environment must be ready."""
    if not environment or not environment.tools:
        return data
    if "tools" in data.chat_template_args:
        raise InputError("data.chat_template_args.tools: environment.tools sets this. Remove it.")
    return data.model_copy(update={"chat_template_args": data.chat_template_args | {"tools": environment.tools}})


@dataclass
class _Play:
    """An episode under way. Until the group is over, its tokens begin with the prompt's."""

    index: int
    session: Session
    limit: int  # of its tokens
    episode: Episode = field(default_factory=lambda: Episode([], [], [], "stop"))
    opening: list[int] = field(default_factory=list)  # what its first turn answers
    turn: int = 0
    over: bool = False

    @property
    def room(self) -> int:
        return self.limit - len(self.episode.token_ids)

    def show(self, token_ids: list[int]) -> None:
        self.episode.token_ids += token_ids
        self.episode.logprobs += [0.0] * len(token_ids)
        self.episode.mask += [False] * len(token_ids)

    def take(self, sampled: Episode, text: str) -> None:
        self.turn += 1
        self.episode.token_ids += sampled.token_ids
        self.episode.logprobs += sampled.logprobs
        self.episode.mask += sampled.mask
        self.episode.text = text
        self.episode.turns.append({"role": "assistant", "content": text})


class Turns:
    def __init__(
        self,
        config: Config,
        environment: Environment,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: frozenset[int],
        supervisor: Supervisor,
    ) -> None:
        assert config.environment is not None
        if not tokenizer.chat_template or not config.data.use_chat_template:
            raise InputError(
                "environment: turns are told apart by a chat template. "
                "Set model.name to a model that has one, and leave data.use_chat_template on."
            )
        self._config, self._bounds, self._environment = config, config.environment, environment
        self._supervisor = supervisor
        self._template = Template(tokenizer, with_tools(config.data, environment).chat_template_args, stop_ids)
        tools = self._environment.tools
        self._calls = ToolCalls(tools, self._template, tokenizer) if tools else None
        if not tools:
            self._template.check({}, {"role": "user"})
        self._newest_version = 0
        self._bounds_met: set[str] = set()

    async def play(
        self, group: Group, request: Request, generator: Generator, decode: Callable[[list[int]], str]
    ) -> list[Episode]:
        """Fills the group, and returns those of its episodes that have not failed."""
        prompt, versions = group.prompt, []

        async def take_turn(plays: list[_Play]) -> None:
            first = plays[0]
            seed = hashlib.blake2b(f"{request.seed}/{first.index}/{first.turn}".encode(), digest_size=8).digest()
            reply = await generator.generate(
                replace(
                    request,
                    prompt_ids=first.episode.token_ids.copy(),
                    samples=len(plays),
                    max_new_tokens=min(request.max_new_tokens, first.room),
                    seed=int.from_bytes(seed) >> 2,  # hashed, since sample i gets the seed plus i
                )
            )
            versions.append(reply.version)
            self._newest_version = max(self._newest_version, reply.version)
            for play, sampled in zip(plays, reply.episodes, strict=True):
                play.take(sampled, decode(sampled.token_ids))
            await self._all(map(self._answer, plays, reply.episodes))

        async def go_on(plays: list[_Play]) -> None:
            """Episodes that are alike so far share a request, and with it the work on their tokens."""
            while len(branches := _alike(plays)) == 1:
                await take_turn(branches[0])
            await self._all(map(go_on, branches))

        limit = len(prompt.token_ids) + self._config.max_episode_tokens
        async with self._environment.sessions(group.ref.prompt_id, prompt, request.samples, request.seed) as sessions:
            plays = [_Play(index, session, limit) for index, session in enumerate(sessions)]
            await self._all(self._open(play, prompt) for play in plays)
            await go_on(plays)
        group.policy_version = min(versions, default=self._newest_version)
        self._finish(group, plays)
        return [play.episode for play in plays if not play.session.failure]

    async def _all(self, works: Iterable[Coroutine[Any, Any, None]]) -> None:
        await asyncio.gather(*(self._supervisor.spawn("environment", work) for work in works))

    async def _open(self, play: _Play, prompt: Prompt) -> None:
        ids: list[int] | None = prompt.token_ids
        if not self._calls and (step := await self._environment.reset(play.session)) and step.observations[0]:
            ids = (
                self._template.opened(prompt, step.observations[0])
                if _may_fit(step, self._config.max_episode_tokens)
                else None
            )
            play.episode.turns.append({"role": "user", "content": step.observations[0]})
        if ids is None or len(ids) >= play.limit:
            ids, play.episode.turns = prompt.token_ids, []
            play.session.failure = Outcome("raised", detail="`reset` returned more text than environment.max_tokens.")
        play.opening = ids
        play.show(ids)
        if play.session.failure:
            play.over = True
            await self._environment.close(play.session)

    async def _answer(self, play: _Play, sampled: Episode) -> None:
        if sampled.finish_reason == "length":  # half of an action is not acted on
            self._cut(play, "rollout.max_new_tokens" if play.room else _MAX_TOKENS)
        elif observations := await (self._call_tools(play, sampled) if self._calls else self._step(play)):
            self._observe(play, observations)
        else:
            play.over = True
        if play.over:
            await self._environment.close(play.session)

    async def _step(self, play: _Play) -> Chat:
        step = await self._environment.step(play.session, play.episode.text)
        return [{"role": "user", "content": text} for text in step.observations] if step else []

    async def _call_tools(self, play: _Play, sampled: Episode) -> Chat:
        assert self._calls is not None
        if not (calls := self._calls.parse(self._template.decode(sampled.token_ids[:-1]))):
            return []
        step = None
        if play.turn < self._bounds.max_turns:
            step = await self._environment.call_tools(play.session, play.episode.text, calls)
        else:  # nobody would read the results
            self._cut(play, "environment.max_turns")
        play.episode.turns[-1], results = self._calls.messages(
            play.episode.text, calls, step.observations if step else []
        )
        return results

    def _observe(self, play: _Play, observations: Chat) -> None:
        """An episode that a bound cuts ends with the model's turn, like any other."""
        episode, steps = play.episode, play.session.steps
        if play.turn == self._bounds.max_turns:
            self._cut(play, "environment.max_turns")
        elif math.fsum(step.seconds for step in steps) >= self._bounds.max_seconds:
            self._cut(play, "environment.max_seconds")
        elif (
            _may_fit(steps[-1], play.room)
            and len(ids := self._template.between(episode.token_ids[-1], episode.turns[-1], observations)) < play.room
        ):
            play.show(ids)
            episode.turns += observations
        else:
            self._cut(play, _MAX_TOKENS)

    def _cut(self, play: _Play, bound: str) -> None:
        play.over, play.episode.finish_reason = True, "length"
        if bound not in self._bounds_met:  # `truncated_share` does not say which bound to raise
            self._bounds_met.add(bound)
            log.info("For the first time, an episode was cut by %s.", bound)

    def _finish(self, group: Group, plays: list[_Play]) -> None:
        """The group's prompt is what all its episodes begin with, which is not the row's if `reset` added to it."""
        group.episodes = [play.episode for play in plays]
        shared = shared_length(*(play.opening for play in plays))
        group.prompt = replace(group.prompt, token_ids=plays[0].opening[:shared])
        for play in plays:
            episode = play.episode
            del episode.token_ids[:shared], episode.logprobs[:shared], episode.mask[:shared]
            if play.session.failure:
                episode.rewards, episode.fate = dict.fromkeys(self._config.reward_weights), Fate.FAILED
            elif not self._calls:
                episode.rewards["environment"] = math.fsum(step.reward for step in play.session.steps)


def _may_fit(step: Step, tokens: int) -> bool:
    return sum(map(len, step.observations)) <= _MOST_CHARACTERS * tokens


def _alike(plays: list[_Play]) -> list[list[_Play]]:
    branches: dict[tuple[int, ...], list[_Play]] = {}
    for play in plays:
        if not play.over:
            branches.setdefault(tuple(play.episode.token_ids), []).append(play)
    return list(branches.values())
