"""Measures how long each part of a training step takes."""

import contextlib
import time
from collections.abc import Iterator

_PARTS = ("wait", "backward", "update", "sync", "sync_wait", "write_wait", "eval", "pause")


class StepTimer:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys((f"{part}_seconds" for part in _PARTS), 0.0)
        self._lap_began = time.monotonic()

    @contextlib.contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._seconds[part] += time.monotonic() - began

    def lap(self) -> dict[str, float]:
        """Returns the seconds spent in each part since the last call, and starts again from zero."""
        now, seconds = time.monotonic(), self._seconds
        step_seconds, self._lap_began, self._seconds = now - self._lap_began, now, dict.fromkeys(seconds, 0.0)
        training = step_seconds - seconds["eval_seconds"] - seconds["pause_seconds"]
        busy = (seconds["backward_seconds"] + seconds["update_seconds"]) / training
        return {"step_seconds": step_seconds, **seconds, "learner_busy": busy}
