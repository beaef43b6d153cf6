"""Runs many episodes of `async def` agents on one event loop, in a process that sharing.py has forked."""

import asyncio
import contextvars
import faulthandler
import os
import random
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.envs.agents import certificates, neighbours
from grpo.envs.agents.neighbours import GlobalsWatch, Neighbour
from grpo.envs.agents.orders import PlayAlone
from grpo.envs.agents.process import Agent, named_rewards
from grpo.sandbox import folders
from grpo.sandbox.confinement import narrow_to
from grpo.supervisor.keeper import adopt_orphans
from grpo.supervisor.watch import stack_of
from grpo.workers.wire import SHOW_STACK, Outcome, receive, send
from grpo.workers.worker import failed

_TICK_SECONDS = 0.1
_TICKS_IN_A_BEAT = 10
_THREADS = 1024  # for `asyncio.to_thread`, whose usual handful would have the episodes wait for each other
_ALIVE = "alive"


@dataclass(frozen=True)
class Begin:
    """Asks for an episode to be run."""

    agent: int
    inputs: dict[str, Any]
    sent_at: float  # by the machine's monotonic clock


@dataclass(frozen=True)
class Cancel:
    """Asks for an episode that has overrun to be ended."""

    key: str
    fair_delay: float  # the most seconds for which the loop may have been held up, if the overrun is to count


@dataclass(frozen=True)
class Ended:
    """Tells the launcher how an episode has ended."""

    key: str
    result: Outcome | PlayAlone
    was_cancelled: bool  # so some of it may still be running


@dataclass(frozen=True)
class _Episode:
    task: asyncio.Task[Outcome]  # the agent's
    stopped: asyncio.Future[Outcome | PlayAlone]  # gets a result if it must end before the agent does
    delay_at_the_start: float


def serve(agents: list[Agent], channel: socket.socket, folder: Path) -> None:
    """Runs episodes until the launcher closes the channel. The process may write only to the folder."""
    narrow_to(folder)
    adopt_orphans()
    faulthandler.register(SHOW_STACK)
    os.environ["TMPDIR"] = str(folder)
    tempfile.tempdir = str(folder)
    certificates.load_only_when_needed()
    neighbours.keep_apart()
    loop = asyncio.new_event_loop()  # `asyncio.run` would wait for a task that refuses to be cancelled
    asyncio.set_event_loop(loop)
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    reader, writer = loop.run_until_complete(asyncio.open_connection(sock=channel))
    loop.run_until_complete(_Host(agents, writer, folder).serve(reader))


class _Host:
    """Starts and ends the episodes, and measures for how long their loop is held up."""

    def __init__(self, agents: list[Agent], writer: asyncio.StreamWriter, folder: Path) -> None:
        self._agents = agents
        self._watches = [GlobalsWatch(agent.globals) for agent in agents]
        self._writer = writer
        self._folder = folder
        self._open: dict[str, _Episode] = {}  # by key
        self._delay = 0.0  # the seconds by which all earlier ticks were late
        self._next_tick = time.monotonic()

    async def serve(self, reader: asyncio.StreamReader) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._tick())
            while message := await receive(reader):
                if isinstance(message, Cancel):
                    self._cancel(message)
                else:
                    tasks.create_task(self._play(message))
                    # One start for each turn of the loop. Hundreds in one turn would make connections time out.
                    await asyncio.sleep(0)
            os._exit(0)

    async def _tick(self) -> None:
        while True:
            send(self._writer, _ALIVE)
            for _ in range(_TICKS_IN_A_BEAT):
                self._delay = self._delay_so_far()
                self._next_tick = time.monotonic() + _TICK_SECONDS
                await asyncio.sleep(_TICK_SECONDS)

    def _delay_so_far(self) -> float:
        return self._delay + max(time.monotonic() - self._next_tick, 0)

    async def _play(self, begin: Begin) -> None:
        loop = asyncio.get_running_loop()
        key = begin.inputs["api_key"]
        workdir = tempfile.mkdtemp(prefix="episode-", dir=self._folder)
        stopped = loop.create_future()

        def stop_soon(why: PlayAlone) -> None:
            loop.call_soon_threadsafe(_stop, stopped, why)

        neighbour = Neighbour(key, stop_soon)
        context = contextvars.copy_context()
        context.run(neighbour.move_in)
        agent = self._agents[begin.agent]
        watch = self._watches[begin.agent]
        # The loop runs these three in a row, with no other episode between them.
        loop.call_soon(watch.before_a_start)
        task = loop.create_task(_outcome_of(agent, begin.inputs | {"workdir": workdir}), context=context)
        loop.call_soon(watch.after_a_start)
        queued = time.monotonic() - begin.sent_at
        self._open[key] = _Episode(task, stopped, self._delay_so_far() - queued)

        await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
        del self._open[key]
        result = neighbour.eviction or (stopped if stopped.done() else task).result()
        neighbour.move_out()
        was_cancelled = task.cancel()  # it is not waited for, as it may refuse
        await loop.run_in_executor(None, folders.remove, Path(workdir))
        send(self._writer, Ended(key, result, was_cancelled))

    def _cancel(self, cancel: Cancel) -> None:
        episode = self._open.get(cancel.key)
        if not episode:  # it has just ended
            return
        delay = self._delay_so_far() - episode.delay_at_the_start
        if delay > cancel.fair_delay:
            _stop(episode.stopped, PlayAlone(f"An episode overran while its event loop was held up for {delay:.0f} s"))
        else:
            _stop(episode.stopped, Outcome("timed out", detail=f"It was waiting here:\n{stack_of(episode.task)}"))


async def _outcome_of(agent: Agent, inputs: dict[str, Any]) -> Outcome:
    random.seed(inputs["seed"])
    try:
        return Outcome("returned", named_rewards(await agent.call(inputs)))
    except BaseException as error:  # noqa: BLE001 (reported to the run; it may be a SystemExit)
        return failed(error)


def _stop(stopped: asyncio.Future[Outcome | PlayAlone], result: Outcome | PlayAlone) -> None:
    if not stopped.done():
        stopped.set_result(result)
