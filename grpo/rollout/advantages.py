"""Computes each episode's advantage from its group's rewards, and decides which episodes are not trained on."""

import math
from collections.abc import Sequence

from grpo.config import RolloutConfig
from grpo.types import Episode, Fate


def same_reward(a: float, b: float) -> bool:
    """Says whether two rewards differ only by float32's rounding, which scaling would blow up to a full signal."""
    return math.isclose(a, b, rel_tol=3e-7, abs_tol=1e-12)


def advantages(rewards: Sequence[float], scaled: bool = True) -> list[float]:
    """Returns each reward's distance from the group's mean; if `scaled`, in (sample) standard deviations."""
    if not rewards or same_reward(min(rewards), max(rewards)):
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    deviation = math.hypot(*(reward - mean for reward in rewards)) / math.sqrt(len(rewards) - 1) if scaled else 1
    return [0.0 if same_reward(reward, mean) else (reward - mean) / deviation for reward in rewards]


def penalize_truncation(episodes: list[Episode], config: RolloutConfig) -> None:
    """Gives cut episodes the penalty, but not unscored ones: a row that no reward can score must not be trained on."""
    for episode in episodes:
        if config.truncated == "penalize" and episode.finish_reason == "length" and episode.reward is not None:
            episode.reward = config.truncated_reward


def compute_advantages(episodes: list[Episode], config: RolloutConfig, scaled: bool = True) -> None:
    """Sets each episode's advantage, and the fate of those that won't be trained."""
    scored = scored_episodes(episodes, config)
    set_advantages(episodes, advantages([episode.reward or 0.0 for episode in scored], scaled), config)


def scored_episodes(episodes: list[Episode], config: RolloutConfig) -> list[Episode]:
    """Returns the episodes that are compared with each other, with their final rewards."""
    penalize_truncation(episodes, config)
    return [episode for episode in episodes if episode.reward is not None]


def set_advantages(episodes: list[Episode], values: list[float], config: RolloutConfig) -> None:
    """Gives the scored episodes these advantages, and sets the fate of those that won't be trained."""
    for episode, advantage in zip((e for e in episodes if e.reward is not None), values, strict=True):
        episode.advantage = advantage
    for episode in episodes:
        if episode.reward is None:
            episode.fate = Fate.FAILED
    leave_out_truncated(episodes, config)
    left = [episode for episode in episodes if episode.fate is None]
    if config.drop_flat_groups and not any(episode.advantage for episode in left):
        for episode in left:
            episode.fate = Fate.FLAT


def leave_out_truncated(episodes: list[Episode], config: RolloutConfig) -> None:
    whole_group = config.truncated == "drop_group" and any(episode.cut_by for episode in episodes)
    for episode in episodes:
        if episode.fate is None and (whole_group or (config.truncated == "mask" and episode.cut_by)):
            episode.fate = Fate.TRUNCATED
