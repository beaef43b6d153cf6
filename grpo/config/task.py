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
    """The reward function: the name of a built-in reward, `file.py:function` or `package.module:function`."""

    name: Annotated[str, Trait.FREE] = ""
    """The reward's name in metrics and in overrides. Default: the name of the function."""

    weight: float = 1.0
    """The reward's weight in the episode's total. With 0, its scores are recorded but not trained on."""

    args: Annotated[dict[str, Any], Trait.SECRET] = {}
    """Extra keyword arguments for the function."""

    as_text: bool = False
    """Pass each prompt and each completion to the function as one string.

    By default, those of a chat are lists of messages.
    """

    per: Annotated[Literal["group", "episode"], Trait.FREE] = "group"
    """With `group`, the function is called once with all of a group's completions.

    With `episode`, it is called for each completion, so that a call which fails loses only that episode.
    """

    timeout: Annotated[Seconds, Trait.FREE] = 30
    """The most seconds that one call may take. For `llm_judge` and `group_judge`, the default is 300."""

    on_timeout: float | None = None
    """The score to give when a call times out, such as `0`.

    Default: the call's episodes get no score, and are dropped.
    """

    max_failure_share: Annotated[Share, Trait.FREE] = 0.1
    """The run ends if the reward fails on more than this share of the episodes in the last 100 groups."""

    workers: Annotated[Count | None, Trait.FREE] = None
    """The number of processes that run the reward.

    Rewards with the same value share those processes. Default: a quarter of the CPU cores, but at least 2 and at most
    8. A `reward_model` that is loaded locally gets 1.
    """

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
    """The task's share of the groups that are trained on, relative to the other tasks.

    Weights of 3 and 1 give 75% and 25%.
    """

    data: DataConfig = DataConfig()
    """The task's keys of `data`. A key that you leave out comes from the top level's `data`."""

    rewards: list[RewardConfig] = []
    """The task's rewards. They replace the whole top-level list. Default: the top level's rewards."""

    environment: EnvironmentConfig | None = None
    """The task's environment. It replaces the top level's `environment` or `agent`."""

    agent: AgentConfig | None = None
    """The task's agent. It replaces the top level's `environment` or `agent`."""

    rollout: RolloutConfig = RolloutConfig()
    """The task's keys of `rollout`.

    A key that you leave out comes from the top level's `rollout`. `max_staleness`, `on_stale`, `max_inflight` and
    `max_dropped_groups` can be set only at the top level.
    """
