"""The embedded generator alone, on a random model. It uses any GPU."""

import argparse
import asyncio
import os
import random
import time
from types import SimpleNamespace

os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # as the command does

import torch

from benchmarks.shapes import SHAPES, random_model
from grpo.config import SupervisorConfig
from grpo.generator.embedded.generator import Capacity, EmbeddedGenerator
from grpo.generator.protocol import Request
from grpo.model.hardware import compute_dtype
from grpo.model.placement import Devices
from grpo.model.vision import Vision
from grpo.model.weights import WeightStream
from grpo.supervisor import Gate, Supervisor, Thread

GROUP_SIZE = 8


async def sample(generator, options, new_tokens):
    """Returns the seconds that it takes to sample every group."""
    chance, began = random.Random(0), time.perf_counter()
    prompts = [chance.choices(range(40000), k=options.prompt) for _ in range(options.groups)]
    requests = [Request(prompt, GROUP_SIZE, new_tokens, 1.0, frozenset(), seed=0) for prompt in prompts]
    await asyncio.gather(*map(generator.generate, requests))
    return time.perf_counter() - began


async def measure(generator, model, options):
    await generator.sync_weights(WeightStream.of(model), 0)
    await sample(generator, options, 4)  # warms the kernels up
    prefill, whole = await sample(generator, options, 1), await sample(generator, options, options.completion)
    began = time.perf_counter()
    await generator.sync_weights(WeightStream.of(model), 1)
    print(
        f"{options.groups * GROUP_SIZE * options.completion / whole:,.0f} sampled tokens/s; "
        f"prefill {options.groups * options.prompt / prefill:,.0f} tokens/s; "
        f"{1000 * (whole - prefill) / (options.completion - 1):.1f} ms a decoding step; "
        f"new weights in {time.perf_counter() - began:.2f} s"
    )


async def main(options):
    devices = Devices(("0",), "cuda:0", 0.9) if torch.cuda.is_available() else Devices()
    dtype = compute_dtype("auto", torch.device(devices.device))
    print(torch.cuda.get_device_name() if devices.gpus else "CPU", dtype, vars(options))
    blind = Vision(options.shape, None, None, None)
    source = SimpleNamespace(load=lambda dtype: random_model(options.shape, dtype), vision=blind, head_dtype="auto")
    source.tokenizer = SimpleNamespace(decode=str)  # only stop strings need one
    capacity = Capacity(options.prompt, options.completion, GROUP_SIZE, options.groups)
    async with (
        Supervisor(SupervisorConfig()) as supervisor,
        Thread("generator") as thread,
        EmbeddedGenerator.open(supervisor, thread, Gate(is_open=True), source, dtype, devices, capacity) as generator,
    ):
        await supervisor.run("benchmark", measure(generator, source.load(dtype).to(devices.device), options))
    if supervisor.failure:
        raise supervisor.failure.error
    if devices.gpus:
        print(f"peak memory {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-0.6b")
    for flag, default in {"groups": 32, "prompt": 256, "completion": 256}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    asyncio.run(main(parser.parse_args()))
