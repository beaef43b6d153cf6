"""Implements `grpo status`, `pause`, `resume`, `checkpoint` and `stop`, which need only the run folder."""

import json
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from grpo.errors import RunError
from grpo.monitor.console import printable
from grpo.service.summary import status_of, summary_of
from grpo.storage.mailbox import POLL_SECONDS, Mailbox
from grpo.storage.paths import RunPaths
from grpo.storage.secret import run_token

Status = dict[str, Any]

_REPLY_SECONDS = 70  # a shared file system may show a new file a minute late
_SILENT_SECONDS = 2

# Whether a command has had its effect, given the step at which the run took it.
_IS_DONE: dict[str, Callable[[Status, int], bool]] = {
    "pause": lambda status, _: status["state"] == "paused",
    "resume": lambda status, _: status["state"] in ("starting", "running", "finished"),
    "checkpoint": lambda status, step: (status["checkpoint_step"] or 0) >= step,
    "stop": lambda status, _: status["state"] in ("stopped", "finished"),
}


def run_command(name: str, run_dir: Path, as_json: bool) -> int:
    """Sends the command, waits until it has taken effect, and prints the run's status."""
    try:
        if name != "status":
            _send_and_wait(name, run_dir)
    except OSError as error:
        raise RunError(f"Can't leave a command in {run_dir}: {error.strerror}. Check the disk and its owner.") from None
    status = summary_of(run_dir)
    print(json.dumps(status, indent=1) if as_json else printable(_describe(run_dir, status)))
    return 0


def _send_and_wait(name: str, run_dir: Path) -> None:
    status = status_of(run_dir)
    if not status["alive"] and name == "stop":
        return
    if not (reply := _send(name, run_dir, status)):
        if name == "stop" and _IS_DONE[name](status_of(run_dir), 0):
            return
        raise RunError(
            f"Can't {name} {run_dir}: {_how_it_ended(status_of(run_dir))}. "
            f"To train on, run its command again, or: grpo train --config {RunPaths(run_dir).config}"
        )
    if "error" in reply:
        raise RunError(f"The run refused to {name}: {reply['error']}")
    began, told = time.monotonic(), False
    while not _IS_DONE[name](now := status_of(run_dir), reply["step"]):
        if not now["alive"] or now.get("start_id") != status["start_id"]:
            raise RunError(f"Before the run could {name}, {_how_it_ended(now)}. See: grpo status {run_dir}")
        if (waited := time.monotonic() - began) > reply["seconds"]:
            raise RunError(
                f"The run took the request, but did not {name} in {waited:.0f} s. See: grpo status {run_dir}"
            )
        if waited > _SILENT_SECONDS and not told:
            told = True
            print(f"The run will {name} as soon as it can, even if you stop waiting with Ctrl-C.", file=sys.stderr)
        time.sleep(POLL_SECONDS)


def _send(name: str, run_dir: Path, status: Status) -> Status | None:
    """Sends the command through the mailbox and returns the run's reply, or None if the run has ended."""
    deadline = time.monotonic() + _REPLY_SECONDS

    def wait() -> Status:
        if time.monotonic() > deadline:
            raise RunError(
                f"The run on {status.get('host')} did not answer in {_REPLY_SECONDS} s, so the request to {name} "
                f"is withdrawn. See {RunPaths(run_dir).run_log}; SIGTERM also saves and stops a run."
            )
        time.sleep(POLL_SECONDS / 2)
        return status_of(run_dir)

    while status["alive"] and "start_id" not in status:  # it has only just begun
        status.update(wait())
    if not status["alive"]:
        return None
    with Mailbox(RunPaths(run_dir), run_token(run_dir), status["start_id"]).sending(name) as poll:
        while not (reply := poll()):
            if not wait()["alive"]:
                return poll()
    return reply


def _how_it_ended(status: Status) -> str:
    how = {"killed": "was killed", "failed": "failed", "stopped": "was stopped", "finished": "finished"}
    return f"it {how.get(status['state'], 'was started again')} at step {status['step']}"


def _describe(run_dir: Path, status: Status) -> str:
    state, left, last = status["state"], status["seconds_left"], status["metrics"] or {}
    head = f"{run_dir}: {state} at step {status['step']:,} of {status['steps']:,}"
    if state == "killed":
        head += f", with no sign of life since {status['updated']}"
    elif left is not None:
        head += f", {timedelta(seconds=left)} left"
    elif status.get("stop_reason") not in (None, "steps"):
        head += f" ({status['stop_reason']})"
    formats = {"reward": "{:.3f}", "completion_tokens": "{:.0f}", "entropy": "{:.3f}", "tokens_per_second": "{:,.0f}"}
    saved, error = status.get("checkpoint_step"), status.get("error")
    figures = [f"{key} {form.format(last[key])}" for key, form in formats.items() if last.get(key) is not None]
    rows = [
        ("last step", ", ".join(figures)),
        ("checkpoint", f"step {saved:,}" if saved else "none"),
        ("process", status["alive"] and f"{status.get('pid')} on {status.get('host')}"),
        ("dashboard", status["alive"] and status.get("url")),
        *(("warning", warning["message"]) for warning in status["warnings"]),
        *(("logged", f"{warning['time']} {warning['message']}") for warning in status.get("recent_warnings", [])),
        ("error", error and f"The task {error['task']!r} failed. {error['message']}"),
    ]
    indent = "\n" + " " * 14
    return "\n".join([head, *(f"  {label:<12}{indent.join(text.splitlines())}" for label, text in rows if text)])
