"""Spreads the episodes of `async def` agents over a few processes. This runs in a launcher.

When such a process dies or stops answering, it is not known which of its episodes is to blame. So none is penalised:
each is played again in a process of its own, where a failure can only be its own.
"""

import asyncio
import os
import signal
import socket
import time
from typing import Any

from grpo.envs.agents import shared_process
from grpo.envs.agents.forks import Forks
from grpo.envs.agents.orders import PlayAlone
from grpo.envs.agents.shared_process import Begin, Cancel, Ended
from grpo.errors import how_it_ended
from grpo.supervisor import clock
from grpo.workers.wire import SHOW_STACK, Outcome, receive, send

_FEW_EPISODES = 16  # in each process, before another is forked for an idle core
_MOST_EPISODES = 256  # in one process at once
# A process is replaced after these, which frees the files, sockets, tasks and threads that its episodes have left:
_EPISODES_IN_A_LIFE = 4096
_CANCELLED_IN_A_LIFE = 16
_SILENT_SECONDS = 20.0  # in which its event loop has not turned
_CANCEL_SECONDS = 3.0
_STACK_SECONDS = 0.05  # for it to write its stack before it is killed
_HELD_SHARE = 0.25  # of its time-out. An episode that was held up for longer has not had a fair chance.


class SharedProcesses:
    """Gives each episode to the process that has the fewest."""

    def __init__(self, forks: Forks) -> None:
        self._forks = forks
        self._processes: list[_SharedProcess] = []
        self._wanted = min(max(len(os.sched_getaffinity(0)) // 2, 2), 8)

    async def run(self, agent: int, inputs: dict[str, Any]) -> Outcome | PlayAlone:
        self._processes = [process for process in self._processes if not process.has_ended]
        with_room = [process for process in self._processes if process.has_room]
        chosen = min(with_room, key=lambda process: len(process.open), default=None)
        if not chosen or (len(chosen.open) >= _FEW_EPISODES and len(with_room) < self._wanted):
            chosen = _SharedProcess(self._forks)
            self._processes.append(chosen)
        return await chosen.run(agent, inputs)

    async def stop(self, key: str, allowed_seconds: float) -> None:
        for process in self._processes:
            if key in process.open:
                await process.cancel(key, allowed_seconds)
                return


class _SharedProcess:
    """Is the launcher's side of one process that runs many episodes."""

    def __init__(self, forks: Forks) -> None:
        self.open: dict[str, asyncio.Future[Outcome | PlayAlone]] = {}  # by the episode's key
        self.has_ended = False
        self._forks = forks
        self._begun = 0
        self._cancelled = 0
        self._is_blocked = False
        ours, theirs = socket.socketpair()
        self._pid = forks.fork(shared_process.serve, ours, theirs)
        loop = asyncio.get_running_loop()
        self._streams = loop.create_task(asyncio.open_connection(sock=ours))
        self._following = loop.create_task(self._follow())

    @property
    def has_room(self) -> bool:
        is_old = self._begun >= _EPISODES_IN_A_LIFE or self._cancelled >= _CANCELLED_IN_A_LIFE
        return len(self.open) < _MOST_EPISODES and not is_old and not self._is_blocked

    async def run(self, agent: int, inputs: dict[str, Any]) -> Outcome | PlayAlone:
        ending = asyncio.get_running_loop().create_future()
        self.open[inputs["api_key"]] = ending
        self._begun += 1
        _, writer = await self._streams
        send(writer, Begin(agent, inputs, time.monotonic()))
        result: Outcome | PlayAlone = await ending
        return result

    async def cancel(self, key: str, allowed_seconds: float) -> None:
        """Ends an episode that has overrun, or else the process, if that does not answer."""
        ending = self.open[key]
        _, writer = await self._streams
        send(writer, Cancel(key, _HELD_SHARE * allowed_seconds))
        try:
            async with clock.timeout(_CANCEL_SECONDS):
                await asyncio.shield(ending)
        except TimeoutError:
            await self._end_as_blocked()

    async def _follow(self) -> None:
        """Takes the process's messages until it dies, is blocked, or is needed no more."""
        reader, writer = await self._streams
        try:
            while message := await self._next_message(reader):
                if isinstance(message, Ended):
                    self._cancelled += message.was_cancelled
                    self.open.pop(message.key).set_result(message.result)
                if not self.open and (self._cancelled or not self.has_room):
                    break
        finally:
            self.has_ended = True
            writer.transport.abort()
            exit_code = self._forks.bury(self._pid)
            how = "was blocked" if self._is_blocked else how_it_ended(exit_code)
            for ending in self.open.values():
                if not ending.done():  # as it is when the run ends
                    ending.set_result(PlayAlone(f"A process that {len(self.open)} episodes shared {how}"))
            self.open.clear()

    async def _next_message(self, reader: asyncio.StreamReader) -> Any:
        try:
            async with clock.timeout(_SILENT_SECONDS):
                return await receive(reader)
        except TimeoutError:
            await self._end_as_blocked()
            return None

    async def _end_as_blocked(self) -> None:
        if self._is_blocked or self.has_ended:
            return
        self._is_blocked = True
        os.kill(self._pid, SHOW_STACK)
        await asyncio.sleep(_STACK_SECONDS)
        if not self.has_ended:
            os.kill(self._pid, signal.SIGKILL)
