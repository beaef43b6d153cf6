"""Carries messages between the run and its workers, as length-prefixed pickles on a socket pair."""

import asyncio
import pickle
import signal
from dataclasses import dataclass
from typing import Any, Literal

SHOW_STACK = signal.SIGUSR2  # has a process write its stacks to its log, just before it is killed
_LENGTH_BYTES = 8


class BadResult(Exception):
    """Reports that users' code returned a wrong kind of value. The message follows its name: "returned ..."."""


class StateLost(Exception):
    """Reports that a call needs state which died with an earlier worker, so the call is not to blame."""


@dataclass(frozen=True)
class Mode:
    """Says how a job's calls are run. One worker has one mode."""

    is_async: bool  # they run side by side, on an event loop
    holds_state: bool  # an episode's calls must all reach the same worker

    @property
    def is_interruptible(self) -> bool:
        """Says whether SIGALRM ends a call that has timed out, which spares the state of the other episodes."""
        return self.holds_state and not self.is_async


@dataclass(frozen=True)
class Loaded:
    """Tells the run that a worker has loaded a job."""

    pid: int
    mode: Mode
    metadata: Any


@dataclass(frozen=True)
class Call:
    """Asks a worker for one call of a job."""

    id: int
    job: str  # its key
    request: Any
    seed: int  # for `random`
    seconds: float  # that it may take


@dataclass(frozen=True)
class Outcome:
    """Holds the result of one call. A `bad result` is a bug that ends the run, which may survive the other failures."""

    kind: Literal["returned", "raised", "timed out", "died", "lost", "bad result"]
    value: Any = None
    detail: str = ""


def send(writer: asyncio.StreamWriter, message: Any) -> None:
    """Queues the message without waiting. The limit on a worker's open calls bounds the queue."""
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """Returns the next message, or None if the other side has closed."""
    try:
        length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
        return pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
