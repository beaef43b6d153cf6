"""Gives a reward to an episode whose agent or environment has failed on what the model wrote.

No reward can score such an episode, as it has no proper end. Were it left out, the mean would show only the episodes
that went well, and the model would never learn to avoid the failure.
"""

from dataclasses import dataclass, field
from typing import Self

from grpo.config import RolloutConfig
from grpo.rollout.advantages import final_reward
from grpo.types import Episode


@dataclass(frozen=True)
class Penalty:
    """Holds what a penalised episode gets: the worst that the episodes beside it got, or 0 if that is worse."""

    reward: float = 0.0
    scores: dict[str, float] = field(default_factory=dict)  # by the reward's name, for those that gave any

    @classmethod
    def among(cls, scored: list[Episode], weights: dict[str, float], config: RolloutConfig) -> Self:
        scores = {}
        for name, weight in weights.items():
            given = (episode.rewards.get(name) for episode in scored)
            known = [score for score in given if score is not None]
            worst = max if weight < 0 else min
            if known:
                scores[name] = worst(0.0, *known)
        rewards = [final_reward(episode, config) or 0.0 for episode in scored]
        return cls(min([0.0, *rewards]), scores)

    def for_every_reward(self, weights: dict[str, float]) -> "Penalty":
        """Returns the penalty for another prompt, of which it is not known which of the rewards apply."""
        return Penalty(self.reward, dict.fromkeys(weights, 0.0) | self.scores)

    def give_to(self, episodes: list[Episode], weights: dict[str, float]) -> None:
        for episode in episodes:
            episode.reward = self.reward
            episode.rewards = {name: self.scores.get(name) for name in weights}


def penalized(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.is_penalized]


def scored(episodes: list[Episode]) -> list[Episode]:
    """Returns the episodes that the rewards have scored."""
    return [episode for episode in episodes if episode.reward is not None and not episode.is_penalized]
