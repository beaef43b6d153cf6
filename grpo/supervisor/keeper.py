"""Stands between the run and a child, and cleans up after it even when the run is killed.

    keeper.py run [--fd=N] COMMAND...   runs the command, copies its output, and ends all that descends from it
    keeper.py remove FOLDER             removes the folder
    keeper.py post URL                  sends an empty POST, with the bearer token in GRPO_TOKEN

Standard input is a socket whose other end only the run holds. The kernel closes that end however the
run dies, and this is the signal to clean up. It is run as a script, on the standard library alone.
"""

import contextlib
import ctypes
import json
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
_LOG_BYTES, _KEPT_BYTES = 10_000_000, 1_000_000
_PIPE_BYTES, _LONGEST_SECRET = 1 << 16, 4096
MASKS = "GRPO_KEEPER_MASKS"  # a variable that holds, as JSON, what stands in for each secret


class _Log:
    """Copies the command's output to this process's, which is the log file, without secrets and within a size."""

    def __init__(self) -> None:
        self.source, self.sink = os.pipe()
        masks = json.loads(os.environ.pop(MASKS, "{}"))
        self._masks = [(os.fsencode(secret), os.fsencode(name)) for secret, name in masks.items()]
        self._held = b""  # a line that has not ended, and may be ending in half of a secret

    def copy(self, seconds: float, *others: int) -> list[int]:
        """Copies what comes within the time. Returns which are readable, of its source and the other files."""
        if self.source not in (readable := select.select([self.source, *others], [], [], seconds)[0]):
            self._write(self._held, b"")
            return readable
        text = self._held + os.read(self.source, _PIPE_BYTES)
        for secret, name in self._masks:
            text = text.replace(secret, name)
        whole = max(text.rfind(b"\n") + 1, len(text) - _LONGEST_SECRET)
        self._write(text[:whole], text[whole:])
        return readable

    def _write(self, text: bytes, held: bytes) -> None:
        self._held = held
        with contextlib.suppress(OSError):  # the disk is full, which the run finds out and reports by itself
            if text and (size := os.fstat(1).st_size) > _LOG_BYTES:
                kept = os.pread(1, _KEPT_BYTES, size - _KEPT_BYTES)
                text = b"[Earlier lines were removed, to keep this log small.]\n" + kept + text
                os.ftruncate(1, 0)
            os.write(1, text)


def adopt_orphans() -> None:
    """Makes orphans this process's children, even those that have left for a session of their own."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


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


def _is_resource_tracker(pid: int) -> bool:
    """Says whether it is multiprocessing's helper, which frees shared memory once the other processes are gone."""
    try:
        return b"multiprocessing.resource_tracker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:  # it ended while we looked
        return False


def _kill_descendants(child: subprocess.Popen[bytes]) -> None:
    """Kills the resource trackers last. They begin only when the others have died, which takes long under load."""
    _kill_until_gone(child, _KILL_SECONDS, spares_trackers=True)
    _kill_until_gone(child, _GRACE_SECONDS, spares_trackers=False)
    with contextlib.suppress(ProcessLookupError, PermissionError):  # for systems without /proc
        os.killpg(child.pid, signal.SIGKILL)


def _kill_until_gone(child: subprocess.Popen[bytes], seconds: float, spares_trackers: bool) -> None:
    deadline = time.monotonic() + seconds
    while (left := _descendants()) and time.monotonic() < deadline:
        for pid in left:
            if not (spares_trackers and _is_resource_tracker(pid)):
                with contextlib.suppress(OSError):  # it ended while we looked
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
        _reap(child)


def _run(command: list[str]) -> int:
    channels = [int(command.pop(0).removeprefix("--fd="))] if command[0].startswith("--fd=") else []
    adopt_orphans()
    log = _Log()
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log.sink, stderr=log.sink, pass_fds=channels, process_group=0
        )
    except OSError as error:
        print(f"Can't run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    for channel in channels:
        os.close(channel)
    while child.returncode is None and 0 not in log.copy(0.05, 0):
        _reap(child)
    # A child with a channel sees it close, and gets a moment to flush its files and leave by itself.
    deadline = time.monotonic() + (_GRACE_SECONDS if channels else 0)
    while child.returncode is None and time.monotonic() < deadline:
        log.copy(0.01)
        _reap(child)
    _kill_descendants(child)
    for _ in range(100):  # more than the pipe holds, in case a writer could not be killed
        if not log.copy(0):
            break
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
    select.select([0], [], [])
    return {"remove": _remove, "post": _post}[mode](*arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
