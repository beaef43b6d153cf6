"""Decides which of a reward's or an environment's failures a run survives."""

import logging
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from grpo.config import AgentConfig, RewardConfig
from grpo.errors import RunError, shorten
from grpo.types import Group
from grpo.workers.job import Job
from grpo.workers.wire import Outcome

log = logging.getLogger(__name__)

_WINDOW = 100
_FIRST_GROUPS = 4
_LOGGED_CHARACTERS = 20_000  # of a failure that the run survives


@dataclass(frozen=True)
class Failure:
    """Describes a call of the users' code that failed."""

    outcome: Outcome
    report: str  # what went wrong, and the call's input


class FailureBudget:
    """Ends the run when too many calls fail. It counts groups, so a bad row weighs the same as one call or eight."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._recent_shares: deque[float] = deque(maxlen=_WINDOW)
        self._first_groups_failed = 0
        self._failures = 0  # that the run has survived
        self._open: Counter[str] = Counter()  # the groups being scored, by subset of the data
        self._failed_prompts: dict[str, set[int]] = {}  # by subset, until a call has worked on that subset
        self._worked: set[str] = set()  # the subsets on which a call has worked; "" stands for any of one row
        self._last_failure = ""

    def failure(self, outcome: Outcome, group: Group, label: str, texts: list[Any]) -> Failure:
        """Describes a call that failed on these texts of the model. Raises for a bad result, which is a bug."""
        prompt = group.prompt.as_in_the_row if isinstance(self._job.config, AgentConfig) else group.prompt.content
        given = (
            f"Its input was row {group.ref.prompt_id} (from 0):\n"
            f"  prompt: {shorten(repr(prompt), 500)}\n"
            f"  columns: {shorten(repr(group.prompt.columns), 500)}\n"
            f"  {label}: {shorten(repr(texts), 1500)}"
        )
        detail = outcome.detail.rstrip()
        report = f"{detail}\n{given}" if detail else given
        if outcome.kind == "bad result":
            raise RunError(f"The {self._job.title} {report}")
        return Failure(outcome, report)

    def begin(self, subset: str) -> None:
        self._open[subset] += 1

    def end(self, subset: str, size: int, prompt_id: int, failure: Failure | None) -> None:
        """Raises if a subset's prompts only ever fail. A small one would stay within the budget, and go untrained."""
        self._open -= Counter([subset])
        if failure is None:
            self._worked.add(subset if size > 1 else "")
            self._failed_prompts.pop(subset, None)
            return
        self._last_failure = failure.report
        if size > 1 and subset not in self._worked:  # one row alone is a bad row, and within the budget
            failed = self._failed_prompts.setdefault(subset, set())
            failed.add(prompt_id)
            if len(failed) >= min(size, _FIRST_GROUPS) and not self._open[subset]:  # failures tend to finish first
                raise RunError(
                    f"The {self._job.title} has failed on each of the {len(failed)} prompts of {subset} that it has "
                    f"had. Mend it, or have it return None for what it can't score.\n{self._last_failure}"
                )

    def check_has_worked(self) -> None:
        """Raises if every call has failed, in a run too short for the other limits."""
        if self._last_failure and not self._worked:
            raise RunError(f"The {self._job.title} failed on every group of the run. Mend it.\n{self._last_failure}")

    def record(self, number: int, failed_share: float, failure: Failure | None) -> None:
        """Records a group's share of failures, and its last failure. Raises if over budget.

        `number` counts groups from 0 as they start. Failures tend to finish first, so that order would overstate them.
        """
        self._recent_shares.append(failed_share)
        if number < _FIRST_GROUPS and failed_share == 1:
            self._first_groups_failed += 1
        if failure is None:
            return
        if excess := self._excess():
            what = self._what_happened(failure.outcome)
            cure = self._cure(failure.outcome)
            raise RunError(f"The {self._job.title} {excess}; on the last it {what}. {cure}\n{failure.report}")
        self._failures += 1
        self._log(failure)

    def _excess(self) -> str | None:
        """Says how the failures have gone over the budget, if they have."""
        if self._first_groups_failed == _FIRST_GROUPS:
            return f"failed on all of its first {_FIRST_GROUPS} groups"
        failed = sum(self._recent_shares)
        if failed > self._job.config.max_failure_share * _WINDOW:
            groups = len(self._recent_shares)
            return f"failed on {failed:g} of its last {groups} groups, over {self._job.key}.max_failure_share"
        return None

    def _what_happened(self, outcome: Outcome) -> str:
        if outcome.kind == "timed out":
            return f"timed out after {self._job.config.timeout:g} s"
        return "lost an episode" if outcome.kind == "lost" else outcome.kind

    def _cure(self, outcome: Outcome) -> str:
        key = self._job.key
        is_reward = isinstance(self._job.config, RewardConfig)
        if outcome.kind != "timed out":
            return "Mend it, or have it return None for what it can't score." if is_reward else "Mend it."
        if is_reward:
            return f"Raise {key}.timeout, or give such calls a score with {key}.on_timeout."
        return f"Raise {key}.timeout."

    def _log(self, failure: Failure) -> None:
        outcome = failure.outcome
        what = self._what_happened(outcome)
        log.debug("The %s %s.\n%s", self._job.title, what, shorten(failure.report, _LOGGED_CHARACTERS))
        if self._failures.bit_count() == 1:  # warn of the 1st, 2nd, 4th and so on, to avoid a flood
            exception = f" ({shorten(outcome.detail.splitlines()[-1], 200)})" if outcome.kind == "raised" else ""
            message = "The %s %s%s. That makes %d so far; a run keeps each in logs/run.log."
            log.warning(message, self._job.title, what, exception, self._failures)
