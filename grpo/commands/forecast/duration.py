"""Times the learner on the sampled groups, and estimates from all of the times how long the run will take."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from grpo.commands.forecast.sample import SECONDS_FOR_A_TASK, Sample
from grpo.config.root import Config
from grpo.learner.policy_trainer import PolicyTrainer
from grpo.orchestrator.engines import Engines
from grpo.orchestrator.resume import last_step
from grpo.orchestrator.setup import Setup
from grpo.supervisor import Supervisor, Thread
from grpo.types import Group, TrainingSample

log = logging.getLogger(__name__)

_TIMED_GROUPS = 4  # in a step
_TIMED_STEPS = 3  # for each task
_LEAST_ERROR = 0.6  # of the time, as completions and the share of flat groups change while a model learns


@dataclass(frozen=True)
class LearnerTimes:
    """Holds the seconds that the learner took in the timed steps."""

    per_group: dict[str, list[float]]  # by task: the forward and backward passes of a group, in each timed step
    per_token: float  # in the slowest of those passes
    update: float  # the fastest update, with its weight sync


@dataclass(frozen=True)
class _TaskTimes:
    """Holds the seconds that one task adds to each step and to each evaluation."""

    sampling: float
    learning: float
    evaluating: float
    errors: list[float]  # the relative standard errors of the figures that these come from


async def time_the_learner(
    samples: list[Sample], engines: Engines, thread: Thread, config: Config, supervisor: Supervisor
) -> LearnerTimes:
    """Takes a few steps on each sample."""

    async def timed(work: Callable[..., Any], *arguments: Any) -> float:
        began = time.monotonic()
        await thread.call(work, *arguments)
        supervisor.watch.progress()
        return time.monotonic() - began

    trainer = PolicyTrainer(engines.learner)
    size = min(_TIMED_GROUPS, config.learner.groups_per_step)
    per_group: dict[str, list[float]] = {sample.task.name: [] for sample in samples}
    per_token = []
    updates = []
    for sample in samples:
        of_task = per_group[sample.task.name]
        for batch in _batches(sample, size):
            seconds = await timed(trainer.backward, batch)
            of_task.append(seconds / len(batch))
            per_token.append(seconds / sum(len(row.token_ids) for rows in batch for row in rows))
            began = time.monotonic()
            await timed(trainer.update)
            await engines.sync_weights(trainer.step)
            updates.append(time.monotonic() - began)
            if sum(of_task) * size > SECONDS_FOR_A_TASK:
                break
    return LearnerTimes(per_group, max(per_token, default=0.0), min(updates, default=0.0))


def _batches(sample: Sample, size: int) -> list[list[list[TrainingSample]]]:
    """Returns a batch for each timed step. A batch has up to `size` groups, each as a list of its rows."""
    groups = [list(_as_if_with_signal(group)) for group in sample.groups]
    usable = [rows for rows in groups if rows]
    batches = [usable[start : start + size] for start in range(0, len(usable), size)]
    return batches[:_TIMED_STEPS]


def _as_if_with_signal(group: Group) -> Iterator[TrainingSample]:
    """Yields all of the group's rows, with an advantage, as the learner skips those that have none."""
    for episode in group.episodes:
        for row in episode.training_samples():
            # A served teacher may not have graded the row.
            graded = row.with_array("teacher_logprobs", row.trained("logprobs"))
            yield graded.with_array("advantages", [1e-3] * row.trained_tokens)


def report_duration(
    samples: list[Sample], start_up_seconds: float, learner: LearnerTimes, config: Config, setup: Setup
) -> None:
    tasks = []
    for sample, prepared in zip(samples, setup.prepared, strict=True):
        evaluated_prompts = sum(len(one.task.prompts.usable_ids) for one in prepared.evaluation_sets)
        tasks.append(_task_times(sample, learner.per_group[sample.task.name], evaluated_prompts, config))
    sampling = sum(task.sampling for task in tasks)
    learning = sum(task.learning for task in tasks) + learner.update
    evaluating = sum(task.evaluating for task in tasks)

    can_overlap = setup.model.generator_kind != "embedded" or setup.model.placement.learner.gpus
    side_by_side = config.rollout.max_staleness and can_overlap
    step = max(sampling, learning) if side_by_side else sampling + learning
    steps = _steps(samples, config)
    parts = {"start-up": start_up_seconds, f"{steps:,} steps of {step:,.1f} s": steps * step}
    if evaluating:
        evaluations_in_between = (steps - 1) // (config.eval.every or steps)
        parts["evaluations"] = evaluating * (2 + evaluations_in_between)
    if config.warm_start and setup.warm_start_batches:
        tokens = sum(len(row.token_ids) for row in setup.warm_start_batches(1))
        parts["the warm start"] = config.warm_start.steps * (tokens * learner.per_token + learner.update)

    total = sum(parts.values())
    error = math.hypot(_LEAST_ERROR, *(error for task in tasks for error in task.errors))
    listed = ", ".join(f"{_duration(seconds)} for {name}" for name, seconds in parts.items())
    overlap = ", side by side" if side_by_side else ""
    log.info(
        f"\nHow long? About {_duration(total)} on this machine with one rank, and likely between "
        f"{_duration(total / (1 + error))} and {_duration(total * (1 + error))}.\n"
        f"  {listed}\n"
        f"  a step samples for {sampling:,.1f} s, and learns for {learning:,.1f} s{overlap}"
    )


def _task_times(sample: Sample, learner_seconds: list[float], evaluated_prompts: int, config: Config) -> _TaskTimes:
    rollout = sample.task.settings
    groups_per_step = config.learner.groups_per_step
    own_groups = config.task_shares[sample.task.name] * groups_per_step
    least_signal = groups_per_step / (groups_per_step + config.max_dropped_groups)  # with less, the run would end
    signal = max(sample.signal, least_signal)

    sampling_a_group = fmean(sample.sampling_seconds)
    sampling = own_groups * sampling_a_group
    learning = own_groups * fmean(learner_seconds or [0])
    errors = [_relative_error(sample.sampling_seconds), _relative_error(learner_seconds)]
    if rollout.drop_flat_groups:  # another group is sampled for each flat one
        sampling /= signal
        errors.append(math.sqrt((1 - signal) / (signal * len(sample.groups))))
    elif not (config.learner.kl_coef or config.teacher):  # the learner skips the flat groups
        learning *= max(signal, 1 / groups_per_step)

    evaluated_episodes = evaluated_prompts * config.eval.samples
    evaluating = evaluated_episodes * sampling_a_group / rollout.group_size
    return _TaskTimes(sampling, learning, evaluating, errors)


def report_sampling_alone(samples: list[Sample], config: Config) -> None:
    per_group = sum(fmean(sample.sampling_seconds) * config.task_shares[sample.task.name] for sample in samples)
    total = _duration(per_group * config.learner.groups_per_step * _steps(samples, config))
    log.info("\nThe learner does not fit here, so it was not timed. Sampling alone would take %s or more.", total)


def _steps(samples: list[Sample], config: Config) -> int:
    return last_step(config, sum(len(sample.task.prompts.usable_ids) for sample in samples))


def _relative_error(values: list[float]) -> float:
    if len(values) < 2:
        return 0.25
    return stdev(values) / math.sqrt(len(values)) / fmean(values)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} minutes"
    return f"{seconds / 3600:,.1f} hours"
