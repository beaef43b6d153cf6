"""Loads experts that arrive stacked, under the names that `grpo/generator/vllm/sent.py` describes.

A model's `load_weights` calls the loader of a layer of experts once for each expert, even if it is given a stack, and
a reload runs each call twice. But that loader takes all of the layer's experts at once, so it is called directly.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

_ANY_EXPERT = ".*."


def loading_stacks(model: Any, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Loads each stack into its layer, and yields the other tensors. A stack that no layer takes is yielded split."""
    layers = {from_its_layer(layer.layer_name): layer for layer in model.modules() if _takes_stacks(layer)}
    for names, tensor in tensors:
        if _ANY_EXPERT not in names:
            yield names, tensor
            continue
        parts = names.split("|")
        for name, stack in zip(parts, tensor.chunk(len(parts), dim=1), strict=True):
            layer_name, _, projection = name.rpartition(_ANY_EXPERT)
            layer = layers.get(from_its_layer(layer_name))
            if layer is None or not _load(layer, projection, stack):
                yield from ((f"{layer_name}.{number}.{projection}", expert) for number, expert in enumerate(stack))


def from_its_layer(name: str) -> str:
    """Drops a name's prefix, which for a multimodal model is another in vLLM than in its checkpoint."""
    return re.sub(r"^.*?(?=layers\.\d)", "", name)


def _takes_stacks(layer: Any) -> bool:
    """Says whether this is vLLM's plain layer of gated experts, neither quantized nor spread over the workers."""
    if type(layer).__name__ != "RoutedExperts":  # a subclass has a loader of its own
        return False
    return layer.quant_config is None and not layer.use_ep and layer.moe_config.is_act_and_mul


def _load(layer: Any, projection: str, stack: Tensor) -> bool:
    """Loads one projection of all experts, and returns whether the layer took it."""
    places = {
        f"{layer.ckpt_gate_proj_name}.weight": ("w13_weight", "w1"),
        f"{layer.ckpt_up_proj_name}.weight": ("w13_weight", "w3"),
        f"{layer.ckpt_down_proj_name}.weight": ("w2_weight", "w2"),
    }
    if projection not in places:
        return False
    name, shard = places[projection]
    weight = getattr(layer, name)
    if len(weight) != len(stack):  # it also holds shared experts
        return False
    return bool(weight.weight_loader(weight, stack, name, shard, expert_id=0, return_success=True))
