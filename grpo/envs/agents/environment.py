"""Plays episodes by running the users' agent, and turns its calls into the episode's completions."""

import asyncio
import itertools
import math
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import psutil

from grpo.config import AgentConfig, DataConfig
from grpo.data.rendering import with_parsed_arguments
from grpo.envs.agents import api
from grpo.envs.agents.codec import Codec
from grpo.envs.agents.endpoint import Endpoint
from grpo.envs.agents.launcher import Kill, Launcher, Start
from grpo.envs.agents.session import AgentSession, Shared
from grpo.envs.environment import Environment, require_chat_template
from grpo.generator.protocol import Generator, Request, Session
from grpo.images import has_images
from grpo.images.decoding import for_users
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor, Wait
from grpo.types import Episode, Fate, Group, Tokenizer
from grpo.workers.budget import FailureBudget, Job
from grpo.workers.pool import Worker
from grpo.workers.wire import Outcome

_PROCESS_BYTES = 200e6  # of the machine's memory for each agent, unless agent.workers is set
_CHECK_SECONDS = 0.25
_MOST_REWARDS = 100
_LOADING = Wait("the agent has been loading for {seconds} s", "Look at what its file runs.")
_RUNNING = Wait("the agent has had {count} episodes open for {seconds} s", "Lower agent.timeout or agent.max_calls.")


class AgentEnvironment(Environment):
    def __init__(
        self,
        config: AgentConfig,
        rewards: Mapping[str, float],
        columns: list[str],
        supervisor: Supervisor,
        paths: RunPaths,
        task: str,
    ) -> None:
        """Takes in `rewards` the weights of the run's own."""
        super().__init__()
        self._config, self._rewards, self._supervisor = config, rewards, supervisor
        job = Job("agent", "agent", config, partial(Launcher, config, columns)).of(task)
        self._log_file = paths.log_of(job.title.replace(" ", "-"))
        # The worker sets no time limit, since only the session knows how much of the time was the agent's own.
        self._worker = Worker(replace(job, config=config.model_copy(update={"timeout": math.inf})), self._log_file)
        self._budget, self._endpoint = FailureBudget(job), Endpoint(supervisor)
        self._processes = asyncio.Semaphore(
            config.workers or max(int(psutil.virtual_memory().total / _PROCESS_BYTES), 8)
        )
        self._episode_ids, self._group_numbers = itertools.count(), itertools.count()
        self._counts, self._names = Counter[str](), set[str]()

    async def start(self, stack: AsyncExitStack) -> None:
        await super().start(stack)
        self._url = await stack.enter_async_context(self._endpoint.serving())
        await stack.enter_async_context(self._supervisor.service("agent", self._worker.keep_running()))

    async def ready(self) -> None:
        with self._supervisor.watch.waiting(_LOADING):
            await self._worker.ready()

    def prepare_for_model(
        self, tokenizer: Tokenizer, stop_ids: frozenset[int], data: DataConfig, model_context: int | None = None
    ) -> DataConfig:
        require_chat_template("agent", tokenizer, data)
        codec = Codec(tokenizer, data.chat_template_args, stop_ids, self.vision)
        self._shared = Shared(self._config, codec, self.tokenizer_thread, self._config.context(model_context))
        return super().prepare_for_model(tokenizer, stop_ids, data)

    def max_requests(self, group_size: int) -> int:
        return group_size

    def usual_samples(self, group_size: int) -> int:
        return 1

    def pop_metrics(self) -> dict[str, int]:
        return {name: self._counts.pop(name, 0) for name in ("agent_failures", "agent_timeouts")}

    async def play(self, group: Group, request: Request, generator: Generator) -> None:
        number, request = next(self._group_numbers), replace(request, session=Session())
        row = group.prompt.columns | {"prompt": group.prompt.as_in_the_row}
        if has_images(group.prompt.token_ids):
            row = await self.tokenizer_thread.call(for_users, row, as_urls=True)
        plays = (self._play_one(row, request, generator, index) for index in range(request.samples))
        results = await asyncio.gather(*(self._supervisor.spawn("agent", play) for play in plays))
        group.episodes, last_failure = [episode for episode, _ in results], None
        failures = [(episode, failure) for episode, failure in results if failure]
        for episode, failure in failures:
            answers = [call["messages"][-1]["content"] for call in episode.transcript]
            last_failure = self._budget.failure(failure, group, "the model's answers", answers)
            self._counts.update(agent_failures=1, agent_timeouts=failure.kind == "timed out")
        self._budget.record(number, len(failures) / len(results), last_failure)
        # The group's prompt is what its episodes' last rows begin with, which the agent has chosen and not the row.
        rows = [[c.prompt_ids for c in e.completions if not c.continues] for e in group.episodes if e.completions]
        group.prompt = replace(group.prompt, token_ids=list(os.path.commonprefix([starts[-1] for starts in rows])))

    async def _play_one(
        self, row: dict[str, Any], request: Request, generator: Generator, index: int
    ) -> tuple[Episode, Outcome | None]:
        """Returns the episode, and how the agent failed, if it did."""
        async with self._processes:
            await self._worker.ready()
            session = AgentSession(self._shared, generator, request, index)
            endpoint = {"base_url": self._url, "api_key": session.key, "model": api.MODEL}
            inputs = row | {"seed": request.seed % 2**32} | endpoint
            with self._endpoint.open_to(session), self._supervisor.watch.waiting(_RUNNING):
                outcome = await self._run(session, Start(next(self._episode_ids), inputs))
        episode = await self.tokenizer_thread.call(_episode_of, session)
        if outcome.kind in ("raised", "died") and session.was_refused:
            # It gave up at a limit, which is truncation. It has earned nothing, but must not drop out of its group.
            outcome = Outcome("returned", {} if any(self._rewards.values()) else {"agent": 0.0})
        if outcome.kind == "returned":
            outcome = self._checked(outcome, session)
        if outcome.kind != "returned":
            episode.fate = Fate.FAILED
            return episode, outcome
        episode.rewards = outcome.value
        return episode, None

    async def _run(self, session: AgentSession, start: Start) -> Outcome:
        running = self._supervisor.spawn("agent", self._worker.call_once(start, 0))
        try:
            while not (await asyncio.wait([running], timeout=_CHECK_SECONDS))[0]:
                if (is_late := session.own_seconds > self._config.timeout) or session.is_looping:
                    await self._worker.call_once(Kill(start.episode), 0)
                    await running
                    where = f"{self._log_file} shows where it stood."
                    looped = f"It was killed, as it went on calling after being refused: {session.last_refusal}"
                    return Outcome("timed out", detail=where) if is_late else Outcome("died", detail=looped)
        finally:
            running.cancel()
        outcome = running.result() or Outcome("lost", detail=f"The agents' worker died; see {self._log_file}.")
        return outcome.value if outcome.kind == "returned" else outcome

    def _checked(self, outcome: Outcome, session: AgentSession) -> Outcome:
        if not session.history.turns:
            cause = session.last_refusal or "Give its client the `base_url` and the `api_key` that it gets."
            return Outcome("raised", detail=f"It ended without an answer from the model. {cause}")
        self._names |= outcome.value.keys()
        if twins := self._names.intersection(self._rewards):
            return Outcome("bad result", detail=f"returned a reward {twins.pop()}, as `rewards` has. Rename one.")
        if len(self._names) > _MOST_REWARDS:
            return Outcome("bad result", detail=f"has returned over {_MOST_REWARDS} names of rewards. Use a few.")
        return outcome


def _episode_of(session: AgentSession) -> Episode:
    if not (history := session.history).turns:
        return Episode()
    last = history.turns[-1]
    turns = itertools.dropwhile(lambda message: message["role"] != "assistant", last.messages)
    return Episode(
        history.completions(),
        last.text,
        list(map(with_parsed_arguments, turns)),
        session.cut_by,
        transcript=history.transcript(),
    )
