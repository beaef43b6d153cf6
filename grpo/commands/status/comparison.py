"""Prints several runs side by side: their states, their best evaluations, and the settings in which they differ."""

import json
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from grpo.commands.status.comparability import Comparability, Measurement, comparability
from grpo.commands.status.differences import Settings, cells_of, differing
from grpo.commands.status.evaluation import Score, SetScores, newest_manifest, scores_by_set
from grpo.commands.status.one_run import Status, warm_start_progress, with_evaluation
from grpo.commands.status.table import GAP, NOTHING, Rows, is_one_block, laid_out, on_one_line, screen_width
from grpo.errors import InputError, shorten
from grpo.monitor.console import print_error
from grpo.monitor.notices import by_kind
from grpo.service.settings import shown_settings
from grpo.service.summary import summary_of
from grpo.service.view import explaining_read_errors
from grpo.storage.checkpoints import Manifest
from grpo.storage.paths import RunPaths
from grpo.supervisor.masking import masked

Columns = dict[str, list[str | None]]  # by heading, a cell for each run

_MOST_SETS_IN_DETAIL = 2  # with more sets than this, the scores before training would crowd the table
_LONGEST_VALUE = 40
_SHORTEST_VALUE = 16
_DECIDES_THE_REWARD = re.compile(r"(data|rewards|tasks|environment|agent)\b|rollout\.truncated")


@dataclass(frozen=True)
class _Run:
    """Holds what a comparison reads from one run's folder."""

    folder: Path
    status: Status
    sets: dict[str, SetScores]
    settings: Settings
    manifest: Manifest | None


def compare_runs(run_dirs: list[Path], as_json: bool) -> int:
    """Prints the comparison, and returns the exit code. A path that is no run's gets an error, and the others show."""
    readable = []
    problems = []
    for run_dir in {os.path.realpath(run_dir): run_dir for run_dir in run_dirs}.values():
        if _is_of_grpo_eval(RunPaths(run_dir)):  # it lies beside its run's folder, so runs/* includes it
            print(on_one_line(f"{run_dir} is left out: it holds the scores of `grpo eval`."), file=sys.stderr)
            continue
        try:
            readable.append(_read(run_dir))
        except InputError as error:
            problems.append(str(error))
    runs = dict(zip(_names_of([run.folder for run in readable]), readable, strict=True))
    comparison = _Comparison(runs)
    if as_json:
        print(json.dumps(comparison.as_json(), indent=1, default=str), flush=True)
    elif runs:
        print("\n".join(comparison.as_lines(screen_width())), flush=True)
    for problem in problems:
        print_error(problem)
    return 2 if problems else 0


def _is_of_grpo_eval(paths: RunPaths) -> bool:
    return os.access(paths.eval_scores, os.F_OK) and not paths.status.exists() and not paths.config.exists()


@explaining_read_errors()
def _read(run_dir: Path) -> _Run:
    paths = RunPaths(run_dir)
    status = summary_of(run_dir)
    settings = masked(shown_settings(paths, status.get("checkpoint_step")))
    return _Run(run_dir, status, scores_by_set(paths, status), settings, newest_manifest(paths, status))


def _names_of(folders: list[Path]) -> list[str]:
    """Names each folder by as many of the last parts of its path as tell it from the others."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]  # noqa: PTH100 (a link keeps its own name)
    names = []
    for parts in paths:
        kept = 1
        while kept < len(parts) and sum(other[-kept:] == parts[-kept:] for other in paths) > 1:
            kept += 1
        names.append(str(Path(*parts[-kept:])))
    return names


class _Comparison:
    """Compares runs, which it takes by name."""

    def __init__(self, runs: dict[str, _Run]) -> None:
        self._runs = runs
        self._differences = differing([run.settings for run in runs.values()])
        self._differing_keys = sorted({key for settings in self._differences for key in settings})
        measurements: dict[str, list[Measurement]] = {}
        for name, run in runs.items():
            for set_name, scores in run.sets.items():
                measurements.setdefault(set_name, []).append(Measurement(name, scores, run.settings, run.manifest))
        self._sets: dict[str, Comparability] = {name: comparability(of_set) for name, of_set in measurements.items()}

    def as_json(self) -> list[Status]:
        records = []
        for (name, run), settings in zip(self._runs.items(), self._differences, strict=True):
            record: Status = {"name": name, "run_dir": str(run.folder)} | with_evaluation(run.status, run.sets)
            for set_name, scores in record["evaluation"].items():
                scores["comparison_group"] = self._sets[set_name].groups[name]
            records.append(record | {"settings": settings})
        return records

    def as_lines(self, width: int) -> list[str]:
        lines = [*self._table(width), ""]
        for note in [*self._notes_on_scores(), *self._notes_on_runs()]:
            lines += textwrap.wrap(on_one_line(note), width, subsequent_indent="  ", break_on_hyphens=False)
        return lines

    def _table(self, width: int) -> list[str]:
        """Shortens the settings' values further than usual, if the table then fits in one piece."""
        rows = self._rows(value_width=max(min(_LONGEST_VALUE, width // 2), _SHORTEST_VALUE))
        usual = laid_out(rows, width)
        room_for_a_run = (width - max(map(len, rows[0]))) // len(self._runs) - GAP
        if is_one_block(usual) or room_for_a_run < _SHORTEST_VALUE:
            return usual
        tight = laid_out(self._rows(value_width=room_for_a_run), width)
        return tight if is_one_block(tight) else usual

    def _rows(self, value_width: int) -> Rows:
        columns = list((self._state_columns() | self._score_columns()).items())
        columns += [(key, [*cells_of(key, self._differences, value_width)]) for key in self._differing_keys]
        columns = [(heading, cells) for heading, cells in columns if any(cells)]
        rows = [["run", *(heading for heading, _ in columns)]]
        for place, name in enumerate(self._runs):
            rows.append([name, *(cells[place] or NOTHING for _, cells in columns)])
        return rows

    def _state_columns(self) -> Columns:
        statuses = [run.status for run in self._runs.values()]
        columns: Columns = {
            "state": list(map(_state, statuses)),
            "step": list(map(_step, statuses)),
            "time left": list(map(_time_left, statuses)),
            "warnings": list(map(_kinds_of_warning, statuses)),
        }
        if self._shows_the_reward:
            columns["last reward"] = list(map(_last_reward, statuses))
        return columns

    @property
    def _shows_the_reward(self) -> bool:
        """Says whether some run has trained without an evaluation, so that its reward is all there is to go by."""
        return any(_last_reward(run.status) and _best_step(run) is None for run in self._runs.values())

    def _score_columns(self) -> Columns:
        columns: Columns = {"best step": [_best_step(run) for run in self._runs.values()]}
        for set_name in self._sets:
            moments = {"best": f"best on {set_name}"}
            if len(self._sets) <= _MOST_SETS_IN_DETAIL:
                of_set = f" on {set_name}" if len(self._sets) > 1 else ""
                moments |= {"untrained": f"untrained{of_set}", "after_warm_start": f"after warm start{of_set}"}
            for moment, heading in moments.items():
                columns[heading] = [self._score_cell(name, set_name, moment) for name in self._runs]
        return columns

    def _score_cell(self, run_name: str, set_name: str, moment: str) -> str | None:
        scores = self._runs[run_name].sets.get(set_name)
        score: Score | None = getattr(scores, moment) if scores else None
        if not score:
            return None
        of_set = self._sets[set_name]
        return f"{score} [{of_set.groups[run_name]}]" if of_set.causes else str(score)

    def _notes_on_scores(self) -> Iterator[str]:
        if not self._sets:
            yield "No run has an evaluation yet. A run is evaluated if it has data.eval or data.holdout."
        else:
            yield "Each score is a mean over the set's prompts, ± its standard error."
        sets_by_cause: dict[str, list[str]] = {}
        for set_name, of_set in self._sets.items():
            if of_set.causes:
                sets_by_cause.setdefault(", and in their ".join(of_set.causes), []).append(set_name)
        for cause, names in sets_by_cause.items():
            yield (
                f"Not comparable on {', '.join(names)}: the runs differ in their {cause}. "
                "Compare only scores with the same [number]."
            )
        if len({frozenset(run.sets) for run in self._runs.values() if run.sets}) > 1:
            yield "The runs have different evaluation sets. Compare scores only within one set."
        if self._shows_the_reward and any(map(_DECIDES_THE_REWARD.match, self._differing_keys)):
            yield "Not comparable in their last reward: the runs differ in their training data or rewards."

    def _notes_on_runs(self) -> Iterator[str]:
        if not self._differing_keys and sum(bool(run.settings) for run in self._runs.values()) > 1:
            yield "The runs don't differ in any setting that decides what is learned."
        for name, run in self._runs.items():
            if error := run.status.get("error"):
                first_line = error["message"].strip().partition("\n")[0]
                yield f"{name} failed: {shorten(first_line, 200)}"
            if not run.settings:
                yield f"{name} has no config.yaml, so its settings are unknown."


def _state(status: Status) -> str:
    reason = status["stop_reason"]
    return str(status["state"]) if reason in (None, "steps", status["state"]) else f"{status['state']} ({reason})"


def _step(status: Status) -> str:
    if progress := warm_start_progress(status):
        return f"warm start {progress}"
    return f"{status['step']:,} of {status['steps']:,}"


def _time_left(status: Status) -> str | None:
    return None if status["seconds_left"] is None else str(timedelta(seconds=status["seconds_left"]))


def _kinds_of_warning(status: Status) -> str | None:
    return str(len(by_kind(status["warnings"]))) if status["warnings"] else None


def _last_reward(status: Status) -> str | None:
    reward = (status["metrics"] or {}).get("reward")
    return None if reward is None else f"{reward:.3f}"


def _best_step(run: _Run) -> str | None:
    return next((f"{scores.best.step:,}" for scores in run.sets.values() if scores.best), None)
