"""Warns about a run that makes progress but may be wasting its time."""

import logging
import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean, median
from typing import Any

from grpo.monitor.symptoms import SHORT, Symptom, TaskHistory, has_risen, scores
from grpo.storage.lines import Line
from grpo.types import Episode, Group, mean

log = logging.getLogger(__name__)

# Rounding alone gives 0.02 to 0.04 in bfloat16; a stale output layer has given 0.16.
_ON_POLICY_GAP = 0.1
_OFF_POLICY_GAP = 0.5
_FIRST_STEPS, _RECENT_STEPS = 10, 20
_SHOWN_GROUPS = 3


@dataclass(frozen=True)
class _EvalPoint:
    """Holds one score of an evaluation, and the task's last training steps before it."""

    step: int
    score: float
    error: float
    training: list[Line]


class Alarms:
    """Compares the latest steps with earlier ones. A warning is logged when it begins, and is active while it holds."""

    def __init__(self, penalties: Mapping[str, Collection[str]] | None = None) -> None:
        """Takes for each task the rewards that are meant to stay low."""
        self._penalties = penalties or {}
        self._first: list[Line] = []
        self._recent: deque[Line] = deque(maxlen=_RECENT_STEPS)
        self._tasks: dict[str, TaskHistory] = {}
        self._best: dict[tuple[str, str | None], _EvalPoint] = {}  # by evaluation set and reward
        self._falling: dict[str, tuple[str, Symptom]] = {}  # by set, with its task
        self._active: dict[tuple[str, str | None], dict[str, Any]] = {}  # by name and task
        self._logged_at: dict[tuple[str, str | None], int] = {}
        self._groups: list[tuple[int, str, list[Episode]]] = []  # of the last step, each with its id and its task

    @property
    def active(self) -> list[dict[str, Any]]:
        return list(self._active.values())

    def recalling(self, metrics: Iterable[Line], evaluations: Iterable[Line]) -> Iterator[Line]:
        """Takes in the steps from before a resume, without warning again. It passes each on, so they are read once."""
        by_step = {step: list(lines) for step, lines in groupby(evaluations, lambda line: line["step"])}
        self._compare_with_best(by_step.get(0, []))
        for line in metrics:
            self._add(line)
            self._compare_with_best(by_step.get(line["step"], []))
            yield line

    def check(self, metrics: Line, groups: Iterable[Group] = ()) -> list[Line]:
        """Takes in a step, and returns the warnings that it has logged."""
        self._add(metrics)
        self._groups = [(group.id, group.ref.task, group.episodes) for group in groups]
        return self._update(metrics["step"])

    def check_evaluation(self, lines: list[Line]) -> list[Line]:
        """Takes in an evaluation's line for each set, and returns the warnings that it has logged."""
        self._compare_with_best(lines)
        return self._update(lines[0]["step"])

    def _add(self, metrics: Line) -> None:
        for name, line in metrics["tasks"].items():
            self._history(name).add(line)
        if not metrics.get("skipped"):  # then it may lack the learner's figures
            self._first += [metrics] * (len(self._first) < _FIRST_STEPS)
            self._recent.append(metrics)

    def _history(self, task: str) -> TaskHistory:
        return self._tasks.setdefault(task, TaskHistory(self._penalties.get(task, ())))

    def _update(self, step: int) -> list[Line]:
        if not self._recent:
            return []
        active, logged, is_mix = {}, [], len(self._tasks) > 1
        for task, symptom in self._symptoms():
            key, message = (symptom.name, task), f"In the task {task}: " * bool(task and is_mix) + symptom.message
            warning = self._active.get(key) or {
                "task": task,
                "step": step,
                "episodes": self._showing(symptom, task, step),
            }
            active[key] = warning | {"name": symptom.name, "message": message}
            # A warning that comes and goes is not logged each time that it returns.
            if key not in self._active and step >= self._logged_at.get(key, -math.inf) + _RECENT_STEPS:
                self._logged_at[key] = step
                logged.append(active[key])
                ids = ", ".join(str(shown["group_id"]) for shown in warning["episodes"])
                log.warning("Step %d: %s%s", step, message, f" See group_id {ids} in this step's episodes." * bool(ids))
        self._active = active
        return logged

    def _symptoms(self) -> list[tuple[str | None, Symptom]]:
        names = self._recent[-1]["tasks"]
        found: list[tuple[str | None, Symptom]] = [(n, one) for n in names for one in self._history(n).symptoms()]
        is_solved = all(self._history(name).is_nearly_solved for name in names)  # so it is flat, and sure of itself
        of_the_run = {
            "logprob_gap": self._wrong_gap() or self._growing_gap(),
            "entropy": None if is_solved else self._collapsing_entropy(),
            "flat_groups": None if is_solved else self._flat_groups(),
            "silent_reward": self._silent_reward(),
            **{f"task {name}": self._ailing_task(name) for name in names if len(names) > 1},
        }
        found += [(None, Symptom(name, message)) for name, message in of_the_run.items() if message]
        return found + list(self._falling.values())

    def _showing(self, symptom: Symptom, task: str | None, step: int) -> list[dict[str, int]]:
        """Returns the groups of the last step that show the symptom best."""
        scored = [
            (max(map(symptom.shows_in, episodes)), id_) for id_, of, episodes in self._groups if task in (None, of)
        ]
        return [{"step": step, "group_id": id_} for _, id_ in sorted(scored, key=lambda pair: -pair[0])[:_SHOWN_GROUPS]]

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

    def _flat_groups(self) -> str | None:
        if len(self._recent) < _FIRST_STEPS:
            return None
        if not any(line["grad_norm"] for line in self._recent):
            return (
                f"The last {len(self._recent)} steps had no gradient: in each group, every reward was the same. "
                "Check `rewards` against episodes/, or set rollout.drop_flat_groups=true."
            )
        share = fmean(line.get("flat_share", 0) for line in self._recent)
        if share <= 0.75 or "teacher_kl" in self._recent[-1]:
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
        if flat > 0.75 and "teacher_kl" not in self._recent[-1] and not self._history(name).is_nearly_solved:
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
        """Flags each evaluation set on which a reward has fallen from its best, while one has risen in training."""
        for line in lines:
            name, task, errors = line["set"], line["task"], line["rewards_stderr"]
            history = self._history(task)
            self._falling.pop(name, None)
            own = {r: (line["rewards"][r], errors[r]) for r in errors.keys() - {*self._penalties.get(task, ())}}
            for reward, (score, error) in ({None: (line["reward"], line["reward_stderr"])} | own).items():
                if score is None:
                    continue
                now = _EvalPoint(line["step"], score, error or 0, history.latest)
                if now.score >= (best := self._best.setdefault((name, reward), now)).score:
                    self._best[name, reward] = now
                elif best.score - now.score > 3 * math.hypot(best.error, now.error):
                    before = best.training if len(best.training) >= SHORT else history.first
                    if symptom := _overfitting(name, reward, best, now, before):
                        self._falling[name] = task, symptom


def _overfitting(
    name: str, reward: str | None, best: _EvalPoint, now: _EvalPoint, before: list[Line]
) -> Symptom | None:
    for risen in (None, *(now.training[-1]["rewards"] if now.training else ())):
        if has_risen(was := scores(before, risen), has := scores(now.training, risen)):
            return Symptom(
                "evaluation",
                f"Since step {best.step} {risen or 'the reward'} has risen in training from {fmean(was):.3f} to "
                f"{fmean(has):.3f}, while on the set {name} {reward or 'the reward'} has fallen from {best.score:.3f} "
                f"to {now.score:.3f}. The model may be gaming a reward or learning the prompts by heart: mend the "
                "reward, add data, or raise learner.kl_coef.",
                lambda episode: episode.reward or 0,
            )
    return None
