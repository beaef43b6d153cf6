"""A step's line in metrics.jsonl, from the account of fates."""

import logging
from collections import Counter, deque
from collections.abc import Iterable
from statistics import fmean, median
from typing import Any

from grpo.episode import Fate, Group

log = logging.getLogger(__name__)

# Rounding alone gives 0.02 to 0.04 in bfloat16; a stale output layer has given 0.16.
_ON_POLICY_GAP = 0.1
_OFF_POLICY_GAP = 0.5
_RECENT_STEPS = 20


def of_groups(step: int, groups: list[Group]) -> dict[str, Any]:
    """`groups` are all that the step settled, dropped ones too."""
    episodes = [episode for group in groups for episode in group.episodes]
    staleness = [step - 1 - group.policy_version for group in groups if group.trainable]
    fates = Counter(episode.fate for episode in episodes)
    sampled_tokens = sum(sum(episode.mask) for episode in episodes)
    return {
        "step": step,
        "reward": _mean(episode.reward for episode in episodes),
        "rewards": {name: _mean(episode.rewards[name] for episode in episodes) for name in episodes[0].rewards},
        "fates": {fate: fates[fate] for fate in Fate},
        "staleness_max": max(staleness),
        "staleness_mean": fmean(staleness),
        "sampled_tokens": sampled_tokens,
        "completion_tokens": sampled_tokens / len(episodes),
        "truncated_share": fmean(episode.finish_reason == "length" for episode in episodes),
        "generation_seconds": fmean(group.generation_seconds for group in groups),
        "reward_seconds": fmean(group.reward_seconds for group in groups),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


class Alarms:
    """Says loudly when a run that makes progress may be training on wrong numbers, or on none."""

    def __init__(self) -> None:
        self._gaps: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._steps_without_gradient = 0

    def check(self, metrics: dict[str, Any]) -> None:
        step, gap = metrics["step"], metrics["logprob_gap"]
        if metrics["staleness_max"] == 0 and gap > _ON_POLICY_GAP:
            log.warning(
                "Step %d: LOG-PROBABILITY GAP of %.2f between generator and learner on the same weights, where "
                "under 0.06 is usual. The gradient is built on wrong numbers: check that the server runs "
                "model.name unquantized, and try model.dtype=float32.",
                *(step, gap),
            )
        elif gap > max(_OFF_POLICY_GAP, 3 * median(self._gaps or [0])):
            log.warning(
                "Step %d: LOG-PROBABILITY GAP of %.2f between generator and learner. The policy has moved far "
                "since these episodes were sampled: lower learner.lr or rollout.max_staleness.",
                *(step, gap),
            )
        self._gaps.append(gap)
        self._steps_without_gradient = 0 if metrics["grad_norm"] else self._steps_without_gradient + 1
        if self._steps_without_gradient and self._steps_without_gradient % _RECENT_STEPS == 0:
            log.warning(
                "The last %d steps had no gradient: in each group, every reward was the same. Check `rewards` "
                "against episodes/, or set rollout.drop_flat_groups=true.",
                self._steps_without_gradient,
            )
