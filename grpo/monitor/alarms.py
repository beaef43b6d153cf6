"""Warns about a run that makes progress but may be wasting its time. The warnings are listed in diagnoses.py."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from grpo.monitor.diagnoses import OF_AN_EVALUATION
from grpo.monitor.subjects import ScoreSubject
from grpo.monitor.symptoms import RunHistory, Symptom, TaskHistory, diagnose
from grpo.storage.lines import Line
from grpo.types import Group

log = logging.getLogger(__name__)

_QUIET_STEPS = 20  # after a warning is logged, so that one which comes and goes is not logged each time
_SHOWN_GROUPS = 3


class _Key(NamedTuple):
    name: str
    task: str | None  # None for a warning about the whole run


class Alarms:
    """Diagnoses each step and evaluation. A warning is logged when it begins, and is active while it holds."""

    def __init__(self, penalties: Mapping[str, Collection[str]] | None = None) -> None:
        """Takes for each task the rewards that are meant to stay low."""
        self._penalties = penalties or {}
        self._tasks: dict[str, TaskHistory] = {}
        self._run = RunHistory(self._tasks)
        self._scores: dict[tuple[str, str | None], ScoreSubject] = {}  # by evaluation set and reward
        self._of_evaluations: dict[str, dict[_Key, Symptom]] = {}  # by set, until its next evaluation
        self._active: dict[_Key, Line] = {}
        self._logged_at: dict[_Key, int] = {}
        self._groups: list[Group] = []  # of the last step

    @property
    def active(self) -> list[Line]:
        return list(self._active.values())

    def recalling(self, metrics: Iterable[Line], evaluations: Iterable[Line]) -> Iterator[Line]:
        """Takes in the steps from before a resume, without warning again. It passes each on, so they are read once."""
        by_step = {step: list(lines) for step, lines in groupby(evaluations, lambda line: line["step"])}
        self._add_evaluation(by_step.get(0, []))
        for line in metrics:
            self._add_step(line)
            self._add_evaluation(by_step.get(line["step"], []))
            yield line

    def check(self, metrics: Line, groups: Iterable[Group] = ()) -> list[Line]:
        """Takes in a step, and returns the warnings that it has logged."""
        self._add_step(metrics)
        self._groups = list(groups)
        return self._update(metrics["step"])

    def check_evaluation(self, lines: list[Line]) -> list[Line]:
        """Takes in an evaluation's line for each set, and returns the warnings that it has logged."""
        self._add_evaluation(lines)
        return self._update(lines[0]["step"])

    def _task(self, name: str) -> TaskHistory:
        if name not in self._tasks:
            self._tasks[name] = TaskHistory(self._penalties.get(name, ()))
        return self._tasks[name]

    def _add_step(self, metrics: Line) -> None:
        for name, line in metrics["tasks"].items():
            self._task(name).add(line)
        if not metrics.get("skipped"):  # a skipped step may lack the learner's figures
            self._run.add(metrics)

    def _add_evaluation(self, lines: list[Line]) -> None:
        for line in lines:
            symptoms = diagnose(OF_AN_EVALUATION, self._add_scores(line))
            self._of_evaluations[line["set"]] = {_Key(symptom.name, line["task"]): symptom for symptom in symptoms}

    def _add_scores(self, line: Line) -> list[ScoreSubject]:
        """Takes in one set's line. Returns the subjects that it has a score for: each reward, and then their sum."""
        task = self._task(line["task"])
        figures: dict[str | None, tuple[float | None, float | None]] = {
            reward: (line["rewards"][reward], error)
            for reward, error in line["rewards_stderr"].items()
            if reward not in task.penalties
        }
        figures[None] = (line["reward"], line["reward_stderr"])
        subjects = []
        for reward, (score, error) in figures.items():
            if score is not None:
                subject = self._scores.setdefault((line["set"], reward), ScoreSubject(line["set"], reward, task))
                subject.add(line["step"], score, error)
                subjects.append(subject)
        return subjects

    def _symptoms(self) -> dict[_Key, Symptom]:
        found = {}
        for task in self._run.task_names:
            for symptom in self._tasks[task].symptoms():
                found[_Key(symptom.name, task)] = symptom
        for symptom in self._run.symptoms():
            found[_Key(symptom.name, None)] = symptom
        for of_set in self._of_evaluations.values():
            found |= of_set
        return found

    def _update(self, step: int) -> list[Line]:
        """Replaces the active warnings. Logs those that begin, and returns them."""
        if not self._run.count:
            return []
        active = {key: self._warning(key, symptom, step) for key, symptom in self._symptoms().items()}
        logged = []
        for key, warning in active.items():
            is_due = step >= self._logged_at.get(key, -math.inf) + _QUIET_STEPS
            if key not in self._active and is_due:
                self._logged_at[key] = step
                _log(warning)
                logged.append(warning)
        self._active = active
        return logged

    def _warning(self, key: _Key, symptom: Symptom, step: int) -> Line:
        """Returns the warning as the status lists it. One that goes on keeps its first step and its episodes."""
        message = symptom.message
        if key.task and len(self._tasks) > 1:
            message = f"In the task {key.task}: {message}"
        if key in self._active:
            return self._active[key] | {"message": message}
        episodes = [{"step": step, "group_id": group.id} for group in self._showing(symptom, key.task)]
        return {"task": key.task, "step": step, "episodes": episodes, "name": key.name, "message": message}

    def _showing(self, symptom: Symptom, task: str | None) -> list[Group]:
        """Returns the groups of the last step that show the symptom best."""
        groups = [group for group in self._groups if task in (None, group.ref.task)]
        groups.sort(key=lambda group: -max(map(symptom.shows_in, group.episodes)))
        return groups[:_SHOWN_GROUPS]


def _log(warning: Line) -> None:
    ids = ", ".join(str(shown["group_id"]) for shown in warning["episodes"])
    where = f" See group_id {ids} in this step's episodes." if ids else ""
    log.warning("Step %d: %s%s", warning["step"], warning["message"], where)
