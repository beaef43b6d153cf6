"""Computes a step's line of metrics, from its episodes and from what was measured during it."""

from collections import Counter
from statistics import fmean
from typing import Any

from grpo.monitor.timing import seconds_per_step
from grpo.types import Episode, Fate, Group, mean, mean_rewards

_EMPTY_TOKENS = 4  # the most that an empty completion has
_LOOP_TOKENS = 200  # at the end of a completion, which are searched for a loop


def line_of(step: int, groups: list[Group], measured: dict[str, Any], peak_flops: float | None) -> dict[str, Any]:
    """Returns a step's line of metrics.jsonl."""
    line = of_groups(step, groups) | measured
    line["tasks"] = by_task(groups, _of_those_that_took_part(groups, measured["tasks"]))
    flops = line.pop("flops")
    seconds = seconds_per_step([measured])
    mfu = flops / seconds / peak_flops if peak_flops else None
    return line | {"tokens_per_second": measured["trained_tokens"] / seconds, "mfu": mfu}


def _of_those_that_took_part(groups: list[Group], counts: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Leaves out the tasks of which the step has measured nothing, which in a large mix are nearly all."""
    with_a_group = {group.ref.task for group in groups}

    def has_a_count(name: str) -> bool:  # as when a reward has failed on a group that is still on its way
        return any(count for key, count in counts[name].items() if key != "share")

    return {name: own for name, own in counts.items() if name in with_a_group or has_a_count(name)}


def of_groups(step: int, groups: list[Group]) -> dict[str, Any]:
    """Returns the metrics of all groups that got a fate in the step, dropped ones too."""
    episodes = [episode for group in groups for episode in group.episodes]
    staleness = [step - 1 - group.policy_version for group in groups if group.trainable]
    fates = Counter(episode.fate for episode in episodes)
    lengths = [episode.sampled_tokens for episode in episodes]
    tokens_by_fate: Counter[Fate | None] = Counter()
    for episode, length in zip(episodes, lengths, strict=True):
        tokens_by_fate[episode.fate] += length
    return {
        "step": step,
        "reward": mean(episode.reward for episode in episodes),
        "rewards": mean_rewards(episodes),
        "fates": {fate: fates[fate] for fate in Fate},
        "tokens_by_fate": {fate: tokens_by_fate[fate] for fate in Fate},
        "flat_share": _flat_share(groups) or 0.0,
        "staleness_max": max(staleness),
        "staleness_mean": fmean(staleness),
        "calls_per_episode": fmean(len(episode.completions) for episode in episodes),
        "samples_per_episode": fmean(episode.rows for episode in episodes),
        "sampled_tokens": sum(lengths),
        "completion_tokens": fmean(lengths),
        "completion_tokens_max": max(lengths),
        "truncated_share": fmean(episode.finish_reason == "length" for episode in episodes),
        "penalized_share": fmean(episode.is_penalized for episode in episodes),
        "generation_seconds": fmean(group.generation_seconds for group in groups),
        "agent_seconds": fmean(group.agent_seconds for group in groups),
        "environment_seconds": fmean(group.environment_seconds for group in groups),
        "reward_seconds": fmean(group.reward_seconds for group in groups),
    }


def by_task(groups: list[Group], counts: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Returns each task's counts with the metrics of its groups. A mean is None in a step that has none of them."""
    tasks = {}
    for name in counts:
        own = [group for group in groups if group.ref.task == name]
        tasks[name] = _of_a_task(own) | counts[name]
    return tasks


def _of_a_task(groups: list[Group]) -> dict[str, Any]:
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = mean_rewards(episodes)
    return {
        "groups": sum(bool(group.trainable) for group in groups),
        "dropped_groups": sum(not group.trainable for group in groups),
        "reward": mean(episode.reward for episode in episodes),
        "rewards": rewards,
        "flat_share": _flat_share(groups),
        "completion_tokens": mean(episode.sampled_tokens for episode in episodes),
        "truncated_share": mean(episode.finish_reason == "length" for episode in episodes),
        "penalized_share": mean(episode.is_penalized for episode in episodes),
        "empty_share": mean(is_empty(episode) for episode in episodes if episode.completions),
        "repeating_share": mean(is_repeating(episode) for episode in episodes if episode.completions),
        "reward_max": max((episode.reward for episode in episodes if episode.reward is not None), default=None),
        "spreads": {name: mean(_spread(group, name) for group in groups) for name in rewards},
    }


def is_empty(episode: Episode) -> bool:
    return not episode.text.strip() and len(episode.completions) == 1 and episode.sampled_tokens <= _EMPTY_TOKENS


def is_repeating(episode: Episode) -> bool:
    """Says whether the episode's last completion ends in a loop, by how few different triples of tokens it has."""
    tail = episode.completions[-1].token_ids[-_LOOP_TOKENS:] if episode.completions else []
    triples = set(zip(tail, tail[1:], tail[2:], strict=False))
    return len(tail) >= 12 and len(triples) < 0.3 * len(tail)


def _spread(group: Group, reward: str) -> float | None:
    """Returns the distance from the group's lowest score to its highest. Only that teaches anything."""
    given = (episode.rewards.get(reward) for episode in group.episodes)
    scores = [score for score in given if score is not None]
    return max(scores) - min(scores) if len(scores) > 1 else None


def _flat_share(groups: list[Group]) -> float | None:
    scored = [group for group in groups if any(episode.reward is not None for episode in group.episodes)]
    return mean(group.is_flat for group in scored)
