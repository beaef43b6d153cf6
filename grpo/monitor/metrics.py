"""Computes the part of a step's metrics that follows from its episodes."""

from collections import Counter
from statistics import fmean
from typing import Any

from grpo.types import Fate, Group, mean, mean_rewards


def of_groups(step: int, groups: list[Group]) -> dict[str, Any]:
    """Returns the metrics of all groups that got a fate in the step, dropped ones too."""
    episodes = [episode for group in groups for episode in group.episodes]
    staleness = [step - 1 - group.policy_version for group in groups if group.trainable]
    scored = [group for group in groups if any(episode.reward is not None for episode in group.episodes)]
    fates = Counter(episode.fate for episode in episodes)
    lengths = [episode.sampled_tokens for episode in episodes]
    return {
        "step": step,
        "reward": mean(episode.reward for episode in episodes),
        "rewards": mean_rewards(episodes),
        "fates": {fate: fates[fate] for fate in Fate},
        "tokens_by_fate": {
            fate: sum(n for e, n in zip(episodes, lengths, strict=True) if e.fate is fate) for fate in Fate
        },
        "flat_share": fmean(not any(e.advantage for e in group.episodes) for group in scored),
        "staleness_max": max(staleness),
        "staleness_mean": fmean(staleness),
        "calls_per_episode": fmean(len(episode.completions) for episode in episodes),
        "samples_per_episode": fmean(episode.rows for episode in episodes),
        "sampled_tokens": sum(lengths),
        "completion_tokens": fmean(lengths),
        "completion_tokens_max": max(lengths),
        "truncated_share": fmean(episode.finish_reason == "length" for episode in episodes),
        "generation_seconds": fmean(group.generation_seconds for group in groups),
        "reward_seconds": fmean(group.reward_seconds for group in groups),
    }
