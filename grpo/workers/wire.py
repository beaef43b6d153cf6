"""Carries messages between the run and its workers, as length-prefixed pickles on a socket pair."""

import asyncio
import io
import pickle
import signal
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any, Literal

from grpo.errors import RunError
from grpo.images import Image
from grpo.types import Attributes

SHOW_STACK = signal.SIGUSR2  # has a process write its stacks to its log, just before it is killed
_LENGTH_BYTES = 8
_ASYNC_CALLS = 64  # at once, in each worker


class BadResult(Exception):
    """Reports that users' code returned a wrong kind of value. The message follows its name: "returned ..."."""


class StateLost(Exception):
    """Reports that a call needs state which died with an earlier worker, so the call is not to blame."""


class ServiceLost(Exception):
    """Reports that a server which the call needs is gone, so the call is not to blame."""


@dataclass(frozen=True)
class Mode:
    """Says how a job's calls are run. One worker has one mode."""

    is_async: bool  # they run side by side, on an event loop
    holds_state: bool  # an episode's calls must all reach the same worker

    @property
    def calls_at_once(self) -> int:
        return _ASYNC_CALLS if self.is_async else 1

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
    is_blameless: bool = False  # another call, or something outside, may be what failed
    with_its_node: bool = False  # it was lost with a node of the cluster, so it is worth another try


def framed(message: Any) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def send(writer: asyncio.StreamWriter, message: Any) -> None:
    """Queues the message without waiting. The limit on a worker's open calls bounds the queue."""
    writer.write(framed(message))


class _RecordsOnly(pickle.Unpickler):
    """Makes plain values and grpo's own records, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name) if module.startswith("grpo.") else None
        is_ours = isinstance(found, type) and found.__module__.startswith("grpo.")
        if not is_ours or not (is_dataclass(found) or found in (Attributes, Image)):
            raise RunError(f"A worker sent a {module}.{name}, which is no plain value. Return text, numbers or lists.")
        return found


def load_a_reply(data: bytes) -> Any:
    """Unpickles what a worker has sent. The model's code may run in a worker, and must not get out this way."""
    return _RecordsOnly(io.BytesIO(data)).load()


async def receive(reader: asyncio.StreamReader, load: Callable[[bytes], Any] = pickle.loads) -> Any:
    """Returns the next message, or None if the other side has closed."""
    try:
        length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
        return load(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
