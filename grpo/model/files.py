"""Reads single tensors from a model's files, with the names and shapes that transformers gives them as it loads.

A file is mapped for as long as one of its tensors is in use, so only the pages of that tensor are ever resident.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel, utils
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict

ALL_ROWS = slice(None)
SAFETENSORS = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME)
_PICKLES = (utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)


def files_by_tensor(folder: Path, candidates: tuple[str, ...]) -> dict[str, Path]:
    """Returns the file of each tensor, by the first of the candidates that exists. That is a file or an index."""
    for path in (folder / name for name in candidates):
        if path.exists() and path.suffix == ".json":
            return {key: folder / file for key, file in json.loads(path.read_bytes())["weight_map"].items()}
        if path.exists():
            return dict.fromkeys(load_state_dict(path, map_location="meta"), path)
    return {}


@dataclass
class _Conversion:
    """Makes one or more of a model's tensors from stored ones, such as a stack of experts from single experts."""

    first_name: str
    converter: WeightConverter
    keys: dict[str, list[str]] = field(default_factory=dict)  # of the stored tensors, by the pattern that they match

    @property
    def has_a_key_for_each_row(self) -> bool:
        first, *others = self.converter.operations
        stacks_rows = isinstance(first, MergeModulelist) and first.dim == 0
        return stacks_rows and all(isinstance(other, Concatenate) and other.dim > 0 for other in others)

    def run(self, read: Callable[[list[str]], list[Tensor]], model: PreTrainedModel, rows: slice) -> dict[str, Tensor]:
        converter: Any = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            converter.collected_tensors[pattern] = read(keys[rows])
        made = converter.convert(self.first_name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


class ModelFiles:
    """Finds each of a model's tensors in its files, by the conversions with which `from_pretrained` has loaded it."""

    def __init__(self, model: PreTrainedModel, folder: Path) -> None:
        """Takes the model as `from_pretrained` gives it on the meta device."""
        self._model = model
        named_in_the_config = getattr(model.config, "transformers_weights", None)
        self._files = files_by_tensor(folder, (named_in_the_config,) if named_in_the_config else SAFETENSORS + _PICKLES)
        self._unpickle = lru_cache(maxsize=1)(load_state_dict)
        self._keys: dict[str, str] = {}  # of the tensors that are stored as they are, perhaps under another name
        self._conversions: dict[str, _Conversion] = {}
        self._match_the_keys()

    def __contains__(self, name: str) -> bool:
        return name in self._keys or name in self._conversions

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """Returns these rows of a tensor, in its stored type. Other rows are read only if a conversion mixes them."""
        if name in self._keys:
            [whole] = self._stored([self._keys[name]])
        elif self._conversions[name].has_a_key_for_each_row:
            return self._conversions[name].run(self._stored, self._model, rows)[name]
        else:
            whole = self._conversions[name].run(self._stored, self._model, ALL_ROWS)[name]
        return whole[rows] if whole.ndim else whole

    def _match_the_keys(self) -> None:
        state = self._model.state_dict()
        prefix = self._model.base_model_prefix
        transforms: Any = self._model._weight_conversions
        renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, WeightConverter)]
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        for key in sorted(self._files, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:  # it has today's name already
                name, pattern = rename_source_key(key, [], [], prefix, state)
            if name not in state:
                continue
            if pattern is None:
                self._keys.setdefault(name, key)
            else:
                conversion = self._conversions.setdefault(name, _Conversion(name, by_pattern[pattern]))
                conversion.keys.setdefault(pattern, []).append(key)
        for conversion in list(self._conversions.values()):
            if len(conversion.converter.target_patterns) > 1:  # its keys have told only the first name
                names = conversion.run(self._shapes, self._model, ALL_ROWS)
                self._conversions |= dict.fromkeys(names, conversion)

    def _shapes(self, keys: list[str]) -> list[Tensor]:
        return [tensor.to("meta") for tensor in self._stored(keys)]

    def _stored(self, keys: list[str]) -> list[Tensor]:
        found: dict[str, Tensor] = {}
        for path in {self._files[key] for key in keys}:
            in_this_file = [key for key in keys if self._files[key] == path]
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    found |= {key: file.get_tensor(key) for key in in_this_file}
            else:
                found |= {key: self._unpickle(path)[key] for key in in_this_file}
        return [found[key] for key in keys]
