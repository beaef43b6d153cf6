"""Runs the disk reads of HTTP requests on one thread, with a short queue and a share of a core."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from grpo.supervisor import Thread

T = TypeVar("T")

_READ_SECONDS = 20.0
_BURST_SECONDS = 1.0  # of CPU time, which reads may use before they are held to their share
_WAITING_READS = 32


class Reads:
    """Runs reads one at a time, and delays them so that they use at most `core_share` of a core."""

    def __init__(self, thread: Thread, core_share: float) -> None:
        self._thread = thread
        self._core_share = core_share
        self._read_lock = asyncio.Lock()
        self._waiting = 0
        self._throttled_until = 0.0  # when the reads so far will have been within their share

    async def __call__(self, work: Callable[[], T]) -> T:
        """Runs `work` on the reading thread, throttled. Raises a 429 if the queue is full, or a 503 on a time-out."""

        def timed() -> T:
            began = time.thread_time()
            try:
                return work()
            finally:
                rest = (time.thread_time() - began) / self._core_share
                self._throttled_until = max(self._throttled_until, time.monotonic()) + rest

        if self._waiting >= _WAITING_READS:
            raise web.HTTPTooManyRequests(text="Too many requests are waiting. Try again in a moment.")
        self._waiting += 1
        try:
            async with asyncio.timeout(_READ_SECONDS), self._read_lock:
                owed_seconds = self._throttled_until - time.monotonic()
                await asyncio.sleep(owed_seconds - _BURST_SECONDS / self._core_share)
                return await self._thread.call(timed)
        except TimeoutError:
            raise web.HTTPServiceUnavailable(text=f"The run folder could not be read in {_READ_SECONDS:g} s.") from None
        finally:
            self._waiting -= 1
