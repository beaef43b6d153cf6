"""Writes a trained model in the form that it came in: the same class, tensor names and side files."""

import copy
import itertools
import json
from collections.abc import Iterator, Set
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers import utils
from transformers.core_model_loading import revert_weight_conversion

from grpo.model.chat_template import with_default_system_prompt
from grpo.model.files import SAFETENSORS, files_by_tensor
from grpo.model.other_readers import write_config, write_tokenizer
from grpo.model.source import Source
from grpo.model.tensor_files import write_tensors
from grpo.model.weights import WeightStream


def save_model(weights: WeightStream, source: Source, folder: Path, system_prompt: str | None = None) -> None:
    """Writes the model with its tokenizer, its processor's files, and the tensors that transformers does not load.

    It holds one layer at a time. The model has learned its task under `system_prompt`, so that becomes the default
    of its chat template.
    """
    shapes = weights.without_values()
    planned = dict(shapes.as_saved())
    left_out = _left_out(source, planned.keys())
    planned |= {name: tensor.to("meta") for name, tensor in _carried_over(shapes, left_out)}
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(planned, itertools.chain(weights.as_saved(), _carried_over(weights, left_out)), folder)
    weights.skeleton.generation_config.save_pretrained(folder)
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


def _left_out(source: Source, saved: Set[str]) -> dict[str, Path]:
    """Returns the file of each of the starting model's other tensors, such as a head for multi-token prediction."""
    files = files_by_tensor(source.folder, SAFETENSORS)
    if not saved <= files.keys():  # under older names, its tensors would be stale twins of the trained ones
        return {}
    return {name: files[name] for name in sorted(files.keys() - saved)}


def _carried_over(weights: WeightStream, left_out: dict[str, Path]) -> Iterator[tuple[str, Tensor]]:
    """Yields those tensors as they are stored. One that is tied to a trained weight gets that weight's values."""
    if not left_out:
        return
    tied = revert_weight_conversion(weights.skeleton, weights.read(list(weights.skeleton.all_tied_weights_keys)))
    for name, path in left_out.items():
        with safe_open(path, "pt") as file:
            yield name, tied.pop(name) if name in tied else file.get_tensor(name)
