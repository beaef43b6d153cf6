"""Reads a run's evaluations, and finds each set's score before training, at the best step and at the last."""

from dataclasses import dataclass, replace
from typing import Any

from grpo import migrations
from grpo.config import EvalConfig
from grpo.errors import InputError
from grpo.monitor.scoreboard import Scoreboard, rescored
from grpo.storage.checkpoints import Checkpoints, Manifest
from grpo.storage.lines import Line, all_lines
from grpo.storage.paths import RunPaths
from grpo.types import UNWARMED


@dataclass(frozen=True)
class Score:
    """Is one set's score at one step."""

    step: int
    score: float
    stderr: float | None

    def __str__(self) -> str:
        if self.stderr is None:
            return f"{self.score:.3f}"
        return f"{self.score:.3f} ± {self.stderr:.3f}"


@dataclass(frozen=True)
class SetScores:
    """Holds a run's scores on one evaluation set. Its fields are the keys that `grpo status --json` prints."""

    task: str
    prompts: int
    scored_by: list[str]  # the rewards that the score is the mean of; with none, it is the whole reward
    fingerprint: str  # of the set's rows
    scoring: str  # a hash of the rewards of all tasks; empty if the run did not record it
    untrained: Score | None
    after_warm_start: Score | None
    best: Score | None  # at the run's best step, which is one step for all of its sets
    last: Score | None  # at the last trained step that was evaluated


def newest_manifest(paths: RunPaths, status: dict[str, Any]) -> Manifest | None:
    if not status.get("checkpoint_step"):
        return None
    try:
        return Checkpoints(paths.checkpoints).manifest_of(status["checkpoint_step"])
    except (OSError, ValueError):  # checkpoints are often left out of a copy, and the status does without
        return None


def scores_by_set(paths: RunPaths, status: dict[str, Any]) -> dict[str, SetScores]:
    """Returns the scores on each set of the latest evaluation. Those on earlier rows or rewards are left out."""
    manifest = newest_manifest(paths, status)
    scoring = manifest.scoring if manifest else ""
    recorded = [line for line in all_lines(paths.eval_scores) if line["step"] <= status["step"]]
    lines = [migrations.evaluation_before_a_checkpoint(line, scoring) for line in recorded]
    has_warm_start = bool(manifest.settings.get("warm_start")) if manifest else paths.warm_start_metrics.exists()
    if has_warm_start:
        lines = [*all_lines(paths.untouched_scores), *lines]
    try:
        return _scores_by_set(lines, has_warm_start)
    except KeyError as error:
        raise InputError(f"{paths.eval_scores}: has a line without {error}. Put the file back, or remove it.") from None


def _scores_by_set(lines: list[Line], has_warm_start: bool) -> dict[str, SetScores]:
    if not lines:
        return {}
    latest = [line for line in lines if line["step"] == lines[-1]["step"]]
    metric = next((line["metric"] for line in latest if line["metric"]), None)
    fingerprints = {line["set"]: line["fingerprint"] for line in latest}
    board = Scoreboard(EvalConfig(metric=metric), fingerprints, latest[0]["scoring"], lines)
    comparable = board.comparable
    best_step = replace(board, lines=[line for line in comparable if line["step"] != UNWARMED]).best_step

    by_set = {}
    for last in latest:
        of_the_set = [line for line in comparable if line["set"] == last["set"]]
        by_step = {line["step"]: _score(rescored(line, like=last)) for line in of_the_set}
        at_step_0 = by_step.get(0)
        by_set[last["set"]] = SetScores(
            task=last["task"],
            prompts=last["prompts"],
            scored_by=last["scored_by"],
            fingerprint=last["fingerprint"],
            scoring=last["scoring"],
            untrained=by_step.get(UNWARMED) if has_warm_start else at_step_0,
            after_warm_start=at_step_0 if has_warm_start else None,
            best=by_step.get(best_step) if best_step else None,
            last=by_step[last["step"]] if last["step"] > 0 else None,
        )
    return by_set


def _score(line: Line) -> Score | None:
    return None if line["score"] is None else Score(line["step"], line["score"], line["score_stderr"])
