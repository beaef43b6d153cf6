"""Detects a stalled run, from a thread of its own, so that it works while the event loop is blocked."""

import asyncio
import contextlib
import logging
import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from grpo.errors import RunError
from grpo.supervisor.clock import Stopwatch
from grpo.supervisor.heartbeat import Heartbeat
from grpo.supervisor.thread import Detached

log = logging.getLogger(__name__)

_TICK = 0.1
_TRICKLE = 10  # stall time-outs, after which a step ends the run however its tokens flow
_CLOSING_SECONDS = 7.0
_BLOCKED_SECONDS = 3.0


@dataclass(frozen=True)
class Wait:
    """Describes what a task is waiting for, in the words of the error that is shown if this wait stalls the run."""

    sentence: str  # may hold {count}, the number of such waits, and {seconds}, the age of the oldest
    cure: str
    is_root_cause: bool = False  # it can't be stuck behind another wait, so if it is old, it is the cause


class Drops(Protocol):
    """Knows of the groups that a step has dropped. A step may stall on those while every part is at work."""

    def samples_in_vain(self) -> bool: ...

    def explain_drops(self) -> str | None: ...


class StackFiles(Protocol):
    """Names the files for every task's and thread's stack: that after a stall, and that when closing takes too long."""

    stacks: Path
    stacks_at_exit: Path


@dataclass(eq=False)
class _Phase:
    name: str
    setting: str
    seconds: float
    start: float


class Watch:
    """Ends a run in which nothing moves, or no step finishes, or a phase times out, and names the cause.

    It reads what the loop's thread writes, without a lock: only single values, and copies taken in one call.
    """

    def __init__(
        self,
        stall_timeout: float,
        stack_files: StackFiles | None,
        fail: Callable[[RunError], None],
        give_up: Callable[[], None],
    ) -> None:
        self._stack_files = stack_files
        self._drops: Drops | None = None
        self._stall_timeout = stall_timeout
        self._fail = fail
        self._give_up = give_up
        self._clock = 0.0  # seconds in which this process was not suspended
        self._progress_at = 0.0  # when a step last finished, by that clock
        self._worked_at = 0.0  # when anything last moved
        self._loop_heartbeat = Heartbeat(longest_gap=math.inf, clock=lambda: self._clock)
        self._warned = False
        self._pinged = False  # the event loop has yet to answer
        self._ending = False
        self._phases: list[_Phase] = []
        self._waits: dict[object, tuple[Wait, float]] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="grpo stall watch", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1)

    @property
    def quiet_seconds(self) -> float:
        """Returns the seconds since anything moved, without the time spent in phases."""
        return self._clock - self._worked_at

    @property
    def patience(self) -> float:
        """Returns the seconds for which nothing need move, at present."""
        return max([self._stall_timeout, *(phase.seconds for phase in self._phases.copy())])

    def progress(self) -> None:
        """Notes that a step, or a prompt of an evaluation, has finished."""
        self._progress_at = self._worked_at = self._clock
        self._warned = False

    def working(self) -> None:
        """Notes that tokens flow or a micro-batch has finished: the step is slow, not stuck. It is thread-safe."""
        drops = self._drops
        if not self._ending and not (drops and drops.samples_in_vain()):
            self._worked_at = self._clock

    def ending(self) -> None:
        """Switches from timing steps to timing the run's shutdown."""
        if not self._ending:
            self.progress()
            self._ending = True

    @contextlib.contextmanager
    def phase(self, name: str, setting: str, seconds: float) -> Iterator[None]:
        """Marks slow but healthy work, which has its own time limit. The stall clock pauses meanwhile."""
        phase = _Phase(name, setting, seconds, self._clock)
        self._phases.append(phase)
        try:
            yield
        finally:
            self._phases.remove(phase)

    @contextlib.contextmanager
    def minding(self, drops: Drops) -> Iterator[None]:
        self._drops = drops
        try:
            yield
        finally:
            self._drops = None

    @contextlib.contextmanager
    def waiting(self, wait: Wait) -> Iterator[None]:
        key = object()
        self._waits[key] = (wait, self._clock)
        try:
            yield
        finally:
            del self._waits[key]

    def _watch(self) -> None:
        stopwatch = Stopwatch(longest_gap=2)
        while not self._closed.wait(_TICK):
            elapsed = stopwatch.read() - self._clock
            self._clock += elapsed
            try:
                self._tick(elapsed)
            except Exception as error:  # noqa: BLE001 (it ends the run)
                self._fail(RunError(f"The stall watch failed:\n{''.join(traceback.format_exception(error))}"))

    def _tick(self, elapsed: float) -> None:
        self._loop_heartbeat.note(heard=False)
        if not self._pinged:
            self._pinged = True
            self._loop.call_soon_threadsafe(self._pong)
        phases = [phase for phase in self._phases.copy() if phase.seconds > 0]
        if phases:  # the stall clock stands still
            self._progress_at = min(self._progress_at + elapsed, self._clock)
            self._worked_at = min(self._worked_at + elapsed, self._clock)
        for phase in phases:
            self._check_phase(phase)
        if self._ending:
            self._check_closing(in_a_phase=bool(phases))
        else:
            self._check_step()

    def _check_phase(self, phase: _Phase) -> None:
        if self._clock - phase.start <= phase.seconds:
            return
        cause = self._blocked(phase.seconds / 2) or self._longest_wait(phase.seconds / 4)
        overrun = f"{phase.name} took over {phase.seconds:g} s"
        overrun += f": {cause}" if cause else "."
        phase.seconds = 0  # so that it is reported once, and no longer stops the stall clock
        self._report_stall(f"{overrun} If it is only slow, raise {phase.setting}.")

    def _check_closing(self, in_a_phase: bool) -> None:
        is_blocked = not in_a_phase and self._blocked(2 * _BLOCKED_SECONDS)
        if is_blocked or self.quiet_seconds > _CLOSING_SECONDS:
            self._closing_timed_out()

    def _check_step(self) -> None:
        """Ends the run at whichever limit is nearer, that on silence or that on a whole step. It warns half way."""
        waited = self.quiet_seconds
        limit = self._stall_timeout
        note = ""
        in_step = self._clock - self._progress_at
        if in_step > _TRICKLE * waited:
            waited = in_step
            limit *= _TRICKLE
            note = f", {_TRICKLE} stall timeouts in which work only trickled"
        if waited > limit:
            self._report_stall(f"No step finished in {limit:g} s{note}: {self._cause(waited)}")
        elif waited > limit / 2 and not self._warned:
            self._warned = True
            message = f"No step has finished for {in_step:.0f} s, and in {limit - waited:.0f} s the run may end"
            self._write_safely(log.warning, f"{message}: {self._cause(waited)}")

    def _pong(self) -> None:
        self._loop_heartbeat.note(heard=True)
        self._pinged = False

    def _report_stall(self, message: str) -> None:
        if self._stack_files:
            file = self._stack_files.stacks
            self._write_stacks(file)
            message += f"\nThe stack of every thread and coroutine is in {file}."
        self._fail(RunError(message))

    def _closing_timed_out(self) -> None:
        if self._stack_files and not self._closed.is_set():
            file = self._stack_files.stacks_at_exit
            self._write_stacks(file)
            self._write_safely(log.warning, f"Closing takes too long; {file} shows where it stands.")
        self._closed.set()
        self._give_up()

    def _write_stacks(self, file: Path) -> None:
        def write(text: str) -> None:
            file.parent.mkdir(parents=True, exist_ok=True)  # a start-up may stall before it has made its folder
            file.write_text(text)

        self._write_safely(write, _stacks(self._loop))

    def _write_safely(self, write: Callable[[str], Any], text: str) -> None:
        """Calls `write` on a thread of its own, since a stuck disk or terminal may be the cause of the stall."""
        report = Detached("stall report")
        report.start(lambda: write(text))
        report.join(0.5)

    def _cause(self, quiet: float) -> str:
        drops = self._drops
        return (
            self._blocked(min(quiet / 2, _BLOCKED_SECONDS))
            or self._longest_wait(quiet / 2)
            or (drops and drops.explain_drops())
            or "every part is at work, but the step takes longer. Raise supervisor.stall_timeout."
        )

    def _blocked(self, at_least: float) -> str | None:
        seconds = self._loop_heartbeat.silent_seconds
        if seconds < at_least:
            return None
        return (
            f"the event loop has been blocked for {seconds:.0f} s. "
            "Check that the run folder's disk answers, and that something reads this command's output."
        )

    def _longest_wait(self, at_least: float) -> str | None:
        ages: dict[Wait, list[float]] = {}
        for wait, start in self._waits.copy().values():
            ages.setdefault(wait, []).append(self._clock - start)
        old = [wait for wait in ages if max(ages[wait]) >= at_least]
        if not old:
            return None
        root_causes = [wait for wait in old if wait.is_root_cause]
        # Of the old waits the latest is the most specific: the earlier ones are queued behind it.
        wait = min(reversed(root_causes or old), key=lambda wait: max(ages[wait]))
        sentence = wait.sentence.replace("{count}", str(len(ages[wait])))
        sentence = sentence.replace("{seconds}", f"{max(ages[wait]):.0f}")
        return f"{sentence}. {wait.cure}"


def _stacks(loop: asyncio.AbstractEventLoop) -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    parts = []
    for ident, frame in sys._current_frames().items():
        stack = "".join(traceback.format_stack(frame))
        parts.append(f"Thread {names.get(ident, ident)}:\n{stack}")
    for task in asyncio.all_tasks(loop):
        parts.append(f"Coroutine {task.get_name()}:\n{stack_of(task)}")
    return "\n".join(parts)


def stack_of(task: asyncio.Task[Any]) -> str:
    """Follows the chain of awaits to where the task really waits. `Task.get_stack` shows only one frame."""
    frames = []
    awaited: object = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        awaited = getattr(awaited, "cr_await", None)
    return "".join(traceback.StackSummary.extract(frames).format())
