"""Decides whether a task is mastered. The same rule finishes a run that has nothing left to train on, and warns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_MASTERED_SHARE = 0.75  # of the groups


def same_reward(a: float, b: float) -> bool:
    """Says whether two rewards differ only by float32's rounding, which scaling would blow up to a full signal."""
    return math.isclose(a, b, rel_tol=3e-7, abs_tol=1e-12)


@dataclass(frozen=True)
class Outcome:
    """Holds what one group has earned, or what many groups have earned on average."""

    flat_share: float  # of one group, 0 or 1
    reward: float  # the weighted sum
    scores: list[float]  # of each reward that is no penalty
    slack: float = 0.0  # the share by which an average may miss the top, as a few of its episodes do

    @property
    def looks_solved(self) -> bool:
        """Requires full marks from one reward and 0 from none, as the best so far may be for the format alone."""
        has_full_marks = max(self.scores, default=0) > 1 - self.slack - 1e-6
        return has_full_marks and all(self.scores)

    def is_at_the_top(self, best: float) -> bool:
        is_near = same_reward(self.reward, best) or abs(best - self.reward) <= self.slack * abs(best)
        return is_near and self.looks_solved


def is_mastered(outcomes: Sequence[Outcome], best: float, has_varied: bool, full_marks: float) -> bool:
    """Says whether most groups are flat at `best`, which is the highest reward of any episode so far.

    `has_varied` says whether any episode has earned less. If none has, there is nothing to compare with, and the best
    counts only if it is `full_marks`, the sum when every reward gives 1. That is 0 if it is not known.
    """
    if not has_varied and not (full_marks and same_reward(best, full_marks)):
        return False
    flat_at_the_top = sum(outcome.flat_share for outcome in outcomes if outcome.is_at_the_top(best))
    return flat_at_the_top >= _MASTERED_SHARE * len(outcomes)
