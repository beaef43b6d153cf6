"""Gathers each evaluation set's score at the best step and at the last, beside its controls, for the page."""

from dataclasses import asdict
from typing import Any

from grpo.monitor.results import Result
from grpo.monitor.scoreboard import rescored
from grpo.storage.lines import Line, all_lines
from grpo.storage.paths import RunPaths


def scores_of(paths: RunPaths, evaluations: dict[str, list[Line]], best_step: int | None) -> list[dict[str, Any]]:
    """Takes each set's lines of eval.jsonl, and returns a row for each set that has a score. It reads the disk."""
    has_warm_start = paths.warm_start_metrics.exists() or paths.untouched_scores.exists()
    untouched = {line["set"]: line for line in all_lines(paths.untouched_scores)}
    rows = []
    for name, lines in evaluations.items():
        last = lines[-1]
        comparable = [rescored(line, like=last) for line in lines if _are_comparable(line, last)]
        by_step = {line["step"]: line for line in comparable if line["score"] is not None}
        if not by_step:
            continue
        before = [untouched[name]] if name in untouched and _are_comparable(untouched[name], last) else []
        result = Result.of(by_step, before if has_warm_start else None)
        best = by_step.get(best_step) if best_step else None
        row = {
            "set": name,
            "prompts": last.get("prompts"),
            "scored_by": last["scored_by"],
            "last_step": max(by_step),
            "best": {"value": best["score"], "error": best["score_stderr"]} if best else None,
            "remarks": list(result.remarks()),
        }
        rows.append(row | asdict(result))
    return rows


def _are_comparable(a: Line, b: Line) -> bool:
    """Says whether two lines of one set are of the same rows, under the same rewards."""
    return all(a.get(key) == b.get(key) for key in ("fingerprint", "scoring"))
