"""Times a weight sync to real vLLM, for a model with as many tensors as Qwen3-30B-A3B, but tiny ones.

So it measures what a sync spends on each tensor, which a GPU does not shorten, and not what it spends on each byte.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from grpo.config import SupervisorConfig
from grpo.generator.vllm.generator import VllmGenerator
from grpo.model.placement import Devices
from grpo.model.weights import WeightStream
from grpo.supervisor import Supervisor
from tests.support import families, naive, real_vllm
from tests.support.project import Project

SYNCS = 3


def cpu_seconds():
    """Returns the time that this process has computed for, and that its descendants have."""
    ours = psutil.Process()
    return sum(ours.cpu_times()[:2]), sum(sum(child.cpu_times()[:2]) for child in ours.children(recursive=True))


async def measure(project, weights, way):
    command = ["env", *map("=".join, real_vllm.ENVIRONMENT.items()), *real_vllm.FORKING]
    config = project.config({"generator.command": command, "generator.weight_sync": way})
    (project.run_dir / "logs").mkdir(parents=True, exist_ok=True)
    async with (
        Supervisor(SupervisorConfig()) as supervisor,
        VllmGenerator.open(supervisor, real_vllm.settings_of(config), [Devices(threads=1)]) as generator,
    ):
        await generator.sync_weights(weights, 0)
        costs = []
        for version in range(1, SYNCS + 1):
            before = (time.monotonic(), *cpu_seconds())
            await generator.sync_weights(weights, version)
            costs.append([now - then for now, then in zip((time.monotonic(), *cpu_seconds()), before, strict=True)])
    seconds, learner, server = map(median, zip(*costs, strict=True))
    print(f"By {way}: {seconds:.2f} s, with {learner:.2f} s of the learner's CPU and {server:.2f} s of the server's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sync", nargs="+", default=["broadcast", "files"])
    parser.add_argument("--layers", type=int, default=48)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        start = families.save(Path(scratch, "start"), "qwen3_moe", num_hidden_layers=options.layers, num_experts=128)
        weights = WeightStream.of(naive.load(start))
        print(f"The model is saved as {sum(1 for _ in weights.as_saved()):,} tensors.")
        for way in options.sync:
            asyncio.run(measure(Project(Path(scratch), start), weights, way))
