"""Warns about a run that makes progress but may be wasting its time. The warnings are listed in diagnoses.py."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from grpo.monitor.diagnoses import OF_A_PLACE_IN_THE_MIX, OF_AN_EVALUATION
from grpo.monitor.notices import Notice, by_kind
from grpo.monitor.subjects import ScoreSubject
from grpo.monitor.symptoms import RunHistory, Symptom, TaskHistory, diagnose
from grpo.storage.lines import Line
from grpo.types import Group

log = logging.getLogger(__name__)

_QUIET_STEPS = 20  # after a kind of warning is logged, however often it comes and goes or spreads to more tasks
_SHOWN_GROUPS = 3


class _Key(NamedTuple):
    name: str
    task: str | None  # None for a warning about the whole run


@dataclass
class _Told:
    """Remembers when a kind of warning was last logged, and for which tasks since it began."""

    quiet_until: int = 0  # a step
    tasks: set[str | None] = field(default_factory=set)


class Alarms:
    """Diagnoses each step and evaluation. A warning is logged when it begins, and is active while it holds."""

    def __init__(self, penalties: Mapping[str, Collection[str]] | None = None) -> None:
        """Takes for each of the config's tasks the rewards that are meant to stay low."""
        self._penalties = penalties or {}
        self._tasks: dict[str, TaskHistory] = {}
        self._run = RunHistory(self._tasks, self._penalties.keys())
        self._scores: dict[tuple[str, str | None], ScoreSubject] = {}  # by evaluation set and reward
        self._of_evaluations: dict[str, dict[_Key, Symptom]] = {}  # by set, until its next evaluation
        self._active: dict[_Key, Line] = {}
        self._told: dict[str, _Told] = {}  # by kind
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

    def go_on_with(self, warnings: list[Line], step: int) -> None:
        """Takes over the warnings from before a resume or a rollback to this step, so that they keep their dates."""
        if self._penalties:  # a resume may have removed a sick task
            warnings = [warning for warning in warnings if warning["task"] in (None, *self._penalties)]
        self._active = {_Key(warning["name"], warning["task"]): warning for warning in warnings}
        for notice in by_kind(warnings):
            self._note_as_told(notice, step)
            log.warning("Since step %d: %s", notice.warnings[0]["step"], notice.text)

    def check(self, metrics: Line, groups: Iterable[Group] = ()) -> list[Notice]:
        """Takes in a step, and returns what it has logged."""
        self._add_step(metrics)
        self._groups = list(groups)
        return self._update(metrics["step"])

    def check_evaluation(self, lines: list[Line]) -> list[Notice]:
        """Takes in an evaluation's line for each set, and returns what it has logged."""
        self._add_evaluation(lines)
        return self._update(lines[0]["step"])

    def tell_the_rest(self, step: int) -> list[Notice]:
        """Logs the warnings that are held back as their kind was logged lately, and returns them. The run is ending."""
        return self._tell(by_kind(self._active.values()), step)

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
        for place in self._run.places_in_the_mix:
            for symptom in diagnose(OF_A_PLACE_IN_THE_MIX, [place]):
                found[_Key(symptom.name, place.name)] = symptom
        for symptom in self._run.symptoms():
            found[_Key(symptom.name, None)] = symptom
        for of_set in self._of_evaluations.values():
            found |= of_set
        return found

    def _update(self, step: int) -> list[Notice]:
        """Replaces the active warnings. Logs those that are news, once for each kind, and returns them."""
        if not self._run.count:
            return []
        self._active = {key: self._warning(key, symptom, step) for key, symptom in self._symptoms().items()}
        active = by_kind(self._active.values())
        for kind in self._told.keys() - {notice.kind for notice in active}:
            if step + 1 >= self._told[kind].quiet_until:  # if it comes back, that is news
                del self._told[kind]
        due = [notice for notice in active if step >= self._told.get(notice.kind, _Told()).quiet_until]
        return self._tell(due, step)

    def _tell(self, notices: list[Notice], step: int) -> list[Notice]:
        """Logs each notice for those of its tasks that it has not been logged for. Returns what it has logged."""
        logged = []
        for notice in notices:
            told = self._told.get(notice.kind, _Told())
            news = Notice([warning for warning in notice.warnings if warning["task"] not in told.tasks])
            if news.warnings:
                self._note_as_told(news, step)
                log.warning("Step %d: %s", step, news.text)
                logged.append(news)
        return logged

    def _note_as_told(self, notice: Notice, step: int) -> None:
        told = self._told.setdefault(notice.kind, _Told())
        told.quiet_until = step + _QUIET_STEPS
        told.tasks.update(warning["task"] for warning in notice.warnings)

    def _warning(self, key: _Key, symptom: Symptom, step: int) -> Line:
        """Returns the warning as the status lists it. One that goes on keeps its first step, time and episodes."""
        message = symptom.message
        is_mix = len(self._penalties) > 1 or len(self._tasks) > 1
        if key.task and is_mix:
            message = f"In the task {key.task}: {message}"
        wording = {"name": key.name, "kind": symptom.kind, "message": message}
        if key in self._active:
            return self._active[key] | wording
        time = datetime.now(UTC).isoformat(timespec="seconds")
        episodes = [{"step": step, "group_id": group.id} for group in self._showing(symptom, key.task)]
        return {"task": key.task, "step": step, "time": time, "episodes": episodes} | wording

    def _showing(self, symptom: Symptom, task: str | None) -> list[Group]:
        """Returns the groups of the last step that show the symptom best."""

        def clarity(group: Group) -> tuple[float, float]:
            of_episodes = [symptom.shows_in(episode) for episode in group.episodes]
            return max(of_episodes), fmean(of_episodes)

        groups = [group for group in self._groups if task in (None, group.ref.task) and symptom.is_found_in(group)]
        return sorted(groups, key=clarity, reverse=True)[:_SHOWN_GROUPS]
