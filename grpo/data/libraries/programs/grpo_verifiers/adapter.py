"""Defines what the two APIs of `verifiers` have in common here."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

Scores = dict[str, tuple[float, float]]  # each reward's score and weight, by name; a metric has the weight 0


class Task(NamedTuple):
    """Holds one of an environment's tasks."""

    prompt: str | list[dict[str, Any]] | None
    content: dict[str, Any]  # all its fields, but for those that only number or name it
    data: str  # as `play` takes it


class Failed(Exception):
    """Carries the error with which the library has ended an episode."""


class Adapter(Protocol):
    """Holds a loaded environment."""

    def tasks(self, job: dict[str, Any]) -> Iterable[Task]:
        """Returns the tasks of the training set, or of an evaluation set."""

    def serving(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Holds what the environment's episodes share."""

    async def play(self, task: str, base_url: str, api_key: str, model: str) -> Scores:
        """Plays an episode with the model that is served at this address."""
