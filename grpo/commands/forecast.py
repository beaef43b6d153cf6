"""Runs `grpo check --sample`: says from a sample whether each task will learn, for how long, and what to change."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean, stdev
from typing import Any

from grpo.config import GeneratorConfig
from grpo.config.root import Config
from grpo.errors import shorten
from grpo.generator.protocol import Generator
from grpo.generator.vllm.server import find_program
from grpo.learner.policy_trainer import PolicyTrainer
from grpo.monitor.metrics import by_task
from grpo.monitor.symptoms import TaskHistory
from grpo.orchestrator.engines import Engines, start_engines, start_generator
from grpo.orchestrator.inputs import Inputs
from grpo.orchestrator.resume import last_step
from grpo.orchestrator.setup import Setup, set_up
from grpo.rollout.figures import Score, summarize
from grpo.rollout.task import RolloutRequest, Task
from grpo.supervisor import Supervisor, Thread
from grpo.types import Group, PromptRef, TrainingSample

log = logging.getLogger(__name__)

_FIRST_GROUPS, _ENOUGH_GROUPS = 4, 32
_SAMPLING_SECONDS = 60  # for each task; a round that has begun is finished
_TIMED_GROUPS, _TIMED_STEPS = 4, 3
_LEAST_ERROR = 0.6  # of the time, as completions and the share of flat groups change while a model learns


@dataclass
class _Sample:
    task: Task
    groups: list[Group] = field(default_factory=list)
    rounds: list[tuple[int, float]] = field(default_factory=list)  # groups that were sampled at once, and their seconds
    learner_seconds: list[float] = field(default_factory=list)  # for a group, in each trial

    @property
    def signal(self) -> float:
        return fmean(any(episode.advantage for episode in group.episodes) for group in self.groups)

    @property
    def sampling_seconds(self) -> list[float]:
        """Returns the time for a group in each of the widest rounds. The very first also warms the generator up."""
        rounds = self.rounds[1:] or self.rounds
        return [seconds / count for count, seconds in rounds if count == max(rounds)[0]]


async def forecast(
    config: Config, supervisor: Supervisor, stack: AsyncExitStack, thread: Thread, inputs: Inputs, can_train: bool
) -> None:
    """Samples with the starting model. If `can_train`, the learner fits this machine, and is timed too."""
    began, engines = time.monotonic(), None
    with supervisor.starting("Start-up"):
        setup = await set_up(config, inputs, supervisor, stack, thread, learners=int(can_train))
        if can_train:
            engines = await start_engines(setup, supervisor, stack, thread)
            generator = engines.generator
        else:
            generator = await start_generator(setup, supervisor, stack, thread)
    start_up, samples = time.monotonic() - began, []
    for task in setup.tasks:
        with engines.generator_may_run.opened() if engines else nullcontext():
            samples.append(sample := await _sample(task, generator, config.max_groups_in_flight, supervisor))
        _report(sample, config)
    if engines:
        rest = await _time_the_learner(samples, engines, thread, config, supervisor)
        _report_time(samples, start_up, rest, config, setup)
    else:
        seconds = sum(fmean(s.sampling_seconds) * config.task_shares[s.task.name] for s in samples)
        total = _duration(seconds * config.learner.groups_per_step * _steps(samples, config))
        log.info("\nThe learner does not fit here, so it was not timed. Sampling alone would take %s or more.", total)
    if overrides := [word for sample in samples for word in _overrides(sample, config, setup)]:
        log.info("\nWhat to change: add this to the command, and check again.\n  %s", " ".join(overrides))


async def _sample(task: Task, generator: Generator, most_at_once: int, supervisor: Supervisor) -> _Sample:
    """Samples in rounds, each as wide as the run's own if the time allows."""
    sample, width, chance = _Sample(task), min(_FIRST_GROUPS, most_at_once), random.Random(0)
    ids = chance.sample(task.prompts.usable_ids, min(len(task.prompts.usable_ids), _ENOUGH_GROUPS + 2 * most_at_once))
    while width:
        began, numbers = time.monotonic(), range(len(sample.groups), len(sample.groups) + width)
        requests = [RolloutRequest(n, PromptRef(n // len(ids), ids[n % len(ids)], task=task.name), 0) for n in numbers]
        rollouts = map(partial(task.roll_out, generator=generator), requests, await task.tokenize(requests))
        for running in [supervisor.spawn("rollout", work) for work in rollouts]:
            sample.groups.append(group := await running)
            await task.compute_advantages(group)
            supervisor.watch.progress()
        sample.rounds.append((width, seconds := time.monotonic() - began))
        left = _SAMPLING_SECONDS - sum(seconds for _, seconds in sample.rounds)
        is_enough = len(sample.groups) >= _ENOUGH_GROUPS and len(sample.rounds) > 2
        width = 0 if is_enough or left < seconds else min(most_at_once, int(width * left / seconds))
    return sample


def _report(sample: _Sample, config: Config) -> None:
    groups, name, label = sample.groups, sample.task.name, f"{sample.task.name}, row" if config.tasks else "Row"
    line, figures = by_task(groups, {name: {}})[name], summarize(groups, config.eval.pass_reward, Score({}))
    log.info("")
    for group in groups[:_FIRST_GROUPS]:
        rewards = " ".join(number(episode.reward) for episode in group.episodes)
        reply = shorten(repr(group.episodes[0].text), 200)
        log.info("%s %d: rewards %s; one reply: %s", label, group.ref.prompt_id, rewards, reply)
    of_task, count = f"the task {name}" if config.tasks else "it", round(sample.signal * len(groups))
    log.info(
        f"\nWill {of_task} learn? {count} of {len(groups)} groups ({sample.signal:.0%}) have a signal, as their "
        f"rewards differ.\n  completions have {line['completion_tokens']:,.0f} tokens on average, and "
        f"{line['truncated_share']:.0%} are cut"
    )
    for reward, score in line["rewards"].items():
        passes = "  ".join(f"{k} {share:.2f}" for k, share in figures["passes"][reward].items())
        log.info(
            "  %s: mean %s, spread in a group %s  %s", reward, number(score), number(line["spreads"][reward]), passes
        )
    if config.warm_start:
        log.info("  That is before the warm start, which may change all of it.")
        return
    (history := TaskHistory(config.penalties[name], is_sample=True)).add(line)
    for symptom in (symptoms := list(history.symptoms())):
        log.warning("%s", symptom.message)
    if sample.signal < 0.25 and not config.teacher and not {s.name for s in symptoms} & {"mastered", "constant_reward"}:
        log.warning(
            "%.0f%% of the groups are flat, and teach nothing. Give partial credit, easier prompts or a warm start.",
            100 * (1 - sample.signal),
        )


async def _time_the_learner(
    samples: list[_Sample],
    engines: Engines,
    thread: Thread,
    config: Config,
    supervisor: Supervisor,
) -> tuple[float, float]:
    """Takes a few steps on each sample. Returns the seconds of an update with its sync, and those for a token."""

    async def timed(work: Callable[..., Any], *arguments: Any) -> float:
        began = time.monotonic()
        await thread.call(work, *arguments)
        supervisor.watch.progress()
        return time.monotonic() - began

    trainer = PolicyTrainer(engines.learner)
    updates, per_token = [], [0.0]
    for sample in samples:
        usable = [rows for group in sample.groups if (rows := list(_as_if_with_signal(group)))]
        size = min(_TIMED_GROUPS, config.learner.groups_per_step)
        for start in range(0, min(len(usable), size * _TIMED_STEPS), size):
            seconds = await timed(trainer.backward, batch := usable[start : start + size])
            sample.learner_seconds.append(seconds / len(batch))
            per_token.append(seconds / sum(len(row.token_ids) for rows in batch for row in rows))
            began = time.monotonic()
            await timed(trainer.update)
            await engines.sync_weights(trainer.step)
            updates.append(time.monotonic() - began)
            if sum(sample.learner_seconds) * size > _SAMPLING_SECONDS:
                break
    return min(updates, default=0.0), max(per_token)


def _as_if_with_signal(group: Group) -> Iterator[TrainingSample]:
    """Yields all of the group's rows, with an advantage, as the learner skips those that have none."""
    for episode in group.episodes:
        for row in episode.training_samples():
            graded = row.with_array("teacher_logprobs", row.trained("logprobs"))  # a served teacher may not have
            yield graded.with_array("advantages", [1e-3] * row.trained_tokens)


def _report_time(
    samples: list[_Sample], start_up: float, rest: tuple[float, float], config: Config, setup: Setup
) -> None:
    (update, per_token), per_step, errors = rest, config.learner.groups_per_step, [_LEAST_ERROR]
    sampling = learning = evaluating = 0.0
    for sample, prepared in zip(samples, setup.prepared, strict=True):
        task, count = sample.task, config.task_shares[sample.task.name] * per_step
        signal = max(sample.signal, per_step / (per_step + config.max_dropped_groups))
        skips_flat = not (task.settings.drop_flat_groups or config.learner.kl_coef or config.teacher)
        sampling += count * fmean(sample.sampling_seconds) / (signal if task.settings.drop_flat_groups else 1)
        learning += count * fmean(sample.learner_seconds or [0]) * (max(signal, 1 / per_step) if skips_flat else 1)
        episodes = sum(len(one.task.prompts.usable_ids) for one in prepared.evaluation_sets) * config.eval.samples
        evaluating += episodes * fmean(sample.sampling_seconds) / task.settings.group_size
        errors += [_relative_error(sample.sampling_seconds), _relative_error(sample.learner_seconds)]
        errors += [math.sqrt((1 - signal) / (signal * len(sample.groups)))] * task.settings.drop_flat_groups
    side_by_side = config.rollout.max_staleness and (
        setup.model.generator_kind != "embedded" or setup.model.placement.learner.gpus
    )
    step = max(sampling, learning + update) if side_by_side else sampling + learning + update
    steps = _steps(samples, config)
    parts = {"start-up": start_up, f"{steps:,} steps of {step:,.1f} s": steps * step}
    if evaluating:
        parts["evaluations"] = evaluating * (2 + (steps - 1) // (config.eval.every or steps))
    if (warm := config.warm_start) and setup.warm_start_batches:
        tokens = sum(len(row.token_ids) for row in setup.warm_start_batches(1))
        parts["the warm start"] = warm.steps * (tokens * per_token + update)
    total, error = sum(parts.values()), math.hypot(*errors)
    log.info(
        f"\nHow long? About {_duration(total)} on this machine with one rank, and likely between "
        f"{_duration(total / (1 + error))} and {_duration(total * (1 + error))}.\n"
        f"  {', '.join(f'{_duration(seconds)} for {name}' for name, seconds in parts.items())}\n"
        f"  a step samples for {sampling:,.1f} s, and learns for {learning + update:,.1f} s"
        f"{', side by side' if side_by_side else ''}"
    )


def _steps(samples: list[_Sample], config: Config) -> int:
    return last_step(config, sum(len(sample.task.prompts.usable_ids) for sample in samples))


def _overrides(sample: _Sample, config: Config, setup: Setup) -> Iterator[str]:
    settings, own = sample.task.settings, config.by_task[sample.task.name]
    prefix, episodes = own.key(""), [episode for group in sample.groups for episode in group.episodes]
    cut = fmean(episode.cut_by == "rollout.max_new_tokens" for episode in episodes)
    if cut > (0.9 if settings.truncated == "penalize" else 0.25):
        room = (setup.model.source.context or math.inf) - sample.task.prompts.longest
        if (longer := min(2 * settings.max_new_tokens, room)) > settings.max_new_tokens:
            yield f"{prefix}rollout.max_new_tokens={longer}"
    if 0 < sample.signal < 0.25 and not (config.teacher or config.warm_start):
        yield f"{prefix}rollout.group_size={2 * settings.group_size}"
    if 0 < sample.signal < 0.5 and settings.drop_flat_groups and own.data.train and not settings.curriculum:
        yield f"{prefix}rollout.curriculum=true"
    if not (own.data.eval or own.data.holdout) and (rows := len(sample.task.prompts.usable_ids)) >= 500:
        yield f"{prefix}data.holdout={min(rows // 10, 200)}"


def sampling_here(config: Config) -> Config:
    """Replaces servers elsewhere by one on this machine, as loading weights would spoil a run that uses them."""
    settings = config.generator
    if not settings.urls and not settings.nodes:
        return config
    key = "urls" if settings.urls else "nodes"
    log.info("It samples on this machine, and leaves the servers of generator.%s alone.", key)
    here = settings.model_copy(update={"urls": [], "nodes": 0, "replicas": 1})
    return config.model_copy(
        update={"generator": here if find_program(here) else GeneratorConfig(backend="transformers")}
    )


def _relative_error(values: list[float]) -> float:
    return stdev(values) / math.sqrt(len(values)) / fmean(values) if len(values) > 1 else 0.25


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} minutes" if seconds < 6000 else f"{seconds / 3600:,.1f} hours"


def number(score: float | None) -> str:
    return "None" if score is None else f"{score:.3g}"
