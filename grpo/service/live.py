"""Provides the live run's status and curves. Disk reads share one thread, a short queue and a fifth of a core."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

from aiohttp import web

from grpo.errors import shorten
from grpo.monitor import alarms
from grpo.monitor.console import RECENT_STEPS
from grpo.service.controls import Controls
from grpo.service.history import History
from grpo.service.prometheus import Exporter
from grpo.service.summary import with_progress
from grpo.storage.lines import Line
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Supervisor, Thread

T = TypeVar("T")
log = logging.getLogger(__name__)

_FOLLOW_SECONDS, _CATCH_UP_SECONDS = 1.0, 5.0
_READ_SECONDS = 20.0
_WAITING_READS = 32
_CORE_SHARE, _BURST_SECONDS = 0.2, 1.0  # readers compete with training for the GIL


class RecentWarnings(logging.Handler):
    """Keeps the last five logged warnings, such as a stall's diagnosis. It skips alarms, which the status lists."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.last: list[dict[str, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != alarms.log.name:
            when = datetime.now(UTC).isoformat(timespec="seconds")
            self.last = [*self.last[-4:], {"time": when, "message": shorten(record.getMessage(), 2000)}]


@dataclass(frozen=True)
class RunInfo:
    """Holds what the service needs to know of the settings outside its own section."""

    settings: dict[str, Any]  # the settings by which runs are compared, by dotted key
    stall_timeout: float
    longest_command_seconds: float  # the longest that a pause, a checkpoint or a stop may take


class Live:
    def __init__(
        self, info: RunInfo, supervisor: Supervisor, folder: RunFolder, controls: Controls, thread: Thread
    ) -> None:
        self.folder, self.controls, self.warnings = folder, controls, RecentWarnings()
        self.closed, self._caught_up = asyncio.Event(), asyncio.Event()
        self._info, self._supervisor, self._thread = info, supervisor, thread
        self._history, self._exporter = History(folder.paths), Exporter(folder.status["step"])
        self._recent: list[Line] = []  # the thread replaces it and never changes it, as the event loop reads it
        self._read_lock, self._waiting, self._throttled_until = asyncio.Lock(), 0, 0.0

    def status(self) -> dict[str, Any]:
        """Returns the run's status from memory, so that it works while the disk hangs."""
        controls, supervisor = self.controls, self._supervisor
        status = with_progress(self.folder.status | self._final_state(), self._recent)
        requested = {
            "pause": controls.wants_pause and status["state"] != "paused",
            "checkpoint": controls.wants_checkpoint,
            "eval": controls.wants_evaluation,
            "stop": supervisor.ending,
        }
        quiet = supervisor.watch.quiet_seconds
        return status | {
            "alive": not self.closed.is_set(),
            # At the full time-out the run ends itself, so a probe must fail sooner to see anything.
            "healthy": not supervisor.failure and quiet <= self._info.stall_timeout / 2,
            "quiet_seconds": round(quiet, 1),
            "pending": [name for name in requested if requested[name] and not self.closed.is_set()],
            "pipeline": controls.pipeline(),
            "recent_warnings": self.warnings.last,
        }

    async def view(self, training: tuple[int, int], evaluation: tuple[int, int]) -> dict[str, Any]:
        """Returns what the dashboard draws, less the points that it has. Each pair is its last step and curve width."""

        def curves() -> dict[str, Any]:
            self._read_more()
            history = self._history
            return {"training": history.training.view(*training), "evaluation": history.evaluation.view(*evaluation)}

        with contextlib.suppress(TimeoutError):  # then the page gets the first steps, and the rest later
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                await self._caught_up.wait()
        run = {"name": self.folder.path.name, "model": self._info.settings["model.name"]}
        return run | await self.read(curves) | {"can_evaluate": self.controls.can_evaluate, "status": self.status()}

    async def prometheus(self) -> bytes:
        await self.read(self._read_more)
        status = self.status()
        return await self.read(lambda: self._exporter.text(status))

    async def read(self, work: Callable[[], T]) -> T:
        """Runs `work` on the reading thread, throttled. Raises a 429 if the queue is full, or a 503 on a time-out."""

        def timed() -> T:
            began = time.thread_time()
            try:
                return work()
            finally:
                rest = (time.thread_time() - began) / _CORE_SHARE
                self._throttled_until = max(self._throttled_until, time.monotonic()) + rest

        if self._waiting >= _WAITING_READS:
            raise web.HTTPTooManyRequests(text="Too many requests are waiting. Try again in a moment.")
        self._waiting += 1
        try:
            async with asyncio.timeout(_READ_SECONDS), self._read_lock:
                await asyncio.sleep(self._throttled_until - time.monotonic() - _BURST_SECONDS / _CORE_SHARE)
                return await self._thread.call(timed)
        except TimeoutError:
            raise web.HTTPServiceUnavailable(text=f"The run folder could not be read in {_READ_SECONDS:g} s.") from None
        finally:
            self._waiting -= 1

    async def follow(self) -> None:
        """Keeps the curves up to date whether or not anyone looks, so that a long run's page opens at once."""
        warned = False
        while True:
            try:
                more = await self._thread.call(self._read_more)
            except Exception as error:  # a dashboard error must not end the training
                if not warned:
                    log.warning("The dashboard could not read the run folder: %r", error)
                    log.debug("Its traceback:", exc_info=error)
                more, warned = False, True
            if not more:
                self._caught_up.set()
                await asyncio.sleep(_FOLLOW_SECONDS)

    def _read_more(self) -> bool:
        """Reads the next chunk of metrics and evaluations, and returns whether there may be more."""
        step = self.folder.status["step"]
        metrics, evaluations = self._history.read_more(step)
        self._exporter.add(metrics, evaluations)
        self._recent = [*self._recent, *metrics][-RECENT_STEPS:]
        return any(lines and lines[-1]["step"] < step for lines in (metrics, evaluations))

    def _final_state(self) -> dict[str, Any]:
        """Returns how the run ended, if it has. An open page needs this, as status.json is updated after we close."""
        if failure := self._supervisor.failure:
            return {"state": "failed", "error": failure.summary}
        if not self.closed.is_set():
            return {}
        stop = self._supervisor.stop
        return {"state": "stopped", "stop_reason": stop.reason} if stop else {"state": "finished"}
