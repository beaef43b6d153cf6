"""Says from a task's sample whether the model will learn, and which settings would help."""

import logging
import math
import textwrap
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from grpo.commands.forecast.sample import FIRST_GROUPS, Sample
from grpo.config.root import Config
from grpo.envs.environment import MAX_NEW_TOKENS
from grpo.errors import shorten
from grpo.monitor.metrics import by_task
from grpo.monitor.symptoms import TaskHistory
from grpo.rollout.figures import Score, summarize

log = logging.getLogger(__name__)

_WEAK_SIGNAL = 0.25  # the share of groups whose rewards differ
_SYMPTOMS_OF_FLAT_GROUPS = ("mastered", "constant_reward")


def report_learning(sample: Sample, config: Config) -> None:
    sample.task.scorer.check_each_has_worked()
    name = sample.task.name
    groups = sample.groups
    is_listed = config.by_task[name].is_listed
    metrics = by_task(groups, {name: {}})[name]
    figures = summarize(groups, config.eval.pass_reward, Score({}))

    _show_first_groups(sample, label=f"{name}, row" if is_listed else "Row")
    subject = f"the task {name}" if is_listed else "it"
    with_signal = round(sample.signal * len(groups))
    log.info(
        f"\nWill {subject} learn? {with_signal} of {len(groups)} groups ({sample.signal:.0%}) have a signal, as their "
        f"rewards differ.\n  completions have {metrics['completion_tokens']:,.0f} tokens on average, and "
        f"{metrics['truncated_share']:.0%} are cut"
    )
    for reward, score in metrics["rewards"].items():
        spread = metrics["spreads"][reward]
        passes = "  ".join(f"{k} {share:.2f}" for k, share in figures["passes"][reward].items())
        log.info("  %s: mean %s, spread in a group %s  %s", reward, number(score), number(spread), passes)
    _show_errors(sample)
    if config.warm_start:
        log.info("  That is before the warm start, which may change all of it.")
    else:
        _warn_of_symptoms(sample, metrics, config)


def _show_first_groups(sample: Sample, label: str) -> None:
    log.info("")
    for group in sample.groups[:FIRST_GROUPS]:
        rewards = " ".join(number(episode.reward) for episode in group.episodes)
        reply = shorten(repr(group.episodes[0].text), 200)
        log.info("%s %d: rewards %s; one reply: %s", label, group.ref.prompt_id, rewards, reply)


def _show_errors(sample: Sample) -> None:
    episodes = [episode for group in sample.groups for episode in group.episodes]
    failed = [episode for episode in episodes if episode.error]
    if failed:
        penalized = sum(episode.is_penalized for episode in failed)
        log.info(
            "  %d of %d episodes failed, and %d of those are penalised. The last error:\n%s",
            len(failed),
            len(episodes),
            penalized,
            textwrap.indent(failed[-1].error, "    "),
        )


def _warn_of_symptoms(sample: Sample, metrics: dict[str, Any], config: Config) -> None:
    history = TaskHistory(config.penalties[sample.task.name], is_sample=True)
    history.add(metrics)
    symptoms = list(history.symptoms())
    for symptom in symptoms:
        log.warning("%s", symptom.message)
    is_explained = any(symptom.name in _SYMPTOMS_OF_FLAT_GROUPS for symptom in symptoms)
    if sample.signal < _WEAK_SIGNAL and not config.teacher and not is_explained:
        log.warning(
            "%.0f%% of the groups are flat, and teach nothing. Give partial credit, easier prompts or a warm start.",
            100 * (1 - sample.signal),
        )


def suggested_overrides(sample: Sample, config: Config, model_context: int | None) -> Iterator[str]:
    """Yields settings that would help the task, as they are written on the command line."""
    task = config.by_task[sample.task.name]
    rollout = sample.task.settings
    prompts = sample.task.prompts

    episodes = [episode for group in sample.groups for episode in group.episodes]
    cut_share = fmean(episode.cut_by == MAX_NEW_TOKENS for episode in episodes)
    tolerated_share = 0.9 if rollout.truncated == "penalize" else 0.25
    if cut_share > tolerated_share:
        room = (model_context or math.inf) - prompts.longest
        longer = min(2 * rollout.max_new_tokens, room)
        if longer > rollout.max_new_tokens:
            yield task.key(f"rollout.max_new_tokens={longer}")
    if 0 < sample.signal < _WEAK_SIGNAL and not (config.teacher or config.warm_start):
        yield task.key(f"rollout.group_size={2 * rollout.group_size}")
    if 0 < sample.signal < 0.5 and rollout.drop_flat_groups and task.data.train and not rollout.curriculum:
        yield task.key("rollout.curriculum=true")
    rows = len(prompts.usable_ids)
    if not task.has_evaluation and rows >= 500:
        yield task.key(f"data.holdout={min(rows // 10, 200)}")


def number(score: float | None) -> str:
    return "None" if score is None else f"{score:.3g}"
