"""Recovers from a pass that ran out of memory: first by smaller micro-batches, then by activation checkpointing."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from grpo.errors import RunError, shorten
from grpo.learner.policy import Root

# Only the GPU's caching allocator has an exception of its own. These are the CPU's, the driver's and cuBLAS's words.
_MESSAGES = ("can't allocate memory", "std::bad_alloc", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _MESSAGES)


def is_of_a_collective(error: Exception) -> bool:
    """Says whether NCCL or gloo raised it. Their groups are then of no more use, and the other ranks wait in them."""
    return isinstance(error, torch.distributed.DistError) or "NCCL" in str(error)


def free_memory() -> None:
    """Frees the failed pass's graph. Call it outside the `except` block, whose traceback holds that."""
    gc.collect()
    torch.cuda.empty_cache()


@dataclass(frozen=True)
class OutOfMemory:
    """Describes the micro-batch that did not fit."""

    tokens: int
    samples: int
    cause: str


@dataclass(frozen=True)
class MemorySettings:
    """Holds the two settings that bound the memory of a pass, and don't change its gradient."""

    micro_batch_tokens: int
    activation_checkpointing: bool

    def after(self, failure: OutOfMemory, can_checkpoint: bool) -> "MemorySettings":
        """Returns the settings to try next, or raises if none takes less memory."""
        if failure.samples > 1:
            return replace(self, micro_batch_tokens=max(min(self.micro_batch_tokens, failure.tokens) // 2, 1))
        if can_checkpoint and not self.activation_checkpointing:
            return replace(self, activation_checkpointing=True)
        checkpointing = " and with activation checkpointing" if self.activation_checkpointing else ""
        raise RunError(
            f"The learner ran out of memory on one episode of {failure.tokens:,} tokens, alone{checkpointing}. Set "
            "learner.offload_activations=true, learner.offload_optimizer=true or model.lora, lower "
            "rollout.max_new_tokens or data.max_prompt_tokens, or use more GPUs and a higher learner.context_parallel. "
            f"{shorten(failure.cause, 400)}"
        )

    def __str__(self) -> str:
        checkpointing = " learner.activation_checkpointing=true" if self.activation_checkpointing else ""
        return f"learner.micro_batch_tokens={self.micro_batch_tokens}{checkpointing}"


def can_checkpoint_activations(root: Root) -> bool:
    return bool(root.layers) and root.model.supports_gradient_checkpointing


def checkpoint_activations(root: Root) -> None:
    """Has each layer keep only its input, and compute the rest again in the backward pass."""
    root.model.gradient_checkpointing_enable({"use_reentrant": False})
    layer: Any
    for layer in root.layers:
        layer.training = True  # transformers checkpoints only in training mode
        layer._gradient_checkpointing_func = partial(checkpoint, _without_dropout, layer, use_reentrant=False)


def _without_dropout(layer: torch.nn.Module, call: Callable[..., Any], *arguments: Any) -> Any:
    layer.training = False
    try:
        return call(*arguments)
    finally:
        layer.training = True
