"""Joins the sections into a whole run's config, and checks them against each other."""

import re
from typing import Any, Self

from pydantic import field_serializer, model_validator

from grpo import config as sections
from grpo.errors import did_you_mean
from grpo.types import ONLY_TASK

_LEAST_EVALUATED_AT_ONCE = 256  # episodes
_OF_THE_WHOLE_RUN = {"max_staleness", "on_stale", "max_inflight", "max_dropped_groups"}


class Config(sections.Section):
    """Holds a whole run's settings. `load_config` builds one from YAML, and checks the files that it names.

    The settings are public, and the properties and methods below are not.
    """

    model: sections.ModelConfig
    data: sections.DataConfig = sections.DataConfig()
    rewards: list[sections.RewardConfig] = []
    environment: sections.EnvironmentConfig | None = None
    agent: sections.AgentConfig | None = None
    tasks: dict[str, sections.TaskConfig] = {}
    warm_start: sections.WarmStartConfig | None = None
    teacher: sections.TeacherConfig | None = None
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

    @field_serializer("tasks")
    def _only_what_each_task_sets(self, tasks: dict[str, sections.TaskConfig]) -> dict[str, Any]:
        """Leaves out the defaults, which in a saved config would hide the top level's values."""
        return {name: task.model_dump(exclude_unset=True) for name, task in tasks.items()}

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.tasks and self.data.train:
            raise ValueError("data.train: `tasks` takes its place. Move it into a task")
        for name, task in self.tasks.items():
            if not re.fullmatch(r"[\w-]{1,60}", name):
                raise ValueError(f"tasks: {name!r} can't be a task's name. Use letters, digits, _ and -")
            if shared := task.rollout.model_fields_set & _OF_THE_WHOLE_RUN:
                raise ValueError(f"tasks.{name}.rollout.{min(shared)}: holds for the whole run. Move it to `rollout`")
        for name, config in self.by_task.items():
            try:
                config._check_its_task()
            except ValueError as error:
                raise ValueError(f"{self.prefix_of(name)}{error}") from None
        tasks, metric = self.by_task.values(), self.eval.metric
        if self.eval.every and not self.has_evaluation:
            raise ValueError("eval.every: there is nothing to evaluate on. Set data.eval or data.holdout")
        if self.eval.patience and not self.eval.every:
            raise ValueError("eval.patience: counts evaluations during the run, and there are none. Set eval.every")
        if self.warm_start and self.warm_start.from_answers and (self.tasks or self.environment or self.agent):
            raise ValueError(
                "warm_start.from_answers: is for one task whose whole reply is the gold value, and not for `tasks`, "
                "an environment or an agent. Give demonstrations in warm_start.data"
            )
        names = [name for task in tasks for name in task.reward_weights]
        if metric and metric not in names and not any(task.agent for task in tasks):
            raise ValueError(f"eval.metric: no reward is named {metric}. {did_you_mean(metric, names)}")
        return self

    def _check_its_task(self) -> None:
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
        if not (self.reward_weights or self.agent or self.teacher):
            raise ValueError("rewards: should name at least one. Add, for example, `rewards: [{use: math_answer}]`")
        if twins := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"rewards: two are named {twins.pop()}. Give one another `name`")
        if not (any(self.reward_weights.values()) or self.agent or self.teacher):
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
        if self.data.holdout and "holdout" in self.data.eval:
            raise ValueError("data.eval: the name holdout is taken by data.holdout. Give the set another")
        if self.rollout.curriculum and (self.teacher or not self.data.train):
            why = "with a teacher no group is flat" if self.teacher else "without data no prompt comes twice"
            raise ValueError(f"rollout.curriculum: has no effect, since {why}. Remove it")

    @model_validator(mode="after")
    def _known_allowed_changes(self) -> Self:
        whole = ("rewards", "tasks", "environment", "agent", "warm_start", "teacher")  # these have no keys to list
        sections = {name: getattr(self, name) for name in Config.model_fields if name not in whole}
        known = [*Config.model_fields, *(f"{name}.{key}" for name, keys in sections.items() for key, _ in keys)]
        for key in self.run.allow_changes:
            if key not in known and not key.startswith(("rewards.", "tasks.")):  # it may name one that has gone
                raise ValueError(f"run.allow_changes: can't list {key}. {did_you_mean(key, known)}")
        return self

    @property
    def by_task(self) -> dict[str, "Config"]:
        """Returns for each task the config that a run of that task alone would have."""
        return {name: self._with(task) for name, task in self.tasks.items()} or {ONLY_TASK: self}

    def _with(self, task: sections.TaskConfig) -> "Config":
        given = task.model_fields_set
        changes: dict[str, Any] = {"rewards": task.rewards} if "rewards" in given else {}
        changes |= {"environment": task.environment, "agent": task.agent} if given & {"environment", "agent"} else {}
        for name in ("data", "rollout"):
            own = getattr(task, name)
            changes[name] = getattr(self, name).model_copy(update={k: getattr(own, k) for k in own.model_fields_set})
        return self.model_copy(update=changes | {"tasks": {}})

    def prefix_of(self, task: str) -> str:
        """Returns what stands before the keys of a task."""
        return f"tasks.{task}." if self.tasks else ""

    @property
    def task_shares(self) -> dict[str, float]:
        total = sum(task.weight for task in self.tasks.values())
        return {name: task.weight / total for name, task in self.tasks.items()} or {ONLY_TASK: 1.0}

    @property
    def has_evaluation(self) -> bool:
        return any(task.data.eval or task.data.holdout for task in self.by_task.values())

    @property
    def shared_system_prompt(self) -> str | None:
        """Returns data.system_prompt if every task has the same one, as a message of a chat."""
        prompts = {task.data.system_prompt if task.data.use_chat_template else None for task in self.by_task.values()}
        return prompts.pop() if len(prompts) == 1 else None

    @property
    def group_sizes(self) -> list[int]:
        return [task.rollout.group_size for task in self.by_task.values()]

    def with_steps(self, steps: int) -> "Config":
        return self.model_copy(update={"learner": self.learner.model_copy(update={"steps": steps})})

    @property
    def reward_weights(self) -> dict[str, float]:
        own = {"environment": self.environment.weight} if self.environment and self.environment.use else {}
        return {reward.name: reward.weight for reward in self.rewards} | own

    @property
    def penalties(self) -> dict[str, set[str]]:
        """Returns for each task the rewards that a good model earns nothing of."""
        return {
            name: {reward.name for reward in task.rewards if reward.weight < 0 or reward.use == "length_penalty"}
            | {reward for reward, weight in (task.agent.weights if task.agent else {}).items() if weight < 0}
            for name, task in self.by_task.items()
        }

    def reward_inputs(self, columns: list[str]) -> list[str]:
        """Returns what a reward may take besides the standard arguments."""
        return columns + ["environments"] * ("environment" in self.reward_weights and "environments" not in columns)

    @property
    def max_episode_tokens(self) -> int:
        """Returns the most tokens that may follow a prompt."""
        if self.tasks:
            return max(task.max_episode_tokens for task in self.by_task.values())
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
        return min(allowed, limit // max(self.group_sizes)) if limit else allowed

    @property
    def evaluation_episodes_in_flight(self) -> int:
        wanted = max(_LEAST_EVALUATED_AT_ONCE, self.learner.groups_per_step * max(self.group_sizes))
        return min(wanted, self.rollout.max_inflight or wanted)

    @property
    def max_episodes_in_flight(self) -> int:
        evaluated = self.evaluation_episodes_in_flight if self.has_evaluation else 0
        return max(self.max_groups_in_flight * max(self.group_sizes), evaluated)

    @property
    def max_dropped_groups(self) -> int:
        return self.rollout.max_dropped_groups or max(64, 8 * self.learner.groups_per_step)

    def beside_the_run(self, folder: str) -> "Config":
        """Returns the config for a command that must touch neither the run's folder nor its generator nodes."""
        run, generator = self.run.model_copy(update={"dir": folder}), self.generator.model_copy(update={"nodes": 0})
        return self.model_copy(update={"run": run, "generator": generator})
