"""Messages between the run and its workers: pickles with a length in front, on a socket pair."""

import asyncio
import pickle
from dataclasses import dataclass
from typing import Any, Literal

_LENGTH_BYTES = 8


class BadResult(Exception):
    """Users' code returned something of the wrong kind. The message goes on from its name: "returned ..."."""


class Lost(Exception):
    """The call needs state that went with an earlier worker, through no fault of its own."""


@dataclass(frozen=True)
class Greeting:
    """What a worker says once it has loaded the users' code."""

    is_async: bool
    ends_overruns: bool  # it tries to end a call at its time-out by itself
    offer: Any


@dataclass(frozen=True)
class Outcome:
    """How one call went. `bad result` is a bug that ends the run; the rest may be survived."""

    kind: Literal["returned", "raised", "timed out", "died", "lost", "bad result"]
    value: Any = None
    detail: str = ""


def send(writer: asyncio.StreamWriter, message: Any) -> None:
    """Doesn't wait: what is queued is bounded by the number of calls that a worker may have open."""
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """The next message, or None when the other side has gone."""
    try:
        length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
        return pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
