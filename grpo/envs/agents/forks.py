"""Forks the processes that run the agents, and ends each with all that it has started. This runs in a launcher."""

import contextlib
import gc
import importlib
import os
import platform
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import psutil

from grpo.envs.agents.process import Agent
from grpo.sandbox import folders
from grpo.supervisor.keeper import adopt_orphans, kill_descendants

Channel = TypeVar("Channel", Connection, socket.socket)


class Forks:
    """Forks processes that can each run any of the agents. The first fork comes after all of those have loaded."""

    def __init__(self) -> None:
        adopt_orphans()
        self._agents: list[Agent] = []
        self._helpers: set[int] = set()  # the processes that the agents' imports have started
        self._channels: dict[int, Connection | socket.socket] = {}  # by process id
        self._folders: dict[int, Path] = {}  # by process id

    def add(self, agent: Agent) -> int:
        """Takes an agent that has just been loaded, and returns its number."""
        self._agents.append(agent)
        # Clients do these at their first call, which would be in every process.
        if "openai" in sys.modules:
            importlib.import_module("openai.resources.chat")
        platform.platform()  # it starts `uname`, once
        self._helpers = {child.pid for child in psutil.Process().children()}
        gc.freeze()  # a collection would write to every object, and so copy the pages that the processes share
        return len(self._agents) - 1

    def fork(self, serve: Callable[[list[Agent], Channel, Path], None], ours: Channel, theirs: Channel) -> int:
        """Returns the id of a new process, which serves on its end of a channel, with a folder of its own."""
        folder = Path(tempfile.mkdtemp())
        pid = os.fork()
        if pid == 0:
            try:
                for channel in (ours, *self._channels.values()):
                    channel.close()
                with contextlib.suppress(EOFError):  # the run has ended
                    serve(self._agents, theirs, folder)
            except BaseException:  # noqa: BLE001 (only the log is left to tell, and this must not return)
                traceback.print_exc()
            finally:
                os._exit(0)
        theirs.close()
        self._channels[pid] = ours
        self._folders[pid] = folder
        return pid

    def bury(self, pid: int) -> int:
        """Ends a process and all that it has started. Returns its exit code. The caller closes the channel."""
        os.kill(pid, signal.SIGKILL)
        _, status = os.waitpid(pid, 0)
        del self._channels[pid]
        kill_descendants(spared=self._helpers | self._channels.keys())
        folders.remove(self._folders.pop(pid))
        return os.waitstatus_to_exitcode(status)
