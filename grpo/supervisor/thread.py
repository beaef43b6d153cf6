"""Runs blocking calls for the event loop on another thread."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, ParamSpec, Self, TypeVar

from grpo.supervisor.clock import Stopwatch

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)

_JOIN_SECONDS = 1.0


class Thread:
    """Runs calls one at a time, in order. Unlike an executor, it is a daemon, so a stuck call can't block exit."""

    def __init__(self, name: str) -> None:
        # Each caller awaits its call, so the queue is never longer than the number of tasks.
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"grpo {name}", daemon=True)
        self._is_closed = False

    async def __aenter__(self) -> Self:
        self._thread.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_closed = True
        self._calls.put(None)
        if not await _have_ended([self._thread], _JOIN_SECONDS):
            log.debug("The thread %r is still busy; it ends when its call returns.", self._thread.name)

    async def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs the function on the thread and returns its result. Cancelling doesn't stop a call that has begun."""
        future: Future[T] = Future()
        self._calls.put((future, partial(function, *args, **kwargs)))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            future.add_done_callback(_log_late_error)
            raise

    def submit(self, function: Callable[..., T], *args: object) -> Future[T]:
        """Starts a call for another thread, which must wait for its result before it submits the next."""
        if self._is_closed:
            raise RuntimeError(f"the thread {self._thread.name!r} has ended")
        future: Future[T] = Future()
        self._calls.put((future, partial(function, *args)))
        return future

    def _serve(self) -> None:
        while call := self._calls.get():
            _run_call(*call)
            del call  # an idle thread must not keep the last call's tensors alive


class Detached:
    """Runs calls side by side, for work whose result the run never needs. Each call must handle its own errors."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._threads: list[threading.Thread] = []

    @property
    def running(self) -> int:
        return sum(thread.is_alive() for thread in self._threads)

    def start(self, call: Callable[[], object]) -> None:
        thread = threading.Thread(target=call, name=f"grpo {self._name}", daemon=True)
        thread.start()
        still_running = [earlier for earlier in self._threads if earlier.is_alive()]
        self._threads = [*still_running, thread]

    async def wait(self, seconds: float) -> bool:
        """Returns whether all calls have ended within the time."""
        return await _have_ended(self._threads, seconds)

    def join(self, seconds: float) -> None:
        """Blocks until all calls have ended, or the time is up."""
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))


async def _have_ended(threads: list[threading.Thread], seconds: float) -> bool:
    stopwatch = Stopwatch()
    while any(thread.is_alive() for thread in threads):
        if stopwatch.read() > seconds:
            return False
        await asyncio.sleep(0.002)  # `join` would block the loop
    return True


def _run_call(future: Future[T], function: Callable[[], T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function())
    except BaseException as error:  # noqa: BLE001 (raised again in the caller)
        if isinstance(error, StopIteration) or not isinstance(error, Exception):
            # asyncio would hang on the first, and take the others for a request to exit.
            wrapped = RuntimeError(f"a background call raised {type(error).__name__}")
            wrapped.__cause__ = error
            error = wrapped
        future.set_exception(error)


def _log_late_error(future: Future[Any]) -> None:
    if future.cancelled():
        return
    if error := future.exception():
        log.debug("A call failed after its caller had left.", exc_info=error)
