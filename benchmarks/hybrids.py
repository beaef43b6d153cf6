"""A step of the reference work with random hybrid models, packed against padded. It uses any GPU."""

import argparse
import asyncio
import contextlib
import copy
import os
import random
import time
from dataclasses import dataclass
from statistics import median
from types import SimpleNamespace
from unittest import mock

os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # as the command does

import torch
import transformers

from grpo.config import LearnerConfig, SupervisorConfig
from grpo.generator.embedded.generator import Capacity, EmbeddedGenerator
from grpo.generator.protocol import Request
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.learner import Learner
from grpo.learner.policy import LearnerSettings
from grpo.learner.policy_trainer import PolicyTrainer
from grpo.model import packs
from grpo.model.hardware import compute_dtype
from grpo.model.placement import Devices
from grpo.model.vision import Vision
from grpo.supervisor import Gate, Supervisor, Thread
from grpo.types import TrainingSample

PROMPTS = (84, 96, 104, 116)  # the tokens of each group's prompt
GROUP_SIZE = 8
NEW_TOKENS = 64
MICRO_BATCH_TOKENS = 800


@dataclass(frozen=True)
class Shape:
    """Describes a real model with a part of its layers, and the same part of its vocabulary."""

    kind: str
    widths: dict  # which --narrower divides
    others: dict
    narrower: int = 4  # by default


SHAPES = {
    "qwen3.5": Shape(  # Qwen3.5-0.8B: 4 of 24 layers
        "qwen3_5_text",
        {"hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 248320 // 6}
        | {
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
        },
        {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "head_dim": 256},
    ),
    "mamba-2": Shape(  # Granite 4.0 H 350M: 4 of 32 layers, and one of them attends where it has one in 8
        "granitemoehybrid",
        {"hidden_size": 768, "shared_intermediate_size": 2048, "vocab_size": 100352 // 8}
        | {"num_attention_heads": 12, "num_key_value_heads": 4, "mamba_n_heads": 48, "mamba_d_state": 128},
        {"layer_types": ["mamba"] * 3 + ["attention"], "num_local_experts": 0}
        | {"mamba_d_head": 32, "mamba_chunk_size": 64},  # with the real 256, a padded step takes minutes on a CPU
        narrower=8,
    ),
    "lfm2": Shape(  # LFM2-350M: 5 of 16 layers
        "lfm2",
        {"hidden_size": 1024, "intermediate_size": 4608, "vocab_size": 65536 * 5 // 16}
        | {"num_attention_heads": 16, "num_key_value_heads": 8},
        {
            "layer_types": ["conv", "conv", "full_attention", "conv", "full_attention"],
            "block_auto_adjust_ff_dim": False,
        },
    ),
}


def source_of(name, narrower):
    shape = SHAPES[name]
    widths = {key: max(value // narrower, 1) for key, value in shape.widths.items()}
    layers = len(shape.others["layer_types"])
    settings = widths | shape.others | {"num_hidden_layers": layers, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(shape.kind, **settings)

    def load(dtype):
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype).eval()

    tokenizer = SimpleNamespace(decode=str)  # only stop strings need one
    vision = Vision(name, None, None, None)
    return SimpleNamespace(load=load, config=config, head_dtype="auto", tokenizer=tokenizer, vision=vision)


def as_sample(completion, advantage):
    prompt = [0.0] * len(completion.prompt_ids)
    new_tokens = len(completion.token_ids)
    arrays = {"logprobs": prompt + completion.logprobs, "advantages": prompt + [advantage] * new_tokens}
    mask = [False] * len(prompt) + [True] * new_tokens
    return TrainingSample(completion.prompt_ids + completion.token_ids, mask, arrays)


class Stepper:
    """Samples and trains in turn, as a run does on one device."""

    def __init__(self, trainer, generator, vocabulary):
        self._trainer = trainer
        self._generator = generator
        self._vocabulary = vocabulary
        self._chance = random.Random(0)

    async def step(self, prompts=PROMPTS, new_tokens=NEW_TOKENS):
        """Returns the seconds of the sampling, with the load of the weights, and those of the learner."""
        began = time.perf_counter()
        await self._generator.sync_weights(self._trainer.learner.policy.weights, 0)
        tokens = [self._chance.choices(range(self._vocabulary), k=length) for length in prompts]
        requests = [Request(prompt, GROUP_SIZE, new_tokens, 1.0, frozenset(), seed=0) for prompt in tokens]
        replies = await asyncio.gather(*map(self._generator.generate, requests))
        sampled = time.perf_counter()
        metrics = self._trainer.backward(
            [[as_sample(one, self._chance.gauss(0, 1)) for one in reply] for reply in replies]
        )
        self._trainer.update()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        assert metrics["logprob_gap"] < 0.05, "the learner and the generator disagree"
        return sampled - began, time.perf_counter() - sampled


@contextlib.asynccontextmanager
async def stepper(supervisor, source, is_padded):
    devices = Devices(("0",), "cuda:0", 0.3) if torch.cuda.is_available() else Devices()
    device = torch.device(devices.device)
    dtype = compute_dtype("auto", device)
    config = LearnerConfig(groups_per_step=len(PROMPTS), micro_batch_tokens=MICRO_BATCH_TOKENS)
    settings = LearnerSettings(config, max(PROMPTS) + NEW_TOKENS, NEW_TOKENS)
    capacity = Capacity(max(PROMPTS), NEW_TOKENS, GROUP_SIZE, len(PROMPTS))
    refusing_packs = mock.patch.object(packs, "why_unsuited", return_value="the benchmark pads it")
    async with contextlib.AsyncExitStack() as stack:
        thread = await stack.enter_async_context(Thread("generator"))
        with refusing_packs if is_padded else contextlib.nullcontext():
            trainer = PolicyTrainer(Learner(source, settings, device, dtype, Ranks()))
            opening = EmbeddedGenerator.open(supervisor, thread, Gate(is_open=True), source, dtype, devices, capacity)
            generator = await stack.enter_async_context(opening)
        made = Stepper(trainer, generator, source.config.vocab_size)
        await made.step(prompts=[8], new_tokens=2)  # warms the kernels and the optimizer up
        yield made


async def compare(supervisor, name, options):
    source = source_of(name, options.narrower or SHAPES[name].narrower)
    async with stepper(supervisor, source, True) as padded, stepper(supervisor, source, False) as packed:
        rounds = [(await padded.step(), await packed.step()) for _ in range(options.rounds)]
    print(f"{name}, hidden size {source.config.hidden_size}:")
    for part, seconds_of in {"sampling": lambda both: both[0], "learner": lambda both: both[1], "step": sum}.items():
        pairs = [(seconds_of(slow), seconds_of(fast)) for slow, fast in rounds]
        slow, fast = map(median, zip(*pairs, strict=True))
        ratio = median(slow / fast for slow, fast in pairs)
        print(f"  {part}: {slow:.2f} s padded, {fast:.2f} s packed, {ratio:.2f} times as fast", flush=True)


async def compare_all(supervisor, options):
    for name in options.shapes:
        await compare(supervisor, name, options)


async def main(options):
    async with Supervisor(SupervisorConfig()) as supervisor:
        await supervisor.run("benchmark", compare_all(supervisor, options))
    if supervisor.failure:
        raise supervisor.failure.error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--narrower", type=int, help="divides the widths; 1 gives the real ones")
    parser.add_argument("--rounds", type=int, default=3)
    transformers.logging.set_verbosity_error()
    asyncio.run(main(parser.parse_args()))
