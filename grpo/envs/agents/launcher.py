"""Runs each episode of an agent in a forked process. This runs in a worker, which imports the agents once.

A process can be killed, and can crash, without harm to other episodes. Forking makes one cheap, and it is used again
after an episode that ended by itself, so that what a client library sets up at its first call is paid for once.
Cheaper still is sharing.py, for an `async def` agent.
"""

import asyncio
import functools
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from grpo.config import AgentConfig
from grpo.envs.agents import process
from grpo.envs.agents.command import command_agent
from grpo.envs.agents.forks import Forks
from grpo.envs.agents.orders import Capacity, PlayAlone, Start, Stop
from grpo.envs.agents.sharing import SharedProcesses
from grpo.errors import how_it_ended
from grpo.workers.wire import SHOW_STACK, Outcome
from grpo.workers.worker import Service

_STACK_SECONDS = 0.05  # for a process to write its stack before it is killed
# Of the machine's memory for each episode, unless agent.workers is set:
_PROCESS_BYTES = 200e6
_SHARING_BYTES = 2e6
_FEWEST_PROCESSES = 8
_OPEN_FILES = 65_536  # no more, as some programs that inherit the limit close every descriptor below it


class Launcher(Service):
    """Loads one task's agent, and runs its episodes in the processes that all agents of this worker share."""

    is_async = True

    def __init__(self, config: AgentConfig, columns: list[str]) -> None:
        forks, self._own, self._shared = _of_this_worker()
        if config.use:
            agent = process.function_agent(config.use, config.args, columns)
        else:
            agent = command_agent(config.command)
        self._agent = forks.add(agent)
        self._timeout = config.timeout
        self._open: dict[int, Start] = {}
        memory = psutil.virtual_memory().total
        processes = max(int(memory / _PROCESS_BYTES), _FEWEST_PROCESSES)
        self.metadata = Capacity(processes, sharing=int(memory / _SHARING_BYTES) if agent.is_async else 0)

    async def answer(self, request: Start | Stop) -> Outcome | PlayAlone | None:
        if isinstance(request, Stop):
            start = self._open.get(request.episode)  # it may have ended meanwhile
            if start and start.shares:
                await self._shared.stop(start.inputs["api_key"], self._timeout)
            elif start:
                await self._own.kill(start.inputs["api_key"])
            return None
        _exempt_from_proxies(urlsplit(request.inputs["base_url"]).hostname)
        self._open[request.episode] = request
        try:
            processes = self._shared if request.shares else self._own
            return await processes.run(self._agent, request.inputs)
        finally:
            del self._open[request.episode]


class _OwnProcesses:
    """Runs each episode in a process that has no other."""

    def __init__(self, forks: Forks) -> None:
        self._forks = forks
        self._channels: dict[int, Connection] = {}  # by process id
        self._idle: list[int] = []
        self._busy: dict[str, int] = {}  # by the key of its episode

    async def run(self, agent: int, inputs: dict[str, Any]) -> Outcome:
        """Runs one episode in a process, which is idle again afterwards unless it has died."""
        pid = self._take()
        channel = self._channels[pid]
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(channel, readable.set)
        self._busy[inputs["api_key"]] = pid
        try:
            channel.send((agent, inputs))
            await readable.wait()
            outcome: Outcome = channel.recv()
            self._idle.append(pid)
            return outcome
        except (EOFError, ConnectionError):  # the process has died
            pass
        finally:
            del self._busy[inputs["api_key"]]
            loop.remove_reader(channel)
        exit_code = self._bury(pid)
        return Outcome("died", detail=f"Its process {how_it_ended(exit_code)}.")

    async def kill(self, key: str) -> None:
        pid = self._busy[key]
        os.kill(pid, SHOW_STACK)
        await asyncio.sleep(_STACK_SECONDS)
        if key in self._busy:
            os.kill(pid, signal.SIGKILL)

    def _take(self) -> int:
        """Returns the id of a process that has no episode."""
        while self._idle and self._channels[self._idle[-1]].poll():  # it has died between episodes
            self._bury(self._idle.pop())
        if self._idle:
            return self._idle.pop()
        ours, theirs = Pipe()
        pid = self._forks.fork(process.serve, ours, theirs)
        self._channels[pid] = ours
        return pid

    def _bury(self, pid: int) -> int:
        self._channels.pop(pid).close()
        return self._forks.bury(pid)


@functools.cache
def _of_this_worker() -> tuple[Forks, _OwnProcesses, SharedProcesses]:
    """Prepares the worker, before any agent is imported. `python` becomes the one that has grpo's packages."""
    path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{path}"
    _exempt_from_proxies("127.0.0.1")  # a client that is made at import reads the variables then
    # Or `openai-agents` sends each conversation to OpenAI, under its episode's key, and a script waits for that.
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
    allow_many_open_files()
    forks = Forks()
    return forks, _OwnProcesses(forks), SharedProcesses(forks)


@functools.cache
def _exempt_from_proxies(host: str) -> None:
    """Lets no proxy stand between an agent and the endpoint."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt == "*":  # it is a wildcard only if it stands alone
        return
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = f"{exempt},{host}" if exempt else host


def allow_many_open_files() -> int:
    """Raises this process's limit, which is often 1,024 where each episode needs a socket. Returns the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, _OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit
