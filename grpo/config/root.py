"""Joins the sections into a whole run's config, and checks them against each other."""

from typing import Any, Self

from pydantic import model_validator

from grpo import config as sections
from grpo.errors import did_you_mean

_LEAST_EVALUATED_AT_ONCE = 256  # episodes


class Config(sections.Section):
    """Holds a whole run's settings. `load_config` builds one from YAML, and checks the files that it names.

    The settings are public, and the properties and methods below are not.
    """

    model: sections.ModelConfig
    data: sections.DataConfig = sections.DataConfig()
    rewards: list[sections.RewardConfig] = []
    environment: sections.EnvironmentConfig | None = None
    agent: sections.AgentConfig | None = None
    rollout: sections.RolloutConfig = sections.RolloutConfig()
    generator: sections.GeneratorConfig = sections.GeneratorConfig()
    learner: sections.LearnerConfig = sections.LearnerConfig()
    eval: sections.EvalConfig = sections.EvalConfig()
    checkpoint: sections.CheckpointConfig = sections.CheckpointConfig()
    supervisor: sections.SupervisorConfig = sections.SupervisorConfig()
    service: sections.ServiceConfig = sections.ServiceConfig()
    run: sections.RunConfig = sections.RunConfig()

    @model_validator(mode="before")
    @classmethod
    def _learning_rate_for_lora(cls, given: Any) -> Any:
        match given:
            case {"model": {"lora": dict()}} if isinstance(learner := given.get("learner", {}), dict):
                return given | {"learner": {"lr": 1e-5} | learner}
        return given

    @model_validator(mode="after")
    def _possible(self) -> Self:
        names = [reward.name for reward in self.rewards] + ["environment"] * bool(self.environment)
        if self.agent and self.environment:
            raise ValueError("agent: takes the place of `environment`. Remove one of them")
        if not self.data.train and not self.agent and not (self.environment and self.environment.use):
            raise ValueError("data.train: is required. Name a file, a folder or a data set on the Hub")
        if not self.data.train and (self.data.eval or self.data.template):
            key = "eval" if self.data.eval else "template"
            raise ValueError(f"data.{key}: needs data.train. Remove it; data.holdout evaluates on fixed seeds")
        if self.agent and self.data.system_prompt:
            raise ValueError("data.system_prompt: an agent writes its own messages. Put it in the agent")
        if not self.reward_weights and not self.agent:
            raise ValueError("rewards: should name at least one. Add, for example, `rewards: [{use: math_answer}]`")
        if twins := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"rewards: two are named {twins.pop()}. Give one another `name`")
        if not any(self.reward_weights.values()) and not self.agent:
            raise ValueError("rewards: every weight is 0, so nothing could be learned. Give one a weight")
        if self.rollout.truncated_reward and self.rollout.truncated != "penalize":
            raise ValueError(
                f"rollout.truncated_reward: has no effect while rollout.truncated is "
                f"{self.rollout.truncated}. Remove it, or set rollout.truncated=penalize"
            )
        if self.rollout.max_inflight and self.rollout.max_inflight < self.rollout.group_size:
            raise ValueError(
                f"rollout.max_inflight: counts episodes, and must hold a whole group. Set it to "
                f"{self.rollout.group_size} (rollout.group_size) or more"
            )
        if self.eval.every and not self.data.eval and not self.data.holdout:
            raise ValueError("eval.every: there is nothing to evaluate on. Set data.eval or data.holdout")
        if (metric := self.eval.metric) and metric not in self.reward_weights and not self.agent:
            raise ValueError(f"eval.metric: no reward is named {metric}. {did_you_mean(metric, self.reward_weights)}")
        if self.data.holdout and "holdout" in self.data.eval:
            raise ValueError("data.eval: the name holdout is taken by data.holdout. Give the set another")
        return self

    @model_validator(mode="after")
    def _known_allowed_changes(self) -> Self:
        whole = ("rewards", "environment", "agent")  # a resume compares the last two as a whole
        sections = {name: getattr(self, name) for name in Config.model_fields if name not in whole}
        known = [*Config.model_fields, *(f"{name}.{key}" for name, keys in sections.items() for key, _ in keys)]
        for key in self.run.allow_changes:
            if key not in known and not key.startswith("rewards."):  # it may name a reward that has gone
                raise ValueError(f"run.allow_changes: can't list {key}. {did_you_mean(key, known)}")
        return self

    @property
    def reward_weights(self) -> dict[str, float]:
        own = {"environment": self.environment.weight} if self.environment and self.environment.use else {}
        return {reward.name: reward.weight for reward in self.rewards} | own

    def reward_inputs(self, columns: list[str]) -> list[str]:
        """Returns what a reward may take besides the standard arguments."""
        return columns + ["environments"] * ("environment" in self.reward_weights and "environments" not in columns)

    @property
    def max_episode_tokens(self) -> int:
        """Returns the most tokens that may follow a prompt."""
        if not self.environment:
            return self.rollout.max_new_tokens
        return self.environment.max_tokens or self.environment.max_turns * self.rollout.max_new_tokens

    def context(self, longest_prompt: int, of_the_model: int | None) -> int:
        """Returns the most tokens in a training sample."""
        return self.agent.context(of_the_model) if self.agent else longest_prompt + self.max_episode_tokens

    @property
    def max_episode_tokens_key(self) -> str:
        return "environment.max_tokens" if self.environment else "rollout.max_new_tokens"

    @property
    def max_groups_in_flight(self) -> int:
        allowed, limit = (self.rollout.max_staleness + 1) * self.learner.groups_per_step, self.rollout.max_inflight
        return min(allowed, limit // self.rollout.group_size) if limit else allowed

    @property
    def evaluation_episodes_in_flight(self) -> int:
        wanted = max(_LEAST_EVALUATED_AT_ONCE, self.learner.groups_per_step * self.rollout.group_size)
        return min(wanted, self.rollout.max_inflight or wanted)

    @property
    def max_episodes_in_flight(self) -> int:
        evaluated = self.evaluation_episodes_in_flight if self.data.eval or self.data.holdout else 0
        return max(self.max_groups_in_flight * self.rollout.group_size, evaluated)

    @property
    def max_dropped_groups(self) -> int:
        return self.rollout.max_dropped_groups or max(64, 8 * self.learner.groups_per_step)

    def beside_the_run(self, folder: str) -> "Config":
        """Returns the config for a command that must touch neither the run's folder nor its generator nodes."""
        run, generator = self.run.model_copy(update={"dir": folder}), self.generator.model_copy(update={"nodes": 0})
        return self.model_copy(update={"run": run, "generator": generator})
