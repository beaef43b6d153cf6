"""Divides the embedded generator's memory between the slots of its batch and the histories that it keeps."""

import math
from dataclasses import dataclass

import psutil
import torch

from grpo.model.placement import Devices

_MAX_SEQUENCES = 256
_MAX_WIDTH = 16  # a larger group takes several slots, as a slot's scores grow with the square of its width
# The KV cache's shares of the machine's memory, on a CPU.
_CPU_SHARE = 0.15
_CPU_SHARE_WITH_TURNS = 0.25
_SLOTS_SHARE_WITH_TURNS = 0.6  # of the KV cache, at most


@dataclass(frozen=True)
class Capacity:
    """Says how much the generator must make room for."""

    prompt_tokens: int
    new_tokens: int
    group_size: int
    groups: int  # the most that can be in flight
    reuses_prefixes: bool = True  # if so, a prompt's rounding depends on the prompts before it
    has_turns: bool = False  # if so, part of the budget is for the histories of episodes that wait between calls
    records_experts: bool = True  # of a mixture of experts, for the learner to replay

    @property
    def width(self) -> int:
        return min(self.group_size, _MAX_WIDTH)


def slot_count(devices: Devices, weights: int, capacity: Capacity, slot_bytes: int) -> int:
    """Returns how many groups the batch holds at once, which is at least one."""
    share = _SLOTS_SHARE_WITH_TURNS if capacity.has_turns else 1
    budget = share * _cache_budget(devices, weights, capacity.has_turns)
    affordable = int(budget // max(slot_bytes, 1))
    allowed = _MAX_SEQUENCES // capacity.width
    needed = capacity.groups * math.ceil(capacity.group_size / capacity.width)
    return max(min(affordable, allowed, needed), 1)


def kept_tokens(devices: Devices, weights: int, capacity: Capacity, slots_bytes: int, token_bytes: int) -> int:
    """Returns how many tokens the prefix tree may hold, in what all of the slots leave of the budget."""
    if not capacity.has_turns:
        return 0
    left = max(_cache_budget(devices, weights, has_turns=True) - slots_bytes, 0)
    needed = capacity.groups * (capacity.prompt_tokens + capacity.new_tokens)
    return min(int(left // max(token_bytes, 1)), needed)


def memory(devices: Devices, weights: int, episode_cache: int, episodes: int, has_turns: bool) -> float:
    """Returns the most bytes that the generator holds with so many episodes in flight."""
    in_slots = episode_cache * min(episodes, _MAX_SEQUENCES)
    in_the_tree = episode_cache * episodes if has_turns else 0
    return weights + min(_cache_budget(devices, weights, has_turns), in_slots + in_the_tree)


def _cache_budget(devices: Devices, weights: int, has_turns: bool) -> float:
    """Returns the bytes that the KV cache may take. On a GPU, a fifth of the generator's share is for activations."""
    if not devices.gpus:
        return (_CPU_SHARE_WITH_TURNS if has_turns else _CPU_SHARE) * psutil.virtual_memory().total
    total = torch.cuda.get_device_properties(devices.device).total_memory
    return float(max(0.8 * devices.memory * total - weights, 0))
