"""All that is known before any weights are loaded, and the generator and samplers that follow from it."""

import logging
import os
import shutil
from contextlib import AsyncExitStack
from dataclasses import dataclass

import torch

from grpo.config.root import Config
from grpo.data.prompts import Prompts
from grpo.data.rows import Data, Rows
from grpo.envs.turns import Turns, with_tools
from grpo.errors import InputError
from grpo.generator.embedded.generator import Capacity, EmbeddedGenerator
from grpo.generator.protocol import Generator
from grpo.generator.vllm.generator import VllmGenerator
from grpo.generator.vllm.server import Serving, flags_in, generator_kind, warn_of_rounding
from grpo.model import hardware
from grpo.model.placement import Kind, Placement, check_shared_memory, place, visible_gpus
from grpo.model.shape import is_hybrid, longrope_threshold
from grpo.model.source import Source
from grpo.rollout.evaluation import Evaluation
from grpo.rollout.sampler import Sampler
from grpo.rollout.scorer import Scorer
from grpo.storage.paths import RunPaths
from grpo.storage.scratch import SHARED_MEMORY
from grpo.supervisor import Gate, Supervisor, Thread

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    config: Config
    supervisor: Supervisor
    scorer: Scorer
    kind: Kind
    placement: Placement
    dtype: torch.dtype
    source: Source
    prompts: Prompts
    evals: dict[str, Prompts]
    turns: Turns | None

    @property
    def longest_prompt(self) -> int:
        return max(prompts.longest for prompts in (self.prompts, *self.evals.values()))

    @property
    def context(self) -> int:
        return (self.config.data.max_prompt_tokens or self.longest_prompt) + self.config.max_episode_tokens

    def sampler(self, prompts: Prompts, generator: Generator) -> Sampler:
        return Sampler(self.config, prompts, generator, self.scorer, self.turns)

    def evaluation(self, generator: Generator) -> Evaluation:
        samplers = {name: self.sampler(prompts, generator) for name, prompts in self.evals.items()}
        return Evaluation(self.config, self.supervisor, samplers)

    async def open_generator(self, stack: AsyncExitStack, torch_thread: Thread, turn: Gate) -> Generator:
        config, supervisor, servers = self.config, self.supervisor, self.placement.generators
        if self.kind != "embedded":
            shape, dtype = self.source.config, hardware.dtype_name(self.dtype)
            vocabulary = shape.get_text_config().vocab_size
            serving = Serving(dtype, self.context, vocabulary, longrope_threshold(shape), is_hybrid(shape))
            return await stack.enter_async_context(
                VllmGenerator.open(supervisor, config, serving, servers, learner=self.placement.learner)
            )
        # On a CPU, a second thread would bring a second OpenMP team. With more of its threads than cores,
        # OpenMP sleeps between operations where it would spin, and everything takes half as long again.
        thread = await stack.enter_async_context(Thread("generator")) if servers[0].gpus else torch_thread
        rollout = config.rollout
        requests = config.max_groups_in_flight
        requests *= rollout.group_size if config.environment else 1  # after the first turn each goes its own way
        new = min(rollout.max_new_tokens, config.max_episode_tokens)
        capacity = Capacity(self.longest_prompt + config.max_episode_tokens - new, new, rollout.group_size, requests)
        return await stack.enter_async_context(
            EmbeddedGenerator.open(supervisor, thread, turn, self.source, self.dtype, servers[0], capacity)
        )


def make_plan(config: Config, supervisor: Supervisor, data: Data, scorer: Scorer, learners: int) -> Plan:
    """`learners` is the number of the learner's ranks on this node."""
    kind = generator_kind(config.generator)
    placement = find_placement(config, kind, learners)
    dtype = hardware.compute_dtype(config.model.dtype, torch.device(placement.learner.device))
    source = Source.open(config.model.name)
    environment = scorer.environment
    turns = Turns(config, environment, source.tokenizer, source.stop_ids, supervisor) if environment else None
    prompts = read_prompts(config, source, scorer, data.train)
    evals = {name: read_prompts(config, source, scorer, rows) for name, rows in data.evals.items()}
    plan = Plan(config, supervisor, scorer, kind, placement, dtype, source, prompts, evals, turns)
    source.check_context(plan.context)
    return plan


def find_placement(config: Config, kind: Kind, learners: int) -> Placement:
    gpus = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), hardware.gpu_count())
    if gpus and kind == "owned" and {"--data-parallel-size", "-dp"} & flags_in(config.generator.args).keys():
        raise InputError(
            "generator.args: a server gets only the GPUs of generator.tensor_parallel, so it can't be data-parallel. "
            "Remove that flag, and set generator.replicas."
        )
    warn_of_rounding("generator.args", config.generator.args)
    cores = len(os.sched_getaffinity(0)) if config.rollout.max_staleness or not learners else None
    placement = place(gpus, config.generator, kind, learners, cores)
    if SHARED_MEMORY.exists():
        check_shared_memory(placement, kind, shutil.disk_usage(SHARED_MEMORY).total)
    if placement.idle and kind != "attached":
        log.warning("These GPUs stay idle: %s. With vLLM, generator.replicas uses more.", ", ".join(placement.idle))
    return placement


def read_prompts(config: Config, source: Source, scorer: Scorer, rows: Rows) -> Prompts:
    settings = with_tools(config.data, scorer.environment)
    return Prompts(rows, settings, source.tokenizer, source.stop_ids, source.room_for_prompts(config))


async def serve_starting_model(
    config: Config, supervisor: Supervisor, stack: AsyncExitStack, thread: Thread, data: Data
) -> tuple[Plan, Generator]:
    """For the commands that sample, and have no learner."""
    with supervisor.starting("Start-up"):
        scorer = Scorer(config.rewards, data.columns, supervisor, RunPaths(config.run.dir), config.environment)
        await scorer.start(stack)
        await scorer.ready()
        plan = await thread.call(make_plan, config, supervisor, data, scorer, learners=0)
        log_generator(plan)
        generator = await plan.open_generator(stack, thread, Gate(is_open=True))
        await generator.load(await thread.call(plan.source.load, plan.dtype), 0)
    return plan, generator


def log_generator(plan: Plan) -> None:
    settings, servers = plan.config.generator, ", ".join(devices.device for devices in plan.placement.generators)
    why = " (vLLM is not installed)" if settings.backend == "auto" else ""
    described = {
        "embedded": f"transformers on {servers}{why}",
        "owned": f"vLLM on {servers}",
        "attached": f"vLLM at {', '.join(settings.urls)}" if settings.urls else "vLLM, from `grpo generator`",
    }
    log.info("Generator: %s.", described[plan.kind])
