"""Answers calls inside a worker process. Users' code runs on the main thread, since math-verify uses signals."""

import asyncio
import contextlib
import faulthandler
import functools
import inspect
import os
import random
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

from grpo.errors import InputError
from grpo.sandbox.confinement import Confinement, confine, with_advice
from grpo.sandbox.wire import SIGNALS_OF_A_JOB
from grpo.supervisor import clock
from grpo.supervisor.masking import masked
from grpo.workers.wire import SHOW_STACK, BadResult, Call, Loaded, Mode, Outcome, ServiceLost, StateLost, receive, send

# Awaitables that plain functions return all run on one loop, since a connection belongs to the loop that opened it.
_side_loop = functools.cache(asyncio.new_event_loop)


class Service:
    """Answers a worker's requests with a reward, an environment or tools. Its constructor loads the users' code."""

    is_async = False  # its calls run side by side
    holds_state = False  # if so, a call that times out is interrupted, and the process is killed only if that fails
    metadata: Any = None  # sent to the run after loading, such as the tools' schemas

    @property
    def mode(self) -> Mode:
        return Mode(self.is_async, self.holds_state)

    async def answer(self, request: Any) -> Any:
        """Handles one request. Unless `is_async`, no event loop is running, so it may await only `maybe_await`."""
        raise NotImplementedError

    async def close(self) -> None:
        """Cleans up after the run has closed the connection."""


class _TimedOut(BaseException):
    """Interrupts a call that has timed out. It is no Exception, which users' code might catch."""


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def maybe_await(result: Any) -> Any:
    """Returns the result of a user's function, awaited if need be: a plain decorator can hide an `async def`."""
    if not inspect.isawaitable(result):
        return result
    if asyncio._get_running_loop():
        return await result
    task = asyncio.ensure_future(result, loop=_side_loop())  # noqa: TID251 (the supervisor is in another process)
    try:
        return _side_loop().run_until_complete(task)
    finally:
        task.cancel()


def without_a_loop(work: Coroutine[Any, Any, Any]) -> Any:
    """Runs the coroutine without an event loop, so that a plain function inside it may run a loop of its own."""
    try:
        work.send(None)
    except StopIteration as finished:
        return finished.value
    raise AssertionError("a plain service waited for a loop")


def _traceback(error: BaseException) -> str:
    """Formats the error from the first frame of the users' code on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals["__name__"].startswith("grpo."):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    # The text is masked here, before anything shortens it, and with the variables that users' code has set.
    return with_advice(masked(text))


def failed(error: BaseException) -> Outcome:
    if isinstance(error, BadResult):
        return Outcome("bad result", detail=masked(str(error)))
    if isinstance(error, StateLost):
        return Outcome("lost", detail=masked(str(error)))
    return Outcome("raised", detail=_traceback(error), is_blameless=isinstance(error, ServiceLost))


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Lets the run end the call with SIGALRM. A timer of this process would count a suspension of the job."""

    def interrupt(*_: object) -> None:
        raise _TimedOut("The time was up here.")

    signal.signal(signal.SIGALRM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, lambda *_: None)


def _call(service: Service, request: Any) -> Outcome:
    try:
        with _interruptible() if service.holds_state else contextlib.nullcontext():
            return Outcome("returned", without_a_loop(service.answer(request)))
    except _TimedOut as error:
        return Outcome("timed out", detail=_traceback(error))
    except Exception as error:  # noqa: BLE001 (reported to the run)
        return failed(error)


async def _call_async(service: Service, request: Any, seconds: float) -> Outcome:
    try:
        async with clock.timeout(seconds) as bound:
            return Outcome("returned", await service.answer(request))
    except Exception as error:  # noqa: BLE001 (reported to the run)
        return Outcome("timed out") if bound.expired() else failed(error)


async def _serve_async(services: dict[str, Service], reader: Any, writer: Any) -> None:
    async def answer(call: Call) -> None:
        random.seed(call.seed)
        outcome = await _call_async(services[call.job], call.request, call.seconds)
        send(writer, (call.id, outcome))

    open_calls: set[asyncio.Task[None]] = set()
    async with asyncio.TaskGroup() as calls:
        while call := await receive(reader):
            task = calls.create_task(answer(call))
            open_calls.add(task)
            task.add_done_callback(open_calls.discard)
        for task in open_calls:
            task.cancel()
    for service in services.values():
        await service.close()


def _serve_plainly(services: dict[str, Service], loop: asyncio.AbstractEventLoop, reader: Any, writer: Any) -> None:
    """Runs the loop only to wait for the next call, so that users' code may run a loop of its own."""
    while call := loop.run_until_complete(receive(reader)):
        random.seed(call.seed)
        outcome = _call(services[call.job], call.request)
        send(writer, (call.id, outcome))
    for service in services.values():
        without_a_loop(service.close())


def _load(jobs: dict[str, Callable[[], Service]], writer: Any) -> dict[str, Service]:
    """Loads the jobs and reports each one. Returns those that have the mode of the first."""
    services = {}
    for key, load in jobs.items():
        try:
            services[key] = load()
        except InputError as error:
            send(writer, with_advice(masked(str(error))))
            raise
        send(writer, Loaded(os.getpid(), services[key].mode, services[key].metadata))
    mode = next(iter(services.values())).mode
    for service in services.values():
        if service.mode != mode:  # the run gives it to other workers
            without_a_loop(service.close())
    return {key: service for key, service in services.items() if service.mode == mode}


def _confine(confinement_file: Path, channel: socket.socket) -> str | None:
    """Confines this worker before it loads any code. Returns why that is not possible, if it is not."""
    try:
        confine(Confinement.load(confinement_file), Path(os.environ["TMPDIR"]), channel)
    except InputError as error:
        return str(error)
    return None


def serve(channel: socket.socket, confinement_file: str) -> None:
    """Is a worker's main function. It returns when the run closes the channel."""
    faulthandler.enable()  # a segfault leaves its stack in the log
    # The run asks for a stack by a signal. faulthandler's timer has a thread, which may crash a call that still runs.
    faulthandler.register(SHOW_STACK)
    for number in SIGNALS_OF_A_JOB:
        signal.signal(number, lambda *_: None)
    refusal = _confine(Path(confinement_file), channel) if confinement_file else None
    loop = asyncio.new_event_loop()
    reader, writer = loop.run_until_complete(asyncio.open_connection(sock=channel))
    sys.path[:] = loop.run_until_complete(receive(reader)) or sys.path
    jobs = loop.run_until_complete(receive(reader))
    if not jobs:
        return
    if refusal:
        send(writer, refusal)
        return
    services = _load(jobs, writer)
    if any(service.is_async for service in services.values()):
        loop.run_until_complete(_serve_async(services, reader, writer))
    else:
        _serve_plainly(services, loop, reader, writer)
