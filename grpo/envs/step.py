"""Defines what the run and an environment's workers say to each other."""

from dataclasses import dataclass, field
from typing import Any

from grpo.types import Attributes, Chat


@dataclass(frozen=True)
class Call:
    """Holds one call of a tool, as the model has written it."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str = ""  # why it could not be read


Action = str | list[Call] | None  # a turn's text, its calls of tools, or the episode's end


@dataclass(frozen=True)
class Abilities:
    """Says what a worker has found in the users' code."""

    tools: list[dict[str, Any]]  # their schemas
    has_step: bool = False
    has_reward: bool = False


@dataclass(frozen=True)
class Step:
    """Holds what the users' code answered to an action, or to `reset`."""

    observations: str | Chat  # only `reset` gives plain text, which joins the prompt's last message
    reward: float | None = None
    tool_errors: int = 0
    seconds: float = field(default=0.0, compare=False)
    attributes: Attributes | None = None  # of the instance, at the episode's end

    @property
    def messages(self) -> Chat:
        given = self.observations
        return [{"role": "user", "content": given}] if isinstance(given, str) else given


@dataclass(frozen=True)
class StepRequest:
    """Asks for an episode's next step. It has the whole history, so that a new worker can replay the episode."""

    episode: int
    seed: int
    inputs: dict[str, Any]  # for `reset`
    actions: list[Action]  # the last is new
    steps: list[Step]  # the answers to `reset` and to the earlier actions


@dataclass(frozen=True)
class Close:
    """Asks a worker to close an episode's instance, and to forget it."""

    episode: int


def as_text(value: str) -> str:
    """Replaces lone surrogates, as in a file name that is not UTF-8, on which the tokenizer would raise."""
    return value.encode(errors="replace").decode()


def message_of(role: str, given: str | dict[str, Any]) -> dict[str, Any]:
    """Returns the message for what users' code has answered: text, or a message's content with its media."""
    content = {"content": given} if isinstance(given, str) else given
    return {"role": role, **content, "content": as_text(content["content"])}
