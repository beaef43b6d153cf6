"""Decides which of a reward's or an environment's failures a run survives."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from grpo.config import EnvironmentConfig, RewardConfig
from grpo.errors import RunError, shorten
from grpo.types import Prompt
from grpo.workers.wire import Outcome
from grpo.workers.worker import Service

log = logging.getLogger(__name__)

_WINDOW = 100
_FIRST_GROUPS = 4


@dataclass(frozen=True)
class Job:
    """Says what a pool runs: one reward, or the environment."""

    title: str  # as in "reward brevity"
    key: str  # its place in the config
    config: RewardConfig | EnvironmentConfig
    load: Callable[[], Service]  # pickled, and called in each worker


class FailureBudget:
    """Ends the run when too many calls fail. It counts groups, so a bad row weighs the same as one call or eight."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._recent_shares: deque[float] = deque(maxlen=_WINDOW)
        self._first_groups_failed = self._failures = 0

    def record(self, number: int, failed_share: float, failure: tuple[Outcome, str] | None) -> None:
        """Records a group's share of failures, and its last failure with that call's input. Raises if over budget.

        `number` counts groups from 0 as they start. Failures tend to finish first, so that order would overstate them.
        """
        self._recent_shares.append(failed_share)
        self._first_groups_failed += number < _FIRST_GROUPS and failed_share == 1
        if failure is None:
            return
        (outcome, call_input), config, key, title = failure, self._job.config, self._job.key, self._job.title
        is_reward = isinstance(config, RewardConfig)
        what = "lost an episode" if outcome.kind == "lost" else str(outcome.kind)
        cure = "Mend it, or have it return None for what it can't score." if is_reward else "Mend it."
        if outcome.kind == "timed out":
            what = f"timed out after {config.timeout:g} s"
            cure = f"Raise {key}.timeout{f', or give such calls a score with {key}.on_timeout' * is_reward}."
        report = "\n".join(part for part in (outcome.detail.rstrip(), call_input) if part)
        if self._first_groups_failed == _FIRST_GROUPS:
            lead = f"failed on all of its first {_FIRST_GROUPS} groups"
        elif (failed := sum(self._recent_shares)) > config.max_failure_share * _WINDOW:
            lead = f"failed on {failed:g} of its last {len(self._recent_shares)} groups, over {key}.max_failure_share"
        else:
            self._failures += 1
            log.debug("The %s %s.\n%s", title, what, report)
            if self._failures.bit_count() == 1:  # warn of the 1st, 2nd, 4th and so on, to avoid a flood
                last = f" ({shorten(outcome.detail.splitlines()[-1], 200)})" if outcome.kind == "raised" else ""
                message = "The %s %s%s. That makes %d so far; logs/run.log has each one."
                log.warning(message, title, what, last, self._failures)
            return
        raise RunError(f"The {title} {lead}; on the last it {what}. {cure}\n{report}")


def describe_input(row: int, prompt: Prompt, label: str, texts: list[str]) -> str:
    return (
        f"Its input was row {row} (from 0):\n"
        f"  prompt: {shorten(repr(prompt.content), 500)}\n"
        f"  columns: {shorten(repr(prompt.columns), 500)}\n"
        f"  {label}: {shorten(repr(texts), 1500)}"
    )
