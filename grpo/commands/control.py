"""Implements `grpo status`, `pause`, `resume`, `checkpoint` and `stop`, which need only the run folder."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from grpo.commands.status.one_run import Status, print_status
from grpo.errors import RunError
from grpo.service.summary import status_of
from grpo.storage.mailbox import POLL_SECONDS, Mailbox
from grpo.storage.paths import RunPaths
from grpo.storage.secret import run_token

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
    print_status(run_dir, as_json)
    return 0


def _send_and_wait(name: str, run_dir: Path) -> None:
    status = status_of(run_dir)
    if status["state"] == "suspended":
        raise RunError(f"Can't {name} {run_dir}: it is suspended. Wake it first, with: kill -CONT {status['pid']}")
    if not status["alive"] and name == "stop":
        return
    reply = _send(name, run_dir, status)
    if not reply:
        if name == "stop" and _IS_DONE[name](status_of(run_dir), 0):
            return
        raise RunError(
            f"Can't {name} {run_dir}: {_how_it_ended(status_of(run_dir))}. "
            f"To train on, run its command again, or: grpo train --config {RunPaths(run_dir).config}"
        )
    if "error" in reply:
        raise RunError(f"The run refused to {name}: {reply['error']}")
    _wait_until_done(name, run_dir, reply, status["start_id"])


def _wait_until_done(name: str, run_dir: Path, reply: Status, start_id: str) -> None:
    """Waits for the effect of a command that the run has taken. `start_id` names the start that took it."""
    began = time.monotonic()
    told = False
    while True:
        status = status_of(run_dir)
        if _IS_DONE[name](status, reply["step"]):
            return
        if not status["alive"] or status.get("start_id") != start_id:
            raise RunError(f"Before the run could {name}, {_how_it_ended(status)}. See: grpo status {run_dir}")
        waited = time.monotonic() - began
        if waited > reply["seconds"]:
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
                f"The run on {status['host']} did not answer in {_REPLY_SECONDS} s, so the request to {name} "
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
