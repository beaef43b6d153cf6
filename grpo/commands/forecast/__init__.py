"""Runs `grpo check --sample`: says from a sample whether each task will learn, for how long, and what to change.

sample.py samples each task. learning.py judges the sample and suggests settings, and duration.py estimates the time.
"""

import logging
import time
from contextlib import AsyncExitStack, nullcontext

from grpo.commands.forecast.duration import report_duration, report_sampling_alone, time_the_learner
from grpo.commands.forecast.learning import report_learning, suggested_overrides
from grpo.commands.forecast.sample import take_sample
from grpo.config.root import Config
from grpo.orchestrator.engines import start_engines, start_generator
from grpo.orchestrator.inputs import Inputs
from grpo.orchestrator.setup import set_up
from grpo.supervisor import Supervisor, Thread

log = logging.getLogger(__name__)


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

    samples = []
    for task in setup.tasks:
        with engines.generator_may_run.opened() if engines else nullcontext():
            sample = await take_sample(task, generator, config.max_groups_in_flight, supervisor)
        report_learning(sample, config)
        samples.append(sample)

    if engines:
        learner_times = await time_the_learner(samples, engines, thread, config, supervisor)
        report_duration(samples, start_up_seconds, learner_times, config, setup)
    else:
        report_sampling_alone(samples, config)

    context = setup.model.source.context
    overrides = [override for sample in samples for override in suggested_overrides(sample, config, context)]
    if overrides:
        log.info("\nWhat to change: add this to the command, and check again.\n  %s", " ".join(overrides))
    return bool(config.warm_start or config.teacher) or any(sample.signal for sample in samples)
