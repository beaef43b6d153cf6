"""Describes a piece of users' code that the executor runs."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from grpo.config import AgentConfig, EnvironmentConfig, RewardConfig
from grpo.workers.worker import Service

Role = Literal["reward", "environment", "agent", "advantage"]


@dataclass(frozen=True)
class Job:
    """Is one reward, environment or agent of one task, or the advantage function."""

    role: Role
    title: str  # for messages, as in "reward brevity of maths"
    key: str  # its place in the config, which no other job has
    config: RewardConfig | EnvironmentConfig | AgentConfig
    load: Callable[[], Service]  # pickled, and called in each worker

    @property
    def uses(self) -> list[str]:
        """Returns the users' code that it imports, each as `file.py:name` or `package.module:name`."""
        tools = self.config.tools if isinstance(self.config, EnvironmentConfig) else []
        return [use for use in (self.config.use, *tools) if use and ":" in use]

    @property
    def files(self) -> list[Path]:
        """Returns the files that its settings name: of its code, and among the words of its commands."""
        words = [use.rpartition(":")[0] for use in self.uses]
        if isinstance(self.config, AgentConfig):
            words += self.config.command
        elif isinstance(self.config, EnvironmentConfig):
            words += [word for server in self.config.mcp if isinstance(server, list) for word in server]
        return [Path(word).absolute() for word in words if os.path.isfile(word)]  # noqa: PTH113 (Path raises on a long word)

    @property
    def is_driven_by_the_model(self) -> bool:
        """Says whether it acts on the model's words, and so is confined."""
        return self.role in ("environment", "agent")

    @property
    def workers(self) -> int | None:
        """Returns its number of worker processes, or None if that follows the machines, as an agent's does."""
        return None if self.role == "agent" else self.config.workers

    @property
    def seconds(self) -> float:
        """Returns the time limit of one call. Only an agent's session knows how much of an episode's was its own."""
        return math.inf if self.role == "agent" else self.config.timeout
