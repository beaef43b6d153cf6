"""What an agent's episodes cost: the endpoint's time for a call, and the learner's step on rewritten histories."""

import argparse
import asyncio
import contextlib
import random
import time
from statistics import median
from types import SimpleNamespace

import aiohttp
import msgspec
import torch

from benchmarks.learner import make_learner, measure, unshared
from grpo.config import AgentConfig, SupervisorConfig
from grpo.data.rendering import Encoder
from grpo.envs.agents.codec import Codec
from grpo.envs.agents.endpoint import Endpoint
from grpo.envs.agents.session import AgentSession, OfAllSessions
from grpo.generator.protocol import Request
from grpo.model.source import Source
from grpo.supervisor import Supervisor, Thread
from grpo.types import Completion, Episode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "then", "it", "ran", "far", "from", "home"]  # a token each
chance = random.Random(0)


def words(count):
    return " ".join(chance.choices(WORDS, k=count))


class Agent:
    """Calls the endpoint over HTTP, and is also the generator behind it, so that it knows how long sampling took."""

    def __init__(self, source, http, latency):
        self.http, self.latency, self.added = http, latency, []
        self.answers = [[*source.tokenizer.encode(words(32)), min(source.stop_ids)] for _ in range(8)]

    async def generate(self, request):
        began = time.perf_counter()
        await asyncio.sleep(chance.uniform(0, 2 * self.latency))
        self.sampling, tokens = time.perf_counter() - began, chance.choice(self.answers)
        return [Completion(request.prompt_ids, tokens, [-11.0] * len(tokens), "stop", 0)]

    async def play(self, calls, rewrites):
        messages = [{"role": "system", "content": self.system}]
        await asyncio.sleep(chance.uniform(0, 2 * self.latency))
        for _ in range(calls):
            messages.append({"role": "user", "content": words(16)})
            body, began = msgspec.json.encode({"messages": messages}), time.perf_counter()
            headers = {"Authorization": f"Bearer {self.session.key}"}
            async with self.http.post("chat/completions", data=body, headers=headers) as response:
                answer = msgspec.json.decode(await response.read())["choices"][0]["message"]["content"]
            self.added.append(1000 * (time.perf_counter() - began - self.sampling))
            messages.append({"role": "assistant", "content": f"I said: {answer[:40]}" if rewrites else answer})


async def play(episodes, calls, rewrites, latency=0.0):
    source, system, config = Source.open(MODEL), words(1000), AgentConfig(use="none", max_calls=calls)
    async with contextlib.AsyncExitStack() as stack:
        endpoint = Endpoint(await stack.enter_async_context(Supervisor(SupervisorConfig())))
        thread, url = (
            await stack.enter_async_context(Thread("tokenizer")),
            await stack.enter_async_context(endpoint.serving("127.0.0.1")),
        )
        shared = OfAllSessions(config, Codec(Encoder.of(source), {}), thread, 10**6)
        client = aiohttp.ClientSession(f"{url}/", connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)
        await stack.enter_async_context(client)
        agents = [Agent(source, client, latency) for _ in range(episodes)]
        for agent in agents:
            agent.system, agent.session = (
                system,
                AgentSession(shared, agent, Request([], 1, 64, 1, source.stop_ids, 0), 0),
            )
            stack.enter_context(endpoint.open_to(agent.session))
        await asyncio.gather(*(agent.play(calls, rewrites) for agent in agents))
    return agents


def endpoint():
    """The time is from the request's first byte to the parsed answer, less sampling. The clients share the process."""
    for rewrites in (False, True):
        kind = "rewritten" if rewrites else "linear"
        added = sorted(ms for agent in asyncio.run(play(256, 8, rewrites, latency=2.0)) for ms in agent.added)
        slow = added[len(added) * 99 // 100]
        print(f"{kind}, 256 episodes of 8 calls of 2 s: median {median(added):.2f} ms, 99th percentile {slow:.1f}")
        [agent] = asyncio.run(play(1, 400, rewrites))
        times = ", ".join(
            f"{median(agent.added[call - 9 : call]):.2f} ms at call {call}" for call in (10, 100, 200, 400)
        )
        print(f"{kind}, one long episode: {times}")


def learner():
    episodes = [
        Episode(a.session.history.completions(), advantage=chance.gauss(0, 1)) for a in asyncio.run(play(2, 8, True))
    ]
    samples = [sample for episode in episodes for sample in episode.training_samples()]
    print(f"{len(episodes)} episodes, {len(samples)} samples, {sum(len(s.token_ids) for s in samples):,} tokens")
    options = {"shape": "smollm2-135m", "micro_batch_tokens": 2400, "offload_optimizer": False, "compile": False}
    made = make_learner(SimpleNamespace(prompt=1500, completion=64, **options), torch.device("cpu"))
    shared, alone = measure("as trees", made, [samples], 3), measure("unshared", made, unshared([samples]), 3)
    print(f"sharing is {alone / shared:.1f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["endpoint", "learner"])
    {"endpoint": endpoint, "learner": learner}[parser.parse_args().part]()
