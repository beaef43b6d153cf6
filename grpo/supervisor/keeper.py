"""Stands between the run and a child, and cleans up after it even when the run is killed.

    keeper.py run [--fd=N] COMMAND...   runs the command, copies its output, and ends all that descends from it
    keeper.py remove FOLDER             removes the folder
    keeper.py post URL                  sends an empty POST, with the bearer token in GRPO_TOKEN

Standard input is a socket whose other end only the run holds. The kernel closes that end however the
run dies, and this is the signal to clean up. This file is run as a script, on the standard library alone.

Other modules that must kill a tree of processes import `kill_descendants` or `kill_session` from here.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

_GRACE_SECONDS = 1.0
_KILL_SECONDS = 3.0
_SESSION_SECONDS = 0.1  # short, since the run's event loop waits for it
_PR_SET_CHILD_SUBREAPER = 36
_LOG_BYTES = 10_000_000  # a longer log is cut to its last _KEPT_BYTES
_KEPT_BYTES = 1_000_000
_PIPE_BYTES = 1 << 16
_LONGEST_SECRET = 4096
_STDIN = 0
_STDOUT = 1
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
        readable, _, _ = select.select([self.source, *others], [], [], seconds)
        if self.source not in readable:
            append_to_log(_STDOUT, self._held)
            self._held = b""
            return readable
        text = self._held + os.read(self.source, _PIPE_BYTES)
        for secret, name in self._masks:
            text = text.replace(secret, name)
        safe_bytes = max(text.rfind(b"\n") + 1, len(text) - _LONGEST_SECRET)
        append_to_log(_STDOUT, text[:safe_bytes])
        self._held = text[safe_bytes:]
        return readable


def append_to_log(file: int, text: bytes) -> None:
    """Writes to a file that is open to read and to append, and cuts it when it has grown too long."""
    if not text:
        return
    with contextlib.suppress(OSError):  # the disk is full, which the run finds out and reports by itself
        size = os.fstat(file).st_size
        if size > _LOG_BYTES:
            kept = os.pread(file, _KEPT_BYTES, size - _KEPT_BYTES)
            text = b"[Earlier lines were removed, to keep this log small.]\n" + kept + text
            os.ftruncate(file, 0)
        os.write(file, text)


def adopt_orphans() -> None:
    """Makes orphans this process's children, even those that have left for a session of their own."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(spared: Collection[int] = (), trackers_last: bool = False) -> dict[int, int]:
    """Kills all that descends from this process, except for the `spared` children and what descends from those.

    Call `adopt_orphans` before starting any child, or an orphan is not found. Returns the exit code of each child that
    was reaped, by process id.

    multiprocessing's resource tracker frees shared memory once all that use it have died, which takes long under load.
    `trackers_last` gives it that time. Leave that off in a process that may use a tracker itself, as its tracker would
    never end.
    """

    def find() -> list[int]:
        return _descendants(spared)

    if not trackers_last:
        return _kill_until_gone(find, _KILL_SECONDS)
    exit_codes = _kill_until_gone(find, _KILL_SECONDS, spares_trackers=True)
    return exit_codes | _kill_until_gone(find, _GRACE_SECONDS)


def kill_session(leader: int) -> None:
    """Kills the other processes in the session that `leader` has started. They are found even after it has died."""

    def find() -> list[int]:
        return [pid for pid, _, session in _processes() if session == leader and pid != leader]

    _kill_until_gone(find, _SESSION_SECONDS)


def _kill_until_gone(find: Callable[[], list[int]], seconds: float, spares_trackers: bool = False) -> dict[int, int]:
    """Kills what `find` returns, again and again since a process may fork meanwhile, until none or no time is left.

    It reaps no child but those that it finds, and returns their exit codes by process id.
    """
    exit_codes: dict[int, int] = {}
    deadline = time.monotonic() + seconds
    while found := find():
        for pid in found:
            if not (spares_trackers and _is_resource_tracker(pid)):
                with contextlib.suppress(ProcessLookupError, PermissionError):  # it has ended, or is another user's
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
        for pid in found:
            with contextlib.suppress(ChildProcessError):  # it is no child of this process, or a thread has reaped it
                reaped, status = os.waitpid(pid, os.WNOHANG)
                if reaped:
                    exit_codes[pid] = os.waitstatus_to_exitcode(status)
        if time.monotonic() > deadline:
            break
    return exit_codes


def _descendants(spared: Collection[int]) -> list[int]:
    if sys.platform != "linux" or not _has_children():
        return []
    children: dict[int, list[int]] = {}
    for pid, parent, _ in _processes():
        if pid not in spared:
            children.setdefault(parent, []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:  # the list grows by each generation
        found += children.pop(pid, [])
    return found


def _has_children() -> bool:
    """Asks the kernel, which costs far less than reading /proc. An agent's process asks after each episode."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _processes() -> list[tuple[int, int, int]]:
    """Returns each process's id, its parent's id, and its session's id."""
    processes = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it ended while we looked
            after_the_name = (folder / "stat").read_bytes().rpartition(b")")[2]
            _state, parent, _group, session = after_the_name.split()[:4]
            processes.append((int(folder.name), int(parent), int(session)))
    return processes


def _is_resource_tracker(pid: int) -> bool:
    """Says whether it is multiprocessing's helper, which frees shared memory once the other processes are gone."""
    try:
        return b"multiprocessing.resource_tracker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:  # it ended while we looked
        return False


def reap() -> dict[int, int]:
    """Returns the exit code of each child that has ended, by process id. Adopted orphans are among them."""
    ended = {}
    with contextlib.suppress(ChildProcessError):  # none is left
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            ended[pid] = os.waitstatus_to_exitcode(status)
    return ended


def _reap(child: subprocess.Popen[bytes]) -> None:
    child.returncode = reap().get(child.pid, child.returncode)


def _run(command: list[str]) -> int:
    channels = []
    if command[0].startswith("--fd="):
        channels.append(int(command[0].removeprefix("--fd=")))
        command = command[1:]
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
    # A child with a channel sees it close, and gets a moment to flush its files and leave by itself.
    _follow(child, log, grace_seconds=_GRACE_SECONDS if channels else 0)
    code = _end(child)
    for _ in range(100):  # more than the pipe holds, in case a writer could not be killed
        if not log.copy(0):
            break
    return 128 - code if code < 0 else code


def _follow(child: subprocess.Popen[bytes], log: _Log, grace_seconds: float) -> None:
    """Copies the child's output until the child ends, or until `grace_seconds` after the run has let go of it."""
    while child.returncode is None:
        if _STDIN in log.copy(0.05, _STDIN):
            break
        _reap(child)
    deadline = time.monotonic() + grace_seconds
    while child.returncode is None and time.monotonic() < deadline:
        log.copy(0.01)
        _reap(child)


def _end(child: subprocess.Popen[bytes]) -> int:
    """Kills the child and all that descends from it, and returns the child's exit code."""
    exit_codes = kill_descendants(trackers_last=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):  # for systems without /proc
        os.killpg(child.pid, signal.SIGKILL)
    if child.returncode is None:
        child.returncode = exit_codes.get(child.pid, -signal.SIGKILL)
    return child.returncode


def _remove(folder: str) -> int:
    """Removes what confined code has left too, which may be locked or deeper than Python's stack.

    It can't call sandbox/folders.py, as this script imports nothing of the package.
    """
    script = 'rm -rf -- "$0" || { chmod -R u+rwx -- "$0"; rm -rf -- "$0"; }'
    # A writer that is being killed at the same moment may still add a file.
    for _ in range(10):
        subprocess.run(["/bin/sh", "-c", script, folder], stderr=subprocess.DEVNULL, check=False)
        if not Path(folder).exists():
            return 0
        time.sleep(0.1)
    print(f"Could not remove {folder}.", file=sys.stderr)
    return 1


def _post(url: str) -> int:
    """Can't use grpo.http_client: this script runs without site-packages, so that it starts at once."""
    import urllib.request  # slow to import, which would delay the start of every child

    request = urllib.request.Request(url, b"")
    request.add_unredirected_header("Authorization", f"Bearer {os.environ['GRPO_TOKEN']}")
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        without_proxy.open(request, timeout=_KILL_SECONDS).close()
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
    select.select([_STDIN], [], [])  # until the run lets go, or dies
    clean_up = {"remove": _remove, "post": _post}[mode]
    return clean_up(*arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
