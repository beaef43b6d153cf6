"""Estimates the learner's memory without loading a weight.

What stays for the whole run follows from the shapes of the parameters. activations.py measures what a micro-batch adds.
"""

import copy
import math
from collections import Counter
from collections.abc import Iterable
from typing import Self

import torch

from grpo.config import LearnerConfig, RolloutConfig
from grpo.errors import InputError
from grpo.learner.activations import Activations, Pass
from grpo.learner.distributed.context import not_for_teams, why_not_for_teams
from grpo.learner.packing import room_on_a_cpu
from grpo.learner.policy import LearnerSettings, Root, adapted
from grpo.model.shape import attention_shapes
from grpo.model.source import Source

# Assumed, as no tensor holds them: the CUDA context and its libraries' work space, or on a CPU torch itself.
_RUNTIME_BYTES = 1e9
_NCCL_BYTES = 1e9
_ALLOCATOR_SLACK = 1.05


class _Weights:
    """Counts the values in some parameters."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self._shapes = Counter(parameter.shape or torch.Size([1]) for parameter in parameters)

    def share(self, ranks: int = 1) -> int:
        """Returns one rank's values. FSDP splits the first axis, and pads it: 8 stacked experts don't split 24 ways."""
        return sum(count * math.ceil(shape[0] / ranks) * shape[1:].numel() for shape, count in self._shapes.items())

    def gathered(self, ranks: int) -> int:
        return ranks * self.share(ranks)


class _Model:
    """Holds the sizes of the policy or of a teacher."""

    def __init__(
        self, source: Source, root: Root, settings: LearnerSettings, group_size: int, dtype: torch.dtype
    ) -> None:
        self.source = source
        self.heads = math.gcd(*(shape.heads for shape in attention_shapes(source.config)))
        self.all = _Weights(root.parameters())
        self.trained = _Weights(parameter for parameter in root.parameters() if parameter.requires_grad)
        layers = [set(layer.parameters()) for layer in root.layers]
        largest_layer = max(layers, key=lambda layer: _Weights(layer).share(), default=set())
        outside_layers = set(root.parameters()).difference(*layers)
        self.layer = _Weights(largest_layer)
        self.trained_in_layer = _Weights(parameter for parameter in largest_layer if parameter.requires_grad)
        self.rest = _Weights(outside_layers)
        self.trained_in_rest = _Weights(parameter for parameter in outside_layers if parameter.requires_grad)
        self.activations = Activations(root, settings, group_size, dtype)
        self.why_not_for_teams = why_not_for_teams(source, self.activations.why_not_packed)


class Memory:
    """Estimates the bytes that the learner needs for one model and its settings.

    `ranks` are those that one copy of the model is sharded over, which under hybrid sharding are one node's.
    """

    def __init__(self, source: Source, settings: LearnerSettings, group_size: int, dtype: torch.dtype) -> None:
        self._settings = settings
        self._config = settings.config
        self._group_size = group_size
        self._width = dtype.itemsize
        self._policy = _Model(source, Root(adapted(source.skeleton(dtype), settings)), settings, group_size, dtype)
        self._teacher = None
        if settings.teacher:
            teacher = settings.teacher.skeleton(dtype).requires_grad_(False)
            self._teacher = _Model(settings.teacher, Root(teacher), settings, group_size, dtype)
        self._models = [model for model in (self._policy, self._teacher) if model]
        self.parameters = self._policy.all.share()
        self.trained_parameters = self._policy.trained.share()
        self.teachers_parameters = self._teacher.all.share() if self._teacher else 0
        self.weights = self._width * self.parameters
        self.can_checkpoint = self._policy.activations.can_checkpoint

    @property
    def has_reference(self) -> bool:
        """Says whether a second copy of the model is held for the KL term."""
        policy_is_its_own_reference = self._settings.lora and not self._settings.is_warm_started
        return bool(self._config.kl_coef) and not policy_is_its_own_reference

    def using(self, config: LearnerConfig) -> Self:
        """Returns the estimate for other settings of memory. The two share what they have measured."""
        other = copy.copy(self)
        other._config = config
        return other

    def on_a_cpu(self) -> Self:
        """Returns the estimate for a CPU, whose packs may be smaller than learner.micro_batch_tokens."""
        if any(model.activations.why_not_packed for model in self._models):
            return self
        episode = self._settings.max_episode_tokens
        prompt = max(self._settings.context - episode, 1)
        largest_pack = prompt + room_on_a_cpu(self._group_size * episode, trunk=prompt)
        tokens = min(self._config.micro_batch_tokens, largest_pack)
        return self.using(self._config.model_copy(update={"micro_batch_tokens": tokens}))

    def can_share(self, ranks: int) -> bool:
        """Says whether so many ranks can share a micro-batch along its length."""
        are_suited = not any(model.why_not_for_teams for model in self._models)
        return ranks == 1 or (are_suited and all(model.heads % ranks == 0 for model in self._models))

    def check_context_parallel(self) -> None:
        """Refuses a learner.context_parallel that the policy or the teacher does not allow."""
        size = self._config.context_parallel
        if self.can_share(size):
            return
        for model in self._models:
            if model.why_not_for_teams:
                raise not_for_teams(model.source, model.why_not_for_teams)
        model = next(model for model in self._models if model.heads % size)
        allowed = ", ".join(str(ranks) for ranks in range(1, model.heads + 1) if self.can_share(ranks))
        raise InputError(
            f"learner.context_parallel: is {size}, which does not suit {model.source.name}: it must divide its "
            f"{model.heads} attention heads. It may be {allowed}."
        )

    def learner(self, ranks: int) -> float:
        """Returns the bytes that each rank needs on its device."""
        runtime = _RUNTIME_BYTES + (_NCCL_BYTES if ranks > 1 else 0)
        return runtime + _ALLOCATOR_SLACK * self.tensors(ranks)

    def tensors(self, ranks: int) -> int:
        """Returns the most bytes that a rank's tensors hold at one time."""
        return self.state(ranks) + self.passes(ranks)

    def state(self, ranks: int) -> int:
        """Returns the bytes that a rank holds for the whole run: weights, gradients and the optimizer's state."""
        values = self._policy.all.share(ranks)
        trained = self._policy.trained.share(ranks)
        on_the_host = self._config.offload_optimizer
        # In float32: the gradient, and unless they are on the host, AdamW's two moments.
        optimizer = trained * (4 if on_the_host else 12)
        if ranks == 1:
            has_masters = self._width < 4 and not on_the_host
            weights = self._width * values + (4 * trained if has_masters else 0)
        elif self._settings.lora:  # sharded weights are stored in float32, apart from LoRA's base
            weights = self._width * (values - trained) + 4 * trained
        else:
            weights = 4 * values
        return weights + optimizer + self._frozen_models(ranks)

    def passes(self, ranks: int) -> int:
        """Returns the most bytes that a pass of any model adds: its activations, and the weights that it gathers."""
        return max(self._pass_of(model, ranks) for model in self._models)

    def offloaded_optimizer(self, ranks: int) -> int:
        """Returns a rank's bytes of float32 master weights and AdamW's two moments, if the host keeps them."""
        return 12 * self._policy.trained.share(ranks) if self._config.offload_optimizer else 0

    def offloaded_activations(self, ranks: int) -> int:
        """Returns a rank's bytes of activations, if the host keeps them."""
        return sum(self._policy.activations.of(self._pass(ranks)).kept) if self._config.offload_activations else 0

    def on_the_host(self, ranks: int) -> int:
        """Returns the bytes that a rank offloads. The allocator of pinned memory rounds up to powers of two."""
        kept = self._policy.activations.of(self._pass(ranks)).kept if self._config.offload_activations else ()
        return self.offloaded_optimizer(ranks) + sum(1 << (size - 1).bit_length() for size in kept)

    def loading(self, ranks: int) -> int:
        """Returns the host's bytes while a rank loads or exports: a layer or the embeddings, or alone all weights."""
        if ranks > 1:
            return self._width * max(self._policy.layer.share(), self._policy.rest.share())
        policy = self.weights if self._settings.lora else 4 * self.parameters
        return max(policy, self._width * self.teachers_parameters)

    def _frozen_models(self, ranks: int) -> int:
        """Returns a rank's bytes of the reference model and the teacher."""
        values = self._teacher.all.share(ranks) if self._teacher else 0
        if self.has_reference:
            values += self._policy.all.share(ranks)
        return self._width * values

    def _pass(self, ranks: int) -> Pass:
        config = self._config
        can_share = ranks > 1 and self.can_share(config.context_parallel)
        sharing = config.context_parallel if can_share else 1
        return Pass(config.micro_batch_tokens, config.activation_checkpointing, sharing)

    def _pass_of(self, model: _Model, ranks: int) -> int:
        footprint = model.activations.of(self._pass(ranks))
        activations = footprint.peak_when_offloaded if self._config.offload_activations else footprint.peak
        if ranks == 1:
            return activations
        width = self._width
        rest = width * model.rest.gathered(ranks)
        rests_gradient = width * model.trained_in_rest.gathered(ranks)
        # FSDP holds the layer at work, the buffer that it came in, and the next one's.
        layers = 3 * width * model.layer.gathered(ranks)
        # A gradient is reduced in a float32 buffer, which lasts while the layer before it is at work.
        layers += 4 * model.trained_in_layer.gathered(ranks)
        among_the_layers = rest + rests_gradient + layers + activations
        # What is in no layer is gathered through a buffer first, and is reduced last, when the activations are gone.
        at_the_ends = max(2 * rest, rests_gradient + 4 * model.trained_in_rest.gathered(ranks))
        return max(among_the_layers, at_the_ends + layers)


def is_hybrid(
    source: Source, settings: LearnerSettings, dtype: torch.dtype, on_each_node: int, gpu_bytes: float
) -> bool:
    """Says whether each node gets a whole copy of the model. `auto` says so if a node's ranks have room for one."""
    if settings.config.sharding in ("hybrid", "full"):
        return settings.config.sharding == "hybrid"
    return Memory(source, settings, RolloutConfig().group_size, dtype).learner(on_each_node) <= gpu_bytes
