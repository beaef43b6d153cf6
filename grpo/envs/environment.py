"""The run's side of the users' environment or tools: their workers, their clean-up and their budget of failures."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from grpo.config import EnvironmentConfig
from grpo.envs.host import Close, Host, Move, Step
from grpo.envs.tools import Call, Tools
from grpo.errors import RunError
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor
from grpo.types import Prompt
from grpo.workers.budget import Budget, describe_input
from grpo.workers.pool import Job, Pool, Worker
from grpo.workers.wire import Outcome

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 2.0  # at the run's end, which has a deadline of its own


@dataclass
class Session:
    """One episode's dealings with the environment."""

    id: int
    seed: int
    inputs: dict[str, Any]
    host: Worker | None = None  # where its instance lives, until that is closed
    actions: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    failure: Outcome | None = None
    failure_to_close: Outcome | None = None  # which costs the episode nothing


class Environment:
    def __init__(self, config: EnvironmentConfig, columns: list[str], supervisor: Supervisor, paths: RunPaths) -> None:
        load = partial(Host, config.use, config.args, columns) if config.use else partial(Tools, config.tools)
        job = Job("environment", "environment", config, load)
        self._config, self._supervisor = config, supervisor
        self._pool, self._budget = Pool(job, supervisor, paths), Budget(job)
        self._ids, self._group_numbers = itertools.count(), itertools.count()
        self._closing: set[asyncio.Task[None]] = set()
        self._counts: Counter[str] = Counter()

    @property
    def tools(self) -> list[dict[str, Any]]:
        """Their schemas, once the workers are ready."""
        return self._pool.offer or []

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        await self._pool.start(stack)
        stack.push_async_callback(self._finish_closing)

    async def ready(self) -> None:
        await self._pool.ready()

    def take_counts(self) -> dict[str, int]:
        keys = ["environment_failures", "environment_timeouts"] + ["tool_calls", "tool_errors"] * bool(self.tools)
        return {key: self._counts.pop(key, 0) for key in keys}

    @contextlib.asynccontextmanager
    async def sessions(self, row: int, prompt: Prompt, count: int, seed: int) -> AsyncIterator[list[Session]]:
        """A group's. They share their seed, so that their rewards differ by what the model did and not by luck."""
        number, inputs = next(self._group_numbers), {"prompt": prompt.content, "seed": seed % 2**32, **prompt.columns}
        sessions = [Session(next(self._ids), seed, inputs) for _ in range(count)]
        try:
            yield sessions
        finally:
            for session in sessions:  # of a group that was cancelled, so not awaited here
                if session.host:
                    self._closing.add(task := self._supervisor.spawn("environment", self.close(session)))
                    task.add_done_callback(self._closing.discard)
        self._account(number, row, prompt, sessions)

    async def reset(self, session: Session) -> Step | None:
        """This and the next two return None when the episode has failed."""
        session.host = self._pool.least_busy()
        session.host.guests += 1
        return await self._ask(session, Move(session.id, session.seed, session.inputs, [], []))

    async def step(self, session: Session, text: str) -> Step | None:
        session.actions.append(text)
        return await self._ask(session, Move(session.id, session.seed, session.inputs, session.actions, session.steps))

    async def call_tools(self, session: Session, text: str, calls: list[Call]) -> Step | None:
        session.actions.append(text)
        if step := await self._ask(session, calls):
            self._counts.update(tool_calls=len(calls), tool_errors=step.tool_errors)
        return step

    async def close(self, session: Session) -> None:
        if host := session.host:
            outcome = await self._pool.call(Close(session.id), session.seed, host)
            host.guests -= 1
            session.host, session.failure_to_close = None, None if outcome.kind == "returned" else outcome

    async def _ask(self, session: Session, request: Move | list[Call]) -> Step | None:
        outcome = await self._pool.call(request, session.seed + len(session.steps), session.host)
        if outcome.kind != "returned":
            session.failure = outcome
            return None
        session.steps.append(outcome.value)
        return session.steps[-1]

    def _account(self, number: int, row: int, prompt: Prompt, sessions: list[Session]) -> None:
        mishap, blamed = None, 0
        for session in sorted(sessions, key=lambda session: bool(session.failure)):  # the last one is reported
            if outcome := session.failure or session.failure_to_close:
                given = describe_input(row, prompt, "the model's turns", session.actions)
                if outcome.kind == "bad result":
                    raise RunError(f"The environment {outcome.detail}\n{given}")
                mishap = outcome, given
                blamed += bool(session.failure) and outcome.kind != "lost"
                self._counts["environment_failures"] += bool(session.failure)
                self._counts["environment_timeouts"] += outcome.kind == "timed out"
        self._budget.spend(number, blamed / len(sessions), mishap)

    async def _finish_closing(self) -> None:
        if self._closing:
            _, late = await asyncio.wait(self._closing, timeout=_CLOSE_SECONDS)
            if late:
                log.warning("%d of the environment's episodes had not closed when the run ended.", len(late))
                await self._supervisor.cancel(*late)
