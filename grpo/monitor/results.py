"""Words a run's result: each held-out score beside its controls, and how much of the gain is only form."""

import math
from dataclasses import dataclass

from grpo.storage.lines import Line

_SIGMAS = 2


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


def results_by_set(lines: list[Line], untouched: list[Line] | None) -> list[str]:
    """Returns a table for each set. Takes the comparable evaluations, and any from before a warm start."""
    tables = []
    for name in dict.fromkeys(line["set"] for line in lines):
        by_step = {line["step"]: line for line in lines if line["set"] == name and line["score"] is not None}
        if not any(step > 0 for step in by_step):  # no trained step has a score
            continue
        last = by_step[max(by_step)]
        if untouched is None:
            tables.append(_table(by_step.get(0), None, last))
        else:
            first = next((line for line in untouched if line["set"] == name), None)
            tables.append(_table(first, by_step.get(0), last))
    return tables


def _table(first: Line | None, warmed: Line | None, last: Line) -> str:
    commonest = _figure(f"always {last.get('commonest_answer')!r}, the commonest answer", last, "commonest_score")
    untouched = _figure("the untouched model", first)
    lenient = _figure("the untouched model, read leniently", first, "lenient_score")
    after_warm_start = _figure("after the warm start", warmed)
    final = _figure(f"after step {last['step']}", last)
    assert final

    rows = [row for row in (commonest, untouched, lenient, after_warm_start, final) if row]
    width = max(len(row.title) for row in rows)
    scored_by = " and ".join(last["scored_by"]) or "the reward"
    text = [f"Results on the {last['prompts']:,} prompts of {last['set']}, by {scored_by}, with standard errors:"]
    text += [f"  {row.title:<{width}}  {row}" for row in rows]
    if untouched and lenient and final.value > untouched.value:
        gain = final.value - untouched.value
        form = min(lenient.value - untouched.value, gain)
        text.append(f"Of the gain of {gain:.3f}, {form:.3f} is only form: answers that were right, but in other words.")
    if after_warm_start:
        verdict = "beyond" if _differ(final, after_warm_start) else "within"
        change = final.value - after_warm_start.value
        text.append(f"RL has changed the warm start's score by {change:+.3f}, which is {verdict} the error.")
    for control in filter(None, (commonest, lenient or untouched)):
        if final.value <= control.value or not _differ(final, control):
            text.append(f"The result does not clearly beat {control.title}.")
    return "\n".join(text)


def _figure(title: str, line: Line | None, key: str = "score") -> _Figure | None:
    if not line or line.get(key) is None:
        return None
    return _Figure(title, line[key], line[f"{key}_stderr"])


def _differ(a: _Figure, b: _Figure) -> bool:
    if a.error is None or b.error is None:
        return False
    return abs(a.value - b.value) > _SIGMAS * math.hypot(a.error, b.error)
