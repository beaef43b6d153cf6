"""Provides the live run's status and curves. It knows more than the folder does, and sooner."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from grpo.errors import shorten
from grpo.monitor import alarms
from grpo.monitor.timing import RECENT_STEPS
from grpo.service.controls import Controls
from grpo.service.prometheus import Exporter
from grpo.service.reads import Reads
from grpo.service.summary import with_progress
from grpo.service.view import CATCH_UP_SECONDS, Known, RunView
from grpo.storage import episodes
from grpo.storage.lines import Line
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Supervisor, Thread
from grpo.types import Fate

log = logging.getLogger(__name__)

_FOLLOW_SECONDS = 1.0
_CORE_SHARE = 0.2  # readers compete with training for the GIL
_BEHIND_A_FAILURE = (episodes.Filter(unfinished=True), episodes.Filter(fate=Fate.FAILED), episodes.Filter())


class RecentWarnings(logging.Handler):
    """Keeps the last five logged warnings, such as a stall's diagnosis. It skips alarms, which the status lists."""

    def __init__(self, before_a_resume: list[dict[str, str]]) -> None:
        super().__init__(logging.WARNING)
        self.last = before_a_resume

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
    """Answers the routes' questions about the run in this process."""

    def __init__(
        self, info: RunInfo, supervisor: Supervisor, folder: RunFolder, controls: Controls, thread: Thread
    ) -> None:
        self.folder = folder
        self.paths = folder.paths
        self.controls = controls
        self.warnings = RecentWarnings(folder.status.get("recent_warnings", []))
        self.read = Reads(thread, _CORE_SHARE)
        self.closed = asyncio.Event()
        self._info = info
        self._supervisor = supervisor
        self._thread = thread
        self._view = RunView(folder.paths, folder.path.name)
        self._exporter = Exporter(folder.status["step"])
        self._caught_up = asyncio.Event()  # the curves have all steps that were on the disk
        self._recent: list[Line] = []  # the thread replaces it and never changes it, as the event loop reads it

    def last_step(self) -> int:
        return int(self.folder.status["step"])

    def status(self) -> dict[str, Any]:
        """Returns the run's status from memory, so that it works while the disk hangs."""
        controls = self.controls
        supervisor = self._supervisor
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

    async def view(self, known: Known) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            self._read_more()
            view = self._view.drawn(self._info.settings, self.folder.status["best_step"], known)
            if self.closed.is_set() and self._supervisor.failure:  # the page can't ask for these once we have gone
                view["groups"] = self._groups_behind_the_failure()
            return view

        with contextlib.suppress(TimeoutError):  # then the page gets the first steps, and the rest later
            async with asyncio.timeout(CATCH_UP_SECONDS):
                await self._caught_up.wait()
        own = {"folder": str(self.paths.root), "can_evaluate": self.controls.can_evaluate}
        view = await self.read(read)
        return view | own | {"status": self.status()}

    def _groups_behind_the_failure(self) -> list[episodes.Group]:
        """Returns the last few groups that were dropped, that failed, and of any kind: each once, the newest first."""
        found = {}
        for wanted in _BEHIND_A_FAILURE:
            page = episodes.find(self.paths, wanted, self.last_step(), offset=0, limit=8)
            for group in page["groups"]:
                found[group["unfinished"], group["step"], group["group_id"]] = group
        return sorted(found.values(), key=lambda group: -group["step"])

    async def prometheus(self) -> bytes:
        await self.read(self._read_more)
        status = self.status()
        return await self.read(lambda: self._exporter.text(status))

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
                warned = True
                more = False
            if not more:
                self._caught_up.set()
                await asyncio.sleep(_FOLLOW_SECONDS)

    def _read_more(self) -> bool:
        """Reads the next chunk of metrics and evaluations, and returns whether there may be more."""
        step = self.last_step()
        new = self._view.history.read_more(step)
        if self._view.history.tails["training"].restarted:  # by a rollback; the steps up to it come again
            self._recent = []
            self._exporter.first_step = step
        self._exporter.add(new["training"], new["evaluation"])
        self._recent = [*self._recent, *new["training"]][-RECENT_STEPS:]
        return any(lines and lines[-1]["step"] < step for lines in new.values())

    def _final_state(self) -> dict[str, Any]:
        """Returns how the run ended, if it has. An open page needs this, as status.json is updated after we close."""
        if failure := self._supervisor.failure:
            return {"state": "failed", "error": failure.summary}
        if not self.closed.is_set():
            return {}
        stop = self._supervisor.stop
        return {"state": "stopped", "stop_reason": stop.reason} if stop else {"state": "finished"}
