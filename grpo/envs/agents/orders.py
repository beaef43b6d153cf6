"""Defines what the run, a launcher and the processes of the agents say to each other."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Capacity:
    """Says how many episodes of an agent a launcher's machine has the memory for."""

    processes: int
    sharing: int  # episodes that share processes; 0 unless the agent is an `async def`


@dataclass(frozen=True)
class Start:
    """Asks for an episode to be run."""

    episode: int
    inputs: dict[str, Any]
    shares: bool  # its process with other episodes


@dataclass(frozen=True)
class Stop:
    """Asks for an episode to be ended, as it has overrun."""

    episode: int


@dataclass(frozen=True)
class PlayAlone:
    """Says that an episode could not be played fairly in a shared process. It starts again in one of its own."""

    why: str
    is_a_habit: bool = False  # of the agent's code, so its other episodes would do the same
