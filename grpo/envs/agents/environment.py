"""Plays episodes by running the users' agent, and turns its calls into the episode's completions."""

import asyncio
import itertools
import logging
import math
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from grpo.config import TaskSettings
from grpo.data.rendering import with_parsed_arguments
from grpo.envs.agents import api
from grpo.envs.agents.codec import Codec
from grpo.envs.agents.endpoint import Endpoint
from grpo.envs.agents.orders import PlayAlone, Start, Stop
from grpo.envs.agents.places import Places
from grpo.envs.agents.session import AgentSession, OfAllSessions
from grpo.envs.environment import Environment, Shared, require_chat_template
from grpo.envs.failures import Ending, Failures
from grpo.generator.protocol import Generator, Request, Session
from grpo.media import ModelInput
from grpo.supervisor import Wait
from grpo.types import Episode, Group
from grpo.workers.wire import Outcome
from grpo.workers.worker_process import WorkerProcess

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
_MOST_REWARDS = 100
_MOST_NODES = 3  # that may be lost under one episode
_ALONE_FOR_A_REPLAY = 10  # episodes that get a process of their own after it, so that replays stay a small share
_RUNNING = Wait("the agent has had {count} episodes open for {seconds} s", "Lower agent.timeout or agent.max_calls.")


@dataclass(frozen=True)
class AgentHost:
    """Holds what the agents of all tasks share: the endpoint that they call, and the limits on their episodes."""

    endpoint: Endpoint
    url: str
    places: Places = field(default_factory=Places)


@dataclass(frozen=True)
class _Played:
    ending: Ending
    ended_at: float  # by the monotonic clock
    generation_seconds: float  # in which it had a call open


class AgentEnvironment(Environment):
    """Runs the users' agent once for each episode, and answers its calls of the model."""

    def __init__(self, task: TaskSettings, shared: Shared, host: AgentHost) -> None:
        assert task.agent
        super().__init__(task, shared)
        require_chat_template("agent", shared.encoder.tokenizer, task.data)
        self._rewards = task.reward_weights  # besides those that the agent returns
        self._supervisor = shared.supervisor
        self._host = host
        self._runner = shared.executor[task.key("agent")]
        self._failures = Failures(self._runner, task.agent.on_error)
        self._overruns = _Overruns(task.agent.timeout)
        codec = Codec(shared.encoder, task.data.chat_template_args, shared.grammars)
        context = task.agent.context(shared.model_context)
        self._of_all_sessions = OfAllSessions(task.agent, codec, shared.tokenizer_thread, context)
        self._episode_ids = itertools.count()
        self._counts = Counter[str]()
        self._names = set[str]()  # of the rewards that it has returned
        # So many of the next episodes get a process of their own:
        self._alone = 0.0 if self._runner.metadata.sharing else math.inf

    def max_requests(self, group_size: int) -> int:
        return group_size

    def usual_samples(self, group_size: int) -> int:
        return 1

    def pop_metrics(self) -> dict[str, int]:
        of_tools = {name: self._counts.pop(name, 0) for name in ("tool_calls", "tool_errors")}
        return self._failures.pop_metrics() | of_tools

    async def play(self, group: Group, request: Request, generator: Generator) -> None:
        number = self._failures.next_group()
        began = time.monotonic()
        row = group.prompt.columns | {"prompt": group.prompt.as_in_the_row}
        if group.prompt.media:
            row = await self.tokenizer_thread.call(api.row_for_agent, row)
        with Session() as session:
            request = replace(request, session=session)
            plays = (self._play_one(row, request, generator, index) for index in range(request.samples))
            played = await asyncio.gather(*(self._supervisor.spawn("agent", play) for play in plays))
        group.episodes = [one.ending.episode for one in played]
        slowest = max(played, key=lambda one: one.ended_at)
        group.agent_seconds = slowest.ended_at - began - slowest.generation_seconds
        self._failures.settle(number, group, [one.ending for one in played])
        # The group's prompt is what its episodes' last rows begin with, which the agent has chosen and not the row.
        starts = [_start_of_last_row(episode) for episode in group.episodes if episode.completions]
        group.prompt = group.prompt.read_as(ModelInput.shared_start(starts))

    async def _play_one(self, row: dict[str, Any], request: Request, generator: Generator, index: int) -> _Played:
        """Plays an episode. It starts again if it could not share its process, or if its node was lost."""
        inputs = row | {"seed": request.seed % 2**32, "base_url": self._host.url, "model": api.MODEL}
        shares = self._may_share()
        lost_nodes = 0
        while True:
            async with self._host.places.take(self._runner, shares) as launcher:
                began = time.monotonic()
                session = AgentSession(self._of_all_sessions, generator, request, index)
                start = Start(next(self._episode_ids), inputs | {"api_key": session.key}, shares)
                with self._host.endpoint.open_to(session), self._supervisor.watch.waiting(_RUNNING):
                    result = await self._run(launcher, session, start)
            own_seconds = session.own_seconds
            await session.settle()
            if isinstance(result, PlayAlone):
                self._share_less(result)
                shares = False
                continue
            lost_nodes += result.with_its_node
            if not result.with_its_node or lost_nodes == _MOST_NODES:
                break
        ended_at = time.monotonic()
        generation_seconds = max(ended_at - began - own_seconds, 0.0)
        return _Played(await self._ending(session, result), ended_at, generation_seconds)

    def _may_share(self) -> bool:
        if not self._alone:
            return True
        self._alone -= 1
        return False

    def _share_less(self, replay: PlayAlone) -> None:
        title = self._runner.job.title
        if replay.is_a_habit:
            self._alone = math.inf
            message = f"The {title} {replay.why}. So each episode gets a process of its own, and fewer run at once."
        else:
            self._alone += _ALONE_FOR_A_REPLAY
            message = f"{replay.why}. The {title} plays each such episode again, in a process of its own."
        log.debug("%s", message)
        self._of_all_sessions.say_once(f"replay, habit: {replay.is_a_habit}", logging.WARNING, message)

    async def _run(self, launcher: WorkerProcess, session: AgentSession, start: Start) -> Outcome | PlayAlone:
        """Runs the agent to its end, or stops it once it takes too long or calls in a loop."""
        send = partial(launcher.call_once, self._runner.job, seed=0)
        running = self._supervisor.spawn("agent", send(start))
        either: list[asyncio.Future[Any]] = [running, self._overruns.watch(session)]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            is_stopped = not running.done()
            if is_stopped:
                await send(Stop(start.episode))
            answer = await running
        finally:
            self._overruns.forget(session)
            running.cancel()
        if not answer or answer.kind != "returned":  # it is the launcher that has failed, and not the episode
            died = Outcome("lost", detail=f"The agents' worker died; see {launcher.log_file}.")
            return replace(answer, is_blameless=True) if answer else died
        result: Outcome | PlayAlone = answer.value
        if not is_stopped or isinstance(result, PlayAlone):
            return result
        if session.is_looping:
            looped = f"It was stopped, as it went on calling after being refused: {session.last_refusal}"
            return Outcome("died", detail=looped)
        where = result.detail if result.kind == "timed out" else f"{launcher.log_file} shows where it stood."
        return Outcome("timed out", detail=where)

    async def _ending(self, session: AgentSession, outcome: Outcome) -> Ending:
        episode = await self.tokenizer_thread.call(_episode_of, session)
        self._counts.update(tool_calls=session.tool_calls, tool_errors=session.tool_errors)
        if outcome.kind in ("raised", "died") and session.was_refused and not outcome.is_blameless:
            # It gave up at a limit, which is truncation and no failure. The config's rewards, if any, can score it.
            if episode.completions and not any(self._rewards.values()):
                episode.is_penalized = True
                episode.error = f"The {self._runner.job.title} gave up at a limit: {session.last_refusal}"
            outcome = Outcome("returned", {})
        if outcome.kind == "returned":
            outcome = self._checked(outcome, session)
        if outcome.kind == "returned":
            episode.rewards = outcome.value
        answers = [call["messages"][-1]["content"] for call in episode.transcript]
        return Ending(episode, answers, None if outcome.kind == "returned" else outcome)

    def _checked(self, outcome: Outcome, session: AgentSession) -> Outcome:
        if not session.history.turns:
            return Outcome("raised", detail=f"It ended without an answer from the model. {session.why_unanswered()}")
        self._names |= outcome.value.keys()
        if twins := self._names.intersection(self._rewards):
            return Outcome("bad result", detail=f"returned a reward {twins.pop()}, as `rewards` has. Rename one.")
        if len(self._names) > _MOST_REWARDS:
            return Outcome("bad result", detail=f"has returned over {_MOST_REWARDS} names of rewards. Use a few.")
        return outcome


class _Overruns:
    """Looks for episodes that take too long or call in a loop, with one timer for all of them."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._watched: dict[AgentSession, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, session: AgentSession) -> asyncio.Future[None]:
        """Returns a future that is done once the episode has overrun."""
        self._watched[session] = asyncio.get_running_loop().create_future()
        self._look_later()
        return self._watched[session]

    def forget(self, session: AgentSession) -> None:
        del self._watched[session]

    def _look_later(self) -> None:
        if self._watched and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._look)

    def _look(self) -> None:
        for session, overrun in self._watched.items():
            if (session.own_seconds > self._timeout or session.is_looping) and not overrun.done():
                overrun.set_result(None)
        self._timer = None
        self._look_later()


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
