"""Names the tensors that vLLM's workers are sent: those of a saved model, but with a layer's experts still stacked.

Saving Qwen3-30B-A3B splits 96 tensors of experts into 18,432. Each of the 96 goes whole instead, under the names of its
parts, with `*` for the expert: `...experts.*.gate_proj.weight|...experts.*.up_proj.weight`. The experts lie along its
first dimension, and the parts along the second. `plugin/grpo_experts.py` reads such names.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightTransform, revert_weight_conversion

from grpo.model.weights import WeightStream

_STACKINGS = ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def as_sent(weights: WeightStream) -> Iterator[tuple[str, Tensor]]:
    return weights.as_saved(unconverted=_stacked_names(weights.skeleton))


def adapter_as_sent(weights: WeightStream) -> dict[str, Tensor] | None:
    """Returns LoRA's adapter by the names of `as_sent`, or None if that fuses or splits an adapted weight."""
    assert weights.lora
    adapter = weights.lora.read_adapter()
    names = _sent_names(weights)
    if adapter.keys() - names.keys():
        return None
    return {f"{names[name]}:{part}": tensor for name, parts in adapter.items() for part, tensor in parts.items()}


def _sent_names(weights: WeightStream) -> dict[str, str]:
    """Returns the name in `as_sent` of each tensor that is only renamed."""
    state = weights.skeleton.state_dict()
    # Such a tensor comes out as the same object.
    names = {id(tensor): name for name, tensor in state.items()}
    sent = as_sent(replace(weights, read=lambda wanted: {name: state[name] for name in wanted}))
    return {names[id(tensor)]: name for name, tensor in sent if id(tensor) in names}


def _stacked_names(model: PreTrainedModel) -> dict[str, str]:
    """Returns the name to send for each tensor that transformers makes by stacking experts, and by nothing else."""
    stackings = list(filter(_only_stacks, get_model_conversion_mapping(model, add_legacy=False)))
    splits = [stacking.reverse_transform() for stacking in stackings]
    # A model whose files had stacks would be saved so again, and vLLM would load those expert by expert too.
    splitting: Any = copy.copy(model)
    used = getattr(model, "_weight_conversions", None)
    splitting._weight_conversions = None if used is None else [*used, *stackings]
    names = {}
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 3 and any(split.rename_source_key(name)[1] for split in splits):
            first_expert = revert_weight_conversion(splitting, {name: tensor[:1].to("meta")})
            names[name] = "|".join(".*.".join(part.rsplit(".0.", 1)) for part in first_expert)
    return names


def _only_stacks(conversion: WeightTransform) -> bool:
    operations = getattr(conversion, "operations", [])
    return [(type(operation), getattr(operation, "dim", None)) for operation in operations] in _STACKINGS
