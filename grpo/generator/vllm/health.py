"""Finds out whether a server is alive, for the learner and for `grpo generator` alike."""

import asyncio
import logging
import re
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from grpo.config import SupervisorConfig
from grpo.errors import RunError
from grpo.generator.vllm.client import VERSIONS, Client
from grpo.generator.vllm.server import log_tail
from grpo.http_client import Unavailable
from grpo.supervisor import Child, clock

log = logging.getLogger(__name__)

_LONGEST_CHECK = 12.0  # seconds for a pause and a health check that times out

HealthWatch = Callable[[], Coroutine[Any, Any, Unavailable]]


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


async def _until_unhealthy(client: Client, stall_timeout: float) -> Unavailable:
    """Returns once /health has failed for long. A frozen process or a lost machine breaks no connection."""
    patience = min(stall_timeout / 4, 60)
    since_healthy = clock.Stopwatch(_LONGEST_CHECK)
    failures = 0
    while True:
        await asyncio.sleep(min(patience / 4, 5))
        health_problem = await client.health_problem()
        if not health_problem:
            since_healthy = clock.Stopwatch(_LONGEST_CHECK)
            failures = 0
            continue
        seconds = since_healthy.read()
        failures += 1
        if failures > 1 and seconds > patience:
            return Unavailable(f"it has not been healthy for {seconds:.0f} s: {health_problem}")


async def _until_stuck(client: Client, limits: SupervisorConfig, starting: Callable[[], bool]) -> Unavailable:
    """Returns once the engine has been silent for long, which /health does not show. A load or a step delays it."""
    patience = limits.stall_timeout / 4
    misses = 0
    while misses < 2 or (starting() and misses * patience < limits.startup_timeout):
        await asyncio.sleep(min(patience / 4, 5))
        try:
            async with clock.timeout(patience):
                await client.label()
            misses = 0
        except TimeoutError:
            misses += 1
        except Unavailable as error:  # `_until_unhealthy` judges that
            log.debug("%s did not report its weights: %s", client.url, error)
    return Unavailable(f"its engine has not answered for {misses * patience:.0f} s")
