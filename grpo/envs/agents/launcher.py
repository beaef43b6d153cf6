"""Gives each episode of an agent a process of its own. This runs in a worker, which imports the agents once.

A process can be killed, and can crash, without harm to other episodes. Forking makes one cheap, and it is used again
after an episode that ended by itself, so that what a client library sets up at its first call is paid for once.
"""

import asyncio
import contextlib
import functools
import gc
import importlib
import os
import signal
import sys
import tempfile
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil

from grpo.config import AgentConfig
from grpo.envs.agents import process
from grpo.errors import how_it_ended
from grpo.sandbox import folders
from grpo.supervisor.keeper import adopt_orphans, kill_descendants
from grpo.workers.wire import SHOW_STACK, Outcome
from grpo.workers.worker import Service

_STACK_SECONDS = 0.05  # for a process to write its stack before it is killed


@dataclass(frozen=True)
class Start:
    """Asks for an episode to be run."""

    episode: int
    inputs: dict[str, Any]


@dataclass(frozen=True)
class Kill:
    """Asks for an episode's process to be killed."""

    episode: int


class Launcher(Service):
    """Loads one task's agent, and runs its episodes in the processes that all agents of this worker share."""

    is_async = True

    def __init__(self, config: AgentConfig, columns: list[str]) -> None:
        self._processes = _processes()
        if config.use:
            agent = process.function_agent(config.use, config.args, columns)
        else:
            agent = process.command_agent(config.command)
        self._agent = self._processes.add(agent)
        self._busy: dict[int, int] = {}  # each open episode's process id

    async def answer(self, request: Start | Kill) -> Outcome | None:
        if isinstance(request, Kill):
            await self._kill(request.episode)
            return None
        pid = self._processes.take()
        self._busy[request.episode] = pid
        try:
            return await self._processes.run(pid, self._agent, request.inputs)
        finally:
            del self._busy[request.episode]

    async def _kill(self, episode: int) -> None:
        for number in (SHOW_STACK, signal.SIGKILL):
            if episode in self._busy:  # it may end between the two signals
                os.kill(self._busy[episode], number)
                await asyncio.sleep(_STACK_SECONDS)


def _set_variables() -> None:
    """Makes `python` the one that has grpo's packages, and lets no proxy stand between an agent and the endpoint."""
    path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{path}"
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = f"{exempt},127.0.0.1" if exempt else "127.0.0.1"


class _Processes:
    """Forks processes that can each run any of the agents. The first fork comes after all of those have loaded."""

    def __init__(self) -> None:
        _set_variables()
        adopt_orphans()
        self._agents: list[process.Agent] = []
        self._helpers: set[int] = set()  # the processes that the agents' imports have started
        self._channels: dict[int, Connection] = {}  # by process id
        self._folders: dict[int, Path] = {}  # by process id
        self._idle: list[int] = []

    def add(self, agent: process.Agent) -> int:
        """Takes an agent that has just been loaded, and returns its number."""
        self._agents.append(agent)
        if "openai" in sys.modules:  # it imports these at a client's first call, which would be in every process
            importlib.import_module("openai.resources.chat")
        self._helpers = {child.pid for child in psutil.Process().children()}
        gc.freeze()  # a collection would write to every object, and so copy the pages that the processes share
        return len(self._agents) - 1

    def take(self) -> int:
        """Returns the id of a process that has no episode."""
        while self._idle and self._channels[self._idle[-1]].poll():  # it has died between episodes
            self._bury(self._idle.pop())
        return self._idle.pop() if self._idle else self._fork()

    async def run(self, pid: int, agent: int, inputs: dict[str, Any]) -> Outcome:
        """Runs one episode in the process, which is idle again afterwards unless it has died."""
        channel = self._channels[pid]
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(channel, readable.set)
        try:
            channel.send((agent, inputs))
            await readable.wait()
            outcome: Outcome = channel.recv()
            self._idle.append(pid)
            return outcome
        except (EOFError, ConnectionError):  # the process has died
            pass
        finally:
            loop.remove_reader(channel)
        exit_code = self._bury(pid)
        return Outcome("died", detail=f"Its process {how_it_ended(exit_code)}.")

    def _fork(self) -> int:
        ours, theirs = Pipe()
        folder = Path(tempfile.mkdtemp())
        pid = os.fork()
        if pid == 0:
            try:
                for channel in (ours, *self._channels.values()):
                    channel.close()
                with contextlib.suppress(EOFError):  # the run has ended
                    process.serve(self._agents, theirs, folder)
            except BaseException:  # noqa: BLE001 (only the log is left to tell, and this must not return)
                traceback.print_exc()
            finally:
                os._exit(0)
        theirs.close()
        self._channels[pid] = ours
        self._folders[pid] = folder
        return pid

    def _bury(self, pid: int) -> int:
        """Ends a process and all that it has started. Returns its exit code."""
        os.kill(pid, signal.SIGKILL)
        _, status = os.waitpid(pid, 0)
        self._channels.pop(pid).close()
        kill_descendants(spared=self._helpers | self._channels.keys())
        folders.remove(self._folders.pop(pid))
        return os.waitstatus_to_exitcode(status)


_processes = functools.cache(_Processes)
