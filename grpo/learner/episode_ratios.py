"""Finds GSPO's ratio for episodes that have several rows, such as an agent's.

The rows of one episode may fall into different micro-batches, on different ranks. So a forward pass scores them all
before the gradient is computed, and each row then carries the ratio of its whole episode.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from grpo.learner.packing import Samples
from grpo.types import TrainingSample

Score = Callable[[list[Samples]], list[tuple[TrainingSample, list[float]]]]


def with_episode_ratios(groups: list[Samples], score: Score, is_decoupled: bool) -> list[Samples]:
    """Returns the groups with `episode_log_ratio` set. `score` gives log-probabilities under the current weights."""
    to_score = [[row for row in group if row.episode_tokens] for group in groups]
    if not any(to_score):
        return groups
    log_ratio_sums = {}
    for row, logprobs in score(to_score):
        sampled = itertools.compress(row.logprobs, row.loss_mask)
        old = (row.proximal_logprobs or logprobs) if is_decoupled else sampled
        log_ratio_sums[id(row)] = sum(logprobs) - sum(old)

    def with_ratio(episode: Samples) -> Samples:
        if not episode[0].episode_tokens:
            return episode
        log_ratio = sum(log_ratio_sums[id(row)] for row in episode) / episode[0].episode_tokens
        oldest = min(row.policy_version for row in episode)  # the episode is on-policy only if each row is
        return [replace(row, episode_log_ratio=log_ratio, policy_version=oldest) for row in episode]

    return [[row for episode in _episodes(group) for row in with_ratio(episode)] for group in groups]


def _episodes(group: Samples) -> Iterator[Samples]:
    """Yields the rows of each episode. They follow each other in their group, and their tokens add up to its own."""
    rows: Samples = []
    tokens = 0
    for row in group:
        rows.append(row)
        tokens += sum(row.loss_mask)
        if tokens >= row.episode_tokens:
            yield rows
            rows = []
            tokens = 0
