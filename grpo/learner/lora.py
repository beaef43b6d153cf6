"""Adds LoRA adapters through peft, and computes with the merged weight.

Generators sample with the adapter merged into the base, and in bfloat16 merging rounds small updates away. A learner
that kept the two apart would train another policy than the one that is sampled from.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from grpo.config import LoraConfig
from grpo.errors import InputError, did_you_mean

_ADAPTER = "default"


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


def adapt(model: PreTrainedModel, config: LoraConfig, seed: int) -> PreTrainedModel:
    """Freezes the model, and gives its trainable linear layers adapters in float32 that add nothing yet."""
    head = model.get_output_embeddings()
    adaptable = {m for m in model.modules() if type(m) is torch.nn.Linear and m.weight.requires_grad} - {head}
    linear = [name for name, module in model.named_modules() if module in adaptable]
    kinds = sorted({name.rpartition(".")[2] for name in linear})
    if not linear:
        raise InputError("model.lora: this model has no plain linear layers to adapt. Train it without LoRA.")
    if unknown := [target for target in config.targets if target not in kinds]:
        raise InputError(
            f"model.lora.targets: no linear layer is called {unknown[0]}. {did_you_mean(unknown[0], kinds)}"
        )
    targets = [name for name in linear if name.rpartition(".")[2] in (config.targets or kinds)]
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=config.rank, lora_alpha=config.alpha, target_modules=targets)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(settings, model, _ADAPTER)
    for name in targets:
        layer = model.get_submodule(name)
        layer.__class__ = Adapted
        for part in (layer.lora_A, layer.lora_B):
            part.float()
    return model.eval()  # type: ignore[no-any-return]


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
