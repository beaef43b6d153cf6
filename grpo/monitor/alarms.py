"""Warns about a run that makes progress but may be wasting its time."""

import logging
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean, median, stdev

from grpo.storage.lines import Line
from grpo.types import mean

log = logging.getLogger(__name__)

# Rounding alone gives 0.02 to 0.04 in bfloat16; a stale output layer has given 0.16.
_ON_POLICY_GAP = 0.1
_OFF_POLICY_GAP = 0.5
_FIRST_STEPS, _RECENT_STEPS = 10, 20


@dataclass(frozen=True)
class _EvalPoint:
    """Holds an evaluation's reward and the training reward at that step, each with its standard error."""

    step: int
    reward: float
    error: float
    training: float
    training_error: float


class Alarms:
    """Compares the latest steps with the first. A warning is logged when it begins, and is active while it holds."""

    def __init__(self) -> None:
        self._first: list[Line] = []
        self._recent: deque[Line] = deque(maxlen=_RECENT_STEPS)
        self._best: dict[str, _EvalPoint] = {}  # by evaluation set
        self._falling: dict[str, str] = {}
        self._active: dict[str, str] = {}
        self._logged_at: dict[str, int] = {}

    @property
    def active(self) -> list[dict[str, str]]:
        return [{"name": name, "message": message} for name, message in self._active.items()]

    def restore(self, metrics: Iterable[Line], evaluations: Iterable[Line]) -> None:
        """Loads the steps from before a resume, without warning about them again."""
        by_step = {step: list(lines) for step, lines in groupby(evaluations, lambda line: line["step"])}
        self._compare_with_best(by_step.get(0, []))
        for line in metrics:
            self._add(line)
            if line["step"] in by_step:
                self._compare_with_best(by_step[line["step"]])

    def check(self, metrics: Line) -> None:
        self._add(metrics)
        self._update(metrics["step"])

    def check_evaluation(self, lines: list[Line]) -> None:
        self._compare_with_best(lines)
        if lines and self._recent:
            self._update(lines[0]["step"])

    def _add(self, metrics: Line) -> None:
        if len(self._first) < _FIRST_STEPS:
            self._first.append(metrics)
        self._recent.append(metrics)

    def _update(self, step: int) -> None:
        tasks = self._recent[-1].get("tasks", {})
        found = {
            "logprob_gap": self._wrong_gap() or self._growing_gap(),
            "entropy": self._collapsing_entropy(),
            "truncation": self._rising_truncation(),
            "flat_groups": self._flat_groups(),
            "silent_reward": self._silent_reward(),
            **{f"task {name}": self._ailing_task(name) for name in tasks if len(tasks) > 1},
            "evaluation": next(iter(self._falling.values()), None),
        }
        active = {name: message for name, message in found.items() if message}
        for name in active:
            # A warning that comes and goes is not logged each time that it returns.
            if name not in self._active and step >= self._logged_at.get(name, -math.inf) + _RECENT_STEPS:
                self._logged_at[name] = step
                log.warning("Step %d: %s", step, active[name])
        self._active = active

    def _first_and_latest(self, metric: str) -> tuple[float, float] | None:
        """Returns the metric's mean over the first steps and over the latest, or None while those overlap."""
        if self._recent[0]["step"] <= self._first[-1]["step"]:
            return None
        return fmean(line[metric] for line in self._first), fmean(line[metric] for line in self._recent)

    def _wrong_gap(self) -> str | None:
        *earlier, last = self._recent
        gap = last["logprob_gap"]
        if last["staleness_max"] == 0 and gap > _ON_POLICY_GAP:
            return (
                f"LOG-PROBABILITY GAP of {gap:.2f} between generator and learner on the same weights, where "
                "under 0.06 is usual. The gradient is built on wrong numbers: check that the server runs "
                "model.name unquantized, and try model.dtype=float32."
            )
        if gap > max(_OFF_POLICY_GAP, 3 * median([line["logprob_gap"] for line in earlier] or [0])):
            return (
                f"LOG-PROBABILITY GAP of {gap:.2f} between generator and learner. The policy has moved far "
                "since these episodes were sampled: lower learner.lr or rollout.max_staleness."
            )
        return None

    def _growing_gap(self) -> str | None:
        then, now = self._first_and_latest("logprob_gap") or (0, 0)
        if now <= min(max(_ON_POLICY_GAP, 3 * then), max(_OFF_POLICY_GAP, 1.5 * then)):
            return None
        return (
            f"The log-probability gap between generator and learner has grown from {then:.3f} to {now:.3f}, which "
            "often comes before a collapse. Lower learner.lr or rollout.max_staleness, or try model.dtype=float32."
        )

    def _collapsing_entropy(self) -> str | None:
        then, now = self._first_and_latest("entropy") or (0, 0)
        if now >= then / 10 or now >= 0.2:
            return None
        return (
            f"Entropy has collapsed from {then:.2f} to {now:.3f}: the model hardly explores any more. Unless the "
            "task is solved, lower learner.lr, or raise learner.clip_high, learner.kl_coef or rollout.temperature."
        )

    def _rising_truncation(self) -> str | None:
        then, now = self._first_and_latest("truncated_share") or (0, 0)
        if now <= then + 0.2:
            return None
        return (
            f"Truncation has risen from {then:.0%} to {now:.0%} of completions. Read some: if they need the room, "
            "raise rollout.max_new_tokens; if they ramble or repeat, set rollout.truncated=penalize."
        )

    def _flat_groups(self) -> str | None:
        if len(self._recent) < _FIRST_STEPS:
            return None
        if not any(line["grad_norm"] for line in self._recent):
            return (
                f"The last {len(self._recent)} steps had no gradient: in each group, every reward was the same. "
                "Check `rewards` against episodes/, or set rollout.drop_flat_groups=true."
            )
        if (share := fmean(line.get("flat_share", 0) for line in self._recent)) <= 0.75 or "teacher_kl" in self._recent[
            -1
        ]:
            return None
        return (
            f"{share:.0%} of the groups are flat: their completions all get one reward, and teach nothing. If it is "
            "high, use harder prompts; if low, easier ones, partial credit, or a larger rollout.group_size."
        )

    def _ailing_task(self, name: str) -> str | None:
        lines = [line["tasks"] for line in self._recent if name in line.get("tasks", {})]
        own = [tasks[name] for tasks in lines]
        trained, dropped = (sum(task[key] for task in own) for key in ("groups", "dropped_groups"))
        due = sum(tasks[name]["share"] * task["groups"] for tasks in lines for task in tasks.values())
        flat = mean(task["flat_share"] for task in own) or 0
        if len(lines) < _FIRST_STEPS or trained + dropped < _FIRST_STEPS:
            return None
        if trained < 0.75 * due and dropped > trained:
            return (
                f"The task {name} can't have its weight: {trained} of its groups were trained on where {due:.0f} were "
                f"due, as {dropped} were dropped ({flat:.0%} flat). Read its episodes, and mend or remove it."
            )
        if flat > 0.75 and "teacher_kl" not in self._recent[-1]:
            return f"{flat:.0%} of the groups of the task {name} are flat, and teach nothing. Read its episodes."
        return None

    def _silent_reward(self) -> str | None:
        scored = {name for line in self._recent for name, score in line["rewards"].items() if score is not None}
        if len(self._recent) < _FIRST_STEPS or not (silent := self._recent[-1]["rewards"].keys() - scored):
            return None
        return (
            f"The reward {min(silent)} has given only None for {len(self._recent)} steps, so the others alone are "
            "trained on. Check that the rows have what it needs, such as a gold value that it can read (data.answer)."
        )

    def _compare_with_best(self, lines: list[Line]) -> None:
        """Flags each evaluation set that has fallen from its best while the training reward has risen."""
        rewards = [line["reward"] for line in self._recent if line["reward"] is not None]
        for line in lines:
            if line["reward"] is None:
                continue
            name, evaluated = line["set"], (line["step"], line["reward"], line["reward_stderr"] or 0)
            now = _EvalPoint(*evaluated, *_mean_and_error(rewards))
            best = self._best.setdefault(name, now)
            self._falling.pop(name, None)
            if now.reward >= best.reward:
                self._best[name] = now
                continue
            before, error = best.training, best.training_error
            if math.isnan(before):  # the best came before training
                before, error = _mean_and_error([line["reward"] for line in self._first if line["reward"] is not None])
            fell = best.reward - now.reward > 2 * math.hypot(best.error, now.error)
            if fell and now.training - before > 2 * math.hypot(error, now.training_error):
                self._falling[name] = (
                    f"Since step {best.step} the training reward has risen from {before:.3f} to {now.training:.3f}, "
                    f"while that of the set {name} has fallen from {best.reward:.3f} to {now.reward:.3f}. The model "
                    "may be gaming a reward or learning the prompts by heart: read the episodes with the highest "
                    "rewards, add data, or raise learner.kl_coef."
                )


def _mean_and_error(values: list[float]) -> tuple[float, float]:
    if len(values) < 2:
        return math.nan, math.nan
    return fmean(values), stdev(values) / math.sqrt(len(values))
