import asyncio
import re
from types import SimpleNamespace

import pytest

from grpo.config import SupervisorConfig
from grpo.generator.vllm import health
from grpo.http_client import Unavailable


def until_stuck(label, starting, **limits):
    client = SimpleNamespace(url="a server", label=label)
    _, watch = health.watches(client, SupervisorConfig(**limits), lambda: starting)
    return watch()


@pytest.mark.parametrize(("starting", "seconds"), [(False, 0), (True, 2)])
async def test_a_first_load_may_hold_the_engine_for_as_long_as_a_start_may_take(starting, seconds):
    """But no longer, or a node would offer a stuck engine to one relaunched learner after another."""
    verdict = await until_stuck(asyncio.Event().wait, starting, stall_timeout=0.4, startup_timeout=2)
    assert re.search(rf"engine .* {seconds} s", str(verdict))


@pytest.mark.parametrize("turns_between", range(4))
async def test_the_engines_watch_ends_when_it_is_cancelled_just_as_its_call_fails(turns_between):
    """That is what a server's death does, and a watch that lived on would hold up the restart."""
    asked = asyncio.Event()
    reply = asyncio.get_running_loop().create_future()

    async def label():
        asked.set()
        return await reply

    watch = asyncio.create_task(until_stuck(label, starting=False, stall_timeout=2))
    await asked.wait()
    reply.set_exception(Unavailable("it has died"))
    for _ in range(turns_between):
        await asyncio.sleep(0)
    watch.cancel()
    await asyncio.wait([watch], timeout=5)
    assert watch.cancelled()
