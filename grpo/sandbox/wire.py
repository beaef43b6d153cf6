"""Defines what the sandbox's server and its callers tell each other.

The messages are JSON, since a caller may itself be confined, and the server must not trust it.
"""

import json
import signal
import socket
from dataclasses import dataclass
from typing import Any, Literal

Entry = Literal["command", "script", "function", "program", "tests", "pytest"]  # what a sandboxed process does
Limit = Literal["time", "memory", "processes", "output", "disk"]

FILE_BYTES = 32 * 2**20  # the most in one file, and so in standard output
PAYLOAD = 3  # the descriptor from which a sandboxed process reads what it is to run
CHANNEL = 4  # the descriptor on which a program and its tests talk
# Time spent waiting for a core is not held against a process, until it has taken this many times its `wall_seconds`.
BUSY_FACTOR = 5
# Slurm sends these to every process of a job. Whether to stop is the run's decision, and must change no verdict.
SIGNALS_OF_A_JOB = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)

_MESSAGE_BYTES = 1 << 16


@dataclass(frozen=True)
class Limits:
    """Says what one sandboxed process may use, together with those that it starts."""

    cpu_seconds: float
    wall_seconds: float
    memory_mb: float
    may_start_processes: bool = False  # it may always start threads
    insists: bool = False  # it runs even where the kernel can't confine it


@dataclass(frozen=True)
class Ending:
    """Says how a sandboxed process ended. The code is not 0 if it passed a limit."""

    code: int
    limit: Limit | None


def send(connection: socket.socket, message: Any, descriptors: list[int] | None = None) -> None:
    socket.send_fds(connection, [json.dumps(message).encode()], descriptors or [])


def receive(connection: socket.socket) -> tuple[Any, list[int]]:
    """Returns a message and the descriptors that came with it. The message is None if the other side has closed."""
    data, descriptors, _, _ = socket.recv_fds(connection, _MESSAGE_BYTES, CHANNEL + 1)
    return json.loads(data) if data else None, descriptors
