"""Holds the model that is trained, in the compute type, with float32 masters of the weights that change.

Autocast would keep activations in float32 between layers, and so differ from the generator, which
computes wholly in the compute type. The learner computes with the very numbers that the generator gets.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo.config import LearnerConfig, LoraConfig
from grpo.learner.distributed.context import Team
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.optimizer import TrainedWeight
from grpo.model import adapters, packs
from grpo.model.fused import fuse_layers
from grpo.model.saving import save_model, save_tokenizer
from grpo.model.source import Source
from grpo.model.unloaded import UnloadedModel
from grpo.model.weights import LoraParts, WeightStream, skeleton_of

if TYPE_CHECKING:
    from grpo.learner.distributed.sharding import Collectives

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LearnerSettings:
    """Holds what the learner needs of several sections of the config."""

    config: LearnerConfig
    context: int  # the most tokens in a training sample
    max_episode_tokens: int  # the most of those that follow its prompt
    temperature: float = 1.0  # of sampling
    lora: LoraConfig | None = None
    seed: int = 0
    trace: tuple[int, Path] | None = None  # the step to profile, and the file to write
    teacher: Source | None = None  # unless it is served, or there is none
    teacher_weight: float = 0.0
    is_warm_started: bool = False
    system_prompt: str | None = None  # that all tasks have, for the exported chat template


class Root(torch.nn.Module):
    """Wraps the model for FSDP, which gathers weights around a call. The learner uses the model's parts directly."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        fuse_layers(model)

    def forward(self, work: Callable[[PreTrainedModel], T]) -> T:
        return work(self.model)

    @property
    def layers(self) -> list[GradientCheckpointingLayer]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]


class Policy:
    """Loads the model, with adapters or shards. peft and FSDP take seconds to import, so that is done late."""

    def __init__(
        self, source: Source, settings: LearnerSettings, device: torch.device, dtype: torch.dtype, ranks: Ranks
    ):
        self.lora = settings.lora
        self._source = source
        self._settings = settings
        self._device = device
        self._dtype = dtype
        self._ranks = ranks
        config = settings.config
        ranks.register(self._gather_on_rank, self._adapter_on_rank)
        self._skeleton: Any = None  # of the policy, which is built first
        self.collectives: Collectives | None = None  # with several ranks
        self.team = Team()
        if ranks.size > 1:
            from grpo.learner.distributed import sharding

            mesh = sharding.new_mesh(ranks, device, hybrid=config.sharding == "hybrid")
            self.collectives = sharding.Collectives(mesh)
            self.team = self.collectives.new_team(config.context_parallel)
        self.root = self._build(source, type_to_load(settings, dtype), partial(adapted, settings=settings))
        modules = self.root.model.named_modules()
        self._adapted: dict[str, Any] = {name: module for name, module in modules if hasattr(module, "merged_weight")}
        # Only parameters are cast, as rotary frequencies, which are buffers, need float32. FSDP casts as it gathers.
        stored = torch.float32 if self.collectives else dtype
        self.trained: dict[str, TrainedWeight] = {}
        for name, parameter in self.root.model.named_parameters():
            if parameter.requires_grad:
                self.trained[name] = TrainedWeight(parameter, stored, config.offload_optimizer)
            elif not self.collectives:
                parameter.data = parameter.data.to(dtype)

    def new_reference(self) -> Root:
        """Returns the starting model. Use it under `as_reference`: with LoRA it is this one, with the adapter off.

        After a warm start, the adapter is a part of the starting model, so the reference has a frozen one of its own.
        """
        if self.lora and not self._settings.is_warm_started:
            return self.root
        reference = self.new_frozen(self._source, self._settings)
        packs.set_attention(reference.model, packs.attention_of(self.root.model))
        return reference

    def new_frozen(self, source: Source, adapters_of: LearnerSettings | None = None) -> Root:
        """Loads another model that is only run, and is sharded as this one is."""

        def prepare(model: PreTrainedModel) -> PreTrainedModel:
            if adapters_of:
                model = adapted(model, adapters_of)
            model.requires_grad_(False)
            for parameter in model.parameters():
                parameter.data = parameter.data.to(self._dtype)
            return model

        return self._build(source, self._dtype, prepare)

    @torch.no_grad()
    def copy_into(self, reference: Root) -> None:
        for name, weight in self.trained.items():
            reference.model.get_parameter(name).copy_(weight.live)

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """Turns any adapters off. peft's own switch would also freeze their parameters, which upsets FSDP."""
        try:
            for layer in self._adapted.values():
                layer.is_on = False
            with torch.no_grad():
                yield
        finally:
            for layer in self._adapted.values():
                layer.is_on = True

    def follow_masters(self) -> None:
        """Rounds the master weights into the model, after they have changed."""
        for weight in self.trained.values():
            weight.follow_master()

    @property
    def weights(self) -> WeightStream:
        """Returns the policy as a plain model, in the compute type. Only rank 0 may read it, from any thread."""
        read = partial(self._ranks.all, self._gather_on_rank)
        if not self.lora:
            return WeightStream(self._skeleton, read)
        lora = LoraParts(
            read_base=lambda names: read(names, False),
            read_adapter=partial(self._ranks.all, self._adapter_on_rank),
        )
        return WeightStream(self._skeleton, read, lora)

    def export(self, folder: Path) -> None:
        """Writes the policy just as it was sampled from."""
        save_model(self.weights, self._source, folder, self._settings.system_prompt)

    def can_export_adapter(self) -> bool:
        start = self._source.adapter
        if self.lora and start and not adapters.can_be_joined(start):
            log.warning("No adapter is written, as %s is more than plain LoRA. The whole model has both.", start)
            return False
        return self.lora is not None

    def export_adapter(self, folder: Path) -> None:
        from grpo.learner import lora

        lora.save_adapter(self.root.model, self.weights.read(list(self.trained)), self._source.name, folder)
        if start := self._source.adapter:
            adapters.join(UnloadedModel(self._source, self._dtype).base_for_adapters(), start, folder)
        save_tokenizer(self._source, folder, self._settings.system_prompt)

    def _gather_on_rank(self, names: list[str], merged: bool = True) -> dict[str, Tensor]:
        return {name: plain_tensor(self.root.model, name, self._whole, merged) for name in names}

    def _adapter_on_rank(self) -> dict[str, dict[str, Tensor]]:
        return {
            f"{path.replace('.base_layer', '')}.{layer.parameter_name}": layer.adapter(self._whole)
            for path, layer in self._adapted.items()
        }

    def _whole(self, tensor: Any) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):  # a buffer, which is neither sharded nor cast
            return cast(Tensor, tensor)
        tensor = tensor.detach().to(self._dtype)
        return cast(Tensor, tensor.full_tensor() if self.collectives else tensor)

    def _build(self, source: Source, dtype: torch.dtype, prepare: Callable[[PreTrainedModel], PreTrainedModel]) -> Root:
        """Loads a model. With several ranks, each reads only its own shard from the model's files."""
        if not self.collectives:
            model = source.load(dtype)
            self._skeleton = self._skeleton or skeleton_of(model, self._dtype)
            return Root(prepare(model)).to(self._device)
        from grpo.learner.distributed import sharding

        unloaded = UnloadedModel(source, dtype)
        self._skeleton = self._skeleton or skeleton_of(unloaded.skeleton, self._dtype)
        blueprint = unloaded.blueprint(prepare)
        root = Root(blueprint.model)
        # A layer that only some ranks run is gathered with the root, and not each time that it runs.
        by_layer = set(source.run_by_all_ranks(root.model).modules())
        self.collectives.shard(root, [layer for layer in root.layers if layer in by_layer], self._dtype)
        sharding.fill(root, blueprint, self._device)
        with torch.no_grad():
            root(lambda _: None)  # FSDP sets itself up in a first call, and can't be reset before that
        return root


def type_to_load(settings: LearnerSettings, dtype: torch.dtype) -> torch.dtype:
    """Returns float32 if the loaded weights are trained. With LoRA none of them is, so it is the compute type."""
    return dtype if settings.lora else torch.float32


def plain_tensor(model: PreTrainedModel, name: str, whole: Callable[[Tensor], Tensor], merged: bool = True) -> Tensor:
    """Returns a tensor by its name in a plain model, with its adapter if `merged`. `whole` gives a tensor's values."""
    path, _, leaf = name.rpartition(".")
    module: Any = model.get_submodule(path)
    while hasattr(module, "merged_weight"):  # each adapter wraps the module, and experts have one for each stack
        if merged and leaf == module.parameter_name:
            return cast(Tensor, module.merged_weight(whole))
        module = module.base_layer
    return whole(getattr(module, leaf))


def adapted(model: PreTrainedModel, settings: LearnerSettings) -> PreTrainedModel:
    if not settings.lora:
        return model
    from grpo.learner import lora

    return lora.adapt(model, settings.lora, settings.seed)
