"""Finds out whether a server is alive, for the learner and for `grpo generator` alike."""

import asyncio
import logging
import re
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from grpo.config import SupervisorConfig
from grpo.errors import RunError
from grpo.generator.vllm.client import CHECK_SECONDS, VERSIONS, Client
from grpo.generator.vllm.server import log_tail
from grpo.http_client import Unavailable
from grpo.supervisor import Child, Heartbeat, clock

log = logging.getLogger(__name__)

HealthWatch = Callable[[], Coroutine[Any, Any, Unavailable]]

_LONGEST_LOOK_SECONDS = 20


async def wait_until_started(client: Client, server: Child, again: bool) -> None:
    """Waits until a server that we started is healthy, and raises if it exits first. The caller sets a time-out."""
    log.info("Starting vLLM at %s; its log is %s.", client.url, server.log_file)
    while await client.health_problem():
        if server.exit_code is not None:
            if again:  # worth another try: it measures the free memory as it starts, which a learner may upset
                raise Unavailable("it did not start again")
            tail = log_tail(server)
            refused = re.search("unrecognized arguments|invalid choice", tail)
            cure = f" It refused a flag: check generator.args, and that it is {VERSIONS}." if refused else ""
            raise RunError(f"vLLM {server.how_it_ended()} while starting.{cure} {tail}")
        await asyncio.sleep(0.2)
    server.unlink_shared_memory()  # vLLM's queues, which its workers have all attached to by now


def watches(client: Client, limits: SupervisorConfig, starting: Callable[[], bool]) -> list[HealthWatch]:
    """Returns checks to run side by side. `starting` is true while a first load may hold the engine."""
    return [
        partial(_until_unhealthy, client, limits.stall_timeout),
        partial(_until_stuck, client, limits, starting),
    ]


async def raise_if_cut_off(lost: Callable[[], list[Client]], seconds: float) -> None:
    """Raises once the machines of all servers have been out of reach for so long. `lost` is empty while one is up.

    A server that only restarts may take much longer, but its machine answers meanwhile.
    """
    heartbeat = Heartbeat(longest_gap=_LONGEST_LOOK_SECONDS)
    while True:
        await asyncio.sleep(1)
        clients = lost()
        are_cut_off = await asyncio.gather(*(client.is_cut_off() for client in clients))
        heartbeat.note(heard=not clients or not all(are_cut_off))
        if heartbeat.silent_seconds > seconds:
            raise RunError(
                f"No server's machine has answered for {heartbeat.silent_seconds:.0f} s: they are lost, or this node "
                f"is cut off from them ({', '.join(client.url for client in clients)}). Check the network and those "
                "machines. To wait longer for them, raise generator.linger."
            )


async def _until_unhealthy(client: Client, stall_timeout: float) -> Unavailable:
    """Returns once /health has failed for long. A frozen process or a lost machine breaks no connection."""
    patience = min(stall_timeout / 4, 60)
    pause = min(patience / 4, 5)
    heartbeat = Heartbeat(longest_gap=pause + CHECK_SECONDS)
    earlier_problem = None  # one check that times out may outlast the patience, and is not enough
    while True:
        await asyncio.sleep(pause)
        problem = await client.health_problem()
        heartbeat.note(heard=not problem)
        if earlier_problem and heartbeat.silent_seconds > patience:
            return Unavailable(f"it has not been healthy for {heartbeat.silent_seconds:.0f} s: {problem}")
        earlier_problem = problem


async def _until_stuck(client: Client, limits: SupervisorConfig, starting: Callable[[], bool]) -> Unavailable:
    """Returns once the engine has been silent for long, which /health does not show. A load or a step delays it."""
    reply_seconds = limits.stall_timeout / 4
    heartbeat = Heartbeat(longest_gap=reply_seconds)

    def patience() -> float:
        two_misses = 2 * reply_seconds
        return max(two_misses, limits.startup_timeout) if starting() else two_misses

    while heartbeat.silent_seconds < patience():
        await asyncio.sleep(min(reply_seconds / 4, 5))
        try:
            async with clock.timeout(reply_seconds):
                await client.label()
            heartbeat.note(heard=True)
        except TimeoutError:
            heartbeat.note(heard=False)
        except Unavailable as error:  # `_until_unhealthy` judges that
            log.debug("%s did not report its weights: %s", client.url, error)
    return Unavailable(f"its engine has not answered for {heartbeat.silent_seconds:.0f} s")
