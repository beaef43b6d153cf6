"""Estimates the learner's memory without loading a weight.

What stays for the whole run follows from the number of parameters. What a micro-batch adds is measured, by running
the model's own forward and backward pass on the meta device.
"""

from functools import cached_property

import torch

from grpo.learner import logprobs, out_of_memory, packing
from grpo.learner.dry_run import DryRun, FusedAttentionMode
from grpo.learner.policy import LearnerSettings, Root, adapted
from grpo.model import packs
from grpo.model.shape import cached_per_token
from grpo.model.source import Source
from grpo.types import TrainingSample

# Assumed, as no tensor holds them: the CUDA context and its libraries' work space, or on a CPU torch itself.
_RUNTIME_BYTES = 1e9
_ALLOCATOR_SLACK = 1.05


class Memory:
    def __init__(self, source: Source, settings: LearnerSettings, group_size: int, dtype: torch.dtype) -> None:
        self._settings, self._config, self._group_size, self._dtype = settings, settings.config, group_size, dtype
        self._root = Root(adapted(source.skeleton(dtype), settings))
        self.parameters = sum(parameter.numel() for parameter in self._root.parameters())
        self._trained = sum(parameter.numel() for parameter in self._root.parameters() if parameter.requires_grad)
        self.weights = dtype.itemsize * self.parameters
        teacher = settings.teacher.skeleton(dtype).parameters() if settings.teacher else ()
        self._teacher = dtype.itemsize * sum(parameter.numel() for parameter in teacher)
        self.cache_per_token = dtype.itemsize * cached_per_token(source.config)

    @property
    def offloaded(self) -> int:
        """Returns the bytes on the host: float32 master weights and AdamW's two moments, if they are kept there."""
        return 12 * self._trained * self._config.offload_optimizer

    def learner(self, ranks: int) -> float:
        """Returns the bytes that each rank needs on its device."""
        return _RUNTIME_BYTES + _ALLOCATOR_SLACK * self.tensors(ranks)

    def tensors(self, ranks: int) -> float:
        """Returns the most bytes that a rank's tensors hold at one time."""
        settings, lora, width = self._config, self._settings.lora, self._dtype.itemsize
        reference = (
            self.weights * bool(settings.kl_coef and (not lora or self._settings.is_warm_started)) + self._teacher
        )
        # In float32: the gradient, and unless they are on the host, AdamW's two moments.
        state = self._trained * (4 if settings.offload_optimizer else 12)
        if ranks == 1:
            masters = 4 * self._trained * (width < 4 and not settings.offload_optimizer)
            return self.weights + masters + state + reference + self._activations
        shards = self.weights + 4 * self._trained if lora else 4 * self.parameters
        layers = [sum(parameter.numel() for parameter in layer.parameters()) for layer in self._root.layers]
        gathered = self.parameters - sum(layers) + 2 * max(layers, default=0)
        # What is gathered also has a gradient, and a float32 buffer in which that is reduced.
        return (shards + state + reference) / ranks + gathered * (width if lora else 2 * width + 4) + self._activations

    @cached_property
    def _activations(self) -> int:
        model, meta = self._root.model.to(self._dtype), torch.device("meta")
        is_packed = not packs.why_unsuited(model, self._settings.context)
        if is_packed:
            packs.set_attention(model, packs.IMPLEMENTATION)
        if self._config.activation_checkpointing and out_of_memory.can_checkpoint_activations(self._root):
            out_of_memory.checkpoint_activations(self._root)
        for parameter in model.parameters():
            if parameter.requires_grad:  # its gradient joins a sum that is counted already
                parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
        for layer in self._root.layers:  # for each layer, since checkpointing calls it again in the backward pass
            layer.forward = FusedAttentionMode()(layer.forward)
        layout = packing.Packed(meta, self._dtype) if is_packed else packing.Padded(meta, self._dtype)
        batch = layout.micro_batch(self._fullest_micro_batch(is_packed))
        with DryRun() as memory:
            hidden, head = logprobs.hidden_states(model, batch), model.get_output_embeddings()
            logprobs.chunked_logprobs(hidden, head, batch.targets, logprobs.Scaling(1, None, 1))[0].sum().backward()
        return int(memory.peak)

    def _fullest_micro_batch(self, is_packed: bool) -> list[TrainingSample]:
        longest, context = self._settings.max_episode_tokens, self._settings.context
        prompt, room = max(context - longest, 1), max(self._config.micro_batch_tokens, context)
        samples: list[TrainingSample] = []
        for index in range(self._config.groups_per_step * self._group_size):
            room -= 0 if is_packed and index % self._group_size else prompt
            length = min(longest, room)
            if length < (1 if is_packed else longest) and samples:
                break
            tokens = [index // self._group_size] * prompt + [index] * length
            samples.append(TrainingSample(tokens, [False] * prompt + [True] * length))
            room -= length
        return samples
