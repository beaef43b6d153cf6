"""Declares the settings of a reward, and gathers those that each task of a mix may have."""

# ruff: noqa: RUF012 (pydantic copies a default)
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from grpo.config.agent import AgentConfig
from grpo.config.data import DataConfig
from grpo.config.environment import EnvironmentConfig
from grpo.config.fields import Count, Seconds, Section, Share, Text, Trait
from grpo.config.rollout import RolloutConfig

_JUDGE_SECONDS = 300  # a judge writes its reasons, and may think first or have a queue


class RewardConfig(Section):
    """Names one reward function, and says how it is called and weighted."""

    use: Annotated[Text, Trait.CODE]
    """A built-in reward, `file.py:function` or `package.module:function`. A reward may be just this text."""
    name: Annotated[str, Trait.FREE] = ""
    """Its name in metrics and overrides; the function's when empty."""
    weight: float = 1.0
    """Its factor in the sum of rewards."""
    args: Annotated[dict[str, Any], Trait.SECRET] = {}
    """More keyword arguments for each call."""
    as_text: bool = False
    """Give it each prompt and completion as one string, not as a list of messages."""
    per: Annotated[Literal["group", "episode"], Trait.FREE] = "group"
    """Call it once a group, or once an episode, so that a failure costs one episode only."""
    timeout: Annotated[Seconds, Trait.FREE] = 30
    """The longest that one call may take; 300 for `llm_judge` and `group_judge`."""
    on_timeout: float | None = None
    """The score of a call that overruns; when null, its episodes fail."""
    max_failure_share: Annotated[Share, Trait.FREE] = 0.1
    """End the run when it failed on more than this share of the last 100 groups."""
    workers: Annotated[Count | None, Trait.FREE] = None
    """Processes, shared by the rewards with this number. Default: a quarter of the cores, from 2 to 8."""

    @model_validator(mode="before")
    @classmethod
    def _with_defaults_of_the_function(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"use": given}
        if isinstance(given, dict) and isinstance(given.get("use"), str) and not given.get("name"):
            given = {**given, "name": given["use"].rpartition(":")[2]}
        match given:
            case {"use": "reward_model", "args": {"name": _}} if not given.get("workers"):  # each would load the model
                given = {**given, "workers": 1}
            case {"use": "llm_judge" | "group_judge"}:
                given = {"timeout": _JUDGE_SECONDS, **given}
        return given

    @model_validator(mode="after")
    def _has_a_group_to_compare(self) -> Self:
        if self.use == "group_judge" and self.per == "episode":
            raise ValueError("per: group_judge compares a group's episodes. Remove `per`, or use llm_judge")
        return self


class TaskConfig(Section):
    """Holds what one task of a mix sets in place of the config's top level."""

    weight: Annotated[float, Field(gt=0)] = 1.0
    """Its share of the trained groups, against the other tasks' weights."""
    data: DataConfig = DataConfig()
    """Keys of `data`; the others come from the top level."""
    rewards: list[RewardConfig] = []
    """Its rewards, in place of the top level's."""
    environment: EnvironmentConfig | None = None
    """Its environment, in place of the top level's environment or agent."""
    agent: AgentConfig | None = None
    """Its agent, in place of the top level's environment or agent."""
    rollout: RolloutConfig = RolloutConfig()
    """Keys of `rollout`, but for max_staleness, on_stale, max_inflight and max_dropped_groups."""
