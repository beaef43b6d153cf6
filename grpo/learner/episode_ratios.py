"""Finds GSPO's ratio for episodes that have several rows, such as an agent's.

The rows of one episode may fall into different micro-batches, on different ranks. So a forward pass scores them all
before the gradient is computed, and each row then carries the ratio of its whole episode.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from grpo.learner.learner import Learner
from grpo.learner.packing import Samples
from grpo.types import TrainingSample


def with_episode_ratios(groups: list[Samples], learner: Learner, is_decoupled: bool) -> list[Samples]:
    """Returns the groups with the array `episode_log_ratio`. It is NaN in a row that is a whole episode."""
    to_score = [[row for row in group if row.episode_tokens] for group in groups]
    scored = learner.score(to_score, "logprobs_now") if any(to_score) else to_score
    log_ratio_sums = {
        id(row): _log_ratio_sum(scored_row, is_decoupled)
        for row, scored_row in zip(itertools.chain(*to_score), itertools.chain(*scored), strict=True)
    }

    def with_ratio(episode: Samples) -> Iterator[TrainingSample]:
        tokens = episode[0].episode_tokens
        log_ratio = sum(log_ratio_sums[id(row)] for row in episode) / tokens if tokens else math.nan
        oldest = min(row.policy_version for row in episode)  # the episode is on-policy only if each row is
        for row in episode:
            yield replace(row, policy_version=oldest).with_array("episode_log_ratio", [log_ratio] * row.trained_tokens)

    return [[row for episode in _episodes(group) for row in with_ratio(episode)] for group in groups]


def _log_ratio_sum(row: TrainingSample, is_decoupled: bool) -> float:
    if not is_decoupled:
        old = "logprobs"
    elif "proximal_logprobs" in row.arrays:
        old = "proximal_logprobs"
    else:
        return 0.0  # in a step's first update, the proximal policy is the present one
    return float(sum(row.trained("logprobs_now")) - sum(row.trained(old)))


def _episodes(group: Samples) -> Iterator[Samples]:
    """Yields the rows of each episode. They follow each other in their group, and their tokens add up to its own."""
    rows: Samples = []
    tokens = 0
    for row in group:
        rows.append(row)
        tokens += row.trained_tokens
        if tokens >= row.episode_tokens:
            yield rows
            rows = []
            tokens = 0
