"""Joins the sections into a whole run's config, and checks them against each other."""

import re
from typing import Annotated, Any, Self, TypeVar

from pydantic import field_serializer, model_validator

from grpo import config as sections
from grpo.config import TaskSettings, Trait, traits_of
from grpo.config.task_settings import UNNAMED_TASK
from grpo.errors import did_you_mean

S = TypeVar("S", bound=sections.Section)

_LEAST_EVALUATED_AT_ONCE = 256  # episodes


class Config(sections.Section):
    """Holds a whole run's settings. `load_config` builds one from YAML, and checks the files that it names.

    The settings are public, and the properties and methods below are not.
    """

    model: Annotated[sections.ModelConfig, Trait.DECIDES_WARM_START]
    data: Annotated[sections.DataConfig, Trait.ORDERS_DATA] = sections.DataConfig()
    rewards: Annotated[list[sections.RewardConfig], Trait.DECIDES_SCORE] = []
    environment: Annotated[sections.EnvironmentConfig | None, Trait.DECIDES_SCORE] = None
    agent: Annotated[sections.AgentConfig | None, Trait.DECIDES_SCORE] = None
    sandbox: Annotated[sections.SandboxConfig, Trait.FREE] = sections.SandboxConfig()
    workers: Annotated[sections.WorkersConfig, Trait.FREE] = sections.WorkersConfig()
    tasks: dict[str, sections.TaskConfig] = {}
    warm_start: Annotated[sections.WarmStartConfig | None, Trait.DECIDES_WARM_START] = None
    teacher: sections.TeacherConfig | None = None
    rollout: sections.RolloutConfig = sections.RolloutConfig()
    generator: Annotated[sections.GeneratorConfig, Trait.FREE] = sections.GeneratorConfig()
    learner: sections.LearnerConfig = sections.LearnerConfig()
    eval: Annotated[sections.EvalConfig, Trait.FREE] = sections.EvalConfig()
    checkpoint: Annotated[sections.CheckpointConfig, Trait.FREE] = sections.CheckpointConfig()
    supervisor: Annotated[sections.SupervisorConfig, Trait.FREE] = sections.SupervisorConfig()
    service: Annotated[sections.ServiceConfig, Trait.FREE] = sections.ServiceConfig()
    run: sections.RunConfig = sections.RunConfig()

    @model_validator(mode="before")
    @classmethod
    def _learning_rate_for_lora(cls, given: Any) -> Any:
        match given:
            case {"model": {"lora": dict()}}:
                learner = given.get("learner", {})
                if isinstance(learner, dict):
                    return given | {"learner": {"lr": 1e-5} | learner}
        return given

    @field_serializer("tasks")
    def _only_what_each_task_sets(self, tasks: dict[str, sections.TaskConfig]) -> dict[str, Any]:
        """Leaves out the defaults, which in a saved config would hide the top level's values."""
        return {name: task.model_dump(exclude_unset=True) for name, task in tasks.items()}

    @model_validator(mode="after")
    def _possible_tasks(self) -> Self:
        if self.tasks and self.data.train:
            raise ValueError("data.train: `tasks` takes its place. Move it into a task")
        for name, task in self.tasks.items():
            if not re.fullmatch(r"[\w-]{1,60}", name):
                raise ValueError(f"tasks: {name!r} can't be a task's name. Use letters, digits, _ and -")
            for key in sorted(task.rollout.model_fields_set):
                if Trait.WHOLE_RUN in traits_of(sections.RolloutConfig.model_fields[key]):
                    raise ValueError(f"tasks.{name}.rollout.{key}: holds for the whole run. Move it to `rollout`")
        for settings in self.by_task.values():
            settings.check()
        can_start_from_answers = all(task.can_start_from_answers for task in self.by_task.values())
        if self.warm_start and self.warm_start.from_answers and not can_start_from_answers:
            raise ValueError(
                "warm_start.from_answers: is for one task whose whole reply is the gold value, and not for `tasks`, "
                "an environment or an agent. Give demonstrations in warm_start.data"
            )
        return self

    @model_validator(mode="after")
    def _possible_evaluation(self) -> Self:
        if self.eval.every and not self.has_evaluation:
            raise ValueError("eval.every: there is nothing to evaluate on. Set data.eval or data.holdout")
        if self.eval.patience and not self.eval.every:
            raise ValueError("eval.patience: counts evaluations during the run, and there are none. Set eval.every")
        tasks = self.by_task.values()
        metric = self.eval.metric
        names = [name for task in tasks for name in task.reward_weights]
        has_an_agent = any(task.agent for task in tasks)  # which names its rewards only as it goes
        if metric and metric not in names and not has_an_agent:
            raise ValueError(f"eval.metric: no reward is named {metric}. {did_you_mean(metric, names)}")
        return self

    @model_validator(mode="after")
    def _known_allowed_changes(self) -> Self:
        whole = ("rewards", "tasks", "environment", "agent", "warm_start", "teacher")  # these have no keys to list
        known = list(Config.model_fields)
        for name in Config.model_fields:
            if name not in whole:
                known += [f"{name}.{key}" for key, _ in getattr(self, name)]
        for key in self.run.allow_changes:
            if key not in known and not key.startswith(("rewards.", "tasks.")):  # it may name one that has gone
                raise ValueError(f"run.allow_changes: can't list {key}. {did_you_mean(key, known)}")
        return self

    @property
    def by_task(self) -> dict[str, TaskSettings]:
        """Returns each task's whole settings. A config without `tasks` has one task, which sets nothing of its own."""
        tasks = self.tasks or {UNNAMED_TASK: sections.TaskConfig()}
        return {name: self._settings_of(name, task) for name, task in tasks.items()}

    def _settings_of(self, name: str, task: sections.TaskConfig) -> TaskSettings:
        given = task.model_fields_set
        player = task if given & {"environment", "agent"} else self  # either one replaces both of the top level's
        return TaskSettings(
            name=name,
            is_listed=bool(self.tasks),
            weight=task.weight,
            data=_overridden(self.data, task.data),
            rewards=task.rewards if "rewards" in given else self.rewards,
            environment=player.environment,
            agent=player.agent,
            rollout=_overridden(self.rollout, task.rollout),
            has_teacher=bool(self.teacher),
            run_seed=self.run.seed,
        )

    @property
    def task_shares(self) -> dict[str, float]:
        weights = {name: task.weight for name, task in self.by_task.items()}
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    @property
    def has_evaluation(self) -> bool:
        return any(task.has_evaluation for task in self.by_task.values())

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
    def penalties(self) -> dict[str, set[str]]:
        return {name: task.penalties for name, task in self.by_task.items()}

    @property
    def max_episode_tokens(self) -> int:
        """Returns the most tokens that may follow a prompt, in any task."""
        return max(task.max_episode_tokens for task in self.by_task.values())

    @property
    def max_groups_in_flight(self) -> int:
        by_staleness = (self.rollout.max_staleness + 1) * self.learner.groups_per_step
        if not self.rollout.max_inflight:
            return by_staleness
        return min(by_staleness, self.rollout.max_inflight // max(self.group_sizes))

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

    @property
    def evaluation_dir(self) -> str:
        """Returns the folder in which `grpo eval` keeps its scores."""
        return f"{self.run.dir}-eval"

    def beside_the_run(self, folder: str) -> "Config":
        """Returns the config for a command that must touch neither the run's folder nor its generator nodes."""
        run = self.run.model_copy(update={"dir": folder})
        generator = self.generator.model_copy(update={"nodes": 0})
        return self.model_copy(update={"run": run, "generator": generator})


def _overridden(section: S, by: S) -> S:
    return section.model_copy(update={key: getattr(by, key) for key in by.model_fields_set})
