"""Watches a run from outside its process, and records in its status an end that the run can't record itself.

    witness.py STATUS_FILE PID LAUNCHER_PID

Standard input is a socket whose other end only the run holds. The run writes lines to it, each with the seconds that it
may now be silent. A longer silence means that none of its threads can run, not even the stall watch, so it is killed.
The socket closes when the run dies.

A run that is suspended, as by Ctrl-Z or by Slurm, is waited for. But a rank that is stopped while its launcher runs
holds up the other ranks, so that counts as silence. LAUNCHER_PID is 0 if there is no launcher.

This file is run as a script, on the standard library alone.
"""

import contextlib
import json
import math
import os
import select
import signal
import socket
import sys
from datetime import UTC, datetime
from pathlib import Path

KILLED = "killed"  # the `stop_reason` of a run that something else has killed

_POLL_SECONDS = 0.5
_STDIN = 0
_WAS_KILLED = (
    "It was killed: by SIGKILL to it or to its launcher, by the kernel when memory ran out, or by a crash of native "
    "code. The same command resumes from the last checkpoint."
)
_WAS_STOPPED = (
    "Rank 0 (process {pid}) was stopped, as by SIGSTOP, while its launcher ran on. "
    "To suspend a job, stop all of its processes, or use `grpo pause`."
)
_WAS_FROZEN = (
    "No thread could run for {seconds:g} s, as when native code holds the interpreter's lock, so it was killed. "
    "If that code is only slow, raise supervisor.stall_timeout."
)


def _is_stopped(pid: int) -> bool:
    """Says whether a signal or a debugger has stopped the process. Without /proc, any process may be."""
    if sys.platform != "linux":
        return True
    try:
        after_the_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
    except (FileNotFoundError, ProcessLookupError):  # it has ended
        return False
    return after_the_name.split()[0] in (b"T", b"t")


def _record(status_file: Path, pid: int, message: str, stop_reason: str | None = None) -> None:
    """Marks the run as failed, unless it has recorded its own end, or the status is another start's."""
    try:
        status = json.loads(status_file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):  # it had not begun, or its folder is gone
        return
    is_ours = (status.get("pid"), status.get("host")) == (pid, socket.gethostname())
    if not is_ours or status["state"] in ("finished", "stopped", "failed"):
        return
    status |= {
        "state": "failed",
        "stop_reason": stop_reason,
        "error": {"task": "process", "message": message},
        "updated": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    partial = status_file.with_name(f".{status_file.name}.witness.grpo-partial")
    partial.write_text(json.dumps(status, indent=1) + "\n")
    partial.replace(status_file)
    print(f"Error: {message}", file=sys.stderr)


def _watch(status_file: Path, pid: int, launcher: int) -> None:
    allowed_seconds = math.inf
    silent_seconds = 0.0  # counted in polls, so that a suspension of this process adds nothing
    stopped_alone = False
    while silent_seconds <= allowed_seconds:
        readable, _, _ = select.select([_STDIN], [], [], _POLL_SECONDS)
        if readable:
            lines = os.read(_STDIN, 1 << 16).splitlines()
            if not lines:
                break
            allowed_seconds = float(lines[-1])
            silent_seconds = 0
            stopped_alone = False
        elif not _is_stopped(pid):
            silent_seconds += _POLL_SECONDS
        elif launcher and not _is_stopped(launcher):
            silent_seconds += _POLL_SECONDS
            stopped_alone = True

    is_stuck = silent_seconds > allowed_seconds
    try:
        if stopped_alone:
            _record(status_file, pid, _WAS_STOPPED.format(pid=pid))
        elif is_stuck:
            _record(status_file, pid, _WAS_FROZEN.format(seconds=allowed_seconds))
        else:
            _record(status_file, pid, _WAS_KILLED, KILLED)
    finally:
        if is_stuck:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def main(status_file: str, pid: str, launcher: str) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # Slurm signals every process of a job
    _watch(Path(status_file), int(pid), int(launcher))


if __name__ == "__main__":
    main(*sys.argv[1:])
