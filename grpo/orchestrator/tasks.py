"""Builds a run's tasks, each from its own settings."""

from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from grpo.config import DataConfig, TaskSettings
from grpo.config.root import Config
from grpo.data.prompts import Prompts
from grpo.data.rendering import Encoder
from grpo.data.rows import Data, Rows
from grpo.envs.environment import Shared
from grpo.envs.kinds import Environments, environment_jobs
from grpo.errors import InputError
from grpo.orchestrator.inputs import Inputs, naming_the_task
from grpo.rollout.baselines import Baselines
from grpo.rollout.evaluation import EvaluationSet
from grpo.rollout.own_advantage import OwnAdvantage, advantage_jobs
from grpo.rollout.scorer import Scorer, reward_jobs
from grpo.rollout.served_teacher import ServedTeacher
from grpo.rollout.task import Grading, Task
from grpo.supervisor import Supervisor, Thread
from grpo.workers.executor import Executor
from grpo.workers.job import Job

if TYPE_CHECKING:
    from grpo.model.source import Source


def users_code(config: Config, inputs: Inputs) -> list[Job]:
    """Returns all that the executor has to load for this run."""
    jobs = advantage_jobs(config.learner)
    for name, task in config.by_task.items():
        columns = inputs.by_task[name].columns
        jobs += reward_jobs(task, columns) + environment_jobs(task, columns)
    return jobs


async def open_environments(
    tasks: list[TaskSettings], source: "Source", executor: Executor, supervisor: Supervisor, stack: AsyncExitStack
) -> Environments:
    thread = await stack.enter_async_context(Thread("tokenizer"))
    shared = Shared(Encoder.of(source), source.context, thread, executor, supervisor)
    return await Environments.open(tasks, shared, stack)


@dataclass(frozen=True)
class PreparedTask:
    """Holds a task whose prompts have been rendered for the model, with its evaluation sets."""

    settings: TaskSettings
    task: Task
    evaluation_sets: list[EvaluationSet]

    @classmethod
    def of(
        cls,
        settings: TaskSettings,
        config: Config,
        data: Data,
        source: "Source",
        environments: Environments,
        served_teacher: ServedTeacher | None,
    ) -> Self:
        """Builds the task. It tokenises the prompts, so it blocks."""
        with naming_the_task(settings):
            environment = environments.of(settings)
            rendering = environment.data_settings
            prompts = read_prompts(settings, source, rendering, data.train)
            of_sets = {name: read_prompts(settings, source, rendering, rows) for name, rows in data.evals.items()}
        executor = environments.shared.executor
        supervisor = environments.shared.supervisor
        scorer = Scorer(settings, executor, supervisor, config.learner.steps, environment.gives_reward)
        grading = Grading(
            scales_advantages=config.learner.advantage_scaling == "std",
            own_advantage=OwnAdvantage(executor) if config.learner.advantage else None,
            needs_reward=not config.teacher or any(reward.weight for reward in settings.rewards),
            served_teacher=served_teacher,
        )
        rollout = settings.rollout
        if config.teacher:  # which gives a flat group its advantages too
            rollout = rollout.model_copy(update={"drop_flat_groups": False})
        task = Task(settings.name, prompts, environment, scorer, rollout, settings.seed, grading)

        baselines = Baselines.of(data.train.answers()) if of_sets else None
        sets = [
            EvaluationSet(settings.set_name(name), _for_evaluation(task, own_prompts, config), baselines)
            for name, own_prompts in of_sets.items()
        ]
        return cls(settings, task, sets)

    @property
    def longest_prompt(self) -> int:
        return max([self.task.prompts.longest, *(one.task.prompts.longest for one in self.evaluation_sets)])


def _for_evaluation(task: Task, prompts: Prompts, config: Config) -> Task:
    sampling = {
        "group_size": config.eval.samples,
        "temperature": config.eval.temperature or task.settings.temperature,
        "top_p": config.eval.top_p,
        "top_k": config.eval.top_k,
    }
    return replace(task, prompts=prompts, settings=task.settings.model_copy(update=sampling), is_trained=False)


def read_prompts(task: TaskSettings, source: "Source", rendering: DataConfig, rows: Rows) -> Prompts:
    """Prepares the rows whose prompts fit the model's context beside a whole episode."""
    room: int | None = None
    if task.agent:  # it writes its own messages, and each call has the room that is left
        room = task.agent.context(source.context) - 1
    elif source.context:
        room = source.context - task.max_episode_tokens
        given = rendering.max_prompt_tokens
        if room < (given or 1):
            prompt_is = f"data.max_prompt_tokens of {given:,}" if given else "a prompt"
            cure = "Lower one of them" if given else "Lower it"
            raise InputError(
                f"{task.max_episode_tokens_key}: {task.max_episode_tokens} tokens and {prompt_is} don't fit the "
                f"model's context of {source.context}. {cure}."
            )
    return Prompts(rows, rendering, Encoder.of(source), room)
