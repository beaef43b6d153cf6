"""Tells when a run has collapsed, and from which step on its weights can't be trusted. It neither waits nor does I/O.

sign                                                         weights in doubt
ruin: the weights overflow, or are of no use at all          that step's; they are never saved
a jump: one update changes them, or what they sample, much   that step's
too many steps are skipped                                   those that the last row of skipped steps began with
the reward loses half of its best, beyond doubt              those that sampled the first step of that decline
"""

import logging
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from grpo.storage.lines import Line
from grpo.types import Group, mean

log = logging.getLogger(__name__)

# A healthy step's drift is near 0, and float32 has no probability under e^-103.
_JUMP_DRIFT = 3.0
_RUIN_DRIFT = 100.0
# A healthy step's growth is 1.
_JUMP_GROWTH = 1.5
_RUIN_GROWTH = 100.0
# A run survives this many skipped steps.
_SKIPS_IN_A_ROW = 2
_SKIPS_IN_100 = 10

_WINDOW = 10  # steps
_HUGE_ADVANTAGE = 1e9
_HIGHEST_LR = 1e-3  # after ruined weights, when a tenth of the rate may still be absurd
LOWER_LR = "Lower learner.lr, and resume with 'run.allow_changes=[learner.lr]'"


@dataclass(frozen=True)
class Collapse:
    """Says why a run must not go on, how far back it must go, and by how much to lower its learning rate."""

    cause: str  # as sentences
    doubted_step: int  # the first whose weights can't be trusted
    lr_factor: float = 0.5
    highest_lr: float = math.inf
    cure: str = ""  # if more is known than that the learning rate may be too high


def ruin(step: int, metrics: Line) -> Collapse | None:
    """Returns the collapse if the step's update has left weights that are of no use at all."""
    drift = metrics["drift"]
    growth = metrics["weight_growth"]
    if not math.isfinite(drift + growth):
        how = "they overflow"
    elif growth > _RUIN_GROWTH:
        how = f"they have grown {growth:.3g} times"
    elif drift > _RUIN_DRIFT:
        how = "they give its best episode no chance at all"
    else:
        return None
    cause = f"Step {step}, at a learning rate of {metrics['lr']:g}, has ruined the weights: {how}. They are not saved."
    return Collapse(cause, step, lr_factor=0.1, highest_lr=_HIGHEST_LR)


def _jump(metrics: Line) -> Collapse | None:
    step = metrics["step"]
    drift = metrics.get("drift", 0)
    growth = metrics.get("weight_growth", 1)
    if growth > _JUMP_GROWTH:
        return Collapse(f"Step {step} has made the weights {growth:.3g} times as large.", step, lr_factor=0.1)
    if drift > _JUMP_DRIFT:
        cause = f"Step {step} has made each token of its best episode {math.exp(drift):.3g} times less likely."
        return Collapse(cause, step, lr_factor=0.1)
    return None


class _Rewards:
    """Compares the mean reward of the latest window of steps with that of the best window."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=_WINDOW)
        self._best: list[float] = []
        self._first = math.inf  # the mean of the first window
        # The changes from step to step measure the reward's noise, whatever its trend.
        self._squared_changes: deque[float] = deque(maxlen=100)
        self.declining_from: int | None = None  # the step whose weights sampled the first step of a decline

    @property
    def now(self) -> float:
        return fmean(self._latest)

    @property
    def best(self) -> float:
        return fmean(self._best)

    @property
    def has_full_window(self) -> bool:
        return len(self._best) == _WINDOW

    def add(self, reward: float, sampled_by: int, has_jumped: bool) -> None:
        """Takes a step's reward, and the step whose weights sampled it."""
        if self._latest:
            self._squared_changes.append((reward - self._latest[-1]) ** 2)
        self._latest.append(reward)
        if not (has_jumped and self._best):  # after a jump, the rewards from before it stay the measure
            self._update_best()
        if self.has_lost(0.25, min(reward, self.now)):
            self.declining_from = self.declining_from or sampled_by
        else:
            self.declining_from = None

    def has_lost(self, share: float, reward: float) -> bool:
        """Says whether the reward is below the best by that share of it, or of the gain if it began below 0."""
        if not self._best:
            return False
        gain = self.best - self._first
        return self.best - reward > share * max(abs(self.best), gain)

    @property
    def has_fallen(self) -> bool:
        """Says whether the latest window has lost half of the best one's reward, beyond doubt."""
        if not self.has_full_window or not self.has_lost(0.5, self.now):
            return False
        # Six standard errors, as the best of many windows is a lucky one, and the worst an unlucky one.
        error = math.sqrt(fmean(self._squared_changes) / _WINDOW)
        return self.best - self.now > 6 * error

    def _update_best(self) -> None:
        if not self.has_full_window:
            self._first = self.now
            self._best = list(self._latest)
        elif self.now > self.best:
            self._best = list(self._latest)


class Health:
    """Watches each step for the signs of a collapse."""

    def __init__(self, rolls_back: bool, earlier: Iterable[Line] = (), is_asked_for: bool = True) -> None:
        """Takes the metrics so far. Unless the run `rolls_back`, only skipped steps make it report a collapse.

        Two doubtful signs count only if the user has asked for rollbacks: a falling reward, which harder prompts
        cause too, and a jump from before this start, which the run has then gone on from.
        """
        self._is_asked_for = is_asked_for
        self.collapse: Collapse | None = None
        self.jump: Collapse | None = None  # while the reward has not shown it to be harmless
        self.rolls_back = rolls_back
        self._step = 0
        self._jumped_at = 0  # the step of the latest jump
        self._staleness = 0  # the highest so far
        self._rewards = _Rewards()
        self._skipped: deque[bool] = deque(maxlen=100)
        self._skips_in_a_row = 0
        for line in earlier:
            self._add(line)
        self._start = self._step
        if rolls_back and not is_asked_for:
            self.jump = None
        if not self.jump:  # a resume may have changed the data or the rewards
            self._rewards = _Rewards()
        self.collapse = self.jump if rolls_back else None

    @property
    def doubted_step(self) -> int | None:
        """Returns the first step whose weights have shown a bad sign, if any have."""
        steps = []
        if self.jump:
            steps.append(self.jump.doubted_step)
        if self._skips_in_a_row:
            steps.append(self._step_before_the_skips)
        if self.rolls_back and self._rewards.declining_from:
            steps.append(self._rewards.declining_from)
        return min(steps, default=None)

    @property
    def unproven_step(self) -> int | None:
        """Returns the first step that a rollback may yet have to undo, as its episodes are still to be trained on."""
        return max(self._step - self._staleness, 1) if self.rolls_back else None

    @property
    def has_only_skipped(self) -> bool:
        return 0 < self._skips_in_a_row == self._step

    @property
    def _step_before_the_skips(self) -> int:
        return max(self._step - self._skips_in_a_row, 1)

    def check(self, metrics: Line, groups: list[Group], is_last: bool) -> None:
        """Takes in a step, and sets `collapse` if the run must not go on from it."""
        had_jumped = self.jump
        self._add(metrics)
        self._check_skips(metrics, groups, is_last)
        if self.rolls_back:
            self.collapse = self.collapse or self.jump or self._fall()
        elif self.jump and not had_jumped:
            log.warning(
                "%s The model may have collapsed, so the last checkpoint before that step stays. "
                "Without learner.max_rollbacks=0, the run would go back to it.",
                self.jump.cause,
            )

    def check_starved(self, dropped: list[Group]) -> None:
        """Takes in the groups of a step that has nothing to train on, and sets `collapse` if their reward fell."""
        reward = mean(episode.reward for group in dropped for episode in group.episodes)
        # One lucky step of a cold start is no measure.
        has_a_measure = self._is_asked_for or self._rewards.has_full_window
        if not self.rolls_back or not has_a_measure or reward is None:
            return
        if self._rewards.has_lost(0.5, reward):
            cause = f"The reward has fallen from {self._rewards.best:.3g} to {reward:.3g}, and no group has a signal."
            sampled_by = min(group.policy_version for group in dropped)
            self.collapse = Collapse(cause, self._rewards.declining_from or max(sampled_by, self._start + 1))

    def _add(self, metrics: Line) -> None:
        self._step = metrics["step"]
        self._staleness = max(self._staleness, metrics["staleness_max"])
        if jump := _jump(metrics):
            self.jump = self.jump or jump
            self._jumped_at = self._step
        reward = metrics.get("reward")
        if reward is None:
            return
        sampled_by = max(self._step - 1 - metrics["staleness_max"], 1)
        self._rewards.add(reward, sampled_by, has_jumped=self.jump is not None)
        if not self._rewards.declining_from and self._step >= self._jumped_at + _WINDOW:
            self.jump = None

    def _fall(self) -> Collapse | None:
        rewards = self._rewards
        if not self._is_asked_for or not rewards.has_fallen:
            return None
        cause = f"The mean reward of {_WINDOW} steps has fallen from {rewards.best:.3g} to {rewards.now:.3g}."
        return Collapse(cause, rewards.declining_from or self._step)

    def _check_skips(self, metrics: Line, groups: list[Group], is_last: bool) -> None:
        skipped = metrics.get("skipped", False)
        self._skipped.append(skipped)
        if not skipped:
            self._skips_in_a_row = 0
            return
        self._skips_in_a_row += 1
        cause, cure = _why_not_finite(metrics, groups)
        if self._skips_in_a_row > _SKIPS_IN_A_ROW or (is_last and self.has_only_skipped):
            count = f"{self._skips_in_a_row} in a row"
        elif sum(self._skipped) > _SKIPS_IN_100:
            count = f"{sum(self._skipped)} of the last {len(self._skipped)}"
        else:
            log.warning("%s It is skipped. If that goes on, the run ends. %s", cause, cure)
            return
        self.collapse = Collapse(f"{cause} That makes {count} steps skipped.", self._step_before_the_skips, cure=cure)


def _why_not_finite(metrics: Line, groups: list[Group]) -> tuple[str, str]:
    """Returns the cause of a skipped step, and its cure."""
    cause = f"The loss or the gradient of step {metrics['step']} is not finite"
    episodes = [(episode, group) for group in groups for episode in group.trainable]
    if any(abs(episode.advantage) > _HUGE_ADVANTAGE for episode, _ in episodes):
        episode, group = max(episodes, key=lambda pair: abs(pair[0].reward or 0))
        name = max(episode.rewards, key=lambda name: abs(episode.rewards[name] or 0))
        return (
            f"{cause}: the reward {name} gave {episode.rewards[name] or 0:g} on row {group.ref.prompt_id} (from 0), "
            "and the advantages are not scaled down.",
            "Keep the rewards, their weights and any learner.advantage near 1, or set learner.advantage_scaling=std.",
        )
    gap = f", with a log-probability gap of {metrics['logprob_gap']:.3g}" if "logprob_gap" in metrics else ""
    return f"{cause}{gap}.", f"{LOWER_LR}; or lower rollout.max_staleness, or set model.dtype=float32."
