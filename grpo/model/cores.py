"""Divides a CPU's cores between the learner and the generator."""

from collections.abc import Callable
from typing import Literal

import torch

Side = Literal["learner", "generator"]


class Cores:
    """A side has all of the cores while the other rests, and half while both work.

    With all of them each, their threads would spin at barriers, waiting for threads that have no core.
    """

    def __init__(self, shared: bool) -> None:
        self.total = torch.get_num_threads()
        self._shared = shared
        self.at_work: dict[Side, Callable[[], object]] = {"learner": bool, "generator": bool}

    def take_share(self, side: Side) -> None:
        """Sets the calling thread's own number of threads. It is cheap, so that it can be called often."""
        if not self._shared:
            return
        other: Side = "generator" if side == "learner" else "learner"
        half = max((self.total + (side == "learner")) // 2, 1)
        if (share := half if self.at_work[other]() else self.total) != torch.get_num_threads():
            torch.set_num_threads(share)

    def restore(self) -> None:
        """The last number that any thread set is the default of new threads."""
        torch.set_num_threads(self.total)
