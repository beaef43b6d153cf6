"""Reports how much memory the learner and a generator need, and whether this machine has that much."""

import logging
import math
import os
from functools import partial

import psutil
import torch

from grpo.commands.sizes import gigabytes
from grpo.config.root import Config
from grpo.errors import InputError
from grpo.generator.embedded import budget
from grpo.generator.vllm.memory import Served, ServerMemory, tensor_parallel_sizes
from grpo.learner.memory import Memory
from grpo.model import hardware
from grpo.model.placement import ALONE, Devices, Kind, Placement
from grpo.model.shape import cached_per_token, recurrent_shape
from grpo.model.source import Source
from grpo.orchestrator.limits import context_parallel_needs
from grpo.orchestrator.model_setup import learner_settings

log = logging.getLogger(__name__)

_RANKS = (1, 2, 4, 8, 16, 32, 64)
_USUAL_GPU_BYTES = 80e9
_CPU_CACHE_GIB = "2"  # that a server on a CPU is given


def show_memory(config: Config, source: Source, context: int, kind: Kind, placement: Placement) -> bool:
    """Reports the estimate for GPUs and the one for this machine. Returns whether one rank fits this machine."""
    estimate = partial(Memory, source, learner_settings(config, context, source), max(config.group_sizes))
    gpu_dtype = torch.float32 if config.model.dtype == "float32" else torch.bfloat16
    on_gpus = estimate(gpu_dtype)
    on_gpus.check_context_parallel()
    if config.learner.context_parallel > 1:
        log.warning("%s", context_parallel_needs(config.learner.context_parallel))
    dtype_here = hardware.compute_dtype(config.model.dtype, torch.device(placement.learner.device))
    here = on_gpus if dtype_here == gpu_dtype else estimate(dtype_here)
    if not placement.learner.gpus:
        here = here.on_a_cpu()
    try:
        learner = _learner_on_gpus(on_gpus, config)
    except RuntimeError as error:
        log.warning("This model can't run without its weights, so its memory is not estimated: %s", error)
        return False
    log.info(
        f"\nEstimated memory, for {on_gpus.parameters / 1e6:,.0f} million parameters:\n"
        f"  the learner, on each GPU: {learner}\n"
        f"  {_server_on_gpus(config, source, context, gpu_dtype)}"
    )
    if _has_an_agent_of_any_length(config):
        log.info(f"  That is for calls of {context:,} tokens. If the agent's are shorter, set agent.max_context.")
    log.info("  To plan for other hardware, add --gpus, as in --gpus 16xH100.")
    recurrent = recurrent_shape(source.config)
    episode_state = torch.float32.itemsize * recurrent.layers * recurrent.heads * recurrent.head_size
    episode_cache = dtype_here.itemsize * cached_per_token(source.config) * context + episode_state
    needed = _needed_by_one_rank(here, config, episode_cache, kind, placement)
    return _show_fit(here, needed, config, context, placement)


def _learner_on_gpus(estimate: Memory, config: Config) -> str:
    sharing = config.learner.context_parallel
    counts = sorted({math.lcm(count, sharing) for count in _RANKS})
    text = ", ".join(f"{gigabytes(estimate.learner(count))} on {count}" for count in counts)
    if estimate.offloaded_optimizer(1):
        text += f"; and {gigabytes(estimate.offloaded_optimizer(1))} of the hosts' memory in all"
    if estimate.offloaded_activations(sharing):
        text += f"; and {gigabytes(estimate.offloaded_activations(sharing))} of the host's memory for each GPU"
    return text


def _server_on_gpus(config: Config, source: Source, context: int, dtype: torch.dtype) -> str:
    gpus = config.generator.tensor_parallel
    server = _server(config, Served.of(source, dtype, config.generator.args), gpus, _USUAL_GPU_BYTES)
    where = f", on each of its {gpus} GPUs" if gpus > 1 else ""
    return (
        f"a vLLM server{where}: {gigabytes(server.needed(context))} to start, of which {gigabytes(server.weights)} "
        f"are weights; 100 episodes of {context:,} tokens take {gigabytes(100 * server.episode(context))} of KV cache"
    )


def _server(config: Config, served: Served, gpus: int, gpu_bytes: float) -> ServerMemory:
    servers = config.generator.replicas * max(config.generator.nodes, 1)
    return ServerMemory(served, gpus, gpu_bytes, math.ceil(config.max_episodes_in_flight / servers))


def check_server_here(config: Config, source: Source, context: int, devices: Devices) -> None:
    """Refuses a vLLM server that can't start on these devices, and warns of one that only by the estimate can't."""
    device = torch.device(devices.device)
    served = Served.of(source, hardware.compute_dtype(config.model.dtype, device), config.generator.args)
    if not devices.gpus:
        _check_cache_on_the_cpu(_server(config, served, 1, 0), context)
        return
    total = torch.cuda.get_device_properties(device).total_memory
    room = devices.memory * total
    server = _server(config, served, len(devices.gpus), total)
    fit = f"vLLM needs about {gigabytes(server.needed(context))} of {devices.device}, and gets {gigabytes(room)}"
    if server.needed(context) <= room:
        episodes = server.cache(room) / server.episode(context)
        log.info(f"\n{fit}. Its KV cache holds about {episodes:,.0f} episodes of {context:,} tokens.")
        return
    cures = []
    share = math.ceil(100 * server.needed(context) / total) / 100
    if share <= ALONE:
        cures.append(f"set generator.gpu_memory={share} or more")
    for gpus in tensor_parallel_sizes(source.config):
        if gpus > len(devices.gpus) and _server(config, served, gpus, total).needed(context) <= room:
            cures.append(f"use {gpus} GPUs with generator.tensor_parallel={gpus}")
            break
    cure = ", or ".join([*cures, "take shorter episodes or a smaller model"])
    problem = f"generator: {fit}, as it must hold an episode of {context:,} tokens. To start it, {cure}."
    if server.needed(context) - server.working > room:
        raise InputError(problem)
    log.warning("%s", problem)


def _check_cache_on_the_cpu(server: ServerMemory, context: int) -> None:
    given = os.environ.get("VLLM_CPU_KVCACHE_SPACE", _CPU_CACHE_GIB)
    needed = math.ceil(server.episode(context) / 2**30)
    if given.isdecimal() and 0 < int(given) < needed:
        raise InputError(
            f"generator: vLLM has {given} GiB of KV cache on a CPU, too little for an episode of {context:,} tokens. "
            f"Set VLLM_CPU_KVCACHE_SPACE={needed} in the environment, or take shorter episodes."
        )


def _needed_by_one_rank(
    estimate: Memory, config: Config, episode_cache: int, kind: Kind, placement: Placement
) -> float:
    """Returns the bytes on the learner's device, with those of an embedded generator that shares the device."""
    learner = estimate.learner(1)
    generator_on = partial(
        budget.memory,
        weights=estimate.weights,
        episode_cache=episode_cache,
        episodes=config.max_episodes_in_flight,
        has_turns=any(task.has_turns for task in config.by_task.values()),
    )
    if not placement.learner.gpus:
        offloaded = estimate.offloaded_optimizer(1) + estimate.offloaded_activations(1)
        return learner + offloaded + generator_on(placement.learner)
    if kind == "embedded" and placement.shares_a_gpu:
        return learner + generator_on(placement.generators[0])
    return learner


def _room(placement: Placement) -> float:
    """Returns the bytes that the learner's device has, less a server's share of them."""
    devices = placement.learner
    if not devices.gpus:
        return psutil.virtual_memory().total
    total: int = torch.cuda.get_device_properties(torch.device(devices.device)).total_memory
    return devices.memory * total


def _show_fit(estimate: Memory, needed: float, config: Config, context: int, placement: Placement) -> bool:
    """Says whether one rank fits, and if it does not, what would help. Returns whether it fits."""
    room = _room(placement)
    fit = f"on {placement.learner.device} here it needs about {gigabytes(needed)}, and has {gigabytes(room)}"
    if needed <= room:
        log.info("  %s", fit)
        return True
    gpus = len(placement.learner.gpus) + len(placement.idle)
    counts = [count for count in range(2, gpus + 1) if count % config.learner.context_parallel == 0]
    enough = [count for count in counts if estimate.learner(count) <= room]
    if enough:
        log.info("  With one rank %s. It fits on %d of this node's GPUs: set GRPO_RANKS for launch/.", fit, enough[0])
    else:
        savings = _savings(estimate, config, context, on_a_gpu=bool(placement.learner.gpus))
        log.warning("With one rank %s. Use %s or more GPUs, which --gpus plans for.", fit, ", ".join(savings))
    return False


def _savings(estimate: Memory, config: Config, context: int, on_a_gpu: bool) -> list[str]:
    """Lists the ways to save memory that are not taken yet, and that can help here."""
    learner = config.learner
    helps = {
        "learner.activation_checkpointing": estimate.can_checkpoint and not learner.activation_checkpointing,
        "a lower learner.micro_batch_tokens": learner.micro_batch_tokens > context,  # an episode is never cut
        "learner.offload_activations": on_a_gpu and not learner.offload_activations,
        "learner.offload_optimizer": on_a_gpu and not learner.offload_optimizer and not config.model.lora,
        "model.lora": not config.model.lora,
        "a lower agent.max_context": any(task.agent for task in config.by_task.values()),
        "shorter episodes": not all(task.agent for task in config.by_task.values()),
    }
    return [saving for saving, can_help in helps.items() if can_help]


def _has_an_agent_of_any_length(config: Config) -> bool:
    return any(task.agent and not task.agent.max_context for task in config.by_task.values())
