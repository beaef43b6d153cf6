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
_ALL_FAILED = "Every episode failed. Read the error: the warm start can mend it only if the model's reply is its cause."


def report_learning(sample: Sample, config: Config) -> None:
    name = sample.task.name
    groups = sample.groups
    is_listed = config.by_task[name].is_listed
    metrics = _metrics_of(sample)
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
    if errors := errors_of(sample):
        log.info("  %s", errors)
    if config.warm_start:
        log.info("  That is before the warm start, which may change all of it.")
    for warning in warnings_of(sample, config).values():
        log.warning("%s", warning)


def _show_first_groups(sample: Sample, label: str) -> None:
    log.info("")
    for group in sample.groups[:FIRST_GROUPS]:
        rewards = " ".join(number(episode.reward) for episode in group.episodes)
        reply = shorten(repr(group.episodes[0].text), 200)
        log.info("%s %d: rewards %s; one reply: %s", label, group.ref.prompt_id, rewards, reply)


def errors_of(sample: Sample) -> str | None:
    """Says how many episodes have failed, if any has, and gives the last error."""
    episodes = sample.episodes
    errors = [episode.error for episode in episodes if episode.error]
    if not errors:
        return None
    penalized = sum(episode.is_penalized for episode in episodes)
    counts = f"{len(errors)} of {len(episodes)} episodes failed, and {penalized} of those are penalised."
    return f"{counts} The last error:\n{textwrap.indent(errors[-1], '    ')}"


def warnings_of(sample: Sample, config: Config) -> dict[str, str]:
    """Returns what ails the task, by the kind of warning. Before a warm start, few things are a bad sign."""
    if config.warm_start:
        has_only_failed = all(episode.error for episode in sample.episodes)
        return {"errors": _ALL_FAILED} if has_only_failed else {}
    history = TaskHistory(config.penalties[sample.task.name], is_sample=True)
    history.add(_metrics_of(sample))
    warnings = {symptom.name: symptom.message for symptom in history.symptoms()}
    is_explained = any(name in warnings for name in _SYMPTOMS_OF_FLAT_GROUPS)
    if sample.signal < _WEAK_SIGNAL and not config.teacher and not is_explained:
        cause = f"{1 - sample.signal:.0%} of the groups are flat, and teach nothing."
        warnings["weak_signal"] = f"{cause} Give partial credit, easier prompts or a warm start."
    return warnings


def _metrics_of(sample: Sample) -> dict[str, Any]:
    name = sample.task.name
    return by_task(sample.groups, {name: {}})[name]


def suggested_overrides(sample: Sample, config: Config, model_context: int | None) -> Iterator[str]:
    """Yields settings that would help the task, each as `section.key=value` within the task."""
    task = config.by_task[sample.task.name]
    rollout = sample.task.settings
    prompts = sample.task.prompts

    cut_share = fmean(episode.cut_by == MAX_NEW_TOKENS for episode in sample.episodes)
    tolerated_share = 0.9 if rollout.truncated == "penalize" else 0.25
    if cut_share > tolerated_share:
        room = (model_context or math.inf) - prompts.longest
        longer = min(2 * rollout.max_new_tokens, room)
        if longer > rollout.max_new_tokens:
            yield f"rollout.max_new_tokens={longer}"
    if 0 < sample.signal < _WEAK_SIGNAL and not (config.teacher or config.warm_start):
        yield f"rollout.group_size={2 * rollout.group_size}"
    if 0 < sample.signal < 0.5 and rollout.drop_flat_groups and task.data.train and not rollout.curriculum:
        yield "rollout.curriculum=true"
    rows = len(prompts.usable_ids)
    if not task.has_evaluation and rows >= 500:
        yield f"data.holdout={min(rows // 10, 200)}"


def number(score: float | None) -> str:
    return "None" if score is None else f"{score:.3g}"
