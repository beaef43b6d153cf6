"""Streams a model's weights, a layer at a time, so that nobody needs a second whole copy of them."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict


@dataclass(frozen=True)
class LoraParts:
    """Holds what a LoRA policy's weights are merged from, so that a generator with the base needs only the rest."""

    read_base: Callable[[list[str]], dict[str, Tensor]]
    read_adapter: Callable[[], dict[str, dict[str, Tensor]]]  # `down`, `up` and `scale`, by the adapted weight's name


@dataclass(frozen=True)
class WeightStream:
    """Yields the named tensors of a plain Hugging Face model. It may be read again, and then gives the current ones."""

    skeleton: PreTrainedModel  # it gives the names, the ties and the config; its own values are not read
    read: Callable[[list[str]], dict[str, Tensor]]
    lora: LoraParts | None = None

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        return cls(model, lambda names: {name: model.get_parameter_or_buffer(name).detach() for name in names})

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for names in _by_layer(self.skeleton.state_dict()):
            yield from self.read(names).items()

    def as_saved(self, unconverted: Mapping[str, str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors with the names and shapes that `save_pretrained` would give them, which vLLM expects.

        Those in `unconverted` keep their shapes, and get the names that it has for them.
        """
        unsaved = self.skeleton._keys_to_ignore_on_save or ()
        state = {name: tensor for name, tensor in self.skeleton.state_dict().items() if name not in unsaved}
        for names in _by_layer(remove_tied_weights_from_state_dict(state, self.skeleton)):
            yield from self._layer_as_saved(names, unconverted or {}).items()

    def without_values(self) -> "WeightStream":
        """Returns a stream of the same names, shapes and types, on the meta device."""
        state = self.skeleton.state_dict()
        return WeightStream(self.skeleton, lambda names: {name: state[name].to("meta") for name in names})

    def _layer_as_saved(self, names: list[str], unconverted: Mapping[str, str]) -> dict[str, Tensor]:
        tensors = self.read(names)
        renamed = {unconverted[name]: tensors.pop(name) for name in names if name in unconverted}
        return {**renamed, **revert_weight_conversion(self.skeleton, tensors)}


def skeleton_of(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Returns a copy of the model whose parameters have that type, and take no memory."""
    skeleton = with_parameters(model, lambda _, old: torch.empty_like(old, dtype=dtype, device="meta"))
    parts = (getattr(skeleton.config, name) for name in model.config.sub_configs)
    for config in (skeleton.config, *filter(None, parts)):
        config.dtype = dtype
    return skeleton


def with_parameters(model: PreTrainedModel, value: Callable[[str, Tensor], Tensor]) -> PreTrainedModel:
    """Returns a copy of the model in which each parameter has another value. Tied ones stay tied."""
    new = {id(old): torch.nn.Parameter(value(name, old), old.requires_grad) for name, old in model.named_parameters()}
    return copy.deepcopy(model, memo=new)  # which takes the new parameters for copies that it has made


def layer_of(name: str) -> str:
    """Returns the start that a tensor's name shares with those of its layer, or nothing if it is in no layer."""
    layer = re.match(r".*?\.\d+\.", name)
    return layer[0] if layer else ""


def _by_layer(names: Iterable[str]) -> Iterable[list[str]]:
    """Keeps a layer's tensors together, since saving may fuse or split them. The output layer counts as one."""
    layers: dict[str, list[str]] = {}
    for name in names:
        layers.setdefault(layer_of(name) or name.partition(".")[0], []).append(name)
    return layers.values()
