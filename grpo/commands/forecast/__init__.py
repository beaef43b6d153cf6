"""Runs `grpo check --sample`: says from a sample whether each task will learn, for how long, and what to change.

sample.py samples each task. learning.py judges the sample and suggests settings, and duration.py estimates the time.
summary.py sums up the tasks of a large mix that get no forecast of their own.
"""

import logging
import time
from contextlib import AsyncExitStack, nullcontext

from grpo.commands.forecast.duration import report_duration, report_sampling_alone, time_the_learner
from grpo.commands.forecast.learning import report_learning, suggested_overrides
from grpo.commands.forecast.sample import Sample, take_sample
from grpo.commands.forecast.summary import report_in_sum
from grpo.config.root import Config
from grpo.orchestrator.engines import start_engines, start_generator
from grpo.orchestrator.inputs import Inputs
from grpo.orchestrator.setup import set_up
from grpo.rollout.task import Task
from grpo.supervisor import Supervisor, Thread

log = logging.getLogger(__name__)

TASKS_IN_FULL = 10


async def forecast(
    config: Config, supervisor: Supervisor, stack: AsyncExitStack, thread: Thread, inputs: Inputs, can_train: bool
) -> bool:
    """Samples with the starting model, and returns whether the run would have anything to learn from.

    If `can_train`, the learner fits this machine, and is timed too.
    """
    began = time.monotonic()
    with supervisor.starting("Start-up"):
        setup = await set_up(config, inputs, supervisor, stack, thread, learners=int(can_train))
        if can_train:
            engines = await start_engines(setup, supervisor, stack, thread)
            generator = engines.generator
        else:
            engines = None
            generator = await start_generator(setup, supervisor, stack, thread)
    start_up_seconds = time.monotonic() - began

    async def sample_of(task: Task) -> Sample:
        with engines.generator_may_run.opened() if engines else nullcontext():
            return await take_sample(task, generator, config, supervisor)

    context = setup.model.source.context
    samples = []
    overrides: list[str] = []
    for task in setup.tasks[:TASKS_IN_FULL]:
        sample = await sample_of(task)
        report_learning(sample, config)
        samples.append(sample)
        overrides += map(config.by_task[task.name].key, suggested_overrides(sample, config, context))
    if others := setup.tasks[TASKS_IN_FULL:]:
        log.info("\nSampling the rest of the %d tasks. They are reported together.", len(setup.tasks))
        samples += [await sample_of(task) for task in others]
        report_in_sum(samples[TASKS_IN_FULL:], config, context)

    if engines:
        learner_times = await time_the_learner(samples, engines, thread, config, supervisor)
        report_duration(samples, start_up_seconds, learner_times, config, setup)
    else:
        report_sampling_alone(samples, config)

    if overrides:
        log.info("\nWhat to change: add this to the command, and check again.\n  %s", " ".join(overrides))
    return bool(config.warm_start or config.teacher) or any(sample.signal for sample in samples)
