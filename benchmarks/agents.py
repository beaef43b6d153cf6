"""What an agent's episodes cost.

endpoint  the endpoint's time for a call
learner   the learner's step on rewritten histories
open      the memory and the time for a call, with 2,000 episodes of an `async def` agent open at once
command   the time for an episode of a Python script, in a fork and in a new interpreter
"""

import argparse
import asyncio
import contextlib
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import aiohttp
import msgspec
import psutil
import torch

from benchmarks.learner import make_learner, measure, unshared
from grpo.config import AgentConfig, SupervisorConfig
from grpo.data.rendering import Encoder
from grpo.envs.agents.codec import Codec
from grpo.envs.agents.endpoint import Endpoint
from grpo.envs.agents.session import AgentSession, OfAllSessions
from grpo.envs.forms import Grammars
from grpo.generator.protocol import Request
from grpo.model.source import Source
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor, Thread
from grpo.types import Completion, Episode, Group, Prompt, PromptRef
from tests.support.parts import environments_of, executor_of, task_settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "then", "it", "ran", "far", "from", "home"]  # a token each
PROGRAMS = Path(__file__).with_name("agent_programs.py")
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
        encoder = Encoder.of(source)
        shared = OfAllSessions(config, Codec(encoder, {}, Grammars(encoder)), thread, 10**6)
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


class Crowd:
    """A generator that holds each episode's first call until all have made theirs, and then answers one at a time."""

    def __init__(self, source, episodes, spread_seconds):
        self.source, self.missing, self.spread_seconds = source, episodes, spread_seconds
        self.all_open, self.second_calls, self.all_answered = asyncio.Event(), episodes, asyncio.Event()

    async def generate(self, request):
        began = time.monotonic()
        if self.missing:
            self.missing -= 1
            if not self.missing:
                self.all_open.set()
            await self.all_open.wait()
            wait = chance.uniform(0, self.spread_seconds)
            await asyncio.sleep(wait)
            seconds = self.spread_seconds - wait + 5  # for which the episode is to stay open
        else:
            await asyncio.sleep(1)
            seconds = time.monotonic() - began
            self.second_calls -= 1
            if not self.second_calls:
                self.all_answered.set()
        tokens = [*self.source.tokenizer.encode(str(int(seconds * 1e6))), min(self.source.stop_ids)]
        return [Completion(request.prompt_ids, tokens, [-1.0] * len(tokens), "stop", 0)]


@contextlib.asynccontextmanager
async def launched(source, **agent):
    """Yields a function that plays so many groups of 8 at once, through the real launcher, sandbox and endpoint."""
    task = task_settings(agent=agent)
    async with Supervisor(SupervisorConfig()) as supervisor, contextlib.AsyncExitStack() as stack:
        paths = RunPaths(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        paths.logs.mkdir()
        executor = await executor_of(task, [], supervisor, stack, paths)
        environments = await environments_of(task, source.tokenizer, source.stop_ids, executor, supervisor, stack)
        environment = environments.of(task)

        async def play_groups(count, generator):
            groups = [Group(n, PromptRef(0, n), Prompt("", [], as_in_the_row=words(200)), 0) for n in range(count)]
            request = Request([], 8, 64, 1, source.stop_ids, 0)
            await asyncio.gather(*(environment.play(group, request, generator) for group in groups))
            episodes = [episode for group in groups for episode in group.episodes]
            assert not (errors := [episode.error for episode in episodes if episode.error]), errors[0]
            return episodes

        yield play_groups


def megabytes():
    """Returns the proportional set sizes of this process and of all that descend from it: a shared page counts once."""
    own = psutil.Process()
    of_others = sum(child.memory_full_info().pss for child in own.children(recursive=True))
    return own.memory_full_info().pss / 1e6, of_others / 1e6


async def many_open(episodes=2000):
    source = Source.open(MODEL)
    before, _ = megabytes()
    crowd = Crowd(source, episodes, spread_seconds=40)
    async with launched(source, use=f"{PROGRAMS}:timed") as play_groups:
        began = time.monotonic()
        playing = asyncio.ensure_future(play_groups(episodes // 8, crowd))
        await asyncio.wait([playing, asyncio.ensure_future(crowd.all_open.wait())], return_when="FIRST_COMPLETED")
        print(f"{episodes - crowd.missing:,} episodes were open after {time.monotonic() - began:.0f} s")
        await asyncio.wait([playing, asyncio.ensure_future(crowd.all_answered.wait())], return_when="FIRST_COMPLETED")
        own, of_others = megabytes()
        played = await playing
    processes = len({episode.rewards["pid"] for episode in played})
    print(f"memory: the run grew by {own - before:.0f} MB; the launcher and {processes} processes had {of_others:.0f}")
    for name, what in [("wire", "from a request's last byte to its answer's"), ("whole", "with the client's work")]:
        added = sorted(1000 * episode.rewards[name] for episode in played)
        slow = added[len(added) * 99 // 100]
        print(f"{what}, less sampling: median {median(added):.1f} ms, 99th percentile {slow:.0f}")


async def command(groups=2):
    """Any flag of Python's but -u makes each episode start a new interpreter."""
    source = Source.open(MODEL)
    for kind, flags in [("a fork", []), ("a new interpreter", ["-B"])]:
        async with launched(source, command=["python", *flags, str(PROGRAMS)]) as play_groups:
            began = time.monotonic()
            played = await play_groups(groups, Agent(source, None, 0))
            print(f"{len(played)} episodes at once, each in {kind}: {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    parts = {
        "endpoint": endpoint,
        "learner": learner,
        "open": lambda: asyncio.run(many_open()),
        "command": lambda: asyncio.run(command()),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
