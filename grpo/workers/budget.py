"""Decides which of a reward's, an environment's or an agent's failures a run survives."""

import itertools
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
# Episodes in a row. Where one in twenty gets through, so many fail at the start of one run in 700. Once any has got
# through it counts groups, since a long run will meet a few prompts in a row on which the model always fails.
_ALWAYS = 128
_REMEMBERED_GROUPS = 10_000
_LOGGED_CHARACTERS = 20_000  # of a failure that the run survives
_RECORDED_CHARACTERS = 2000  # of the same, in its episode's record
_IF_THE_MODEL_IS_TO_BLAME = "If the model's answers are to blame, have it learn their form first, in a warm start."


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
        self._wholly_failed: dict[int, int] = {}  # by a group's number, its episodes, if every one of them failed

    def describe(self, outcome: Outcome) -> str:
        """Returns a failure as its episode's record has it. A long one keeps its end, which names the error."""
        detail = outcome.detail.strip()
        if len(detail) > _RECORDED_CHARACTERS:
            detail = f"...{detail[-_RECORDED_CHARACTERS:]}"
        return f"The {self._job.title} {self._what_happened(outcome)}.\n{detail}".rstrip()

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
            raise self._end_of_the_run(excess, failure)
        self.log(failure)

    def record_streak(self, number: int, episodes: int, failure: Failure | None) -> None:
        """Takes a group's last failure if all of its episodes failed, penalised or not. Raises if they always do.

        `episodes` are those that count. A group with none neither lengthens a streak nor breaks it.
        """
        if failure is None:
            self._worked.add("")
            return
        self._last_failure = failure.report
        failed = self._wholly_failed
        failed[number] = episodes
        if len(failed) > _REMEMBERED_GROUPS:
            del failed[next(iter(failed))]
        earlier = itertools.takewhile(failed.__contains__, itertools.count(number, -1))
        later = itertools.takewhile(failed.__contains__, itertools.count(number + 1))
        sizes = [failed[neighbour] for neighbour in (*earlier, *later) if failed[neighbour]]
        in_a_row = len(sizes) if self._worked else sum(sizes)
        if in_a_row >= _ALWAYS:
            unit = "groups" if self._worked else "episodes"
            raise self._end_of_the_run(f"failed on {in_a_row} {unit} in a row", failure, _IF_THE_MODEL_IS_TO_BLAME)

    def _end_of_the_run(self, excess: str, failure: Failure, other_cure: str = "") -> RunError:
        what = self._what_happened(failure.outcome)
        cure = f"{self._cure(failure.outcome)} {other_cure}".rstrip()
        return RunError(f"The {self._job.title} {excess}; on the last it {what}. {cure}\n{failure.report}")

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

    def log(self, failure: Failure, consequence: str = "") -> None:
        """Logs a failure that the run survives."""
        self._failures += 1
        outcome = failure.outcome
        what = self._what_happened(outcome)
        log.debug("The %s %s.\n%s", self._job.title, what, shorten(failure.report, _LOGGED_CHARACTERS))
        if self._failures.bit_count() == 1:  # warn of the 1st, 2nd, 4th and so on, to avoid a flood
            exception = f" ({_exception_in(outcome.detail)})" if outcome.kind == "raised" else ""
            happened = f"The {self._job.title} {what}{exception}. {consequence}".rstrip()
            log.warning("%s That makes %d so far; a run keeps each in logs/run.log.", happened, self._failures)


def _exception_in(traceback: str) -> str:
    """Returns the line that names the exception, and the last line, if that is a cure which was added to it.

    A message may go on for more lines, as pydantic's do. Those end with an indented one.
    """
    _, has_a_frame, after_the_frame = traceback.rpartition('\n  File "')
    lines = after_the_frame.splitlines()[1:] if has_a_frame else []
    last = traceback.splitlines()[-1]
    naming = next((line for line in lines if line[:1].strip()), last)
    shown = [naming, last] if last != naming and last[:1].strip() else [naming]
    return " ".join(shorten(line, 200) for line in shown)
