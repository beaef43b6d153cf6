"""The learner's step alone, on a random model. It uses any GPU."""

import argparse
import logging
import os
import random
import resource
import time
from dataclasses import replace
from statistics import median
from types import SimpleNamespace

os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # as the command does

import torch

from benchmarks.shapes import SHAPES, random_model
from grpo.config import LearnerConfig
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.learner import Learner
from grpo.learner.policy import LearnerSettings
from grpo.learner.policy_trainer import PolicyTrainer
from grpo.model.hardware import compute_dtype
from grpo.model.vision import Vision
from grpo.types import TrainingSample


def make_learner(options, device):
    source = SimpleNamespace(load=lambda dtype: random_model(options.shape, dtype), head_dtype="auto")
    source.vision = Vision(options.shape, None, None, None)
    config = LearnerConfig(
        **{key: getattr(options, key) for key in ("micro_batch_tokens", "offload_optimizer", "compile")}
    )
    settings = LearnerSettings(config, options.prompt + options.completion, options.completion)
    return PolicyTrainer(Learner(source, settings, device, compute_dtype("auto", device), Ranks()))


def make_groups(options):
    chance, mask = random.Random(0), [False] * options.prompt + [True] * options.completion

    def sample(prompt):
        tokens, advantage = prompt + chance.choices(range(40000), k=options.completion), chance.gauss(0, 1)
        return TrainingSample(tokens, mask, {"logprobs": [-11.0] * len(mask), "advantages": [advantage] * len(mask)})

    prompts = [chance.choices(range(40000), k=options.prompt) for _ in range(options.groups)]
    return [[sample(prompt) for _ in range(8)] for prompt in prompts]


def unshared(groups):
    """Gives each sample a first token of its own, so that no two have a prefix in common."""
    samples = enumerate(sample for group in groups for sample in group)
    return [[replace(sample, token_ids=[first, *sample.token_ids[1:]])] for first, sample in samples]


def measure(name, trainer, groups, steps):
    learner, times = trainer.learner, []
    for _ in range(1 + steps):
        began = time.perf_counter()
        metrics = trainer.backward(groups)
        trainer.update()
        if learner.policy.root.model.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    seconds = median(times[1:])
    rate = metrics["flops"] / seconds
    mfu = f"MFU {rate / learner.peak_flops:.1%}" if learner.peak_flops else "MFU unknown for this device"
    print(f"{name}: {seconds:.2f} s a step, {metrics['trained_tokens'] / seconds:,.0f} trained tokens/s, ", end="")
    print(f"{rate / 1e12:.2f} TFLOP/s, {mfu}")
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-0.6b")
    on_gpu = torch.cuda.is_available()
    is_large = on_gpu and torch.cuda.get_device_properties().total_memory > 60e9  # 17,500 tokens take about 45 GB
    defaults = {"groups": 8, "prompt": 512, "completion": 1024, "steps": 3}
    for flag, default in (defaults | {"micro-batch-tokens": 17500 if is_large else 4096}).items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--offload-optimizer", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--unshared", action="store_true", help="also with a copy of the prompt for each completion")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("grpo.model.flash").setLevel(logging.INFO)  # it names the attention kernel
    trainer = make_learner(options, torch.device("cuda" if on_gpu else "cpu"))
    groups = make_groups(options)
    print(torch.cuda.get_device_name() if on_gpu else "CPU", trainer.learner.policy.root.model.dtype, vars(options))
    shared = measure("shared prompts", trainer, groups, options.steps)
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"peak memory {peak / 1e9:.1f} GB")
    if options.unshared:
        print(f"sharing is {measure('unshared', trainer, unshared(groups), options.steps) / shared:.1f} times as fast")
