"""Words a run's result: each held-out score beside its controls, and how much of the gain is only form."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from grpo.monitor.scoreboard import rescored
from grpo.storage.lines import Line

log = logging.getLogger(__name__)

_SIGMAS = 2
_FEW_SETS = 5  # of so many, the console has every table


@dataclass(frozen=True)
class _Figure:
    """Holds one row of the table."""

    title: str
    value: float
    error: float | None

    def __str__(self) -> str:
        if self.error is None:
            return f"{self.value:.3f}"
        return f"{self.value:.3f} ± {self.error:.3f}"


@dataclass(frozen=True)
class Result:
    """Holds one set's latest score and its controls. Each is None if the run has not measured it."""

    commonest: _Figure | None
    untouched: _Figure | None
    lenient: _Figure | None
    warmed: _Figure | None
    final: _Figure | None

    @classmethod
    def of(cls, by_step: dict[int, Line], untouched: list[Line] | None) -> Self:
        """Takes the set's comparable lines that have a score, and after a warm start any lines from before it."""
        last = by_step[max(by_step)]
        first = by_step.get(0)
        warmed = None
        if untouched is not None:
            warmed = first
            first = next((line for line in untouched if line["set"] == last["set"]), None)
        first = first and rescored(first, like=last)
        warmed = warmed and rescored(warmed, like=last)
        return cls(
            commonest=_figure(
                f"always {last.get('commonest_answer')!r}, the commonest answer", last, "commonest_score"
            ),
            untouched=_figure("the untouched model", first),
            lenient=_figure("the untouched model, read leniently", first, "lenient_score"),
            warmed=_figure("after the warm start", warmed),
            final=_figure(f"after step {last['step']}", last) if last["step"] > 0 else None,
        )

    def remarks(self) -> Iterator[str]:
        """Yields what the controls say of the latest score."""
        final = self.final
        if not final:
            return
        if self.untouched and self.lenient and final.value > self.untouched.value:
            gain = final.value - self.untouched.value
            form = min(self.lenient.value - self.untouched.value, gain)
            yield f"Of the gain of {gain:.3f}, {form:.3f} is only form: answers that were right, but in other words."
        if self.warmed:
            verdict = "beyond" if _differ(final, self.warmed) else "within"
            change = final.value - self.warmed.value
            yield f"RL has changed the warm start's score by {change:+.3f}, which is {verdict} the error."
        for control in filter(None, (self.commonest, self.lenient or self.untouched)):
            if final.value <= control.value or not _differ(final, control):
                yield f"The result does not clearly beat {control.title}."


def log_results(lines: list[Line], untouched: list[Line] | None) -> None:
    """Logs a table for each set. Of many sets, only the log file gets those, and the console gets an overview."""
    trained = _trained_sets(lines)
    are_many = len(trained) > _FEW_SETS
    for table in results_by_set(lines, untouched):
        log.log(logging.DEBUG if are_many else logging.INFO, "%s", table)
    if are_many:
        log.info("%s", _overview({name: Result.of(by_step, untouched) for name, by_step in trained.items()}))


def results_by_set(lines: list[Line], untouched: list[Line] | None) -> list[str]:
    """Returns a table for each set. Takes the comparable evaluations, and any from before a warm start."""
    return [_table(Result.of(by_step, untouched), by_step[max(by_step)]) for by_step in _trained_sets(lines).values()]


def _trained_sets(lines: list[Line]) -> dict[str, dict[int, Line]]:
    """Returns the lines that have a score, by set and by step, for each set in which a trained step has one."""
    by_set: dict[str, dict[int, Line]] = {}
    for line in lines:
        if line["score"] is not None:
            by_set.setdefault(line["set"], {})[line["step"]] = line
    return {name: by_step for name, by_step in by_set.items() if max(by_step) > 0}


def _overview(results: dict[str, Result]) -> str:
    """Returns the mean score of many sets, and the few that have gained least."""
    finals = {name: result.final for name, result in results.items() if result.final}
    starts = {name: result.untouched for name, result in results.items() if result.untouched}
    text = [f"Results on {len(finals):,} sets: the mean score is {fmean(one.value for one in finals.values()):.3f}."]
    if starts:
        gains = {name: finals[name].value - start.value for name, start in starts.items()}
        clear = [gain for name, gain in gains.items() if _differ(finals[name], starts[name])]
        text.append(
            f"The mean gain over the untouched model is {fmean(gains.values()):+.3f}. Sets that have clearly risen: "
            f"{sum(gain > 0 for gain in clear):,}; clearly fallen: {sum(gain < 0 for gain in clear):,}. Least gain:"
        )
        rows = {name: f"{starts[name]} to {finals[name]}" for name in sorted(gains, key=gains.__getitem__)[:_FEW_SETS]}
    else:
        text.append("The lowest:")
        rows = {name: str(finals[name]) for name in sorted(finals, key=lambda name: finals[name].value)[:_FEW_SETS]}
    width = max(map(len, rows))
    text += [f"  {name:<{width}}  {row}" for name, row in rows.items()]
    return "\n".join([*text, "logs/run.log has each set's table, with its controls."])


def _table(result: Result, last: Line) -> str:
    rows = [row for row in (result.commonest, result.untouched, result.lenient, result.warmed, result.final) if row]
    width = max(len(row.title) for row in rows)
    scored_by = " and ".join(last["scored_by"]) or "the reward"
    text = [f"Results on the {last['prompts']:,} prompts of {last['set']}, by {scored_by}, with standard errors:"]
    text += [f"  {row.title:<{width}}  {row}" for row in rows]
    return "\n".join([*text, *result.remarks()])


def _figure(title: str, line: Line | None, key: str = "score") -> _Figure | None:
    if not line or line.get(key) is None:
        return None
    return _Figure(title, line[key], line[f"{key}_stderr"])


def _differ(a: _Figure, b: _Figure) -> bool:
    if a.error is None or b.error is None:
        return False
    return abs(a.value - b.value) > _SIGMAS * math.hypot(a.error, b.error)
