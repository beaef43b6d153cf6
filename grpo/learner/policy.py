"""The model that is trained: in the compute type, with float32 masters of the weights that change.

Autocast would keep activations in float32 between layers, and so differ from the generator, which
computes wholly in the compute type. The learner computes with the very numbers that the generator gets.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo.learner.distributed.ranks import Ranks
from grpo.learner.weights import TrainedWeight
from grpo.model.saving import save_model
from grpo.model.source import Source

if TYPE_CHECKING:
    from grpo.config.root import Config
    from grpo.learner.distributed.sharding import Collectives

T = TypeVar("T")


class Root(torch.nn.Module):
    """FSDP gathers weights around a module's call, and the learner uses parts of the model without calling it."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[PreTrainedModel], T]) -> T:
        return work(self.model)

    @property
    def layers(self) -> list[GradientCheckpointingLayer]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]


class Policy:
    """peft and FSDP are imported only by the runs that use them, as each takes a second or more."""

    def __init__(self, source: Source, config: "Config", device: torch.device, dtype: torch.dtype, ranks: Ranks):
        self._source, self._config, self._device, self._dtype, self._ranks = source, config, device, dtype, ranks
        self._lora = config.model.lora
        self._adapter: dict[str, tuple[Tensor, Tensor]] = {}
        self.collectives: Collectives | None = None  # with several ranks
        if ranks.size > 1:
            from grpo.learner.distributed import sharding

            mesh = sharding.new_mesh(ranks, device, hybrid=config.learner.sharding == "hybrid")
            self.collectives = sharding.Collectives(mesh)
        self.root = self._build(dtype if self._lora else torch.float32, partial(adapted, config=config))
        # Only parameters are cast, as rotary frequencies, which are buffers, need float32. FSDP casts as it gathers.
        stored = torch.float32 if self.collectives else dtype
        self.trained: dict[str, TrainedWeight] = {}
        for name, parameter in self.root.model.named_parameters():
            if parameter.requires_grad:
                self.trained[name] = TrainedWeight(parameter, stored, config.learner.offload_optimizer)
            elif not self.collectives:
                parameter.data = parameter.data.to(dtype)
        # What generators and exports get: a whole, plain model. Unless that is the live one, rank 0's host has it.
        self._is_plain = not self._lora and not self.collectives
        self.whole = self.root.model if self._is_plain or ranks.rank else source.load(dtype).requires_grad_(False)

    @property
    def stored(self) -> dict[str, TrainedWeight]:
        """Returns the trained weights by their names in a checkpoint."""
        return {self._source.name_in_checkpoints(name): weight for name, weight in self.trained.items()}

    def new_reference(self) -> Root:
        """The starting model. Use it under `as_reference`: with LoRA it is this one, with the adapter off."""
        if self._lora:
            return self.root
        reference = self._build(self._dtype, lambda model: model.requires_grad_(False))
        reference.model.set_attn_implementation(self.root.model.config._attn_implementation)
        return reference

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        with (
            torch.no_grad(),
            _lora().switched_off(self.root.model) if self._lora else contextlib.nullcontext(),
        ):
            yield

    @torch.no_grad()
    def refresh(self) -> None:
        """Follows a change of the masters. All ranks call it together."""
        for weight in self.trained.values():
            weight.follow_master()
        if self._is_plain:
            return
        for name, value in self._changed_weights():
            if not self._ranks.rank:
                self.whole.get_parameter(name).copy_(value)

    def export(self, folder: Path) -> None:
        """Writes the policy just as it was sampled from, in the compute type."""
        save_model(self.whole, self._source, folder)

    def export_adapter(self, folder: Path) -> None:
        _lora().save_adapter(self.root.model, self._adapter, self._source.name, folder)

    def _changed_weights(self) -> Iterator[tuple[str, Tensor]]:
        if not self._lora:
            yield from ((name, self._gathered(weight.live)) for name, weight in self.trained.items())
            return
        lora = _lora()
        for name, layer in lora.adapted_layers(self.root.model).items():
            weight, down, up = map(self._gathered, layer.parts)
            self._adapter[name] = down.to("cpu", copy=True), up.to("cpu", copy=True)
            yield f"{name}.weight", lora.merged(weight, down, up, layer.scale)

    def _gathered(self, tensor: Any) -> Tensor:
        tensor = tensor.detach().to(self._dtype)
        return tensor.full_tensor() if self.collectives else tensor  # type: ignore[no-any-return]

    def _build(self, dtype: torch.dtype, prepare: Callable[[PreTrainedModel], PreTrainedModel]) -> Root:
        loaded = None if self._ranks.rank else Root(prepare(self._source.load(dtype)))
        if not self.collectives:
            assert loaded is not None
            return loaded.to(self._device)
        from grpo.learner.distributed import sharding

        root = Root(prepare(self._source.skeleton(dtype)))
        self.collectives.shard(root, root.layers, self._dtype)
        sharding.fill(root, loaded, self._device)
        with torch.no_grad():
            root(lambda _: None)  # FSDP sets itself up in a first call, and can't be reset before that
        return root


def adapted(model: PreTrainedModel, config: "Config") -> PreTrainedModel:
    return _lora().adapt(model, config.model.lora, config.run.seed) if config.model.lora else model


def _lora() -> Any:
    return importlib.import_module("grpo.learner.lora")
