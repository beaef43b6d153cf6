"""Computes each episode's advantage from its group's rewards, and decides which episodes are not trained on."""

import math
from collections.abc import Sequence

from grpo.config import RolloutConfig
from grpo.monitor.mastery import same_reward
from grpo.types import Episode, Fate


def advantages(rewards: Sequence[float], scaled: bool = True) -> list[float]:
    """Returns each reward's distance from the group's mean; if `scaled`, in (sample) standard deviations."""
    if not rewards or same_reward(min(rewards), max(rewards)):
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    deviation = 1.0
    if scaled:
        deviation = math.hypot(*(reward - mean for reward in rewards)) / math.sqrt(len(rewards) - 1)
    return [0.0 if same_reward(reward, mean) else (reward - mean) / deviation for reward in rewards]


def final_reward(episode: Episode, config: RolloutConfig) -> float | None:
    """Returns the penalty for a cut episode, but not for an unscored one, whose row must not be trained on."""
    is_cut_and_scored = episode.cut_by and episode.reward is not None and not episode.is_penalized
    return config.truncated_reward if config.truncated == "penalize" and is_cut_and_scored else episode.reward


def penalize_truncation(episodes: list[Episode], config: RolloutConfig) -> None:
    for episode in episodes:
        episode.reward = final_reward(episode, config)


def compute_advantages(episodes: list[Episode], config: RolloutConfig, scaled: bool = True) -> None:
    """Sets each episode's advantage, and the fate of those that won't be trained."""
    scored = scored_episodes(episodes, config)
    rewards = [episode.reward or 0.0 for episode in scored]
    set_advantages(episodes, advantages(rewards, scaled), config)


def scored_episodes(episodes: list[Episode], config: RolloutConfig) -> list[Episode]:
    """Returns the episodes that are compared with each other, with their final rewards."""
    penalize_truncation(episodes, config)
    return [episode for episode in episodes if episode.reward is not None]


def set_advantages(episodes: list[Episode], values: list[float], config: RolloutConfig) -> None:
    """Gives the scored episodes these advantages, and sets the fate of those that won't be trained."""
    scored = [episode for episode in episodes if episode.reward is not None]
    for episode, advantage in zip(scored, values, strict=True):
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
    """Gives the fate `truncated` to the episodes that rollout.truncated leaves out, unless they have a fate."""
    cut = [episode for episode in episodes if episode.cut_by]
    if config.truncated == "mask":
        left_out = cut
    elif config.truncated == "drop_group" and cut:
        left_out = episodes
    else:
        return
    for episode in left_out:
        if episode.fate is None:
            episode.fate = Fate.TRUNCATED
