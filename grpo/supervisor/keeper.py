"""Stands between the run and a child, and cleans up after it even when the run is killed.

    keeper.py run [--fd=N] COMMAND...   runs the command, and ends all that descends from it
    keeper.py remove FOLDER             removes the folder
    keeper.py post URL                  sends an empty POST, with the bearer token in GRPO_TOKEN

Standard input is a socket whose other end only the run holds. The kernel closes that end however the
run dies, and this is the signal to clean up. It is run as a script, on the standard library alone.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

_GRACE_SECONDS = 1.0
_KILL_SECONDS = 3.0
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes orphans this process's children, even those that have left for a session of their own."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _released(timeout: float | None) -> bool:
    return bool(select.select([sys.stdin], [], [], timeout)[0])


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it ended while we looked
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    found = list(children.get(os.getpid(), []))
    for pid in found:
        found += children.pop(pid, [])
    return found


def _reap(child: subprocess.Popen[bytes]) -> None:
    """Reaps the child and any adopted orphans that have exited."""
    with contextlib.suppress(ChildProcessError):  # none is left
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child.pid:
                child.returncode = os.waitstatus_to_exitcode(ended[1])


def _kill_descendants(child: subprocess.Popen[bytes]) -> None:
    start = time.monotonic()
    while (left := _descendants()) and (waited := time.monotonic() - start) < _KILL_SECONDS:
        for pid in left:
            with contextlib.suppress(OSError):  # it ended while we looked
                # Once the others are dead, multiprocessing's tracker frees their shared memory and exits.
                tracker = b"multiprocessing.resource_tracker" in Path(f"/proc/{pid}/cmdline").read_bytes()
                if not tracker or waited > _GRACE_SECONDS:
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
        _reap(child)
    with contextlib.suppress(ProcessLookupError, PermissionError):  # for systems without /proc
        os.killpg(child.pid, signal.SIGKILL)


def _run(command: list[str]) -> int:
    channels = [int(command.pop(0).removeprefix("--fd="))] if command[0].startswith("--fd=") else []
    adopt_orphans()
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=channels, process_group=0)
    except OSError as error:
        print(f"Can't run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    for channel in channels:
        os.close(channel)
    while child.returncode is None and not _released(0.05):
        _reap(child)
    # A child with a channel sees it close, and gets a moment to flush its files and leave by itself.
    deadline = time.monotonic() + (_GRACE_SECONDS if channels else 0)
    while child.returncode is None and time.monotonic() < deadline:
        time.sleep(0.01)
        _reap(child)
    _kill_descendants(child)
    code = -signal.SIGKILL if child.returncode is None else child.returncode
    return 128 - code if code < 0 else code


def _remove(folder: str) -> int:
    # A writer that is being killed at the same moment may still add a file.
    for _ in range(10):
        shutil.rmtree(folder, ignore_errors=True)
        if not Path(folder).exists():
            return 0
        time.sleep(0.1)
    print(f"Could not remove {folder}.", file=sys.stderr)
    return 1


def _post(url: str) -> int:
    import urllib.request  # slow to import, which would delay the start of every child

    request = urllib.request.Request(url, b"")
    request.add_unredirected_header("Authorization", f"Bearer {os.environ['GRPO_TOKEN']}")
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_KILL_SECONDS).close()
    except OSError as error:
        print(f"Could not POST {url} on the way out: {error}", file=sys.stderr)
        return 1
    return 0


def main(mode: str, *arguments: str) -> int:
    # Slurm signals every process of a job. Use an empty handler, as the child would inherit SIG_IGN.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    if mode == "run":
        return _run(list(arguments))
    _released(None)
    return {"remove": _remove, "post": _post}[mode](*arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
