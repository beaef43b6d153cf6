"""Writes a trained model in the form that it came in: the same class, tensor names and side files."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel, utils
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from grpo.model.source import PROCESSOR_FILES, Source


def as_saved(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors that `save_pretrained` would write. It goes by layers, since converting them may copy."""
    unsaved = model._keys_to_ignore_on_save or ()
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in unsaved}
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in remove_tied_weights_from_state_dict(tensors, model).items():
        layer = re.match(r".*?\.\d+\.", name)
        layers.setdefault(layer[0] if layer else "", {})[name] = tensor
    for tensors in layers.values():
        yield from revert_weight_conversion(model, tensors).items()


def save_model(model: PreTrainedModel, source: Source, folder: Path) -> None:
    """Writes the model with its tokenizer, its processor's files, and the tensors that transformers does not load."""
    tensors = {name: tensor.cpu() for name, tensor in as_saved(model)}
    model.save_pretrained(folder, state_dict=tensors | _left_out(model, source, tensors), save_original_format=False)
    source.tokenizer.save_pretrained(folder)
    for name in PROCESSOR_FILES:
        if (source.folder / name).exists():
            shutil.copyfile(source.folder / name, folder / name)


def _left_out(model: PreTrainedModel, source: Source, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the starting model's other tensors, such as a head for multi-token prediction."""
    files = _files_by_tensor(source.folder)
    if not saved.keys() <= files.keys():  # under older names, its tensors would be stale twins of the trained ones
        return {}
    state = model.state_dict()
    tied = revert_weight_conversion(model, {name: state[name] for name in model.all_tied_weights_keys})
    others = {}
    for name in sorted(files.keys() - saved.keys()):
        with safe_open(files[name], "pt") as file:
            others[name] = tied[name].to("cpu", copy=True) if name in tied else file.get_tensor(name)
    return others


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    if (single := folder / utils.SAFE_WEIGHTS_NAME).exists():
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), single)
    if (index := folder / utils.SAFE_WEIGHTS_INDEX_NAME).exists():
        return {name: folder / file for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    return {}
