import asyncio
from types import SimpleNamespace

import pytest

from grpo.generator.vllm import health
from grpo.generator.vllm.client import Unavailable


@pytest.mark.parametrize("turns_between", range(4))
async def test_the_engines_watch_ends_when_it_is_cancelled_just_as_its_call_fails(turns_between):
    """That is what a server's death does, and a watch that lived on would hold up the restart."""
    asked, reply = asyncio.Event(), asyncio.get_running_loop().create_future()

    async def label():
        asked.set()
        return await reply

    _, until_stuck = health.watches(SimpleNamespace(url="a server", label=label), 2, starting=lambda: False)
    watch = asyncio.create_task(until_stuck())
    await asked.wait()
    reply.set_exception(Unavailable("it has died"))
    for _ in range(turns_between):
        await asyncio.sleep(0)
    watch.cancel()
    await asyncio.wait([watch], timeout=5)
    assert watch.cancelled()
