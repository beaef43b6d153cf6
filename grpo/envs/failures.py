"""Decides what a failure of an agent or an environment costs: a penalty, the episode, or the run.

the failure comes                       the episode is   the run ends
after the model has answered            penalised        if no episode of training gets through
before that, or with `on_error: drop`   dropped          past `max_failure_share`
of something that others use too        dropped          past `max_failure_share`
of a worker or a node that was lost     dropped          if nothing is left to train on
"""

import itertools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal

from grpo.types import EVALUATION_EPOCH, Episode, Fate, Group
from grpo.workers.budget import Failure
from grpo.workers.executor import Runner
from grpo.workers.wire import Outcome


@dataclass(frozen=True)
class Ending:
    """Says how the users' code has ended an episode."""

    episode: Episode
    answers: list[Any]  # of the model, which that code was given
    failure: Outcome | None
    failure_to_close: Outcome | None = None  # which costs the episode nothing


class Failures:
    """Marks the failed episodes of one task's agent or environment, counts them, and keeps them within its budget."""

    def __init__(self, runner: Runner, on_error: Literal["penalize", "drop"]) -> None:
        self._budget = runner.budget
        self._on_error = on_error
        self._failures_key = f"{runner.job.role}_failures"
        self._timeouts_key = f"{runner.job.role}_timeouts"
        self._counts = Counter[str]()
        self._group_numbers = itertools.count()

    def pop_metrics(self) -> dict[str, int]:
        return {key: self._counts.pop(key, 0) for key in (self._failures_key, self._timeouts_key)}

    def next_group(self) -> int:
        """Returns the number of a group that starts. Failures tend to finish first, so that order would mislead."""
        return next(self._group_numbers)

    def settle(self, number: int, group: Group, endings: list[Ending]) -> None:
        """Penalises or drops each episode that has failed. Raises if the run can't go on."""
        dropped: list[Failure] = []
        penalized: list[Failure] = []
        for ending in endings:
            outcome = ending.failure or ending.failure_to_close
            if not outcome:
                continue
            failure = self._budget.failure(outcome, group, "the model's answers", ending.answers)
            if ending.episode.cut_by:  # a parser's error does not say why the text has no end
                cut = f"The episode was cut by {ending.episode.cut_by}."
                failure = replace(failure, report=f"{failure.report}\n{cut}")
            if outcome.kind == "timed out":
                self._counts[self._timeouts_key] += 1
            if ending.failure:
                self._counts[self._failures_key] += 1
                self._mark(ending.episode, outcome)
            if not ending.failure or outcome.kind == "lost":
                self._budget.log(failure)
            elif ending.episode.is_penalized:
                self._budget.log(failure, "The episode is penalised.")
                penalized.append(failure)
            else:
                dropped.append(failure)
        self._budget.record(number, len(dropped) / len(endings), dropped[-1] if dropped else None)
        failed = dropped + penalized
        # An evaluation's set may be harder than any training, and the model before its warm start may fail on all.
        counted = 0 if group.ref.epoch == EVALUATION_EPOCH else len(endings)
        self._budget.record_streak(number, counted, failed[-1] if len(failed) == len(endings) else None)

    def _mark(self, episode: Episode, outcome: Outcome) -> None:
        episode.error = self._budget.describe(outcome)
        is_its_doing = bool(episode.completions) and outcome.kind != "lost" and not outcome.is_blameless
        if is_its_doing and self._on_error == "penalize":
            episode.is_penalized = True
        else:
            episode.fate = Fate.FAILED
