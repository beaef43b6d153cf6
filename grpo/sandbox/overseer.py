"""Runs one sandboxed process for one caller: it confines the process, holds it to its limits, and cleans up."""

import contextlib
import marshal
import math
import os
import resource
import select
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import psutil
from seccompy.notify import Listener

from grpo.sandbox import filters, folders, kernel, paths, wire
from grpo.sandbox.warden import Warden, readable_when_a_child_ends
from grpo.sandbox.wire import Ending, Limit, Limits
from grpo.supervisor import clock
from grpo.supervisor.keeper import adopt_orphans, kill_descendants

Main = Callable[[Any], int]  # runs in the sandbox: takes the caller's payload, and returns an exit code

_MOST_TASKS = 256  # processes and threads, at once
_FOLDER_BYTES = 256 * 2**20
_OPEN_FILES = 256
_LOOK_SECONDS = 0.1
_CALLER_SECONDS = 60.0  # for a caller to let go of a process that has ended


class Sandbox:
    """Holds what all sandboxed processes of a server share, so that it is worked out once."""

    def __init__(self, root: Path, readable: list[str]) -> None:
        self.root = root  # of their folders
        self.readable = readable
        self.obstacle = kernel.obstacle()
        self.filters = {} if self.obstacle else {may: filters.for_a_program(may) for may in (False, True)}


class Overseer:
    """Is the parent of one sandboxed process, and is not confined itself."""

    def __init__(self, sandbox: Sandbox, caller: socket.socket) -> None:
        self._sandbox = sandbox
        self._caller = caller
        request, self._descriptors = wire.receive(caller)
        if request is None:
            raise ConnectionError
        self._limits = Limits(**request["limits"])
        self._own_folder = Path(tempfile.mkdtemp(dir=sandbox.root))
        self._whereabouts: dict[str, Any] = {"folder": self._own_folder.name, "overseer": os.getpid()}
        beside = request["beside"] or self._whereabouts
        self._overseers = {os.getpid(), beside["overseer"]}  # of the processes that this one may have to wait for
        self._work_folder = sandbox.root / beside["folder"]
        # A confined caller must not be able to name a folder outside.
        if self._work_folder.parent != sandbox.root or self._work_folder.name == "..":
            raise ValueError(f"{beside['folder']} is no sandboxed process's folder")
        self._folders = sorted({self._own_folder, self._work_folder})

    def run(self, main: Main) -> None:
        try:
            if self._sandbox.obstacle and not self._limits.insists:
                wire.send(self._caller, {"refused": self._sandbox.obstacle})
                return
            wire.send(self._caller, self._whereabouts)
            wire.send(self._caller, asdict(self._start_and_follow(main)))
            select.select([self._caller], [], [], _CALLER_SECONDS)  # the tests may still need the program's folder
        finally:
            folders.remove(self._own_folder)

    def _start_and_follow(self, main: Main) -> Ending:
        adopt_orphans()
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        pid = os.fork()
        if pid == 0:
            self._become_the_process(main, theirs)
        theirs.close()
        for descriptor in self._descriptors:
            os.close(descriptor)
        try:
            is_ready, listeners = wire.receive(ours)
            if not is_ready:
                raise RuntimeError("a process could not be confined")
            warden = Warden(Listener(listeners[0]), pid, self._folders) if listeners else None
            limit = self._follow(pid, warden)
        finally:
            with contextlib.suppress(ProcessLookupError):  # it ended before it had a group
                os.killpg(pid, signal.SIGKILL)  # the filter lets none leave the group, so even a fork bomb ends at once
            _, status, usage = os.wait4(pid, 0)
            kill_descendants()
        limit = limit or self._passed_limit(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
        code = os.waitstatus_to_exitcode(status)
        return Ending(-signal.SIGKILL if limit else code, limit)

    def _follow(self, pid: int, warden: Warden | None) -> Limit | None:
        """Returns when the process has ended or the caller has gone, or else with the limit that was passed."""
        wake_up = readable_when_a_child_ends()
        stopwatch = clock.Stopwatch()
        next_look = _LOOK_SECONDS
        births = 0  # since the last look
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            watched: list[Any] = [wake_up, self._caller, *([warden] if warden else [])]
            ready, _, _ = select.select(watched, [], [], _LOOK_SECONDS)
            if self._caller in ready:
                return None
            if wake_up in ready:
                os.read(wake_up, 4096)
            if warden and warden in ready and warden.answer() == filters.BIRTH:
                births += 1
            if self._is_late(stopwatch.read()):
                return "time"
            if stopwatch.read() > next_look or births > _MOST_TASKS // 8:
                if limit := self._look(pid):
                    return limit
                next_look = stopwatch.read() + _LOOK_SECONDS
                births = 0
        return None

    def _is_late(self, seconds: float) -> bool:
        """Leaves out the time spent waiting for a core, or a busy machine would fail right programs."""
        allowed = self._limits.wall_seconds
        if seconds <= allowed:
            return False
        waited = sum(map(_seconds_waited_below, self._overseers))
        return seconds > min(allowed + waited, allowed * wire.BUSY_FACTOR)

    def _look(self, pid: int) -> Limit | None:
        """Adds up what the process and its descendants use. The kernel's own limits hold for each one alone."""
        may_have_children = self._limits.may_start_processes or self._sandbox.obstacle
        processes = psutil.Process().children(recursive=True) if may_have_children else [psutil.Process(pid)]
        tasks = 0
        cpu_seconds = 0.0
        memory_bytes = 0
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess), process.oneshot():
                times = process.cpu_times()
                tasks += process.num_threads()
                cpu_seconds += times.user + times.system + times.children_user + times.children_system
                memory_bytes += process.memory_info().rss
        if tasks > _MOST_TASKS:
            return "processes"
        if folders.holds_more_than(self._own_folder, _FOLDER_BYTES):
            return "disk"
        return self._passed_limit(cpu_seconds, memory_bytes)

    def _passed_limit(self, cpu_seconds: float, memory_bytes: int) -> Limit | None:
        if cpu_seconds > self._limits.cpu_seconds:
            return "time"
        return "memory" if memory_bytes > self._limits.memory_mb * 2**20 else None

    def _become_the_process(self, main: Main, overseer: socket.socket) -> NoReturn:
        code = 1
        try:
            self._confine(overseer)
            self._take_the_callers_files()
            with os.fdopen(wire.PAYLOAD, "rb") as file:
                payload = marshal.loads(file.read())
            self._set_resource_limits()
            code = main(payload)
        except BaseException:  # noqa: BLE001 (the exit code tells the caller, and this must not return)
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(code)

    def _confine(self, overseer: socket.socket) -> None:
        os.setsid()
        os.chdir(self._work_folder)
        os.environ.update(HOME=str(self._own_folder), TMPDIR=str(self._work_folder))
        tempfile.tempdir = None
        if self._sandbox.obstacle:
            wire.send(overseer, True)
            return
        kernel.drop_privileges()
        kernel.restrict_files(paths.Access(self._sandbox.readable, list(map(str, self._folders))))
        with kernel.restrict_calls(self._sandbox.filters[self._limits.may_start_processes]) as listener:
            wire.send(overseer, True, [listener.fileno()])

    def _take_the_callers_files(self) -> None:
        """Gives the caller's files the first descriptors, and closes all of the server's."""
        out_of_the_way = range(100, 100 + len(self._descriptors))
        for descriptor, spare in zip(self._descriptors, out_of_the_way, strict=True):
            os.dup2(descriptor, spare)
        for number, spare in enumerate(out_of_the_way):
            os.dup2(spare, number)
        os.closerange(len(self._descriptors), out_of_the_way.stop)

    def _set_resource_limits(self) -> None:
        for kind, most in (
            (resource.RLIMIT_CPU, math.ceil(self._limits.cpu_seconds) + 1),
            (resource.RLIMIT_DATA, int(self._limits.memory_mb * 2**20)),  # address space that is only reserved is free
            (resource.RLIMIT_FSIZE, wire.FILE_BYTES),
            (resource.RLIMIT_NOFILE, _OPEN_FILES),
            (resource.RLIMIT_CORE, 0),
        ):
            _, ours = resource.getrlimit(kind)
            allowed = most if ours == resource.RLIM_INFINITY else min(most, ours)
            resource.setrlimit(kind, (allowed, allowed))


def _seconds_waited_below(overseer: int) -> float:
    """Returns how long the threads of an overseer's processes have waited for a core, as the kernel counts it."""
    nanoseconds = 0
    with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):  # one has just ended
        for process in psutil.Process(overseer).children(recursive=True):
            for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
                nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9
