"""The rollout loop alone: real HTTP, tokenizer, reward workers and buffer, with a learner that takes no time."""

import asyncio
import contextlib
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from benchmarks.canned_server import canned_server
from grpo.data.prompts import Prompts
from grpo.data.rendering import Encoder
from grpo.data.rows import read_data
from grpo.generator.vllm.generator import VllmGenerator
from grpo.model.source import Source
from grpo.model.weights import WeightStream
from grpo.orchestrator.model_setup import vllm_settings
from grpo.orchestrator.reinforcement import batching
from grpo.orchestrator.resume import mix_at
from grpo.rollout.loop import Rollout
from grpo.rollout.scorer import Scorer
from grpo.rollout.task import Task
from grpo.supervisor import Supervisor
from grpo.types import DataState
from tests.support import tiny
from tests.support.parts import environments_of, executor_of
from tests.support.project import Project, reward

TOKENIZER, VOCABULARY, TOKENS, SECONDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152, 256, 10
ROUNDS = 3


class Unsynced:
    """A weight sync is no part of the loop, so completions count as of the current version without one."""

    def __init__(self, generator):
        self._generator, self.version = generator, 0

    async def generate(self, request):
        version = self.version
        return [replace(completion, policy_version=version) for completion in await self._generator.generate(request)]


async def drain(rollout, generator, seconds):
    episodes, began, cpu = 0, time.monotonic(), time.process_time()
    while time.monotonic() - began < seconds:
        episodes += 8 * len(await rollout.take_batch())
        generator.version = rollout.buffer.finish_step()[1].step
        rollout.weights_synced(generator.version)
    return episodes * TOKENS / (time.monotonic() - began), (time.process_time() - cpu) / episodes


async def measure(project, url, groups):
    settings = {"generator.urls": [url], "rewards": [reward("low_ids", workers=2)], "learner.steps": 10**9}
    settings |= {"rollout.group_size": 8, "rollout.max_new_tokens": TOKENS, "rollout.on_stale": "wait"}
    config = project.config(settings | {"learner.groups_per_step": groups // 2, "rollout.max_staleness": 1})
    settings = vllm_settings(config, Source.open(config.model.name), torch.float32, 512)
    settings.paths.logs.mkdir(parents=True, exist_ok=True)
    source, data = Source.open(TOKENIZER), read_data(config.data)
    prompts = Prompts(data.train, config.data, Encoder.of(source), None)
    async with Supervisor(config.supervisor) as supervisor, contextlib.AsyncExitStack() as stack:
        own = config.by_task["train"]
        executor = await executor_of(own, data.columns, supervisor, stack, settings.paths)
        environments = await environments_of(own, source.tokenizer, source.stop_ids, executor, supervisor, stack)
        scorer, environment = Scorer(own, executor, supervisor), environments.of(own)
        servers = await stack.enter_async_context(VllmGenerator.open(supervisor, settings, []))
        await servers.sync_weights(WeightStream.of(tiny.model(vocab_size=VOCABULARY)), 0)
        task, generator = Task("train", prompts, environment, scorer, config.rollout, 0), Unsynced(servers)
        rollout = Rollout([task], mix_at(DataState(), [task], config), generator, batching(config), 0, supervisor)
        await stack.enter_async_context(supervisor.service("rollout", rollout.run()))
        await supervisor.run("warm-up", drain(rollout, generator, 3))
        rounds = [await supervisor.run("measure", drain(rollout, generator, SECONDS)) for _ in range(ROUNDS)]
    if supervisor.failure:
        raise supervisor.failure.error
    rates, costs = zip(*rounds, strict=True)
    print(
        f"{8 * groups:,} episodes in flight: {median(rates):,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f}), "
        f"{median(costs) * 1e6:.0f} µs of CPU an episode"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save(Path(folder, "model"), vocab_size=VOCABULARY)
        with canned_server(model, median=0.5, sigma=0.1, tokens=TOKENS) as url:
            for groups in (26, 256):
                asyncio.run(measure(Project(Path(folder), model), url, groups))
