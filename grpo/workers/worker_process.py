"""Keeps one worker process running, as the run sees it. worker.py is what runs inside."""

import asyncio
import contextlib
import itertools
import logging
import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo.errors import InputError, RunError
from grpo.supervisor import Condition, Wait, clock
from grpo.supervisor.watch import Watch
from grpo.workers.job import Job
from grpo.workers.machine import Machine
from grpo.workers.process import Process
from grpo.workers.wire import SHOW_STACK, Call, Loaded, Mode, Outcome, framed, load_a_reply, receive

log = logging.getLogger(__name__)

_GRACE_SECONDS = 1.0  # for a worker to end a timed-out call, which it can't while the call blocks it
_STACK_SECONDS = 0.3  # for its stack to reach the log
_MAX_IDLE_DEATHS = 3
_LOST = Outcome("lost", detail="The node that it ran on was lost.", with_its_node=True)

_Reply = asyncio.Future[Outcome | None]


class WorkerProcess:
    """Sends calls to a process that has loaded some jobs. It replaces one that times out or dies, children and all."""

    def __init__(
        self, jobs: list[Job], machine: Machine, log_file: Path, watch: Watch, admit: Callable[["WorkerProcess"], None]
    ) -> None:
        """Calls `admit` when its first process has loaded the jobs."""
        self.machine = machine
        self.log_file = log_file
        self.services: dict[str, Loaded] = {}  # by key, those of its jobs that it runs
        self.open_episodes = 0  # episodes whose state it holds
        self.slots = asyncio.Semaphore(0)  # for the calls that name it
        self._jobs = jobs
        self._watch = watch
        self._admit = admit
        self._process: Process | None = None  # None between processes
        self._has_given_up = False
        self._open_calls: dict[int, _Reply] = {}
        self._call_ids = itertools.count()
        self._idle_deaths = 0
        self._changed = Condition()

    @property
    def mode(self) -> Mode:
        return self._first_service.mode

    @property
    def is_up(self) -> bool:
        return self._process is not None and not self.machine.is_lost

    @property
    def _first_service(self) -> Loaded:
        return self.services[self._jobs[0].key]

    async def keep_running(self) -> None:
        """Returns when its machine is lost."""
        while not self.machine.is_lost:
            async with self.machine.start(self._jobs, self.log_file) as process:
                loaded = await self._load(process)
                if self.machine.is_lost:
                    return
                self._begin(process, loaded)
                await self._take_replies(process)
                was_killed_by_us = self._process is None
                self._process = None
            if not self.machine.is_lost:
                self._report_death(process, was_killed_by_us)

    def give_up(self) -> None:
        """Answers its open calls, and all later ones, as lost with its machine."""
        self._has_given_up = True
        self._changed.notify()
        for waiting in self._unanswered():
            waiting.set_result(_LOST)

    async def ready(self) -> None:
        """Waits until it can answer a call."""
        await self._changed.until(lambda: self._process or self._has_given_up)

    async def call(self, job: Job, request: Any, seed: int) -> Outcome:
        """Returns the call's outcome. It is tried once more if another call in the process may have killed that."""
        outcome = await self.call_once(job, request, seed) or await self.call_once(job, request, seed)
        return outcome or Outcome(
            "died", detail="Its worker was lost twice while this call was open.", is_blameless=True
        )

    async def call_once(self, job: Job, request: Any, seed: int) -> Outcome | None:
        """Returns the call's outcome, or None if the process was lost and another call may be to blame."""
        await self.ready()
        process = self._process
        if process is None:
            return _LOST
        self._idle_deaths = 0
        call = Call(next(self._call_ids), job.key, request, seed, job.seconds)
        self._open_calls[call.id] = asyncio.get_running_loop().create_future()
        try:
            process.write(framed(call))
            return await self._reply(process, self._open_calls[call.id], call.seconds)
        except TimeoutError:
            self._kill(process)
            has_company = len(self._open_calls) > 1  # any of those calls may have blocked the process
            return Outcome("timed out", detail=self._log_tail(process), is_blameless=has_company)
        finally:
            del self._open_calls[call.id]

    async def _load(self, process: Process) -> dict[str, Loaded]:
        loaded: dict[str, Loaded] = {}
        for job in self._jobs:
            wait = Wait(f"the {job.title} has been loading for {{seconds}} s", "Look at what its file runs.")
            with self._watch.waiting(wait):
                reply: Loaded | str | None = await receive(process.replies, load_a_reply)
            if self.machine.is_lost:
                break
            if reply is None:
                await process.wait()
                ended = f"its worker {process.how_it_ended()} while importing {job.config.use or 'its code'}"
                reply = f"{ended}.\n{self._log_tail(process)}"
            if isinstance(reply, str):
                raise InputError(f"{job.key}: {self.machine.about(reply)}")
            loaded[job.key] = reply
        return loaded

    def _begin(self, process: Process, loaded: dict[str, Loaded]) -> None:
        """Opens the process to calls of those jobs that are run like the first."""
        is_its_first = not self.services
        mode = loaded[self._jobs[0].key].mode
        self.services = {key: service for key, service in loaded.items() if service.mode == mode}
        self._jobs = [job for job in self._jobs if job.key in self.services]
        self._process = process
        self._changed.notify()
        if is_its_first:
            self.slots = asyncio.Semaphore(mode.calls_at_once)
            self._admit(self)

    async def _take_replies(self, process: Process) -> None:
        while reply := await receive(process.replies, load_a_reply):
            call_id, outcome = reply
            if outcome.kind == "raised":
                outcome = replace(outcome, detail=self.machine.about(outcome.detail))
            waiting = self._open_calls.get(call_id)
            if waiting and not waiting.done():
                waiting.set_result(outcome)

    async def _reply(self, process: Process, reply: _Reply, seconds: float) -> Outcome | None:
        """Waits for the reply, and raises TimeoutError if the call is late and the worker does not end it."""
        mode = self.mode
        if not await self._is_late(process, reply, seconds):
            return await reply
        if mode.is_interruptible:
            self._signal(signal.SIGALRM)
        can_end_the_call = mode.is_interruptible or mode.is_async
        if not await self._is_late(process, reply, _GRACE_SECONDS if can_end_the_call else 0):
            return await reply
        if not mode.is_async:
            self._signal(SHOW_STACK)
            await asyncio.sleep(_STACK_SECONDS)
            await process.catch_up()
        raise TimeoutError

    async def _is_late(self, process: Process, reply: _Reply, seconds: float) -> bool:
        """Waits for the reply, for so long. A call is not late if it is only its machine that is silent."""
        with contextlib.suppress(TimeoutError):
            async with clock.timeout(seconds):
                await asyncio.shield(reply)
                return False
        await process.catch_up()
        return not reply.done() and not self.machine.is_lost

    def _signal(self, number: int) -> None:
        if self._process:
            self._process.signal(self._first_service.pid, number)

    def _kill(self, process: Process) -> None:
        """Ends the process, unless another has replaced it already. Its open calls may be tried again."""
        if self._process is process:
            self._process = None
            process.release()
            for waiting in self._unanswered():
                waiting.set_result(None)

    def _unanswered(self) -> list[_Reply]:
        return [waiting for waiting in self._open_calls.values() if not waiting.done()]

    def _report_death(self, process: Process, was_killed_by_us: bool) -> None:
        death = Outcome("died", detail=f"Its worker {process.how_it_ended()}.\n{self._log_tail(process)}")
        unanswered = self._unanswered()
        for waiting in unanswered:
            waiting.set_result(death if len(unanswered) == 1 else None)  # of several calls, none can be blamed
        if unanswered or was_killed_by_us:
            return
        self._idle_deaths += 1
        title = self._jobs[0].title if len(self._jobs) == 1 else f"{self._jobs[0].role}s"
        if self._idle_deaths > _MAX_IDLE_DEATHS:
            raise RunError(f"A worker of the {title} keeps dying between calls. {death.detail}")
        log.warning("A worker of the %s %s; replacing it.", title, process.how_it_ended())

    def _log_tail(self, process: Process) -> str:
        lines = process.log_lines()[-12:]
        return "\n  ".join([f"The end of {self.log_file}:", *lines]) if lines else ""
