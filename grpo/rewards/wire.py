"""Messages between the run and its reward workers: pickles with a length in front, on a socket pair."""

import asyncio
import pickle
from dataclasses import dataclass
from typing import Any, Literal

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Outcome:
    """How one call went. `bad result` is a bug that ends the run; the rest may be survived."""

    kind: Literal["scored", "raised", "timed out", "died", "bad result"]
    scores: list[float | None] | None = None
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
