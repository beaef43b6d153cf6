"""Samples under each kind of constraint, through the embedded generator and real vLLM, and scores that in the learner.

It prints the log-probability gap in float32, and the time against free sampling of as many tokens. By default the
model is tiny and random, with a real vocabulary of 49,152 tokens, so that a constraint's own cost stands out.
"""

import argparse
import asyncio
import contextlib
import json
import os
import pickle
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from grpo.config import LearnerConfig
from grpo.generator.embedded.generator import Capacity, EmbeddedGenerator
from grpo.generator.protocol import Request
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
from tests.support import real_vllm, tiny
from tests.support.project import Project

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
CONTEXT = 256
MOST_GAP = 0.001
SCHEMA = {
    "type": "object",
    "properties": {"age": {"type": "integer"}, "story": {"type": "string"}},
    "required": ["age", "story"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
WAYS = {
    "choices": {"grammar": 'start: "Yes, she is." | "No, she is not." | "Nobody knows."'},
    "schema": {"grammar": f"start: %json {json.dumps(SCHEMA)}"},
    "top-k 50": {"top_k": 50},
    "top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9},
    "top-p 0.9": {"top_p": 0.9},
}


def tiny_model(folder):
    """Its large weights make its distributions about as peaked as a trained model's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    end = tokenizer.eos_token_id
    tiny.model(vocab_size=len(tokenizer), eos_token_id=end, initializer_range=0.6).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


async def step(generator, trainer, thread, requests):
    """Returns the completions, the gap, and the microseconds a token of sampling and of the learner's pass."""
    began = time.perf_counter()
    replies = await asyncio.gather(*map(generator.generate, requests))
    sampled = time.perf_counter()
    groups = [[Episode([one], advantage=1.0).training_samples()[0] for one in reply] for reply in replies]
    metrics = await thread.call(trainer.backward, groups)
    learned = time.perf_counter()
    scale = 1e6 / metrics["trained_tokens"]
    completions = [completion for reply in replies for completion in reply]
    return completions, metrics["logprob_gap"], (sampled - began) * scale, (learned - sampled) * scale


async def compare(generator, trainer, thread, source, options):
    await generator.sync_weights(trainer.learner.weights, 0)
    prompts = [source.tokenizer.encode(f"Ada is {30 + group}. Tell of her.\n") for group in range(options.groups)]
    free = [Request(ids, GROUP_SIZE, options.tokens, 1.0, frozenset(), 100 * seed) for seed, ids in enumerate(prompts)]
    for name, way in WAYS.items():
        if generator.is_vllm and way.keys() == {"top_p"}:  # a run refuses that
            continue
        narrowed = [replace(request, stop_ids=source.stop_ids, **way) for request in free]
        completions, gap, *_ = await step(generator, trainer, thread, narrowed)  # also compiles the grammar
        lengths = [len(completion.token_ids) for completion in completions]
        as_long = [replace(request, max_new_tokens=round(statistics.fmean(lengths))) for request in free]
        narrowed_steps, free_steps = [], []
        for _ in range(options.repeats):
            narrowed_steps.append(await step(generator, trainer, thread, narrowed))
            free_steps.append(await step(generator, trainer, thread, as_long))
        sampling, free_sampling = (min(one[2] for one in steps) for steps in (narrowed_steps, free_steps))
        learning, free_learning = (min(one[3] for one in steps) for steps in (narrowed_steps, free_steps))
        stored = len(pickle.dumps([completion.arrays for completion in completions])) / sum(lengths)
        print(
            f"  {name}: gap {gap:.1e} (free {free_steps[0][1]:.1e}); sampling {sampling:,.0f} µs a token "
            f"(free {free_sampling:,.0f}); learner {learning:,.0f} (free {free_learning:,.0f}); "
            f"{stored:,.0f} bytes a token; {statistics.fmean(lengths):.0f} tokens a completion"
        )
        if gap > MOST_GAP:
            raise RuntimeError(f"That gap is over {MOST_GAP}.")


async def measure(kind, project, options):
    served = {"generator.command": [real_vllm.PROGRAM, "serve"], "rollout.choices": ["a"], "rollout.top_k": 50}
    config = project.config(served | {"rollout.group_size": GROUP_SIZE, "learner.groups_per_step": options.groups})
    source = Source.open(config.model.name)
    settings = LearnerSettings(LearnerConfig(), CONTEXT, options.tokens)
    async with Supervisor(config.supervisor) as supervisor, contextlib.AsyncExitStack() as stack:
        thread = await stack.enter_async_context(Thread("learner"))
        learner = await thread.call(Learner, source, settings, torch.device("cpu"), torch.float32, Ranks())
        if kind == "vllm":
            of_vllm = vllm_settings(config, source, torch.float32, CONTEXT)
            of_vllm.paths.logs.mkdir(parents=True, exist_ok=True)
            opening = VllmGenerator.open(supervisor, of_vllm, [Devices()])
        else:
            capacity = Capacity(CONTEXT - options.tokens, options.tokens, GROUP_SIZE, options.groups)
            always = Gate(is_open=True)
            opening = EmbeddedGenerator.open(supervisor, thread, always, source, torch.float32, Devices(), capacity)
        generator = await stack.enter_async_context(opening)
        await supervisor.run("benchmark", compare(generator, PolicyTrainer(learner), thread, source, options))
    if supervisor.failure:
        raise supervisor.failure.error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generators", nargs="*", default=["embedded", "vllm"])
    parser.add_argument("--model", help="a real model, in place of the tiny one")
    for flag, default in {"groups": 2, "tokens": 32, "repeats": 3}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    os.environ.update(real_vllm.ENVIRONMENT)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), options.model or tiny_model(Path(folder, "model")))
        for kind in options.generators:
            print(kind)
            asyncio.run(measure(kind, project, options))


if __name__ == "__main__":
    main()
