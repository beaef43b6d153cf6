"""Prepares all that comes before the weights: the users' code, the model's tokenizer, and the tasks.

`grpo eval` and `grpo check` use it too. torch takes seconds to import. It is imported late and on a thread, so that
errors in the data come at once, and signals are heard.
"""

import importlib
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from grpo.config.root import Config
from grpo.generator.protocol import Generator
from grpo.orchestrator.bounds import bounds_of
from grpo.orchestrator.inputs import Inputs, make_quick_to_read
from grpo.orchestrator.limits import check_workers
from grpo.orchestrator.tasks import PreparedTask, open_environments, users_code
from grpo.orchestrator.warm_start_batches import Batches, demonstration_batches, gold_batches
from grpo.rollout.evaluation import Evaluation
from grpo.rollout.served_teacher import ServedTeacher
from grpo.rollout.task import Task
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor, Thread
from grpo.workers.executor import Executor

if TYPE_CHECKING:
    from grpo.model.source import Source
    from grpo.orchestrator.model_setup import ModelSetup


@dataclass(frozen=True)
class Setup:
    """Holds a run's tasks, ready for a generator and a learner."""

    config: Config
    model: "ModelSetup"
    prepared: list[PreparedTask]
    warm_start_batches: Batches | None

    @property
    def tasks(self) -> list[Task]:
        return [one.task for one in self.prepared]

    @property
    def episode_context(self) -> int:
        """Returns the most tokens that an episode may have, with its prompt."""
        return max(
            one.settings.context(one.settings.data.max_prompt_tokens or one.longest_prompt, self.model.source.context)
            for one in self.prepared
        )

    @property
    def learner_context(self) -> int:
        """Returns the most tokens in a training sample, which may also be a demonstration."""
        return max(self.episode_context, self.warm_start_batches.longest if self.warm_start_batches else 0)

    def evaluation(self, generator: Generator, supervisor: Supervisor) -> Evaluation:
        config = self.config
        sets = [eval_set for one in self.prepared for eval_set in one.evaluation_sets]
        at_once = config.evaluation_episodes_in_flight
        return Evaluation(sets, generator, config.eval, at_once, config.run.save_tokens, supervisor)


async def set_up(
    config: Config, inputs: Inputs, supervisor: Supervisor, stack: AsyncExitStack, thread: Thread, learners: int
) -> Setup:
    """Takes in `learners` the number of the learner's ranks on this node, or 0 for a command that only samples."""
    paths = RunPaths(Path.cwd() / config.run.dir)
    await thread.call(check_workers, config)
    bounds = await thread.call(bounds_of, config)
    executor = await thread.call(Executor, users_code(config, inputs), bounds, supervisor, paths)
    await stack.enter_async_context(executor)
    await make_quick_to_read(inputs.stored_cells(), inputs.store, thread)
    await thread.call(importlib.import_module, "grpo.orchestrator.engines")  # and torch, while the workers load
    from grpo.generator.vllm.memory import check_tensor_parallel
    from grpo.orchestrator.model_setup import ModelSetup

    await executor.ready()
    model = await thread.call(ModelSetup, config, inputs, learners)
    source = model.source
    check_tensor_parallel(source.config, config.generator.tensor_parallel)

    served_teacher = None
    if learners and config.teacher and config.teacher.url:
        served_teacher = await stack.enter_async_context(ServedTeacher(config.teacher, config.supervisor, supervisor))
    environments = await open_environments(list(config.by_task.values()), source, executor, supervisor, stack)
    prepared = [
        await thread.call(PreparedTask.of, task, config, inputs.by_task[name], source, environments, served_teacher)
        for name, task in config.by_task.items()
    ]
    batches = await thread.call(_warm_start_batches, config, inputs, source, prepared) if learners else None
    setup = Setup(config, model, prepared, batches)
    source.check_context(setup.learner_context)
    if served_teacher:
        await served_teacher.check(source.tokenizer, source.vocabulary, setup.episode_context)
    return setup


def _warm_start_batches(
    config: Config, inputs: Inputs, source: "Source", prepared: list[PreparedTask]
) -> Batches | None:
    if inputs.demonstrations:
        of_tasks = [one.task.environment.data_settings for one in prepared]
        return demonstration_batches(config, inputs.demonstrations, source, of_tasks)
    return gold_batches(config, prepared[0].task.prompts, source) if config.warm_start else None
