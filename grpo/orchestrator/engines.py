"""Loads the weights: into the generator, which samples, and into the learner, which trains."""

import logging
import math
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

import torch

from grpo.generator.embedded.budget import Capacity
from grpo.generator.embedded.generator import EmbeddedGenerator
from grpo.generator.protocol import Generator
from grpo.generator.vllm.generator import VllmGenerator
from grpo.learner import objective
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.layout import check_context_parallel
from grpo.learner.learner import Learner
from grpo.learner.policy import LearnerSettings
from grpo.model import hardware
from grpo.model.placement import Devices
from grpo.model.source import Source
from grpo.model.weights import WeightStream
from grpo.orchestrator.model_setup import learner_settings, vllm_settings
from grpo.orchestrator.setup import Setup
from grpo.supervisor import Gate, Supervisor, Thread
from grpo.supervisor.process import release_freed_memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engines:
    """Holds the learner and the generator."""

    learner: Learner
    generator: Generator
    # On a CPU the embedded generator runs only while the learner waits. Each then has all of the cores, and several
    # steps' groups are sampled in one batch.
    generator_may_run: Gate

    async def sync_weights(self, policy_version: int) -> None:
        await self.generator.sync_weights(self.learner.weights, policy_version)


async def start_engines(
    setup: Setup,
    supervisor: Supervisor,
    stack: AsyncExitStack,
    thread: Thread,
    ranks: Ranks | None = None,
    restore: Callable[[Learner], int] = lambda _: 0,
) -> Engines:
    """Loads both, with the same weights. `restore` gives the learner any saved ones, and returns their version."""
    config = setup.config
    model = setup.model
    ranks = ranks or Ranks()
    await thread.call(objective.find, config.learner.loss)  # a user's own shows its mistakes before the model loads
    settings = await thread.call(learner_settings, config, setup.learner_context, model.source)
    await thread.call(check_context_parallel, model.source, settings, model.dtype)
    _log_the_learner(setup, ranks)
    may_run = Gate(is_open=bool(model.placement.learner.gpus))

    # A server loads beside the learner, unless they share a GPU: it measures the free memory as it starts.
    if not model.placement.shares_a_gpu:
        generator = await _open_generator(setup, supervisor, stack, thread, may_run)
    stack.callback(torch.set_num_threads, await thread.call(torch.get_num_threads))
    load = learner_loader(ranks, on_micro_batch=supervisor.watch.working)
    learner = await thread.call(ranks.all, load, model.source, settings, model.placement.learner, model.dtype)
    version = await thread.call(restore, learner)
    if model.placement.shares_a_gpu:
        generator = await _open_generator(setup, supervisor, stack, thread, may_run)

    engines = Engines(learner, generator, may_run)
    await engines.sync_weights(version)
    return engines


async def start_generator(setup: Setup, supervisor: Supervisor, stack: AsyncExitStack, thread: Thread) -> Generator:
    """Starts a generator with the starting model's weights, for a command that has no learner."""
    generator = await _open_generator(setup, supervisor, stack, thread, Gate(is_open=True))
    loaded = await thread.call(setup.model.source.load, setup.model.dtype)
    await generator.sync_weights(WeightStream.of(loaded), 0)
    return generator


def learner_loader(ranks: Ranks, on_micro_batch: Callable[[], None] = lambda: None) -> Callable[..., Learner]:
    """Returns the function with which this rank loads its learner. It gets rank 0's devices, which are like its own."""

    def load_learner(source: Source, settings: LearnerSettings, devices: Devices, dtype: torch.dtype) -> Learner:
        device = torch.device("cuda", torch.cuda.current_device()) if devices.gpus else torch.device("cpu")
        if devices.memory < 1:  # else its cache of freed memory could starve a server that restarts
            torch.cuda.set_per_process_memory_fraction(devices.memory, device)
        if devices.threads:
            torch.set_num_threads(min(devices.threads, torch.get_num_threads()))
        learner = Learner(source, settings, device, dtype, ranks, on_micro_batch)
        if devices.gpus:  # the weights passed through the host's memory, which they won't need again
            release_freed_memory()
        return learner

    return load_learner


async def _open_generator(
    setup: Setup, supervisor: Supervisor, stack: AsyncExitStack, learner_thread: Thread, may_run: Gate
) -> Generator:
    model = setup.model
    _log_the_generator(setup)
    if model.generator_kind != "embedded":
        settings = vllm_settings(setup.config, model.source, model.dtype, setup.episode_context)
        servers = VllmGenerator.open(supervisor, settings, model.placement.generators, learner=model.placement.learner)
        return await stack.enter_async_context(servers)
    devices = model.placement.generators[0]
    # On a CPU, a second thread would bring a second OpenMP team. With more of its threads than cores, OpenMP sleeps
    # between operations where it would spin, and everything takes half as long again.
    thread = await stack.enter_async_context(Thread("generator")) if devices.gpus else learner_thread
    embedded = EmbeddedGenerator.open(supervisor, thread, may_run, model.source, model.dtype, devices, _capacity(setup))
    return await stack.enter_async_context(embedded)


def _capacity(setup: Setup) -> Capacity:
    """Returns the most that the tasks may ask of the embedded generator."""
    prompt_tokens = []
    new_tokens = []
    samples = []
    requests = []
    for one in setup.prepared:
        rollout = one.settings.rollout
        new_tokens.append(min(rollout.max_new_tokens, one.settings.max_episode_tokens))
        context = one.settings.context(one.longest_prompt, setup.model.source.context)
        prompt_tokens.append(max(context - new_tokens[-1], 0))
        samples.append(one.task.environment.usual_samples(rollout.group_size))
        requests.append(one.task.environment.max_requests(rollout.group_size))
    groups = setup.config.max_groups_in_flight * max(requests)
    if setup.config.has_evaluation:  # its groups are smaller, and more of them are open at once
        evaluated_groups = math.ceil(setup.config.evaluation_episodes_in_flight / setup.config.eval.samples)
        groups = max(groups, evaluated_groups)
    has_turns = any(task.has_turns for task in setup.config.by_task.values())
    return Capacity(
        max(prompt_tokens),
        max(new_tokens),
        max(samples),
        groups,
        # A synchronous run must give the same weights whether or not it was resumed. With turns it can't, as the order
        # in which they arrive changes the rounding.
        reuses_prefixes=setup.config.rollout.max_staleness > 0 or has_turns,
        has_turns=has_turns,
        records_experts=setup.config.learner.replay_experts,
    )


def _log_the_learner(setup: Setup, ranks: Ranks) -> None:
    model = setup.config.model
    device = setup.model.placement.learner.device
    where = f"{ranks.size} ranks ({torch.device(device).type})" if ranks.size > 1 else device
    team = setup.config.learner.context_parallel
    if ranks.size > 1 and team > 1:
        where += f", of which {team} share each micro-batch"
    adapters = f", with LoRA of rank {model.lora.rank}" if model.lora else ""
    log.info("Learner: %s on %s, in %s%s.", model.name, where, hardware.dtype_name(setup.model.dtype), adapters)


def _log_the_generator(setup: Setup) -> None:
    settings = setup.config.generator
    devices = ", ".join(devices.device for devices in setup.model.placement.generators)
    why_embedded = " (vLLM is not installed)" if settings.backend == "auto" else ""
    described = {
        "embedded": f"transformers on {devices}{why_embedded}",
        "owned": f"vLLM on {devices}",
        "attached": f"vLLM at {', '.join(settings.urls)}" if settings.urls else "vLLM, from `grpo generator`",
    }
    log.info("Generator: %s.", described[setup.model.generator_kind])
