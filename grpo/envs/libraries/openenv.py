"""Plays episodes against an OpenEnv server, never more at once than the server has sessions for."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import cast

from grpo.config import TaskSettings
from grpo.envs.class_env import ClassEnvironment
from grpo.envs.environment import Shared
from grpo.generator.protocol import Generator, Request
from grpo.media import ModelInput
from grpo.types import Completion, Group, hashed_seed

log = logging.getLogger(__name__)


class SessionLimit:
    """Shares out one server's sessions among the groups of all tasks that name it."""

    def __init__(self, sessions: int) -> None:
        self.sessions = sessions
        self._free = asyncio.Semaphore(sessions)
        self._turn = asyncio.Lock()  # or two groups could each hold half of what they need

    @contextlib.asynccontextmanager
    async def holding(self, count: int) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as held:
            async with self._turn:
                for _ in range(count):
                    await held.enter_async_context(self._free)
            yield


class OpenEnvEnvironment(ClassEnvironment):
    """Gives each episode a session. A group that is larger than the server's limit is played in parts."""

    def __init__(self, task: TaskSettings, shared: Shared, limits: dict[str, SessionLimit]) -> None:
        """Takes in `limits` those of the other tasks' servers, by URL, and adds its own."""
        super().__init__(task, shared)
        server = self._runner.metadata
        url = self._config.args.get("url") or task.name  # a command starts a server for its task alone
        self._limit = limits.setdefault(url, SessionLimit(server.sessions))
        title = task.title("OpenEnv server")
        if server.sessions < task.rollout.group_size:
            log.warning(
                f"The {title} plays only {server.sessions} of a group's {task.rollout.group_size} episodes at once, "
                "which is slow. Give its `create_app` a higher `max_concurrent_envs`."
            )
        if not server.follows_the_seed:
            log.warning(
                f"The {title} began two episodes differently with one seed, so a group's episodes may get different "
                "problems. Have its `reset` use `seed`, or leave what differs out of environment.args.show."
            )

    async def play(self, group: Group, request: Request, generator: Generator) -> None:
        firsts = range(0, request.samples, self._limit.sessions)
        parts = [replace(group) for _ in firsts]
        plays = (self._play_part(part, first, request, generator) for part, first in zip(parts, firsts, strict=True))
        await self._all(plays)
        group.episodes = [episode for part in parts for episode in part.episodes]
        group.prompt = group.prompt.read_as(ModelInput.shared_start([part.prompt.model_input for part in parts]))
        group.environment_seconds = max(part.environment_seconds for part in parts)

    async def _play_part(self, part: Group, first: int, request: Request, generator: Generator) -> None:
        """Plays as many of the group's episodes as there are sessions, from the one with the number `first` on."""
        size = min(self._limit.sessions, request.samples - first)
        own_generator = cast(Generator, _Reseeded(generator, first)) if first else generator  # `play` only generates
        async with self._limit.holding(size):
            await super().play(part, replace(request, samples=size), own_generator)


class _Reseeded:
    """Gives a part of a group samples of its own. The request's seed must stay the group's, as it picks the problem."""

    def __init__(self, generator: Generator, part: int) -> None:
        self._generator = generator
        self._part = part

    async def generate(self, request: Request) -> list[Completion]:
        return await self._generator.generate(replace(request, seed=hashed_seed(request.seed, self._part)))
