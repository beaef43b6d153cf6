"""Keeps the console short in a mix of many tasks, each of which logs the same few things. The log file has them all."""

import logging
from collections import Counter

FEW_TASKS = 5  # of so many, the console shows everything

_SHOWN_OF_A_KIND = 2
_LOGGERS_OF_TASKS = (
    "grpo.data.",
    "grpo.envs.",
    "grpo.rollout.task",
    "grpo.rollout.scorer",
    "grpo.workers.",
    "grpo.orchestrator.resume",
)


class Repeats(logging.Filter):
    """Holds back all but the first few of the lines that one place in the tasks' code logs."""

    def __init__(self) -> None:
        super().__init__()
        self._seen = Counter[tuple[str, int]]()  # by file and line
        self._held_back = Counter[int]()  # by level

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith(_LOGGERS_OF_TASKS):
            return True
        place = (record.pathname, record.lineno)
        self._seen[place] += 1
        if self._seen[place] <= _SHOWN_OF_A_KIND:
            return True
        self._held_back[record.levelno] += 1
        return False

    def start_again(self) -> Counter[int]:
        """Lets each kind of line be shown again. Returns how many of each level were held back."""
        held_back = self._held_back
        self._seen = Counter()
        self._held_back = Counter()
        return held_back
