"""Offers a starting model a tensor at a time, for a rank that keeps only a shard, and for an export that keeps none.

Each value is the one that `Source.load` gives.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo.model.files import ALL_ROWS, ModelFiles
from grpo.model.source import Source
from grpo.model.weights import layer_of, with_parameters

_ROWS_TO_COMPARE = 4096


@dataclass(frozen=True)
class Blueprint:
    """Holds a model whose parameters are on the meta device, and the way to their values. Its buffers are real."""

    model: PreTrainedModel
    read: Callable[[str, slice], Tensor]  # some rows of the parameter of that name


class UnloadedModel:
    """Checks a model's files as loading does, and reads the values of a parameter only when they are asked for."""

    def __init__(self, source: Source, dtype: torch.dtype) -> None:
        self._source = source
        self._dtype = dtype
        self._base = source.load_base(dtype, "meta")
        self._files = ModelFiles(self._base, source.folder_here())
        self._tie_equal_weights()
        self._fill_buffers()
        # A tied weight has several names, and may be stored under any of them.
        named = self._base.named_parameters(remove_duplicate=False)
        self._stored_as: dict[Tensor, str] = {parameter: name for name, parameter in named if name in self._files}
        self._merged: tuple[str, PreTrainedModel] | None = None  # the layer that was last merged with the adapter
        self.skeleton = self._with_values_in(layer=None)

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """Returns some rows of a parameter. With an adapter, read one layer's parameters after the other."""
        parameter = self.skeleton.get_parameter(name)
        if not self._source.adapter:
            return self._read_base(self._base.get_parameter(name), rows).to(parameter.dtype)
        layer = layer_of(name)
        if not self._merged or self._merged[0] != layer:
            self._merged = None  # so that two layers are never held
            self._merged = (layer, self._with_values_in(layer))
        return self._merged[1].get_parameter(name).detach()[rows]

    def blueprint(self, prepare: Callable[[PreTrainedModel], PreTrainedModel]) -> Blueprint:
        """Returns the model as `prepare` changes it. Parameters that this adds, such as LoRA's, keep their values."""
        hollow = with_parameters(self.skeleton, lambda _, old: _zeros(old.shape, self._dtype))
        first_names = {parameter: name for name, parameter in hollow.named_parameters()}
        prepared = prepare(hollow)

        def read(name: str, rows: slice) -> Tensor:
            parameter = prepared.get_parameter(name)
            return self.read(first_names[parameter], rows) if parameter in first_names else parameter.detach()[rows]

        return Blueprint(with_parameters(prepared, lambda _, old: torch.empty_like(old, device="meta")), read)

    def base_for_adapters(self) -> PreTrainedModel:
        """Returns a base on which peft can join adapters. They may hold embeddings, so only the layers are zeros."""

        def value(name: str, old: Tensor) -> Tensor:
            return _zeros(old.shape, old.dtype) if layer_of(name) else self._copy_of_base(old)

        return self._source.resized(with_parameters(self._base, value))

    def _with_values_in(self, layer: str | None) -> PreTrainedModel:
        """Returns the starting model with values in one layer only, so that peft can merge any kind of adapter."""

        def value(name: str, old: Tensor) -> Tensor:
            return self._copy_of_base(old) if layer_of(name) == layer else torch.empty_like(old)

        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter in the checkpoint")
        return self._source.finish_loading(with_parameters(self._base, value))

    def _read_base(self, parameter: Tensor, rows: slice) -> Tensor:
        return self._files.read(self._stored_as[parameter], rows)

    def _copy_of_base(self, parameter: Tensor) -> Tensor:
        return self._read_base(parameter, ALL_ROWS).to(parameter.dtype, copy=True)

    def _tie_equal_weights(self) -> None:
        """Ties two weights that are both stored only if they are equal, which transformers can't see without values."""
        base = self._base
        for name, twin in list(base.all_tied_weights_keys.items()):
            if base.get_parameter(name) is base.get_parameter(twin):
                continue
            if self._are_equal(name, twin):
                path, _, leaf = name.rpartition(".")
                setattr(base.get_submodule(path), leaf, base.get_parameter(twin))
            else:
                del base.all_tied_weights_keys[name]

    def _are_equal(self, name: str, twin: str) -> bool:
        for start in range(0, len(self._base.get_parameter(name)), _ROWS_TO_COMPARE):
            rows = slice(start, start + _ROWS_TO_COMPARE)
            ours, theirs = (self._files.read(one, rows).to(self._dtype) for one in (name, twin))
            if not torch.equal(ours, theirs):
                return False
        return True

    def _fill_buffers(self) -> None:
        """Has the model compute the buffers that no file holds, such as rotary frequencies, and reads the others."""
        for module in self._base.modules():
            vars(module).pop("_is_hf_initialized", None)
            for leaf, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, leaf, torch.zeros_like(buffer, device="cpu"))
        self._base.initialize_weights()
        for name, buffer in self._base.named_buffers():
            if name in self._files:
                buffer.copy_(self._files.read(name))


def _zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Returns zeros that take no memory. peft moves an adapter to its layer's device, where meta would lose it."""
    return torch.zeros((), dtype=dtype).expand(shape)
