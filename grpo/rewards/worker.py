"""A reward's worker process. The reward runs on its main thread, since math-verify uses signals."""

import asyncio
import faulthandler
import inspect
import random
import signal
import socket
import sys
import traceback
from typing import Any

from grpo.errors import InputError
from grpo.rewards.calling import BadResult, Reward, scores
from grpo.rewards.wire import Outcome, receive, send


def _failed(error: BaseException) -> Outcome:
    if isinstance(error, BadResult):
        return Outcome("bad result", detail=str(error))
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals["__name__"] in (__name__, Reward.__module__):
        frames = frames.tb_next
    return Outcome("raised", detail="".join(traceback.format_exception(type(error), error, frames)))


def _call(reward: Reward, inputs: dict[str, Any], seed: int) -> Outcome:
    random.seed(seed)
    try:
        result = reward(inputs)
        if inspect.iscoroutine(result):  # an async function behind a plain decorator
            result = asyncio.run(result)
        return Outcome("scored", scores(result, len(inputs["completions"])))
    except Exception as error:  # noqa: BLE001 (reported to the run)
        return _failed(error)


async def _call_async(reward: Reward, inputs: dict[str, Any], seconds: float) -> Outcome:
    try:
        async with asyncio.timeout(seconds) as bound:
            return Outcome("scored", scores(await reward(inputs), len(inputs["completions"])))
    except Exception as error:  # noqa: BLE001 (reported to the run)
        return Outcome("timed out") if bound.expired() else _failed(error)


async def _serve_async(reward: Reward, seconds: float, reader: Any, writer: Any) -> None:
    async def answer(call_id: int, inputs: dict[str, Any], _seed: int) -> None:
        send(writer, (call_id, await _call_async(reward, inputs, seconds)))

    async with asyncio.TaskGroup() as calls:
        while call := await receive(reader):
            calls.create_task(answer(*call))


def main(channel: int) -> None:
    faulthandler.enable()  # a segfault leaves its stack in the log
    # Slurm signals every process of a job; when to stop is the run's decision.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    # The loop runs only between calls of a plain reward, which is thus free to run a loop of its own.
    loop = asyncio.new_event_loop()
    reader, writer = loop.run_until_complete(asyncio.open_connection(sock=socket.socket(fileno=channel)))
    if (setup := loop.run_until_complete(receive(reader))) is None:
        return
    use, args, columns, seconds, sys.path[:] = setup
    try:
        reward = Reward(use, args, columns)
    except InputError as error:
        send(writer, str(error))
        raise
    send(writer, reward.is_async)
    if reward.is_async:
        loop.run_until_complete(_serve_async(reward, seconds, reader, writer))
        return
    while call := loop.run_until_complete(receive(reader)):
        call_id, inputs, seed = call
        # If the call overruns, the log will show where it stood.
        faulthandler.dump_traceback_later(seconds * 0.9)
        outcome = _call(reward, inputs, seed)
        faulthandler.cancel_dump_traceback_later()
        send(writer, (call_id, outcome))
