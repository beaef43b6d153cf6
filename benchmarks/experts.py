"""Measures the log-probability gap of a mixture of experts in bfloat16, with and without replay of its routing.

One batch is sampled and never trained on. The learner scores it on the same weights, and again after steps on another
batch, when it is stale. By default the model is tiny and random, with Qwen3-30B-A3B's 8 of 128 experts.

On a GPU, set GRPO_TEST_VLLM to vLLM's program. Its CPU build needs Triton to report experts:

    pip install --no-deps --target /tmp/triton triton==3.8.0
    python -m benchmarks.experts vllm --triton /tmp/triton
"""

import argparse
import asyncio
import contextlib
import os
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from grpo.config import LearnerConfig, LoraConfig
from grpo.generator.embedded.generator import Capacity, EmbeddedGenerator
from grpo.generator.protocol import Request
from grpo.generator.vllm.experts import FLAG
from grpo.generator.vllm.generator import VllmGenerator
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.learner import Learner
from grpo.learner.policy import LearnerSettings
from grpo.learner.policy_trainer import PolicyTrainer
from grpo.model.placement import Devices
from grpo.model.source import Source
from grpo.orchestrator.model_setup import vllm_settings
from grpo.supervisor import Gate, Supervisor, Thread
from grpo.types import Episode
from tests.support import families, real_vllm
from tests.support.project import Project

GROUP_SIZE = 4
CONTEXT = 512
SHAPE = {"num_hidden_layers": 8, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
STORY = "A farmer has {} sheep, and buys as many again on every day of a long week. Tell how it went."


async def sampled(generator, source, options, first_seed):
    seeds = range(first_seed, first_seed + options.groups)
    prompts = [source.tokenizer(STORY.format(seed)).input_ids for seed in seeds]
    requests = [
        Request(prompt, GROUP_SIZE, options.tokens, 1.0, frozenset(), 100 * seed)
        for seed, prompt in zip(seeds, prompts, strict=True)
    ]
    replies = await asyncio.gather(*map(generator.generate, requests))
    chance = random.Random(first_seed)
    return [[Episode([one], advantage=chance.gauss(0, 1)).training_samples()[0] for one in reply] for reply in replies]


def report(trainer, groups):
    replayed = trainer.backward(groups)
    own = trainer.backward([[replace(sample, input_arrays={}) for sample in group] for group in groups])
    if replayed["replayed_share"] < 1:
        raise RuntimeError("The generator did not report all of its experts.")
    print(
        f"  {trainer.step} steps stale: logprob_gap {replayed['logprob_gap']:.4f} (without replay "
        f"{own['logprob_gap']:.4f}); ratio_max {replayed['ratio_max']:.2f} ({own['ratio_max']:.2f}); "
        f"expert_mismatch {replayed['expert_mismatch']:.3f}",
        flush=True,
    )


def as_it_goes_stale(trainer, stalenesses, held_out, to_train_on):
    for staleness in sorted(stalenesses):
        while trainer.step < staleness:
            trainer.backward(to_train_on)
            trainer.update()
        report(trainer, held_out)


async def compare(generator, learner, thread, source, options):
    await generator.sync_weights(learner.weights, 0)
    held_out = await sampled(generator, source, options, 0)
    to_train_on = await sampled(generator, source, options, options.groups) if any(options.stale) else []
    await thread.call(as_it_goes_stale, PolicyTrainer(learner), options.stale, held_out, to_train_on)


async def measure(kind, project, options):
    served = {"generator.command": [real_vllm.PROGRAM, "serve"], "generator.args": [FLAG]}
    config = project.config(served | {"rollout.group_size": GROUP_SIZE, "learner.groups_per_step": options.groups})
    source = Source.open(config.model.name)
    lora = LoraConfig() if options.lora else None
    settings = LearnerSettings(LearnerConfig(lr=options.lr), CONTEXT, options.tokens, lora=lora)
    devices = Devices(("0",), "cuda:0", 0.3) if torch.cuda.is_available() else Devices()
    dtype = torch.bfloat16
    async with Supervisor(config.supervisor) as supervisor, contextlib.AsyncExitStack() as stack:
        thread = await stack.enter_async_context(Thread("learner"))
        learner = await thread.call(Learner, source, settings, torch.device(devices.device), dtype, Ranks())
        if kind == "vllm":
            of_vllm = vllm_settings(config, source, dtype, CONTEXT)
            of_vllm.paths.logs.mkdir(parents=True, exist_ok=True)
            opening = VllmGenerator.open(supervisor, of_vllm, [devices], devices)
        else:
            capacity = Capacity(CONTEXT - options.tokens, options.tokens, GROUP_SIZE, options.groups)
            opening = EmbeddedGenerator.open(supervisor, thread, Gate(is_open=True), source, dtype, devices, capacity)
        generator = await stack.enter_async_context(opening)
        await supervisor.run("benchmark", compare(generator, learner, thread, source, options))
    if supervisor.failure:
        raise supervisor.failure.error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generators", nargs="*", default=["embedded"], help="embedded, vllm, or both")
    parser.add_argument("--model", help="a real model, in place of the tiny one")
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--stale", type=int, nargs="+", default=[0, 1, 4], help="the steps after which to score")
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--lora", action="store_true", help="train adapters, which takes far less memory")
    parser.add_argument("--triton", type=Path, help="a folder with Triton, for vLLM's CPU build")
    options = parser.parse_args()
    if options.triton:
        os.environ["PYTHONPATH"] = f"{Path(__file__).with_name('interpreted_triton')}:{options.triton.absolute()}"
        os.environ.update({"TRITON_INTERPRET": "1", "VLLM_CPU_CI_ENV": "1"})  # the latter skips the warm-up
    os.environ.update(real_vllm.ENVIRONMENT)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or families.save(Path(folder, "model"), "qwen3_moe", **SHAPE)
        for kind in options.generators:
            print(kind)
            asyncio.run(measure(kind, Project(Path(folder), model), options))


if __name__ == "__main__":
    main()
