"""The rollout loop alone: real HTTP, tokenizer, reward workers and buffer, with a learner that takes no time."""

import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

from benchmarks.canned_server import canned_server
from grpo.data.order import Order
from grpo.data.prompts import Prompts
from grpo.data.rows import read_data
from grpo.generator.protocol import Reply
from grpo.generator.vllm.generator import VllmGenerator
from grpo.generator.vllm.server import Serving
from grpo.model.source import Source
from grpo.rollout.buffer import Buffer
from grpo.rollout.loop import Rollout
from grpo.rollout.sampler import Sampler
from grpo.rollout.scorer import Scorer
from grpo.supervisor import Supervisor
from grpo.types import DataState
from tests.support import tiny
from tests.support.project import Project, reward

TOKENIZER, VOCABULARY, TOKENS, SECONDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152, 256, 10


class Unsynced:
    """Publishing weights is no part of the loop, so replies count as of the current version without it."""

    def __init__(self, generator, buffer):
        self._generator, self._buffer = generator, buffer

    async def generate(self, request):
        version = self._buffer.version
        return Reply((await self._generator.generate(request)).episodes, version)


async def drain(rollout, seconds):
    episodes, began, cpu = 0, time.monotonic(), time.process_time()
    while time.monotonic() - began < seconds:
        episodes += 8 * len(await rollout.take())
        rollout.loaded(rollout.buffer.finish_step()[1].step)
    return episodes * TOKENS / (time.monotonic() - began), (time.process_time() - cpu) / episodes


async def measure(project, url, groups):
    settings = {"generator.urls": [url], "rewards": [reward("low_ids", workers=2)], "learner.steps": 10**9}
    settings |= {"rollout.group_size": 8, "rollout.max_new_tokens": TOKENS, "rollout.on_stale": "wait"}
    config = project.config(settings | {"learner.groups_per_step": groups // 2, "rollout.max_staleness": 1})
    (logs := project.run_dir / "logs").mkdir(parents=True, exist_ok=True)
    source, data = Source.open(TOKENIZER), read_data(config.data)
    prompts = Prompts(data.train, config.data, source.tokenizer, source.stop_ids, None)
    async with Supervisor(config.supervisor) as supervisor, contextlib.AsyncExitStack() as stack:
        await (scorer := Scorer(config.rewards, data.columns, supervisor, logs)).start(stack)
        await scorer.ready()
        opening = VllmGenerator.open(supervisor, config, Serving("float32", 512, VOCABULARY), [])
        await (generator := await stack.enter_async_context(opening)).load(tiny.model(vocab_size=VOCABULARY), 0)
        buffer = Buffer(config, Order(prompts.usable_ids, 0, True), DataState())
        rollout = Rollout(config, supervisor, buffer, Sampler(config, prompts, Unsynced(generator, buffer), scorer))
        await stack.enter_async_context(supervisor.service("rollout", rollout.run()))
        await supervisor.run("warm-up", drain(rollout, 3))
        result = await supervisor.run("measure", drain(rollout, SECONDS))
    if supervisor.failure:
        raise supervisor.failure.error
    print(f"{8 * groups:,} episodes in flight: {result[0]:,.0f} tokens/s, {result[1] * 1e6:.0f} µs of CPU an episode")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save(Path(folder, "model"), vocab_size=VOCABULARY)
        with canned_server(model, median=0.5, sigma=0.1, tokens=TOKENS) as url:
            for groups in (26, 256):
                asyncio.run(measure(Project(Path(folder), model), url, groups))
