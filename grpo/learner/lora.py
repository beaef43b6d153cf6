"""Adds LoRA adapters through peft, and computes with the merged weight.

Generators sample with the adapter merged into the base, and in bfloat16 merging rounds small updates away. A learner
that kept the two apart would train another policy than the one that is sampled from.
"""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear, ParamWrapper
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from grpo.config import LoraConfig
from grpo.errors import InputError, did_you_mean

_ADAPTER = "default"
# peft refuses an adapter on `out_proj` in these, as Mamba's fused kernel reads that layer's weight directly.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_FUSED_STACK = "gate_up_proj"
_ITS_PARTS = ("gate_proj", "up_proj")  # as the model's files, and most recipes, name them


def merged(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Returns weight [out, in] + scale * up [out, rank] @ down [rank, in]."""
    return torch.addmm(weight, up, down, alpha=scale)


class _MergedProduct(torch.autograd.Function):
    """Merges again for the backward pass, so that no second copy of the weights is kept."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(inputs, weight, down, up)
        return torch.nn.functional.linear(inputs, merged(weight, down, up, scale), bias)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, down, up = ctx.saved_tensors
        for_inputs = outer[0] @ merged(weight, down, up, ctx.scale) if ctx.needs_input_grad[0] else None
        gradient = outer[0].flatten(0, -2)  # [tokens, out]
        inputs = inputs.flatten(0, -2)  # [tokens, in]
        for_down = (gradient @ up).T @ inputs
        for_up = gradient.T @ (inputs @ down.T)
        return for_inputs, None, None, for_down * ctx.scale, for_up * ctx.scale, None


class Adapted(Linear):
    """Replaces peft's LoRA layer by one that computes with the merged weight."""

    is_on = True  # without its adapter, the layer is the reference model's
    parameter_name = "weight"

    @property
    def parts(self) -> tuple[Any, Any, Any]:
        """Returns the base's weight, and the adapter's down and up matrices."""
        return self.base_layer.weight, self.lora_A[_ADAPTER].weight, self.lora_B[_ADAPTER].weight

    @property
    def scale(self) -> float:
        return float(self.scaling[_ADAPTER])

    def merged_weight(self, whole: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns the weight that this layer computes with. `whole` gathers a tensor that may be sharded."""
        weight, down, up = map(whole, self.parts)
        return merged(weight, down, up, self.scale)

    def adapter(self, whole: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        _, down, up = self.parts
        return {"down": whole(down), "up": whole(up), "scale": torch.tensor(self.scale, dtype=torch.float64)}

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Any:
        if not self.is_on:
            return self.base_layer(x)
        weight, down, up = self.parts
        return _MergedProduct.apply(x, weight, self.base_layer.bias, down, up, self.scale)  # type: ignore[no-untyped-call]


class AdaptedStack(ParamWrapper):
    """Gives each expert of a stack an adapter. peft wraps the experts' module once for each of its stacks.

    peft's own layer would keep every merged stack until the backward pass, which is a second copy of the model. It
    would also put the merged stack in the module, where a weight sync in another thread could read it.
    """

    is_on = True

    def merged_weight(self, whole: Callable[[Tensor], Tensor]) -> Tensor:
        up, down = self._factors(whole)
        stack = getattr(self.get_base_layer(), self.parameter_name)
        return torch.baddbmm(whole(stack), up, down, alpha=self.scaling[_ADAPTER])

    def adapter(self, whole: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        up, down = self._factors(whole)
        return {"down": down, "up": up, "scale": torch.tensor(self.scaling[_ADAPTER], dtype=torch.float64)}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on:
            return self.get_base_layer()(x, *args, **kwargs)
        return checkpoint(self._through_merged, x, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    def _through_merged(self, *args: Any, **kwargs: Any) -> Any:
        experts: Any = copy.copy(self.get_base_layer())
        stacks = [layer for layer in self.modules() if isinstance(layer, AdaptedStack)]
        merged_stacks = {stack.parameter_name: stack.merged_weight(lambda tensor: tensor) for stack in stacks}
        experts._parameters = experts._parameters | merged_stacks
        return experts.forward(*args, **kwargs)

    def _factors(self, whole: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Returns [experts, rows, rank] and [experts, rank, columns], whose product has the stack's shape."""
        a: Any = self.lora_A[_ADAPTER].weight
        b: Any = self.lora_B[_ADAPTER].weight
        down = whole(a).unflatten(0, (self.num_experts, -1))  # [experts, rank, in]
        up = whole(b).unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)  # [experts, out, rank]
        if getattr(self.get_base_layer(), "is_transposed", False):
            return down.mT.contiguous(), up.mT.contiguous()
        return up.contiguous(), down


def adapt(model: PreTrainedModel, config: LoraConfig, seed: int) -> PreTrainedModel:
    """Freezes the model, and gives its linear layers and its experts adapters in float32 that add nothing yet."""
    linear = _linear_layers(model)
    stacks = _stacks_of_experts(model)
    if not linear and not stacks:
        raise InputError("model.lora: this model has no plain linear layers to adapt. Train it without LoRA.")
    wanted = _wanted_kinds(config.targets, {_kind(name) for name in linear + stacks})
    linear = [name for name in linear if _kind(name) in wanted]
    stacks = [name for name in stacks if _kind(name) in wanted]
    settings: Any = peft.LoraConfig(
        task_type="CAUSAL_LM", r=config.rank, lora_alpha=config.alpha, target_modules=linear, target_parameters=stacks
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(settings, model, _ADAPTER, low_cpu_mem_usage=model.device.type == "meta")
    # peft shortens a long list to its last words. On loading, it would take a `gate_proj` there for the experts'.
    settings.target_modules = set(linear)
    for layer in model.modules():
        if isinstance(layer, Linear | ParamWrapper):
            layer.__class__ = Adapted if isinstance(layer, Linear) else AdaptedStack
            for part in (layer.lora_A, layer.lora_B):
                part.float()
    return model.eval()  # type: ignore[no-any-return]


def _linear_layers(model: PreTrainedModel) -> list[str]:
    """Returns the names of the trainable linear layers that can have an adapter."""
    head = model.get_output_embeddings()
    adaptable = {m for m in model.modules() if type(m) is torch.nn.Linear and m.weight.requires_grad} - {head}
    refused = "out_proj" if model.config.model_type in _MAMBA_TYPES else None
    return [name for name, module in model.named_modules() if module in adaptable and _kind(name) != refused]


def _stacks_of_experts(model: PreTrainedModel) -> list[str]:
    stacks = [name for name, weight in model.named_parameters() if weight.ndim == 3 and weight.requires_grad]
    return [name for name in stacks if name.endswith(f".experts.{_kind(name)}")]


def _wanted_kinds(targets: list[str], kinds: set[str]) -> set[str]:
    """Returns those of the model's kinds of layer that model.lora.targets names."""
    wanted = set(targets or kinds)
    if _FUSED_STACK in kinds and wanted.issuperset(_ITS_PARTS):
        wanted = (wanted | {_FUSED_STACK}) - (set(_ITS_PARTS) - kinds)
    unknown = sorted(wanted - kinds)
    if unknown:
        raise InputError(
            f"model.lora.targets: no linear layer or stack of experts that can have an adapter is called {unknown[0]}. "
            f"{did_you_mean(unknown[0], sorted(kinds))}"
        )
    return wanted


def _kind(name: str) -> str:
    return name.rpartition(".")[2]


def save_adapter(model: PreTrainedModel, adapter: dict[str, Tensor], base: str, folder: Path) -> None:
    """Writes the adapter's tensors in the form that `PeftModel.from_pretrained` and vLLM read."""
    settings: Any = model.peft_config[_ADAPTER]
    settings.base_model_name_or_path = base
    settings.save_pretrained(str(folder))
    tensors = {}
    for name, tensor in adapter.items():
        without_adapter_name = name.replace(f".{_ADAPTER}.", ".")
        tensors[f"base_model.model.{without_adapter_name}"] = tensor
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
