"""Adds liveness and progress to a run's status.json, for `grpo status`, /api/status and reports."""

from pathlib import Path
from typing import Any

from grpo.errors import InputError
from grpo.monitor.timing import RECENT_STEPS, seconds_per_step
from grpo.storage.lines import Line, Tail
from grpo.storage.paths import RunPaths
from grpo.storage.run_folder import LIVE, is_alive, is_suspended, read_status
from grpo.supervisor.witness import KILLED


def status_of(run_dir: Path) -> dict[str, Any]:
    """Returns the run's status with `alive` added. Its state may also be `killed` or `suspended`."""
    try:
        status = read_status(run_dir)
    except OSError as error:
        raise InputError(f"{run_dir}: can't be read: {error.strerror}. Give a run's folder, its run.dir.") from None
    if not status.keys() >= {"state", "step", "steps", "updated"}:
        raise InputError(f"{run_dir}: has no status.json of a run. Give a run's folder, its run.dir.")
    status["alive"] = is_alive(status)
    died_unseen = status["state"] in LIVE and not status["alive"]
    if is_suspended(status):
        status["state"] = "suspended"
    elif died_unseen or status.get("stop_reason") == KILLED:
        status["state"] = "killed"
        status.pop("error", None)
    return status


def summary_of(run_dir: Path) -> dict[str, Any]:
    status = status_of(run_dir)
    recent = Tail(RunPaths(run_dir).metrics, first_step=max(status["step"] - RECENT_STEPS + 1, 0))
    return with_progress(status, recent.read(status["step"]))


def with_progress(status: dict[str, Any], recent: list[Line]) -> dict[str, Any]:
    left = None
    if recent and status["state"] in LIVE:
        steps_left = max(status["steps"] - status["step"], 0)
        left = round(steps_left * seconds_per_step(recent))
    last = recent[-1] if recent else None
    return status | {"seconds_left": left, "metrics": last}
