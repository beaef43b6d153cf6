"""Keeps one worker process running, as the run sees it. worker.py is what runs inside."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import sys
from typing import Any

from grpo.errors import InputError, RunError
from grpo.supervisor import Child, Condition, Wait, clock
from grpo.supervisor.watch import Watch
from grpo.workers.job import Job
from grpo.workers.wire import SHOW_STACK, Call, Loaded, Mode, Outcome, load_a_reply, receive, send
from grpo.workers.worker import serve
from grpo.workers.workplace import Launch

log = logging.getLogger(__name__)

_GRACE_SECONDS = 1.0  # for a worker to end a timed-out call, which it can't while the call blocks it
_STACK_SECONDS = 0.3  # for its stack to reach the log
_MAX_IDLE_DEATHS = 3


class WorkerProcess:
    """Sends calls to a process that has loaded some jobs. It replaces one that times out or dies, children and all."""

    def __init__(self, jobs: list[Job], launch: Launch, watch: Watch) -> None:
        self.log_file = launch.log_file
        self.services: dict[str, Loaded] = {}  # by key, those of its jobs that it runs
        self.open_episodes = 0  # episodes whose state it holds
        self._jobs = jobs
        self._launch = launch
        self._watch = watch
        self._process: tuple[Child, asyncio.StreamWriter] | None = None  # None between processes
        self._open_calls: dict[int, asyncio.Future[Outcome | None]] = {}
        self._call_ids = itertools.count()
        self._idle_deaths = 0
        self._changed = Condition()

    @property
    def mode(self) -> Mode:
        return self._first_service.mode

    @property
    def _first_service(self) -> Loaded:
        return self.services[self._jobs[0].key]

    async def keep_running(self) -> None:
        confinement_file = str(self._launch.confinement_file or "")
        while True:
            async with Child.calling(serve, self.log_file, self._launch.variables, confinement_file) as (
                child,
                channel,
            ):
                reader, writer = await asyncio.open_connection(sock=channel)
                try:
                    await self._load(child, reader, writer)
                    self._process = (child, writer)
                    self._changed.notify()
                    await self._take_replies(reader)
                    was_killed_by_us = self._process is None
                    self._process = None
                finally:
                    writer.transport.abort()
            self._report_death(child, was_killed_by_us)

    async def ready(self) -> None:
        await self._changed.until(lambda: self._process)

    async def call(self, job: Job, request: Any, seed: int) -> Outcome:
        """Returns the call's outcome. It is tried once more if another call in the process may have killed that."""
        outcome = await self.call_once(job, request, seed) or await self.call_once(job, request, seed)
        return outcome or Outcome("died", detail="Its worker was lost twice while this call was open.")

    async def call_once(self, job: Job, request: Any, seed: int) -> Outcome | None:
        """Returns the call's outcome, or None if the process was lost and another call may be to blame."""
        await self.ready()
        assert self._process is not None
        child, writer = self._process
        self._idle_deaths = 0
        call = Call(next(self._call_ids), job.key, request, seed, job.seconds)
        self._open_calls[call.id] = asyncio.get_running_loop().create_future()
        try:
            send(writer, call)
            return await self._reply(self._open_calls[call.id], call.seconds)
        except TimeoutError:
            self._kill(child)
            return Outcome("timed out", detail=_log_tail(child))
        finally:
            del self._open_calls[call.id]

    async def _load(self, child: Child, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        send(writer, sys.path)
        send(writer, {job.key: job.load for job in self._jobs})
        loaded: dict[str, Loaded] = {}
        for job in self._jobs:
            wait = Wait(f"the {job.title} has been loading for {{seconds}} s", "Look at what its file runs.")
            with self._watch.waiting(wait):
                reply: Loaded | str | None = await receive(reader, load_a_reply)
            if isinstance(reply, str):
                raise InputError(f"{job.key}: {reply}")
            if reply is None:
                await child.wait()
                ended = f"its worker {child.how_it_ended()} while importing {job.config.use or 'its code'}"
                raise InputError(f"{job.key}: {ended}.\n{_log_tail(child)}")
            loaded[job.key] = reply
        mode = loaded[self._jobs[0].key].mode
        self.services = {key: service for key, service in loaded.items() if service.mode == mode}
        self._jobs = [job for job in self._jobs if job.key in self.services]

    async def _take_replies(self, reader: asyncio.StreamReader) -> None:
        while reply := await receive(reader, load_a_reply):
            call_id, outcome = reply
            waiting = self._open_calls.get(call_id)
            if waiting and not waiting.done():
                waiting.set_result(outcome)

    async def _reply(self, reply: asyncio.Future[Outcome | None], seconds: float) -> Outcome | None:
        """Waits for the reply, and raises TimeoutError if the call is late and the worker does not end it."""
        mode = self.mode
        with contextlib.suppress(TimeoutError):
            async with clock.timeout(seconds):
                return await asyncio.shield(reply)
        if mode.is_interruptible and not reply.done():
            self._signal(signal.SIGALRM)
        can_end_the_call = mode.is_interruptible or mode.is_async
        with contextlib.suppress(TimeoutError):
            async with clock.timeout(_GRACE_SECONDS if can_end_the_call else 0):
                return await asyncio.shield(reply)
        if not mode.is_async:
            self._signal(SHOW_STACK)
            await asyncio.sleep(_STACK_SECONDS)
        raise TimeoutError

    def _signal(self, number: int) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):  # then its death is the reply
                os.kill(self._first_service.pid, number)

    def _kill(self, child: Child) -> None:
        """Ends the process, unless another has replaced it already. Its open calls may be tried again."""
        if self._process and self._process[0] is child:
            self._process = None
            child.release()
            for waiting in self._unanswered():
                waiting.set_result(None)

    def _unanswered(self) -> list[asyncio.Future[Outcome | None]]:
        return [waiting for waiting in self._open_calls.values() if not waiting.done()]

    def _report_death(self, child: Child, was_killed_by_us: bool) -> None:
        death = Outcome("died", detail=f"Its worker {child.how_it_ended()}.\n{_log_tail(child)}")
        unanswered = self._unanswered()
        for waiting in unanswered:
            waiting.set_result(death if len(unanswered) == 1 else None)  # of several calls, none can be blamed
        if unanswered or was_killed_by_us:
            return
        self._idle_deaths += 1
        title = self._jobs[0].title if len(self._jobs) == 1 else f"{self._jobs[0].role}s"
        if self._idle_deaths > _MAX_IDLE_DEATHS:
            raise RunError(f"A worker of the {title} keeps dying between calls. {death.detail}")
        log.warning("A worker of the %s %s; replacing it.", title, child.how_it_ended())


def _log_tail(child: Child) -> str:
    lines = child.log_lines()[-12:]
    return "\n  ".join([f"The end of {child.log_file}:", *lines]) if lines else ""
