"""Keeps the history of some figures, and has the tests of a share and of a trend that all diagnoses use.

A *series* is one key of a history's lines, such as `entropy`. A line in which it is missing or None does not count.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from grpo.storage.lines import Line

SHORT = 5  # steps, for what is plain in every batch
LONG = 10  # steps, for what must stand out from the noise of batches
RECENT = 20  # steps, for the figures of the whole run
_REMEMBERED = 40  # steps
_SIGMAS = 3


class History:
    """Holds the first lines and the latest lines of something that has a line of figures for each step."""

    def __init__(self, name: str = "", is_sample: bool = False) -> None:
        """If `is_sample`, a single line is enough to judge a share by."""
        self.name = name
        self.is_sample = is_sample
        self.count = 0
        self.peak: list[Line] = []  # the best lines so far, if a subclass keeps them
        self._first: list[Line] = []
        self._latest: deque[Line] = deque(maxlen=_REMEMBERED)

    def append(self, line: Line) -> None:
        self.count += 1
        self._latest.append(line)
        if len(self._first) < LONG:
            self._first.append(line)

    def first(self, steps: int) -> list[Line]:
        return self._first[:steps]

    def latest(self, steps: int = _REMEMBERED) -> list[Line]:
        return list(self._latest)[-steps:]


@dataclass(frozen=True)
class Level:
    """Holds the mean of a series over some steps, and the standard error of that mean if it is known."""

    mean: float
    error: float | None

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Self | None:
        """Returns None if no value is known. Fewer than three values say too little about their noise."""
        known = [value for value in values if value is not None]
        if not known:
            return None
        mean = fmean(known)
        if len(known) < 3:
            return cls(mean, None)
        deviation = math.hypot(*(value - mean for value in known)) / math.sqrt(len(known) - 1)
        return cls(mean, deviation / math.sqrt(len(known)))

    def is_clearly_above(self, other: "Level") -> bool:
        """Says whether this mean is higher by more than the noise of both explains."""
        if self.error is None or other.error is None:
            return False
        return self.mean - other.mean > _SIGMAS * math.hypot(self.error, other.error) + 1e-9


def level(lines: list[Line], series: str) -> Level | None:
    """Returns the level of a series in these lines. A single line may bring its own error, as an evaluation does."""
    if len(lines) == 1 and f"{series}_stderr" in lines[0]:
        return Level(lines[0][series], lines[0][f"{series}_stderr"])
    return Level.of(line.get(series) for line in lines)


@dataclass(frozen=True)
class Evidence:
    """Holds what a test has found, for the warning to quote."""

    now: float  # the mean of the latest steps
    steps: int  # that went into that mean
    then: float | None = None  # the mean that a trend began at


@dataclass(frozen=True)
class Above:
    """Tests whether a series, most often a share, is above a limit on average over the latest steps."""

    limit: float
    steps: int
    after: int | None = None  # the steps that the history must have; by default, `steps`

    def __call__(self, history: History, series: str) -> Evidence | None:
        if history.count < (self.after or self.steps) and not history.is_sample:
            return None
        lines = history.latest(self.steps)
        now = level(lines, series)
        if now is None or now.mean <= self.limit:
            return None
        return Evidence(now.mean, len(lines))


@dataclass(frozen=True)
class Trend:
    """Tests whether the mean of the latest steps has moved past `times` * an earlier mean + `plus`."""

    since: Callable[[History], list[Line]]  # gives the earlier lines
    times: float = 1.0
    plus: float = 0.0
    limit: float | None = None  # that the latest mean must be past as well
    beyond_noise: bool = False  # the move must also be more than the noise explains
    steps: int = LONG
    after: int = SHORT + LONG  # the steps that the history must have

    def __call__(self, history: History, series: str) -> Evidence | None:
        if history.count < self.after:
            return None
        lines = history.latest(self.steps)
        now = level(lines, series)
        then = level(self.since(history), series)
        if now is None or then is None:
            return None
        if not self._is_past(now.mean, self.times * then.mean + self.plus):
            return None
        if self.limit is not None and not self._is_past(now.mean, self.limit):
            return None
        if self.beyond_noise and not (now.is_clearly_above(then) or then.is_clearly_above(now)):
            return None
        return Evidence(now.mean, len(lines), then.mean)

    def _is_past(self, value: float, bound: float) -> bool:
        raise NotImplementedError


class Rises(Trend):
    """Tests for a trend upwards."""

    def _is_past(self, value: float, bound: float) -> bool:
        return value > bound


class Falls(Trend):
    """Tests for a trend downwards."""

    def _is_past(self, value: float, bound: float) -> bool:
        return value < bound
