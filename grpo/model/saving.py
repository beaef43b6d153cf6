"""Writes a trained model in the form that it came in: the same class, tensor names and side files."""

import copy
import json
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers import utils
from transformers.core_model_loading import revert_weight_conversion

from grpo.model.chat_template import with_default_system_prompt
from grpo.model.other_readers import write_config, write_tokenizer
from grpo.model.source import Source
from grpo.model.weights import WeightStream


def save_model(weights: WeightStream, source: Source, folder: Path, system_prompt: str | None = None) -> None:
    """Writes the model with its tokenizer, its processor's files, and the tensors that transformers does not load.

    The model has learned its task under `system_prompt`, so that becomes the default of its chat template.
    """
    tensors = {name: tensor.cpu() for name, tensor in weights.as_saved()}
    tensors |= _left_out(weights, source, tensors)
    weights.skeleton.save_pretrained(folder, state_dict=tensors, save_original_format=False)
    write_config(weights.skeleton, source.config_file, folder)
    source.save_processor(folder)
    save_tokenizer(source, folder, system_prompt)


def save_tokenizer(source: Source, folder: Path, system_prompt: str | None) -> None:
    """Writes the tokenizer, with the chat template that the model has learned under."""
    tokenizer = copy.copy(source.tokenizer)
    if system_prompt:
        tokenizer.chat_template = _with_system_prompt(tokenizer.chat_template, system_prompt)
    write_tokenizer(tokenizer, source.folder, folder)
    of_the_processor = folder / utils.hub.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE
    has_changed = system_prompt or source.template_file
    if has_changed and of_the_processor.exists() and isinstance(tokenizer.chat_template, str):
        of_the_processor.write_text(json.dumps({"chat_template": tokenizer.chat_template}, indent=2))


def _with_system_prompt(template: str | dict[str, str] | None, system_prompt: str) -> str | dict[str, str] | None:
    if isinstance(template, dict):  # such as one by default, and one for tools
        return {name: with_default_system_prompt(text, system_prompt) for name, text in template.items()}
    return template and with_default_system_prompt(template, system_prompt)


def _left_out(weights: WeightStream, source: Source, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the starting model's other tensors, such as a head for multi-token prediction."""
    files = _files_by_tensor(source.folder)
    if not saved.keys() <= files.keys():  # under older names, its tensors would be stale twins of the trained ones
        return {}
    tied_names = list(weights.skeleton.all_tied_weights_keys)
    tied = revert_weight_conversion(weights.skeleton, weights.read(tied_names))
    others = {}
    for name in sorted(files.keys() - saved.keys()):
        with safe_open(files[name], "pt") as file:
            others[name] = tied[name].to("cpu", copy=True) if name in tied else file.get_tensor(name)
    return others


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    single = folder / utils.SAFE_WEIGHTS_NAME
    if single.exists():
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), single)
    index = folder / utils.SAFE_WEIGHTS_INDEX_NAME
    if index.exists():
        return {name: folder / file for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    return {}
