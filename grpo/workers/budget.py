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
    outcome: Outcome
    report: str  # what went wrong, and the call's input


class FailureBudget:
    """Ends the run when too many calls fail. It counts groups, so a bad row weighs the same as one call or eight."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._recent_shares: deque[float] = deque(maxlen=_WINDOW)
        self._first_groups_failed = self._failures = 0
        # By subset of the data: the groups being scored, and until one has worked, the prompts that have failed.
        self._open: Counter[str] = Counter()
        self._failed_prompts: dict[str, set[int]] = {}
        self._worked: set[str] = set()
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
        report = "\n".join(filter(None, (outcome.detail.rstrip(), given)))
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
            (failed := self._failed_prompts.setdefault(subset, set())).add(prompt_id)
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
        self._first_groups_failed += number < _FIRST_GROUPS and failed_share == 1
        if failure is None:
            return
        outcome, config, key, title = failure.outcome, self._job.config, self._job.key, self._job.title
        is_reward = isinstance(config, RewardConfig)
        what = "lost an episode" if outcome.kind == "lost" else str(outcome.kind)
        cure = "Mend it, or have it return None for what it can't score." if is_reward else "Mend it."
        if outcome.kind == "timed out":
            what = f"timed out after {config.timeout:g} s"
            cure = f"Raise {key}.timeout{f', or give such calls a score with {key}.on_timeout' * is_reward}."
        if self._first_groups_failed == _FIRST_GROUPS:
            lead = f"failed on all of its first {_FIRST_GROUPS} groups"
        elif (failed := sum(self._recent_shares)) > config.max_failure_share * _WINDOW:
            lead = f"failed on {failed:g} of its last {len(self._recent_shares)} groups, over {key}.max_failure_share"
        else:
            self._failures += 1
            log.debug("The %s %s.\n%s", title, what, shorten(failure.report, _LOGGED_CHARACTERS))
            if self._failures.bit_count() == 1:  # warn of the 1st, 2nd, 4th and so on, to avoid a flood
                last = f" ({shorten(outcome.detail.splitlines()[-1], 200)})" if outcome.kind == "raised" else ""
                message = "The %s %s%s. That makes %d so far; a run keeps each in logs/run.log."
                log.warning(message, title, what, last, self._failures)
            return
        raise RunError(f"The {title} {lead}; on the last it {what}. {cure}\n{failure.report}")
