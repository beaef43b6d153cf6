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
    """Estimates the bytes that the learner needs for one model and its settings."""

    def __init__(self, source: Source, settings: LearnerSettings, group_size: int, dtype: torch.dtype) -> None:
        self._settings = settings
        self._config = settings.config
        self._group_size = group_size
        self._dtype = dtype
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
        return 12 * self._trained if self._config.offload_optimizer else 0

    def learner(self, ranks: int) -> float:
        """Returns the bytes that each rank needs on its device."""
        return _RUNTIME_BYTES + _ALLOCATOR_SLACK * self.tensors(ranks)

    def tensors(self, ranks: int) -> float:
        """Returns the most bytes that a rank's tensors hold at one time."""
        # In float32: the gradient, and unless they are on the host, AdamW's two moments.
        state = self._trained * (4 if self._config.offload_optimizer else 12)
        if ranks == 1:
            return self.weights + self._masters + state + self._frozen_models + self._activations
        # Sharded weights are stored in float32, apart from LoRA's base.
        shards = self.weights + 4 * self._trained if self._settings.lora else 4 * self.parameters
        return (shards + state + self._frozen_models) / ranks + self._gathered + self._activations

    @property
    def _masters(self) -> int:
        """Returns the bytes of the float32 master weights that a single rank keeps on its device, beside the model."""
        if self._dtype.itemsize >= 4 or self._config.offload_optimizer:
            return 0
        return 4 * self._trained

    @property
    def _frozen_models(self) -> int:
        """Returns the bytes of the reference model and the teacher."""
        policy_is_its_own_reference = self._settings.lora and not self._settings.is_warm_started
        if self._config.kl_coef and not policy_is_its_own_reference:
            return self.weights + self._teacher
        return self._teacher

    @property
    def _gathered(self) -> int:
        """Returns the bytes of what FSDP holds whole at one time: two layers, and all that is in no layer."""
        layers = [sum(parameter.numel() for parameter in layer.parameters()) for layer in self._root.layers]
        parameters = self.parameters - sum(layers) + 2 * max(layers, default=0)
        width = self._dtype.itemsize
        if self._settings.lora:
            return parameters * width
        # A trained weight also has a gradient, and a float32 buffer in which that is reduced.
        return parameters * (2 * width + 4)

    @cached_property
    def _activations(self) -> int:
        """Returns the most bytes that a forward and backward pass over the fullest micro-batch adds."""
        model = self._root.model.to(self._dtype)
        meta = torch.device("meta")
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
        packer = packing.Packed(meta, self._dtype) if is_packed else packing.Padded(meta, self._dtype)
        batch = packer.micro_batch(self._fullest_micro_batch(is_packed))
        with DryRun() as memory:
            hidden = logprobs.hidden_states(model, batch)
            head = model.get_output_embeddings()
            # No name holds the results, as that would keep them alive through the backward pass.
            logprobs.chunked_logprobs(hidden, head, batch.targets, logprobs.Scaling(1, None, 1))[0].sum().backward()
        return int(memory.peak)

    def _fullest_micro_batch(self, is_packed: bool) -> list[TrainingSample]:
        """Makes up as many samples of the greatest length as one micro-batch takes."""
        longest = self._settings.max_episode_tokens
        context = self._settings.context
        prompt = max(context - longest, 1)
        room = max(self._config.micro_batch_tokens, context)
        shortest = 1 if is_packed else longest  # padding makes every row as long as the longest
        samples: list[TrainingSample] = []
        for index in range(self._config.groups_per_step * self._group_size):
            group, index_in_group = divmod(index, self._group_size)
            if not is_packed or index_in_group == 0:  # in a pack, a group's prompt stands once
                room -= prompt
            length = min(longest, room)
            if length < shortest and samples:
                break
            tokens = [group] * prompt + [index] * length
            samples.append(TrainingSample(tokens, [False] * prompt + [True] * length))
            room -= length
        return samples
