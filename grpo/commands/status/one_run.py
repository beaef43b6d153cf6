"""Prints the status of one run, for people or as JSON."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from grpo.commands.status.evaluation import SetScores, scores_by_set
from grpo.commands.status.table import NOTHING, laid_out, screen_width
from grpo.monitor.console import printable
from grpo.monitor.notices import by_kind
from grpo.service.summary import summary_of
from grpo.service.view import explaining_read_errors
from grpo.storage.paths import RunPaths
from grpo.storage.secret import link_to

Status = dict[str, Any]

_FIGURES = {"reward": "{:.3f}", "completion_tokens": "{:.0f}", "entropy": "{:.3f}", "tokens_per_second": "{:,.0f}"}
_MOST_SETS = 12  # so that the status of a large mix stays a screenful
_INDENT = 14  # of the text beside a label


@explaining_read_errors()
def print_status(run_dir: Path, as_json: bool) -> None:
    status = summary_of(run_dir)
    sets = scores_by_set(RunPaths(run_dir), status)
    if as_json:
        print(json.dumps(with_evaluation(status, sets), indent=1))
        return
    lines = [_headline(run_dir, status)]
    for label, text in _details(run_dir, status, sets):
        if text:
            indented = f"\n{'':<{_INDENT}}".join(text.split("\n"))
            lines.append(f"  {label}".ljust(_INDENT) + indented)
    print(printable("\n".join(lines)))


def with_evaluation(status: Status, sets: dict[str, SetScores]) -> Status:
    return status | {"evaluation": {name: asdict(scores) for name, scores in sets.items()}}


def warm_start_progress(status: Status) -> str | None:
    """Returns how far the warm start has come, if the run is still in it or ended in it."""
    done = status.get("warm_start_step")
    if status["step"] or not done or done == status["warm_start_steps"]:
        return None
    return f"{done:,} of {status['warm_start_steps']:,}"


def _headline(run_dir: Path, status: Status) -> str:
    headline = f"{run_dir}: {status['state']} at step {status['step']:,} of {status['steps']:,}"
    if status["state"] == "killed":
        return f"{headline}, with no sign of life since {status['updated']}"
    if status["seconds_left"] is not None:
        return f"{headline}, {timedelta(seconds=status['seconds_left'])} left"
    if status["stop_reason"] not in (None, "steps"):
        return f"{headline} ({status['stop_reason']})"
    return headline


def _details(run_dir: Path, status: Status, sets: dict[str, SetScores]) -> Iterator[tuple[str, str | None]]:
    """Yields the label and the text of each row under the headline."""
    if progress := warm_start_progress(status):
        yield "warm start", f"step {progress}"
    metrics = status["metrics"] or {}
    figures = [f"{key} {form.format(metrics[key])}" for key, form in _FIGURES.items() if metrics.get(key) is not None]
    yield "last step", ", ".join(figures)
    yield "evaluation", _evaluation(sets) if sets else "none"
    saved = status["checkpoint_step"]
    yield "checkpoint", f"step {saved:,}" if saved else "none"
    if status["alive"]:
        yield "process", f"{status['pid']} on {status['host']}"
        yield "dashboard", link_to(run_dir, status["url"])
    for notice in by_kind(status["warnings"]):
        yield "warning", notice.text
    for warning in status["recent_warnings"]:
        yield "logged", f"{warning['time']} {warning['message']}"
    if error := status.get("error"):
        yield "error", f"The run failed in its part {error['task']!r}. {error['message']}".rstrip()


def _evaluation(sets: dict[str, SetScores]) -> str:
    if len(sets) <= _MOST_SETS:
        return _table_of(sets)
    lowest_first = sorted(sets, key=lambda name: _latest_score(sets[name]))
    shown = {name: sets[name] for name in lowest_first[:_MOST_SETS]}
    return f"the {_MOST_SETS} of {len(sets)} sets that score lowest; --json has them all\n{_table_of(shown)}"


def _latest_score(scores: SetScores) -> float:
    latest = scores.last or scores.after_warm_start or scores.untrained
    return latest.score if latest else -math.inf


def _table_of(sets: dict[str, SetScores]) -> str:
    """Returns a table with a row for each set, and a column for each moment at which some set has a score."""
    best = [scores.best for scores in sets.values()]
    last = [scores.last for scores in sets.values()]
    best_step = next((score.step for score in best if score), None)
    last_step = next((score.step for score in last if score), None)
    columns = {
        "untrained": [scores.untrained for scores in sets.values()],
        "after warm start": [scores.after_warm_start for scores in sets.values()],
        f"best (step {best_step})": best,
    }
    if last_step != best_step:
        columns[f"last (step {last_step})"] = last
    columns = {heading: column for heading, column in columns.items() if any(column)}

    rows = [["set", *columns, "prompts", "scored by"]]
    for place, (name, scores) in enumerate(sets.items()):
        figures = [str(column[place] or NOTHING) for column in columns.values()]
        rows.append([name, *figures, f"{scores.prompts:,}", ", ".join(scores.scored_by) or "the reward"])
    return "\n".join(laid_out(rows, screen_width() - _INDENT))
