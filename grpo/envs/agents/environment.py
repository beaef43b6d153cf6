"""Plays episodes by running the users' agent, and turns its calls into the episode's completions."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from grpo.config import TaskSettings
from grpo.data.rendering import with_parsed_arguments
from grpo.envs.agents import api
from grpo.envs.agents.codec import Codec
from grpo.envs.agents.endpoint import Endpoint
from grpo.envs.agents.launcher import Kill, Start
from grpo.envs.agents.session import AgentSession, OfAllSessions
from grpo.envs.environment import Environment, Shared, require_chat_template
from grpo.generator.protocol import Generator, Request, Session
from grpo.media import ModelInput
from grpo.supervisor import Wait
from grpo.types import Episode, Fate, Group
from grpo.workers.wire import Outcome

_PROCESS_BYTES = 200e6  # of the machine's memory for each agent, unless agent.workers is set
_CHECK_SECONDS = 0.25
_MOST_REWARDS = 100
_RUNNING = Wait("the agent has had {count} episodes open for {seconds} s", "Lower agent.timeout or agent.max_calls.")


@dataclass(frozen=True)
class AgentHost:
    """Holds what the agents of all tasks share: the endpoint that they call, and the limits on their processes."""

    endpoint: Endpoint
    url: str
    _limits: dict[int | None, asyncio.Semaphore] = field(default_factory=dict)

    def processes(self, workers: int | None) -> asyncio.Semaphore:
        """Returns the one limit of all agents that have this value of agent.workers."""
        by_memory = max(int(psutil.virtual_memory().total / _PROCESS_BYTES), 8)
        return self._limits.setdefault(workers, asyncio.Semaphore(workers or by_memory))


class AgentEnvironment(Environment):
    """Runs the users' agent once for each episode, and answers its calls of the model."""

    def __init__(self, task: TaskSettings, shared: Shared, host: AgentHost) -> None:
        assert task.agent
        super().__init__(task, shared)
        require_chat_template("agent", shared.encoder.tokenizer, task.data)
        self._config = task.agent
        self._rewards = task.reward_weights  # besides those that the agent returns
        self._supervisor = shared.supervisor
        self._host = host
        self._processes = host.processes(task.agent.workers)
        self._runner = shared.executor[task.key("agent")]
        self._worker = self._runner.least_busy()  # there is only one
        codec = Codec(shared.encoder, task.data.chat_template_args)
        context = task.agent.context(shared.model_context)
        self._of_all_sessions = OfAllSessions(task.agent, codec, shared.tokenizer_thread, context)
        self._episode_ids = itertools.count()
        self._group_numbers = itertools.count()
        self._counts = Counter[str]()
        self._names = set[str]()  # of the rewards that it has returned

    def max_requests(self, group_size: int) -> int:
        return group_size

    def usual_samples(self, group_size: int) -> int:
        return 1

    def pop_metrics(self) -> dict[str, int]:
        return {name: self._counts.pop(name, 0) for name in ("agent_failures", "agent_timeouts")}

    async def play(self, group: Group, request: Request, generator: Generator) -> None:
        number = next(self._group_numbers)
        request = replace(request, session=Session())
        row = group.prompt.columns | {"prompt": group.prompt.as_in_the_row}
        if group.prompt.media:
            row = await self.tokenizer_thread.call(api.row_for_agent, row)
        plays = (self._play_one(row, request, generator, index) for index in range(request.samples))
        results = await asyncio.gather(*(self._supervisor.spawn("agent", play) for play in plays))
        group.episodes = [episode for episode, _ in results]
        self._count_failures(number, group, results)
        # The group's prompt is what its episodes' last rows begin with, which the agent has chosen and not the row.
        starts = [_start_of_last_row(episode) for episode in group.episodes if episode.completions]
        group.prompt = group.prompt.read_as(ModelInput.shared_start(starts))

    def _count_failures(self, number: int, group: Group, results: list[tuple[Episode, Outcome | None]]) -> None:
        failures = [(episode, failure) for episode, failure in results if failure]
        last_failure = None
        for episode, failure in failures:
            answers = [call["messages"][-1]["content"] for call in episode.transcript]
            last_failure = self._runner.budget.failure(failure, group, "the model's answers", answers)
            self._counts["agent_failures"] += 1
            if failure.kind == "timed out":
                self._counts["agent_timeouts"] += 1
        self._runner.budget.record(number, len(failures) / len(results), last_failure)

    async def _play_one(
        self, row: dict[str, Any], request: Request, generator: Generator, index: int
    ) -> tuple[Episode, Outcome | None]:
        """Returns the episode, and how the agent failed, if it did."""
        async with self._processes:
            await self._worker.ready()
            session = AgentSession(self._of_all_sessions, generator, request, index)
            endpoint = {"base_url": self._host.url, "api_key": session.key, "model": api.MODEL}
            inputs = row | {"seed": request.seed % 2**32} | endpoint
            with self._host.endpoint.open_to(session), self._supervisor.watch.waiting(_RUNNING):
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
        """Runs the agent to its end, or kills it once it takes too long or calls in a loop."""
        running = self._supervisor.spawn("agent", self._worker.call_once(self._runner.job, start, 0))
        try:
            while True:
                done, _ = await asyncio.wait([running], timeout=_CHECK_SECONDS)
                if done:
                    break
                is_late = session.own_seconds > self._config.timeout
                if is_late or session.is_looping:
                    await self._worker.call_once(self._runner.job, Kill(start.episode), 0)
                    await running
                    if is_late:
                        return Outcome("timed out", detail=f"{self._worker.log_file} shows where it stood.")
                    looped = f"It was killed, as it went on calling after being refused: {session.last_refusal}"
                    return Outcome("died", detail=looped)
        finally:
            running.cancel()
        outcome = running.result() or Outcome("lost", detail=f"The agents' worker died; see {self._worker.log_file}.")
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


def _start_of_last_row(episode: Episode) -> ModelInput:
    return next(completion.context for completion in reversed(episode.completions) if not completion.continues)


def _episode_of(session: AgentSession) -> Episode:
    history = session.history
    if not history.turns:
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
