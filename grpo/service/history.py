"""Turns a run's metrics, however many steps they cover, into curves of a bounded size."""

import bisect
import math
import secrets
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

from grpo.storage.lines import Line, Tail
from grpo.storage.paths import RunPaths

_POINTS = 800
# A mean over many steps would hide these metrics' spikes, so their maximum is kept too.
_SPIKY = ("grad_norm", "logprob_gap", "staleness_max", "completion_tokens_max")
# Of each task. A mix may have hundreds, so the page gets only what it draws.
_OF_A_TASK = ("reward", "rewards", "completion_tokens", "truncated_share", "flat_share", "penalized_share", "groups")


def columns(lines: list[Line], prefix: str = "") -> Iterator[tuple[str, list[float]]]:
    """Yields each metric's flat name, such as rewards/brevity, and its values. Row by row is several times slower."""
    for key in dict.fromkeys(chain.from_iterable(lines)):
        name = f"{prefix}{key}"
        values = [line[key] for line in lines if line.get(key) is not None]
        if not values:
            continue
        if isinstance(values[0], dict):
            yield from columns(values, f"{name}/")
        elif isinstance(values[0], int | float) and name != "step":
            yield name, values


def nest_by_set(line: Line) -> Line:
    """Nests an evaluation's metrics under its set, so that they get names like eval/holdout/reward."""
    metrics = {key: value for key, value in line.items() if key != "step"}
    return {"step": line["step"], "eval": {line["set"]: metrics}}


def _as_drawn(line: Line) -> Line:
    tasks = {name: {key: own.get(key) for key in _OF_A_TASK} for name, own in line.get("tasks", {}).items()}
    return line | {"tasks": tasks}


def _counts_groups(name: str) -> bool:
    return name.startswith("tasks/") and name.split("/")[2:] == ["groups"]


class _Point:
    def __init__(self) -> None:
        self.steps = 0
        self.step = 0  # the last step that the point covers
        self.sums: dict[str, tuple[float, int]] = {}  # each metric's total, and the number of values in it
        self.peaks: dict[str, float] = {}

    def add(self, step: int, steps: int, sums: dict[str, tuple[float, int]], peaks: dict[str, float]) -> None:
        self.step = step
        self.steps += steps
        for name, (total, count) in sums.items():
            before, counted = self.sums.get(name, (0, 0))
            self.sums[name] = before + total, counted + count
        for name, peak in peaks.items():
            self.peaks[name] = max(peak, self.peaks.get(name, peak))

    def values(self) -> dict[str, float]:
        # A step's line may lack a task, which then had no groups.
        means = {
            name: total / (self.steps if _counts_groups(name) else count) for name, (total, count) in self.sums.items()
        }
        return means | {f"peak/{name}": peak for name, peak in self.peaks.items()}


class Curves:
    """Holds each metric in at most 800 points. A point is the mean over `width` steps, which doubles as needed."""

    def __init__(self) -> None:
        self.width = 1
        self._points: dict[int, _Point] = {}

    def add(self, lines: list[Line]) -> None:
        for key, grouped in groupby(lines, lambda line: self._key(line["step"])):
            in_point = list(grouped)
            found = dict(columns(in_point))
            sums = {name: (sum(values), len(values)) for name, values in found.items()}
            peaks = {name: max(found[name]) for name in _SPIKY if name in found}
            point = self._points.setdefault(key, _Point())
            point.add(in_point[-1]["step"], len(in_point), sums, peaks)
        while len(self._points) > _POINTS:
            self._double_width()

    def _double_width(self) -> None:
        narrow_points = self._points.values()
        self.width *= 2
        self._points = {}
        for narrow in narrow_points:
            wide = self._points.setdefault(self._key(narrow.step), _Point())
            wide.add(narrow.step, narrow.steps, narrow.sums, narrow.peaks)

    def view(self, known_step: int = 0, known_width: int = 0) -> dict[str, Any]:
        """Returns the points that a reader at `known_step` lacks. They follow the first `kept` of those that it has."""
        keys = list(self._points)
        kept = bisect.bisect_left(keys, self._key(known_step)) if known_width == self.width else 0
        points = [self._points[key] for key in keys[kept:]]
        rows = [point.values() for point in points]
        names = dict.fromkeys(chain.from_iterable(rows))
        return {
            "width": self.width,
            "kept": kept,
            "steps": [point.step for point in points],
            "series": {name: [row.get(name) for row in rows] for name in names},
        }

    def _key(self, step: int) -> int:
        return (step - 1) // self.width


class History:
    """Builds a run's curves from metrics.jsonl, eval.jsonl and warm_start.jsonl."""

    def __init__(self, paths: RunPaths) -> None:
        files = {"training": paths.metrics, "evaluation": paths.eval_scores, "warm_start": paths.warm_start_metrics}
        self.tails = {kind: Tail(file) for kind, file in files.items()}
        self.curves = {kind: Curves() for kind in files}
        self.evaluations: dict[str, list[Line]] = {}  # by set
        self.edition = secrets.token_hex(8)  # it changes when points that a reader may have are taken back

    def read_more(self, step: int) -> dict[str, list[Line]]:
        """Adds the next chunk of each file to the curves, up to `step`, and returns the new lines of each."""
        new = {}
        for kind, tail in self.tails.items():
            lines = tail.read(math.inf if kind == "warm_start" else step)  # a warm start counts steps of its own
            new[kind] = lines
            if tail.restarted:
                self.curves[kind] = Curves()
                self.edition = secrets.token_hex(8)
            if kind == "evaluation":
                self._add_evaluations(lines, tail.restarted)
            else:
                self.curves[kind].add(list(map(_as_drawn, lines)))
        return new

    def _add_evaluations(self, lines: list[Line], anew: bool) -> None:
        if anew:
            self.evaluations = {}
        for line in lines:
            self.evaluations.setdefault(line["set"], []).append(line)
        self.curves["evaluation"].add(list(map(nest_by_set, lines)))
