"""The values that flow from the data, through the generator and the rewards, to the learner."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean
from typing import Any, Literal

Chat = list[dict[str, Any]]
FinishReason = Literal["stop", "length"]

EVALUATION_EPOCH = -1  # every evaluation draws the same random numbers, so that chance moves a curve less
# What each reward is called with, beside the columns of the data.
REWARD_ARGUMENTS = ("prompts", "completions", "completion_ids")


class Fate(StrEnum):
    """What became of an episode. Any fate but STALE settles its prompt."""

    TRAINED = "trained"
    FLAT = "flat"
    TRUNCATED = "truncated"
    STALE = "stale"
    FAILED = "failed"


@dataclass(frozen=True, order=True)
class PromptRef:
    """One turn of one row: what has to be remembered of a prompt until it is settled."""

    epoch: int
    prompt_id: int
    attempt: int = 0

    def seed(self, run_seed: int) -> int:
        """Hashed, since vLLM gives sample i the seed plus i: neighbouring seeds would share samples."""
        text = f"{run_seed}/{self.epoch}/{self.prompt_id}/{self.attempt}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 2


@dataclass(frozen=True)
class Prompt:
    content: str | Chat
    token_ids: list[int]
    columns: dict[str, Any] = field(default_factory=dict)


@dataclass
class Episode:
    """One completion. `logprobs` and `mask` have an entry for each of `token_ids`."""

    token_ids: list[int]
    logprobs: list[float]  # of the distribution that was sampled
    mask: list[bool]  # True where the model chose the token, so that it may get a loss
    finish_reason: FinishReason
    text: str = ""
    turns: Chat = field(default_factory=list)  # with an environment, the messages after the prompt
    rewards: dict[str, float | None] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # what the rewards noted about it, as plain JSON
    reward: float | None = None  # None: unscored
    advantage: float = 0.0
    fate: Fate | None = None  # None: still bound for the learner


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def mean_rewards(episodes: list[Episode]) -> dict[str, float | None]:
    names = {name: None for episode in episodes for name in episode.rewards}
    return {name: mean(episode.rewards.get(name) for episode in episodes) for name in names}


@dataclass
class Group:
    """The completions of one prompt, whose rewards are compared with each other."""

    id: int
    ref: PromptRef
    prompt: Prompt
    policy_version: int  # optimizer steps behind the weights that sampled its oldest token
    episodes: list[Episode]
    generation_seconds: float = 0.0
    reward_seconds: float = 0.0

    @property
    def trainable(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.fate in (None, Fate.TRAINED)]


@dataclass(frozen=True)
class DataState:
    """Where the flow of prompts stands at a step's boundary: all that a resume needs of it."""

    step: int = 0
    drawn: int = 0  # rows taken from the data's order, over all epochs
    unsettled: tuple[PromptRef, ...] = ()
    next_group_id: int = 0
    best_reward: float | None = None
    worst_reward: float | None = None
    epoch_size: int | None = None  # the rows that fit the context, which `drawn` counts in
