"""Declares the settings of sampling."""

# ruff: noqa: RUF012 (pydantic copies a default)
from typing import Annotated, Literal

from pydantic import Field

from grpo.config.fields import Count, Section, Text, Trait


class RolloutConfig(Section):
    """Says how groups are sampled, how stale they may get, and which of them are trained on."""

    group_size: Annotated[int, Field(ge=2)] = 8
    """Completions of each prompt; their rewards are compared with each other."""
    max_new_tokens: Count = 512
    """The longest completion, or with an environment or an agent the longest turn."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """The temperature of sampling, and of the learner's log-probabilities."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only among the likeliest tokens that together have this probability."""
    top_k: Count | None = None
    """Sample only among this many likeliest tokens. Default: all of them."""
    max_staleness: Annotated[int, Field(ge=0), Trait.WHOLE_RUN] = 2
    """Steps that sampling may run ahead of the learner; 0 is synchronous GRPO."""
    on_stale: Annotated[Literal["wait", "drop", "keep"], Trait.FREE, Trait.WHOLE_RUN] = "keep"
    """For a group that would miss its last step: train it late, wait for it, or drop it once and sample again."""
    max_inflight: Annotated[Count | None, Trait.FREE, Trait.WHOLE_RUN] = None
    """Episodes being sampled or scored at once; when null, as many as max_staleness allows."""
    drop_flat_groups: bool = True
    """Drop a group whose rewards are all equal, and sample another prompt in its place."""
    max_dropped_groups: Annotated[Count | None, Trait.FREE, Trait.WHOLE_RUN] = None
    """Replace at most this many dropped groups a step; when null, 8 steps' worth, and at least 64."""
    truncated: Annotated[Literal["keep", "penalize", "mask", "drop_group"], Trait.DECIDES_SCORE] = "keep"
    """What happens to a completion that max_new_tokens cut."""
    truncated_reward: Annotated[float, Trait.DECIDES_SCORE] = 0.0
    """The reward that `penalize` gives."""
    stop: list[Text] = []
    """Strings that end a completion; they stay in its text."""
    curriculum: Annotated[bool, Trait.FREE] = False
    """Put off a prompt whose group was flat for 3 epochs, and for longer each time that it is flat again."""
