"""Manages the whole process: its resource limits, its signals, its event loop, and an exit that can't hang."""

import asyncio
import contextlib
import ctypes
import gc
import os
import platform
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import psutil

from grpo.supervisor.core import Stop, Supervisor
from grpo.supervisor.thread import Detached

T = TypeVar("T")

# These are options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

# For the garbage collector: the new objects before a search, and then for each older generation, the searches of the
# one below that come before one of its own.
_THRESHOLDS = (20_000, 10, 30)

_PR_SET_PDEATHSIG = 1
PARENT = "GRPO_PARENT"  # a variable in which our launchers give their process id


def age() -> float:
    """Returns the seconds since this process began. The start time is only known to a second, hence the clamp."""
    return min(max(time.time() - psutil.Process().create_time(), 0), 60)


def torchrun_rank() -> int | None:
    """Returns this process's rank, or None unless torchrun started several."""
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    return int(os.environ["RANK"])


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def end_with_the_parent() -> None:
    """Has the kernel kill this process when its parent dies. A launcher that is killed can't pass that on itself."""
    if sys.platform != "linux":
        return
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    parent = os.environ.pop(PARENT, None)
    if parent and int(parent) != os.getppid():  # it has died already
        os.kill(os.getpid(), signal.SIGKILL)


def allow_many_connections() -> None:
    """Raises the limit on open files, which is usually 1,024, since each group in flight holds a connection."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < 65536 and hard != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))


def keep_freed_memory() -> None:
    """Stops glibc from returning each large tensor to the kernel, which costs the next CPU tensor page faults."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Has Python search for cycles of garbage less often. Each search also walks the episodes' lists of tokens.

    torch and transformers bring a million objects, so a full search stops the event loop for a third of a second.
    Episodes live just long enough to set one off every few thousand of them, though they hold no cycles.
    """
    usual = gc.get_threshold()
    gc.set_threshold(*map(max, usual, _THRESHOLDS))
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def stopping_on_signals(supervisor: Supervisor) -> Iterator[None]:
    """Makes signals save and stop the run. Only a second SIGINT aborts, since launchers repeat SIGTERM."""
    interrupts = 0

    def handle(number: int, _: object) -> None:
        nonlocal interrupts
        if number == signal.SIGINT:
            interrupts += 1
        supervisor.request_stop(Stop(signal.Signals(number).name, 128 + number))
        if interrupts > 1:
            supervisor.abort()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                # None stands for a handler that was not set from Python, and could not be put back.
                if signal.getsignal(number) is not None:
                    previous = signal.signal(number, handle)
                    stack.callback(signal.signal, number, previous)
        yield


def run_to_completion(work: Coroutine[Any, Any, T]) -> T:
    """Calls `asyncio.run`, on another thread if this one already runs a loop, as in a notebook."""
    if asyncio._get_running_loop() is None:
        return asyncio.run(work)
    with ThreadPoolExecutor(1, "grpo event loop") as executor:
        return executor.submit(asyncio.run, work).result()  # bounded by the run's own stall watch


def run_then_exit(supervisor: Supervisor, work: Coroutine[Any, Any, None], leave: Callable[[], NoReturn]) -> NoReturn:
    """Runs a command's work and then calls `leave`, with signals handled until the process is gone."""
    with stopping_on_signals(supervisor):
        run_to_completion(work)
        leave()


def exit_hard(code: int, *final_writes: Callable[[], None]) -> NoReturn:
    """Exits within a second, whatever is stuck. The keepers then end the children."""
    writes = Detached("final write")
    for write in final_writes:
        writes.start(write)
    writes.join(1)
    os._exit(code)
