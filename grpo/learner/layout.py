"""Settles `learner.sharding: auto` for the machines that a run has, and checks `learner.context_parallel`."""

import logging
from dataclasses import replace

import torch

from grpo.learner import host_memory
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.memory import Memory, is_hybrid
from grpo.learner.policy import LearnerSettings
from grpo.model.source import Source

log = logging.getLogger(__name__)


def check_context_parallel(source: Source, settings: LearnerSettings, dtype: torch.dtype) -> None:
    """Refuses, without loading a weight, a setting that the policy or the teacher does not allow."""
    if settings.config.context_parallel > 1:
        Memory(source, settings, group_size=1, dtype=dtype).check_context_parallel()


def with_sharding_chosen(
    source: Source, settings: LearnerSettings, device: torch.device, dtype: torch.dtype, ranks: Ranks
) -> LearnerSettings:
    """Returns the settings with `hybrid` or `full` in place of `auto`. All ranks call it, and rank 0 decides."""
    if settings.config.sharding != "auto":
        return settings
    sharding = "full"
    if ranks.can_shard_by_node():
        least_room = min(ranks.gather(_room(device, ranks)))
        own_choice = _choose(source, settings, dtype, ranks, least_room) if ranks.rank == 0 else ""
        sharding = ranks.gather(own_choice)[0]
    return replace(settings, config=settings.config.model_copy(update={"sharding": sharding}))


def _room(device: torch.device, ranks: Ranks) -> float:
    """Returns the bytes that this rank may use on its device."""
    if device.type == "cpu":
        return host_memory.free_bytes() / ranks.on_this_node
    total: int = torch.cuda.get_device_properties(device).total_memory
    return total * torch.cuda.get_per_process_memory_fraction(device)


def _choose(source: Source, settings: LearnerSettings, dtype: torch.dtype, ranks: Ranks, room: float) -> str:
    try:
        fits = is_hybrid(source, settings, dtype, ranks.on_this_node, room)
    except RuntimeError as error:
        log.info("Sharding: full, as this model's memory can't be estimated without its weights: %s", error)
        return "full"
    if fits:
        log.info("Sharding: hybrid, as by the estimate each node's %d ranks hold the model.", ranks.on_this_node)
        return "hybrid"
    log.info("Sharding: full, as by the estimate one node's %d ranks can't hold the model.", ranks.on_this_node)
    return "full"
