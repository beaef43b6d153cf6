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

_JUMP_DRIFT, _RUIN_DRIFT = 3.0, 100.0  # a healthy step's is near 0, and float32 has no probability under e^-103
_JUMP_GROWTH, _RUIN_GROWTH = 1.5, 100.0  # a healthy step's is 1
_WINDOW = 10  # steps
_SKIPS_IN_A_ROW, _SKIPS_IN_100 = 2, 10  # that a run survives
_HUGE_ADVANTAGE = 1e9
_HIGHEST_LR = 1e-3  # after ruined weights, when a tenth of the rate may still be absurd
LOWER_LR = "Lower learner.lr, and resume with 'run.allow_changes=[learner.lr]'"


@dataclass(frozen=True)
class Collapse:
    cause: str  # as sentences
    doubted_step: int  # the first whose weights can't be trusted
    lr_factor: float = 0.5
    highest_lr: float = math.inf
    cure: str = ""  # if more is known than that the learning rate may be too high


def ruin(step: int, metrics: Line) -> Collapse | None:
    """Returns the collapse if the step's update has left weights that are of no use at all."""
    drift, growth = metrics["drift"], metrics["weight_growth"]
    if not math.isfinite(drift + growth):
        how = "they overflow"
    elif growth > _RUIN_GROWTH:
        how = f"they have grown {growth:.3g} times"
    elif drift > _RUIN_DRIFT:
        how = "they give its best episode no chance at all"
    else:
        return None
    cause = f"Step {step}, at a learning rate of {metrics['lr']:g}, has ruined the weights: {how}. They are not saved."
    return Collapse(cause, step, 0.1, _HIGHEST_LR)


def _jump(metrics: Line) -> Collapse | None:
    step, drift, growth = metrics["step"], metrics.get("drift", 0), metrics.get("weight_growth", 1)
    if growth > _JUMP_GROWTH:
        return Collapse(f"Step {step} has made the weights {growth:.3g} times as large.", step, 0.1)
    if drift > _JUMP_DRIFT:
        cause = f"Step {step} has made each token of its best episode {math.exp(drift):.3g} times less likely."
        return Collapse(cause, step, 0.1)
    return None


class Health:
    def __init__(self, rolls_back: bool, earlier: Iterable[Line] = (), is_asked_for: bool = True) -> None:
        """Takes the metrics so far. Unless the run `rolls_back`, only skipped steps make it report a collapse.

        Two doubtful signs count only if the user has asked for rollbacks: a falling reward, which harder prompts
        cause too, and a jump from before this start, which the run has then gone on from.
        """
        self._is_asked_for = is_asked_for
        self.collapse: Collapse | None = None
        self.jump: Collapse | None = None  # while the reward has not shown it to be harmless
        self.rolls_back = rolls_back
        self._step = self._jumped_at = self._staleness = 0
        self._rewards: deque[float] = deque(maxlen=_WINDOW)
        self._first, self._best = math.inf, list[float]()  # the first window's mean; the best window
        self._squared_changes: deque[float] = deque(maxlen=100)  # from step to step: its noise, whatever its trend
        self._declining_from: int | None = None
        self._skipped: deque[bool] = deque(maxlen=100)
        self._skips_in_a_row, self._skip = 0, Collapse("", 0)
        for line in earlier:
            self._add(line)
        self._start = self._step
        if rolls_back and not is_asked_for:
            self.jump = None
        if not self.jump:  # a resume may have changed the data or the rewards
            self._first, self._best, self._declining_from = math.inf, [], None
            self._rewards.clear()
            self._squared_changes.clear()
        self.collapse = self.jump if rolls_back else None

    @property
    def doubted_step(self) -> int | None:
        """Returns the first step whose weights have shown a bad sign, if any have."""
        steps = [self.jump.doubted_step if self.jump else None, self._skips_in_a_row and self._skip.doubted_step]
        return min(filter(None, [*steps, self.rolls_back and self._declining_from]), default=None)

    @property
    def unproven_step(self) -> int | None:
        """Returns the first step that a rollback may yet have to undo, as its episodes are still to be trained on."""
        return max(self._step - self._staleness, 1) if self.rolls_back else None

    @property
    def has_only_skipped(self) -> bool:
        return 0 < self._skips_in_a_row == self._step

    def check(self, metrics: Line, groups: list[Group], is_last: bool) -> None:
        """Takes in a step, and sets `collapse` if the run must not go on from it."""
        had_jumped = self.jump
        self._add(metrics)
        self._check_skips(metrics, groups, is_last)
        if self.rolls_back:
            self.collapse = self.collapse or self.jump or (self._fall() if self._is_asked_for else None)
        elif self.jump and not had_jumped:
            log.warning(
                "%s The model may have collapsed, so the last checkpoint before that step stays. "
                "Without learner.max_rollbacks=0, the run would go back to it.",
                self.jump.cause,
            )

    def check_starved(self, dropped: list[Group]) -> None:
        """Takes in the groups of a step that has nothing to train on, and sets `collapse` if their reward fell."""
        reward = mean(episode.reward for group in dropped for episode in group.episodes)
        has_a_measure = self._is_asked_for or len(self._best) == _WINDOW  # and not one lucky step of a cold start
        if self.rolls_back and has_a_measure and reward is not None and self._has_lost(0.5, reward):
            cause = f"The reward has fallen from {fmean(self._best):.3g} to {reward:.3g}, and no group has a signal."
            sampled = min(group.policy_version for group in dropped)
            self.collapse = Collapse(cause, self._declining_from or max(sampled, self._start + 1))

    def _add(self, metrics: Line) -> None:
        self._step = step = metrics["step"]
        self._staleness = max(self._staleness, metrics["staleness_max"])
        if jump := _jump(metrics):
            self.jump, self._jumped_at = self.jump or jump, step
        if (reward := metrics.get("reward")) is None:
            return
        if self._rewards:
            self._squared_changes.append((reward - self._rewards[-1]) ** 2)
        self._rewards.append(reward)
        now = fmean(self._rewards)
        if self.jump and self._best:
            pass  # the rewards from before it stay the measure
        elif len(self._best) < _WINDOW:
            self._first, self._best = now, list(self._rewards)
        elif now > fmean(self._best):
            self._best = list(self._rewards)
        if self._has_lost(0.25, min(reward, now)):
            self._declining_from = self._declining_from or max(step - 1 - metrics["staleness_max"], 1)
        else:
            self._declining_from = None
            if step >= self._jumped_at + _WINDOW:
                self.jump = None

    def _has_lost(self, share: float, reward: float) -> bool:
        """Says whether the reward is below the best by that share of it, or of the gain if it began below 0."""
        best = fmean(self._best or [reward])
        return best - reward > share * max(abs(best), best - self._first)

    def _fall(self) -> Collapse | None:
        if len(self._best) < _WINDOW or not self._has_lost(0.5, now := fmean(self._rewards)):
            return None
        # Six standard errors, as the best of many windows is a lucky one, and the worst an unlucky one.
        if fmean(self._best) - now <= 6 * math.sqrt(fmean(self._squared_changes) / _WINDOW):
            return None
        cause = f"The mean reward of {_WINDOW} steps has fallen from {fmean(self._best):.3g} to {now:.3g}."
        return Collapse(cause, self._declining_from or self._step)

    def _check_skips(self, metrics: Line, groups: list[Group], is_last: bool) -> None:
        self._skipped.append(skipped := metrics.get("skipped", False))
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if not skipped:
            return
        cause, cure = _why_not_finite(metrics, groups)
        self._skip = Collapse(cause, max(self._step - self._skips_in_a_row, 1), cure=cure)
        if self._skips_in_a_row > _SKIPS_IN_A_ROW or (is_last and self.has_only_skipped):
            count = f"{self._skips_in_a_row} in a row"
        elif sum(self._skipped) > _SKIPS_IN_100:
            count = f"{sum(self._skipped)} of the last {len(self._skipped)}"
        else:
            log.warning("%s It is skipped. If that goes on, the run ends. %s", cause, cure)
            return
        self.collapse = Collapse(f"{cause} That makes {count} steps skipped.", self._skip.doubted_step, cure=cure)


def _why_not_finite(metrics: Line, groups: list[Group]) -> tuple[str, str]:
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
