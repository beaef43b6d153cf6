"""Answers the system calls that neither Landlock nor a filter can judge: signals, and changes of modes and times.

The kernel holds such a call until the warden has answered. The warden is not confined. It is an ancestor of the
confined processes, and adopts their orphans, so it can tell who is inside, and may read their memory.
"""

import contextlib
import ctypes
import errno
import os
import re
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import seccompy
from seccompy.notify import Listener, Notification, RespFlag

from grpo.sandbox import filters

_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_LONGEST_PATH = 4096
_TIMES_BYTES = 32  # two `struct timespec`
_libc = ctypes.CDLL(None, use_errno=True)


class Warden:
    """Judges the calls of one confined process, `first`, and of all that descend from it."""

    def __init__(self, listener: Listener, first: int, writable: Sequence[Path]) -> None:
        self._listener = listener
        self._first = first
        self._writable = writable
        self.outsiders: set[int] = set()  # this process's children that are not confined

    def fileno(self) -> int:
        """Returns a descriptor that is readable when a call waits."""
        return self._listener.fileno()

    def answer(self) -> str | None:
        """Answers one waiting call, and returns its name. Returns None if its process was killed or interrupted."""
        try:
            call = self._listener.recv()
            name = seccompy.syscall_name(call.nr)
            error = self._error_of(name, call)
            goes_on = not error and name not in filters.METADATA  # those the warden has made itself
            self._listener.respond(call.id, error=error, flags=RespFlag.CONTINUE if goes_on else RespFlag.NONE)
        except seccompy.SeccompError as failure:
            if failure.errno not in (errno.ENOENT, errno.EINTR):
                raise
            return None
        return name

    def _error_of(self, name: str, call: Notification) -> int:
        try:
            if name in filters.SIGNALS:
                self._check_signal(call.pid, _as_int(call.args[0]))
            elif name in filters.METADATA:
                self._change_metadata(name, call)
        except OSError as error:
            return error.errno or errno.EPERM
        except (ValueError, OverflowError):  # an argument that the kernel would refuse too
            return errno.EINVAL
        return 0

    def _check_signal(self, sender: int, target: int) -> None:
        """Lets a process signal any other that is inside, but not those above it, which run other episodes too."""
        if target == -1:  # every process
            raise PermissionError
        own, *above = self._lineage(sender) or [sender]
        targets = [target] if target > 0 else _members_of(-target or os.getpgid(sender))
        for pid in targets:
            lineage = self._lineage(pid)
            is_inside = lineage and lineage[-1] not in self.outsiders
            if not is_inside or (lineage[0] != own and lineage[0] in (*above, self._first)):
                raise PermissionError

    def _lineage(self, task: int) -> list[int]:
        """Returns the thread's process and its ancestors below the warden. It is empty for any other process."""
        lineage: list[int] = []
        while task != os.getpid():
            if task == 0:
                return []
            try:
                status = Path(f"/proc/{task}/status").read_bytes()
            except FileNotFoundError:
                raise ProcessLookupError(errno.ESRCH, "no such process") from None
            numbers = dict(re.findall(rb"^(Tgid|PPid):\t(\d+)", status, re.MULTILINE))
            lineage.append(int(numbers[b"Tgid"]))
            task = int(numbers[b"PPid"])
        return lineage

    def _change_metadata(self, name: str, call: Notification) -> None:
        """Makes the call on the process's behalf. Were it let through, another thread could swap the path meanwhile."""
        arguments = list(call.args)
        if name == "chmod":  # this puts all in the form of `fchmodat`: a folder, a path in it, and the rest
            arguments.insert(0, _AT_FDCWD)
        elif name == "fchmod":
            arguments.insert(1, 0)
        folder, path_address, value, flags = arguments[:4]
        path = _read(call.pid, path_address, _LONGEST_PATH).partition(b"\0")[0] if path_address else b""
        follows_links = name != "utimensat" or not flags & _AT_SYMLINK_NOFOLLOW
        with _opened(call.pid, _as_int(folder), path, follows_links) as file:
            if not any(file.readlink().is_relative_to(writable) for writable in self._writable):
                raise PermissionError(errno.EACCES, "outside the sandbox")
            if name != "utimensat":
                file.chmod(value & 0o777)  # without the bits that would run a file as its owner
                return
            times = _read(call.pid, value, _TIMES_BYTES).ljust(_TIMES_BYTES) if value else None
            if _libc.utimensat(_AT_FDCWD, bytes(file), times, 0) != 0:
                raise OSError(ctypes.get_errno(), "utimensat")


def readable_when_a_child_ends() -> int:
    """Returns a descriptor for a warden's process to wait on, beside the warden's own."""
    wake_up, on_a_signal = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(on_a_signal, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return wake_up


def _as_int(argument: int) -> int:
    return ctypes.c_int(argument).value


def _members_of(group: int) -> list[int]:
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(pid) == group:
                members.append(pid)
    return members


def _read(task: int, address: int, most_bytes: int) -> bytes:
    with Path(f"/proc/{task}/mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), most_bytes, address)


@contextlib.contextmanager
def _opened(task: int, folder: int, path: bytes, follows_links: bool) -> Iterator[Path]:
    """Finds a file as the thread would, and yields a link that leads to that very file whatever is renamed later."""
    start = f"/proc/{task}/cwd" if folder == _AT_FDCWD else f"/proc/{task}/fd/{folder}"
    name = re.sub(r"^/proc/self/", f"/proc/{task}/", os.fsdecode(path))
    flags = os.O_PATH if follows_links or not name else os.O_PATH | os.O_NOFOLLOW
    descriptor = os.open(Path(start, name), flags)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
