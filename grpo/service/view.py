"""Gathers what the page draws of a run from its folder, for `grpo dashboard`, reports and the run's own server."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo.errors import InputError
from grpo.service.history import History
from grpo.service.scores import scores_of
from grpo.service.settings import shown_settings
from grpo.service.summary import status_of, summary_of
from grpo.storage import episodes
from grpo.storage.paths import RunPaths

Known = dict[str, tuple[int, int]]  # by kind of curve: the last step and the width of the points that a page has

CATCH_UP_SECONDS = 5.0
_MOST_RUNS = 8  # the colours that can be told apart


@contextlib.contextmanager
def explaining_read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename}: can't be read: {error.strerror}. Run as the folder's owner.") from None


class RunView:
    """Follows a run's folder, whether the run is live or not. Every call blocks on the disk."""

    def __init__(self, paths: RunPaths, name: str) -> None:
        self.paths = paths
        self.name = name
        self.history = History(paths)
        self._step = 0  # up to which the history has been read
        self._settings: dict[str, Any] = {}
        self._settings_read_at: list[Any] | None = None  # the start, the state and the checkpoint at that time

    @explaining_read_errors()
    def catch_up(self, known: Known, seconds: float = math.inf) -> dict[str, Any]:
        """Reads what is new, for so long at most, and returns the view with the status."""
        status = summary_of(self.paths.root)
        if status["step"] < self._step:  # a resume says so long before it cuts the files back
            self.history = History(self.paths)
        self._step = status["step"]
        deadline = time.monotonic() + seconds
        while True:
            new_lines = self.history.read_more(status["step"])
            if not any(new_lines.values()) or time.monotonic() >= deadline:
                break
        # A start writes its config before it is running, so a change of state calls for reading the settings again.
        stage = [status.get(key) for key in ("start_id", "state", "checkpoint_step")]
        if stage != self._settings_read_at:
            self._settings = shown_settings(self.paths, status.get("checkpoint_step"))
            self._settings_read_at = stage
        return self.drawn(self._settings, status.get("best_step"), known) | {"status": status}

    def drawn(self, settings: dict[str, Any], best_step: int | None, known: Known) -> dict[str, Any]:
        """Returns what the page draws, less the status and the points that it has."""
        view = {
            "name": self.name,
            "model": settings.get("model.name", ""),
            "settings": settings,
            "has_unfinished": episodes.has_unfinished(self.paths),
            "scores": scores_of(self.paths, self.history.evaluations, best_step),
            "edition": self.history.edition,
        }
        for kind, curves in self.history.curves.items():
            known_step, known_width = known.get(kind, (0, 0))
            view[kind] = curves.view(known_step, known_width)
        return view


def views_of(run_dirs: list[Path]) -> list[RunView]:
    """Returns a view of each folder, named by as much of its path as tells them apart. Raises if one is no run's."""
    if len(run_dirs) > _MOST_RUNS:
        raise InputError(f"A page holds up to {_MOST_RUNS} runs, and {len(run_dirs)} were given. Give fewer.")
    for run_dir in run_dirs:
        status_of(run_dir)
    names = [run_dir.resolve().name for run_dir in run_dirs]
    if len(set(names)) < len(names):
        names = list(map(str, run_dirs))
    return [RunView(RunPaths(run_dir), name) for run_dir, name in zip(run_dirs, names, strict=True)]
