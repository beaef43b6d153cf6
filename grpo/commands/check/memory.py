"""Reports how much memory the learner and a generator need, and whether this machine has that much."""

import logging
import math
from functools import partial

import psutil
import torch

from grpo.config.root import Config
from grpo.generator.embedded import generator as embedded
from grpo.learner.memory import Memory
from grpo.model import hardware
from grpo.model.placement import Kind, Placement
from grpo.model.source import Source
from grpo.orchestrator.model_setup import learner_settings

log = logging.getLogger(__name__)

_RANKS = (1, 2, 4, 8)


def show_memory(config: Config, source: Source, context: int, kind: Kind, placement: Placement) -> bool:
    """Reports the estimate for GPUs and the one for this machine. Returns whether one rank fits this machine."""
    estimate = partial(Memory, source, learner_settings(config, context, source), max(config.group_sizes))
    gpu_dtype = torch.float32 if config.model.dtype == "float32" else torch.bfloat16
    on_gpus = estimate(gpu_dtype)
    dtype_here = hardware.compute_dtype(config.model.dtype, torch.device(placement.learner.device))
    here = on_gpus if dtype_here == gpu_dtype else estimate(dtype_here)
    try:
        by_ranks = {count: on_gpus.learner(count) for count in _RANKS}
    except RuntimeError as error:
        log.warning("This model can't run without its weights, so its memory is not estimated: %s", error)
        return False
    _show_on_gpus(on_gpus, by_ranks, context)
    if _has_an_agent_of_any_length(config):
        log.info(f"  That is for calls of {context:,} tokens. If the agent's are shorter, set agent.max_context.")
    needed = _needed_by_one_rank(here, config, context, kind, placement)
    return _show_fit(here, needed, config, placement)


def _show_on_gpus(estimate: Memory, by_ranks: dict[int, float], context: int) -> None:
    learner = ", ".join(f"{_gigabytes(needed)} on {count}" for count, needed in by_ranks.items())
    if estimate.offloaded:
        learner += f"; and {_gigabytes(estimate.offloaded)} of the host's memory in all"
    cache = 1000 * estimate.cache_per_token * context
    log.info(
        f"\nEstimated memory, for {estimate.parameters / 1e6:,.0f} million parameters:\n"
        f"  the learner, on each GPU: {learner}\n"
        f"  a generator: {_gigabytes(estimate.weights)}, and {_gigabytes(cache)} of "
        f"KV cache for 1,000 episodes of {context:,} tokens"
    )


def _needed_by_one_rank(estimate: Memory, config: Config, context: int, kind: Kind, placement: Placement) -> float:
    """Returns the bytes on the learner's device, with those of an embedded generator that shares the device."""
    learner = estimate.learner(1)
    generator_on = partial(
        embedded.memory,
        weights=estimate.weights,
        episode_cache=estimate.cache_per_token * context,
        episodes=config.max_episodes_in_flight,
    )
    if not placement.learner.gpus:
        return learner + estimate.offloaded + generator_on(placement.learner)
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


def _show_fit(estimate: Memory, needed: float, config: Config, placement: Placement) -> bool:
    """Says whether one rank fits, and if it does not, what would help. Returns whether it fits."""
    room = _room(placement)
    fit = f"on {placement.learner.device} here it needs about {_gigabytes(needed)}, and has {_gigabytes(room)}"
    if needed <= room:
        log.info("  %s", fit)
        return True
    gpus = len(placement.learner.gpus) + len(placement.idle)
    enough = [count for count in range(2, gpus + 1) if estimate.learner(count) <= room]
    if enough:
        log.info("  With one rank %s. It fits on %d of this node's GPUs: set GRPO_RANKS for launch/.", fit, enough[0])
    else:
        for_an_agent = "a lower agent.max_context, " if _has_an_agent_of_any_length(config) else ""
        log.warning(
            "With one rank %s. Use %smore GPUs (launch/torchrun.sh), learner.offload_optimizer, model.lora, "
            "learner.activation_checkpointing, or a lower learner.micro_batch_tokens.",
            fit,
            for_an_agent,
        )
    return False


def _has_an_agent_of_any_length(config: Config) -> bool:
    return any(task.agent and not task.agent.max_context for task in config.by_task.values())


def _gigabytes(count: float) -> str:
    return f"{math.ceil(count / 1e8) / 10:,.1f} GB"
