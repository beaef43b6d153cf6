"""Measures time-outs without the time in which the job was suspended: by SIGSTOP, a scheduler or a laptop's lid.

A process is not told that it was stopped. It can only see that it has not run, so these look at the time often.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Collection
from typing import Any

POLL_SECONDS = 0.2


class Stopwatch:
    """Counts the seconds in which this process ran. Two readings over `longest_gap` apart mean that it was stopped."""

    def __init__(self, longest_gap: float = 1.0) -> None:
        self._longest_gap = longest_gap
        self._seconds = 0.0
        self._last_time = time.monotonic()
        self._last_cpu_time = time.process_time()

    def read(self) -> float:
        now = time.monotonic()
        cpu_time = time.process_time()
        gap = now - self._last_time
        if gap > self._longest_gap:
            # The process was stopped, or too busy to look. The time in which it computed still counts.
            gap = min(gap, POLL_SECONDS + cpu_time - self._last_cpu_time)
        self._last_time = now
        self._last_cpu_time = cpu_time
        self._seconds += gap
        return self._seconds


@contextlib.asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[asyncio.Timeout]:
    """Bounds the block as `asyncio.timeout` does, by a stopwatch."""
    loop = asyncio.get_running_loop()
    stopwatch = Stopwatch()
    timer: asyncio.TimerHandle

    def look() -> None:
        nonlocal timer
        left = seconds - stopwatch.read()
        if left > 0:
            timer = loop.call_later(min(left, POLL_SECONDS), look)
        else:
            bound.reschedule(loop.time())

    async with asyncio.timeout(None) as bound:
        if seconds == math.inf:  # thousands of such blocks may be open, and none needs a look
            yield bound
            return
        timer = loop.call_later(min(seconds, POLL_SECONDS), look)
        try:
            yield bound
        finally:
            timer.cancel()


async def still_running(tasks: Collection[asyncio.Task[Any]], seconds: float) -> list[asyncio.Task[Any]]:
    """Waits for the tasks, and returns those that have not ended after so many seconds."""
    with contextlib.suppress(TimeoutError):
        async with timeout(seconds):
            await asyncio.wait(tasks)
    return [task for task in tasks if not task.done()]
