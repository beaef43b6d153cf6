"""Runs a run's tasks, and decides when the run ends: at its first failure, or on a request to stop."""

import asyncio
import contextlib
import logging
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

from grpo.errors import InputError, RunError
from grpo.supervisor import clock
from grpo.supervisor.masking import masked
from grpo.supervisor.sync import Condition
from grpo.supervisor.watch import StackFiles, Watch

if TYPE_CHECKING:  # workers import this package, and need not wait for pydantic
    from grpo.config import SupervisorConfig

T = TypeVar("T")
log = logging.getLogger(__name__)

_CANCEL_SECONDS = 5.0
_BYTES_IN_A_SAVE_TIMEOUT = 50e9
_WATCH = "stall watch"


@dataclass(frozen=True)
class Failure:
    """Holds the error that ended a run, and the name of the run's part that raised it, such as `learner`."""

    part: str
    error: BaseException

    @property
    def exit_code(self) -> int:
        return 2 if isinstance(self.error, InputError) else 1

    @property
    def summary(self) -> dict[str, str]:
        """Returns the failure as status.json records it."""
        kind = "" if isinstance(self.error, InputError | RunError) else f"{type(self.error).__name__}: "
        return {"task": self.part, "message": masked(f"{kind}{self.error}")}

    def report(self) -> str:
        """Returns the message for the user, with a traceback only if the error was unexpected."""
        if isinstance(self.error, InputError | RunError):
            return str(self.error)
        trace = "".join(traceback.format_exception(self.error)).rstrip()
        return f"grpo has met an unexpected error in its part {self.part!r}.\n{trace}"


@dataclass(frozen=True)
class Stop:
    """Says why a run is to save and stop before its last step, and which code the command then exits with."""

    reason: str
    exit_code: int


class Supervisor:
    """Owns a run's tasks. `fail`, `request_stop` and `abort` are safe in any thread and in a signal handler."""

    def __init__(
        self,
        config: "SupervisorConfig",
        stack_files: StackFiles | None = None,
        give_up: Callable[[], None] = lambda: None,
    ) -> None:
        """The stall watch calls `give_up` as the last resort, when closing times out."""
        self.failure: Failure | None = None
        self.stop: Stop | None = None
        self.aborted = False  # the run ends without saving
        self.watch = Watch(config.stall_timeout, stack_files, self._stalled, self._closing_timed_out)
        self._config = config
        self._give_up = give_up
        self._tasks: set[asyncio.Task[Any]] = set()
        self._in_final_work = False
        self._all_saved = False
        self._changed = Condition()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self.watch.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self.cancel(*self._tasks)
        finally:
            self._loop = None
            self.watch.close()

    @property
    def ending(self) -> bool:
        return bool(self.failure or self.stop)

    @property
    def stalled(self) -> bool:
        return self.failure is not None and self.failure.part == _WATCH

    def fail(self, part: str, error: BaseException) -> None:
        """Records the run's first failure. Later ones mostly follow from it, so they are only logged."""
        if self.failure is None:
            self.failure = Failure(part, error)
            self._wake()
        elif error is not self.failure.error:
            log.debug("The part %r failed too.", part, exc_info=error)

    def request_stop(self, stop: Stop) -> None:
        self.stop = self.stop or stop
        self._wake()

    def abort(self) -> None:
        self.aborted = True
        self._wake()

    def begin_shutdown(self) -> None:
        """Marks everything as saved. From here on, slow clean-up is cut short and doesn't change the run's outcome."""
        self._all_saved = True
        self.watch.ending()
        self.watch.progress()

    def starting(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self.watch.phase(name, "supervisor.startup_timeout", self._config.startup_timeout)

    def saving(self, name: str, byte_count: int = 0) -> contextlib.AbstractContextManager[None]:
        """Bounds work on the disk. What is larger than 50 GB gets more time, in proportion."""
        seconds = self._config.save_timeout * max(byte_count / _BYTES_IN_A_SAVE_TIMEOUT, 1)
        return self.watch.phase(name, "supervisor.save_timeout", seconds)

    def spawn(self, name: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts work that is meant to finish. An exception in it fails the run."""
        return self._start(name, work, self._task_done)

    @contextlib.asynccontextmanager
    async def service(self, name: str, *works: Coroutine[Any, Any, Any]) -> AsyncIterator[None]:
        """Runs work that must last as long as the block: returning early fails the run too."""
        tasks = [self._start(name, work, self._service_done) for work in works]
        try:
            yield
        finally:
            await self.cancel(*tasks)

    async def run(self, name: str, work: Coroutine[Any, Any, T], *, while_ending: bool = False) -> T | None:
        """Runs the work and returns its result, or None if it fails or the run starts to end first.

        With `while_ending` it is the run's final work: only an abort cuts it short, and a stall in it aborts.
        """

        def is_cut_short() -> bool:
            return self.aborted if while_ending else self.ending

        task = self.spawn(name, work)
        task.add_done_callback(lambda _: self._changed.notify())
        self._in_final_work = while_ending
        try:
            await self._changed.until(lambda: task.done() or is_cut_short())
        finally:
            await self.cancel(task)
        if not task.done() or task.cancelled():
            if not self.ending and not self.aborted:
                self.fail(name, _ended_early(name))
            return None
        if error := task.exception():
            self.fail(name, error)
            return None
        return task.result()

    async def stopping_on_cancel(self, run: Coroutine[Any, Any, None]) -> None:
        """Awaits the run. Cancelling the caller waits for the run to save and stop; cancelling it again aborts."""
        task = asyncio.create_task(run, name="run")
        cancelled = None
        while not task.done():  # bounded by the stall watch
            try:
                await asyncio.shield(task)
            except asyncio.CancelledError as error:
                if cancelled:
                    self.abort()
                else:
                    self.request_stop(Stop("cancellation", 0))
                cancelled = error
        if cancelled and not self.failure:
            raise cancelled

    async def cancel(self, *tasks: asyncio.Task[Any]) -> None:
        running = [task for task in tasks if not task.done()]
        if not running:
            return
        for task in running:
            task.cancel()
        for task in await clock.still_running(running, _CANCEL_SECONDS):
            log.warning("grpo's part %r did not end when it was cancelled.", task.get_name())

    def _start(
        self, name: str, work: Coroutine[Any, Any, T], done: Callable[[asyncio.Task[T]], None]
    ) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(done)
        return task

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        if error := _error_of(task):
            self.fail(task.get_name(), error)

    def _service_done(self, task: asyncio.Task[Any]) -> None:
        name = task.get_name()
        error = _error_of(task)
        if error and self.stop:  # Slurm signals the children too, and saving needs no service
            log.debug("The part %r failed while the run was stopping.", name, exc_info=error)
        elif error:
            self.fail(name, error)
        elif not task.cancelling():  # it returned, or a CancelledError leaked out of something that it awaited
            self.fail(name, _ended_early(name))

    def _stalled(self, error: RunError) -> None:
        if self.ending or self._in_final_work:  # the final save is what stalled, so don't wait for it
            self.abort()
        self.fail(_WATCH, error)

    def _closing_timed_out(self) -> None:
        if not self._all_saved:
            if not self.aborted:
                late = RunError("Closing did not end in time; logs/stacks-at-exit.txt shows where it stood.")
                self.fail("closing", late)
            self.abort()
        self._give_up()

    def _wake(self) -> None:
        self.watch.ending()
        if loop := self._loop:
            loop.call_soon_threadsafe(self._changed.notify)


def _error_of(task: asyncio.Task[Any]) -> BaseException | None:
    return None if task.cancelled() else task.exception()


def _ended_early(name: str) -> RuntimeError:
    return RuntimeError(f"the part {name!r} ended early, without an error")


class Background:
    """Runs one job at a time alongside the learner's step. Cancelling a waiter leaves the job running."""

    def __init__(self, supervisor: Supervisor, name: str) -> None:
        self._supervisor = supervisor
        self._name = name
        self._task: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        assert not self.busy, "await result() first"
        self._task = self._supervisor.spawn(self._name, work)

    async def result(self) -> None:
        """Waits for the job and raises its error, if any, so that nothing builds on a job that failed."""
        await self.wait()
        if self._task:
            self._task.result()

    async def wait(self) -> None:
        """Waits for the job and raises nothing, since the supervisor has recorded any failure."""
        if self._task and self.busy:
            await asyncio.wait([self._task])

    async def cancel(self) -> None:
        if self._task:
            await self._supervisor.cancel(self._task)
