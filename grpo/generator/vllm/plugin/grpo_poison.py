"""Proves a load by its effect: the weights are filled with NaN beforehand, and none may be left afterwards.

Names can't prove it, since vLLM fuses and derives weights, and a checksum covers only what was offered.
vLLM's own checks of a reload are not used, as they miss packed copies and the layerwise reload.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from vllm.model_executor.model_loader.reload import layerwise

if TYPE_CHECKING:
    from grpo.generator.vllm.plugin import grpo_experts, grpo_wire
else:
    import grpo_experts
    import grpo_wire

_SAMPLED = 4096  # values of each weight
_MOVED = 0.1  # of a weight's norm: more than rounding explains


class Poison:
    """Watches over one load of a model, and tells afterwards which weights it missed and which it changed greatly."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._layer_names = {layer: name for name, layer in model.named_modules()}
        # On a CPU a linear layer keeps its weight packed, out of reach. All that shows is whether it was rebuilt.
        self._packed = {layer for layer in model.modules() if hasattr(layer, "cpu_linear") and not layer.weight.numel()}
        self._being_rebuilt: dict[str, torch.Tensor] = {}
        self._has_nan: list[tuple[str, torch.Tensor]] = []  # left on the device until the end
        self._before = self._samples()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Poisons the live weights, and also the fresh memory in which vLLM rebuilds each layer that gets any tensor.

        Without the latter, a fused weight that got only some of its parts would hold stray values in the others.
        """
        for parameter in filter(_can_hold_nan, self._model.parameters()):
            parameter.data.fill_(torch.nan)
        materialize = layerwise.materialize_layer

        def materialize_poisoned(layer: Any, info: Any) -> None:
            self._inspect_last_layer()
            names = [name for name, parameter in layer.named_parameters(recurse=False) if parameter.is_meta]
            materialize(layer, info)
            self._packed.discard(layer)
            for name in names:
                parameter = getattr(layer, name)
                if _can_hold_nan(parameter):
                    is_padded = getattr(parameter, "weight_loader_numel", parameter.numel()) < parameter.numel()
                    fresh = parameter.data.fill_(0 if is_padded else torch.nan)
                    self._being_rebuilt[f"{self._layer_names[layer]}.{name}"] = fresh

        with mock.patch.object(layerwise, "materialize_layer", materialize_poisoned):
            yield

    def left(self, offered: Collection[str]) -> list[str]:
        """Returns the weights that got no new value, by their names in the checkpoint where that can be told."""
        self._inspect_last_layer()
        self._inspect(dict(self._model.named_parameters()))
        not_rebuilt = sorted(f"{self._layer_names[layer]}.weight" for layer in self._packed)
        poisoned = dict.fromkeys(name for name, has_nan in grpo_wire.read_together(self._has_nan) if has_nan)
        left = []
        for name in [*poisoned, *not_rebuilt]:
            left += self._parts_not_offered(name, offered) or [name]
        return left

    def moved(self) -> list[str]:
        """Returns the weights that are far from what they were. A kernel's layout that was not restored shows so."""
        now = self._samples()
        verdicts = [(name, (now[name] - old).norm() > _MOVED * old.norm()) for name, old in self._before.items()]
        return [name for name, is_far in grpo_wire.read_together(verdicts) if is_far]

    def _samples(self) -> dict[str, torch.Tensor]:
        """Returns evenly spaced values of each weight."""
        samples = {}
        for name, weight in self._model.named_parameters():
            if _can_hold_nan(weight):
                odd_stride = (weight.numel() // _SAMPLED) | 1
                samples[name] = weight.data.flatten()[::odd_stride].to(torch.float32, copy=True)
        return samples

    def _inspect_last_layer(self) -> None:
        self._inspect(self._being_rebuilt)
        self._being_rebuilt = {}

    def _inspect(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if _can_hold_nan(tensor):
                self._has_nan.append((name, tensor.data.amax().isnan()))  # NaN wins a maximum, which needs no copy

    def _parts_not_offered(self, name: str, offered: Collection[str]) -> list[str]:
        """Returns the missing parts of a fused weight, such as the k_proj of vLLM's qkv_proj."""
        parts = [
            name.replace(f".{fused}.", f".{part}.")
            for fused, its_parts in getattr(self._model, "packed_modules_mapping", {}).items()
            for part in its_parts
            if f".{fused}." in name
        ]
        known = {grpo_experts.from_its_layer(tensor) for tensor in offered}
        return [part for part in parts if grpo_experts.from_its_layer(part) not in known]


def _can_hold_nan(tensor: torch.Tensor) -> bool:
    """Says whether the tensor can hold a NaN. Quantized weights can't, but their scales can."""
    return tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 0
