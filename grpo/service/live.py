"""What readers see of the live run. Its disk work is on one thread, with a short queue and a small share of a core."""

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
_CORE_SHARE, _BURST_SECONDS = 0.2, 1.0  # readers compete with training for the interpreter's lock


class RecentWarnings(logging.Handler):
    """The log's last warnings, such as a stall's diagnosis, but for those that the status has as `warnings`."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.last: list[dict[str, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != alarms.log.name:
            when = datetime.now(UTC).isoformat(timespec="seconds")
            self.last = [*self.last[-4:], {"time": when, "message": shorten(record.getMessage(), 2000)}]


@dataclass(frozen=True)
class RunInfo:
    """What the service needs to know of the run's other settings."""

    settings: dict[str, Any]  # those that tell runs apart, by dotted key
    stall_timeout: float
    longest_command_seconds: float  # until a pause, a checkpoint or a stop has had its effect


class Live:
    def __init__(
        self, info: RunInfo, supervisor: Supervisor, folder: RunFolder, controls: Controls, thread: Thread
    ) -> None:
        self.folder, self.controls, self.warnings = folder, controls, RecentWarnings()
        self.closed, self._caught_up = asyncio.Event(), asyncio.Event()
        self._info, self._supervisor, self._thread = info, supervisor, thread
        self._history, self._exporter = History(folder.paths), Exporter(folder.status["step"])
        self._recent: list[Line] = []  # the thread replaces it and never changes it, as the event loop reads it
        self._turn, self._waiting, self._rested_at = asyncio.Lock(), 0, 0.0

    def status(self) -> dict[str, Any]:
        """From memory, so that it answers while the disk does not."""
        controls, supervisor = self.controls, self._supervisor
        status = with_progress(self.folder.status | self._last_word(), self._recent)
        asked = {
            "pause": controls.wants_pause and status["state"] != "paused",
            "checkpoint": controls.wants_checkpoint,
            "eval": controls.wants_evaluation,
            "stop": supervisor.ending,
        }
        quiet = supervisor.watch.quiet_seconds
        return status | {
            "alive": not self.closed.is_set(),
            # Half, as at the whole time-out the run ends itself, and no probe would ever see it fail.
            "healthy": not supervisor.failure and quiet <= self._info.stall_timeout / 2,
            "quiet_seconds": round(quiet, 1),
            "pending": [name for name in asked if asked[name] and not self.closed.is_set()],
            "pipeline": controls.pipeline(),
            "recent_warnings": self.warnings.last,
        }

    async def view(self, training: tuple[int, int], evaluation: tuple[int, int]) -> dict[str, Any]:
        """All that the page draws, without the points that it has already."""

        def curves() -> dict[str, Any]:
            self._read_on()
            history = self._history
            return {"training": history.training.view(*training), "evaluation": history.evaluation.view(*evaluation)}

        with contextlib.suppress(TimeoutError):  # then the page gets the first steps, and the rest later
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                await self._caught_up.wait()
        run = {"name": self.folder.path.name, "model": self._info.settings["model.name"]}
        return run | await self.read(curves) | {"can_evaluate": self.controls.can_evaluate, "status": self.status()}

    async def prometheus(self) -> bytes:
        await self.read(self._read_on)
        status = self.status()
        return await self.read(lambda: self._exporter.text(status))

    async def read(self, work: Callable[[], T]) -> T:
        def timed() -> T:
            began = time.thread_time()
            try:
                return work()
            finally:
                rest = (time.thread_time() - began) / _CORE_SHARE
                self._rested_at = max(self._rested_at, time.monotonic()) + rest

        if self._waiting >= _WAITING_READS:
            raise web.HTTPTooManyRequests(text="Too many requests are waiting. Try again in a moment.")
        self._waiting += 1
        try:
            async with asyncio.timeout(_READ_SECONDS), self._turn:
                await asyncio.sleep(self._rested_at - time.monotonic() - _BURST_SECONDS / _CORE_SHARE)
                return await self._thread.call(timed)
        except TimeoutError:
            raise web.HTTPServiceUnavailable(text=f"The run folder could not be read in {_READ_SECONDS:g} s.") from None
        finally:
            self._waiting -= 1

    async def follow(self) -> None:
        """Keeps the curves up to date whether or not anyone looks, so that a long run's page opens at once."""
        troubled = False
        while True:
            try:
                more = await self._thread.call(self._read_on)
            except Exception as error:  # no trouble of the dashboard's may end the training
                if not troubled:
                    log.warning("The dashboard could not read the run folder: %r", error)
                    log.debug("Its traceback:", exc_info=error)
                more, troubled = False, True
            if not more:
                self._caught_up.set()
                await asyncio.sleep(_FOLLOW_SECONDS)

    def _read_on(self) -> bool:
        """Says whether there may be more."""
        step = self.folder.status["step"]
        metrics, evaluations = self._history.read_on(step)
        self._exporter.add(metrics, evaluations)
        self._recent = [*self._recent, *metrics][-RECENT_STEPS:]
        return any(lines and lines[-1]["step"] < step for lines in (metrics, evaluations))

    def _last_word(self) -> dict[str, Any]:
        """The service closes before status.json gets it, and an open page should still tell how the run ended."""
        if failure := self._supervisor.failure:
            return {"state": "failed", "error": failure.summary}
        if not self.closed.is_set():
            return {}
        stop = self._supervisor.stop
        return {"state": "stopped", "stop_reason": stop.reason} if stop else {"state": "finished"}
