"""What an episode of 100 calls costs, over one of 10, with the embedded generator.

Each episode is whole: its agent or its environment runs in the sandbox, and an agent calls the endpoint over HTTP.
Each begins with an empty KV cache. Every reply has the same number of tokens, whatever the model would rather write.
"""

import argparse
import asyncio
import contextlib
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import torch
import transformers

from benchmarks.long_episode_programs import words
from benchmarks.shapes import random_model
from grpo.config import SupervisorConfig
from grpo.generator.embedded.budget import Capacity
from grpo.generator.embedded.generator import EmbeddedGenerator
from grpo.generator.protocol import Request
from grpo.model.hardware import compute_dtype
from grpo.model.placement import Devices
from grpo.model.source import Source
from grpo.model.weights import WeightStream
from grpo.storage.paths import RunPaths
from grpo.supervisor import Gate, Supervisor, Thread
from grpo.supervisor.process import keep_freed_memory
from grpo.types import Group, Prompt, PromptRef
from tests.support.parts import environments_of, executor_of, task_settings

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAMS = Path(__file__).with_name("long_episode_programs.py")
SHORT, LONG = 10, 100
CONTEXT = 8192
PLAYERS = {
    "openai": {"agent": {"use": f"{PROGRAMS}:with_openai", "max_calls": LONG}},
    "urllib": {"agent": {"use": f"{PROGRAMS}:with_urllib", "max_calls": LONG}},
    "class": {"environment": {"use": f"{PROGRAMS}:Game", "max_turns": LONG, "max_tokens": CONTEXT}},
}


@dataclass
class Cost:
    whole: float  # seconds
    generator: float  # the seconds in which it had a request open
    cpu: float  # the seconds of this process's threads, which leaves out the agent's and the environment's own
    tokens: int  # in the episode's last call


class Timed:
    """Passes requests on to the generator, and takes each reply for a finished one."""

    def __init__(self, generator):
        self.generator = generator
        self.seconds = 0.0
        self.longest = 0
        self.open = 0

    async def generate(self, request):
        self.longest = max(self.longest, len(request.prompt_ids))
        if not self.open:
            self.seconds -= time.perf_counter()
        self.open += 1
        completions = await self.generator.generate(request)
        self.open -= 1
        if not self.open:
            self.seconds += time.perf_counter()
        return [replace(completion, finish_reason="stop") for completion in completions]


async def play(environment, generator, source, calls, options):
    text = words(options.prompt)
    chat = [{"role": "user", "content": text}]
    token_ids = source.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    columns = {"calls": calls, "observation": options.observation}
    group = Group(0, PromptRef(0, 0), Prompt(chat, token_ids, columns, as_in_the_row=text), 0)
    timed = Timed(generator)
    began = time.perf_counter()
    cpu_before = time.process_time()
    await environment.play(group, Request(token_ids, options.episodes, options.reply, 1.0, frozenset(), 0), timed)
    seconds = time.perf_counter() - began
    for episode in group.episodes:
        assert len(episode.completions) == calls, episode.error or episode.cut_by
    return Cost(seconds, timed.seconds, time.process_time() - cpu_before, timed.longest)


async def measure(name, generator, source, model, supervisor, options):
    async with contextlib.AsyncExitStack() as stack:
        task = task_settings(**PLAYERS[name])
        paths = RunPaths(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        paths.logs.mkdir()
        executor = await executor_of(task, ["calls", "observation"], supervisor, stack, paths)
        environments = await environments_of(task, source.tokenizer, source.stop_ids, executor, supervisor, stack)

        async def cost(calls):
            await generator.sync_weights(WeightStream.of(model), 0)  # which empties the cache
            return await play(environments.of(task), generator, source, calls, options)

        await cost(2)  # warms the kernels and the workers up
        rounds = [(await cost(SHORT), await cost(LONG)) for _ in range(options.rounds)]
    whole = median(long.whole / short.whole for short, long in rounds)
    cpu = median(long.cpu / short.cpu for short, long in rounds)
    print(
        f"{name}: {LONG} calls take {whole:.1f} times as long as {SHORT}, and {cpu:.1f} times this process's CPU time"
    )
    for calls, costs in zip((SHORT, LONG), zip(*rounds, strict=True), strict=True):
        seconds = median(one.whole for one in costs)
        inside = median(one.generator for one in costs)
        print(f"  {calls} calls, up to {costs[0].tokens:,} tokens: {seconds:.2f} s, of which {inside:.2f} s to sample")
    sys.stdout.flush()


def tiny_model(folder):
    """Saves a random model of two layers, with SmolLM2's tokenizer."""
    random_model("tiny", torch.float32).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return folder


async def main(options):
    devices = Devices(("0",), "cuda:0", 0.9) if torch.cuda.is_available() else Devices()
    dtype = compute_dtype("auto", torch.device(devices.device))
    print(torch.cuda.get_device_name() if devices.gpus else "CPU", dtype, vars(options))
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        source = Source.open(options.model or tiny_model(folder))
        model = source.load(dtype).to(devices.device)
        supervisor = await stack.enter_async_context(Supervisor(SupervisorConfig()))
        thread = await stack.enter_async_context(Thread("generator"))
        capacity = Capacity(CONTEXT, options.reply, options.episodes, options.episodes, has_turns=True)
        opening = EmbeddedGenerator.open(supervisor, thread, Gate(is_open=True), source, dtype, devices, capacity)
        generator = await stack.enter_async_context(opening)
        for name in options.players:
            await supervisor.run("benchmark", measure(name, generator, source, model, supervisor, options))
    if supervisor.failure:
        raise supervisor.failure.error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help=f"such as {SMOLLM2}; by default a random one of two layers")
    parser.add_argument("--players", nargs="+", choices=PLAYERS, default=list(PLAYERS))
    parser.add_argument("--prompt", type=int, default=300, help="tokens of the first message")
    parser.add_argument("--observation", type=int, default=32, help="tokens of each later message")
    parser.add_argument("--reply", type=int, default=32, help="tokens of each reply")
    parser.add_argument("--episodes", type=int, default=1, help="played at once, as a group")
    parser.add_argument("--rounds", type=int, default=3)
    keep_freed_memory()  # as the command does
    asyncio.run(main(parser.parse_args()))
