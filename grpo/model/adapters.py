"""Starts from a PEFT adapter: its base is loaded, and the adapter is merged in. peft takes seconds to import."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo.model.weights import with_parameters

CONFIG_FILE = "adapter_config.json"


@dataclass(frozen=True)
class Embeddings:
    """Says how an adapter changes the shape of its base's embeddings."""

    rows: int | None = None  # if it has added tokens, or cut the padding off
    unties: bool = False  # it trains the embeddings or the output layer alone, which in the base are one tensor


def base_of(config_file: Path) -> str:
    base = json.loads(config_file.read_bytes()).get("base_model_name_or_path")
    if not base:
        raise ValueError(f"its {CONFIG_FILE} has no base_model_name_or_path. Write the base model's name there")
    return str(base)


def embeddings_of(adapter: str, base: PreTrainedModel, tokens: int) -> Embeddings:
    """Reads that from the adapter's tensors. The base needs no weights, and `tokens` counts the tokenizer's."""
    import peft

    stored = peft.load_peft_weights(adapter, device="cpu")
    config = peft.PeftConfig.from_pretrained(adapter)
    names = _of_the_embeddings(stored, base)
    own_rows = _rows(base)
    rows = own_rows
    if any("trainable_tokens" in name for name in names):
        rows = max(own_rows, tokens)
    for name in names:
        if name.endswith("lora_embedding_A"):
            rows = stored[name].shape[1]
        elif name.endswith(".weight") and ".lora_A." not in name:
            rows = stored[name].shape[0]

    has_lora = any("lora_" in name for name in names)
    has_copy = bool(_of_the_embeddings(getattr(config, "modules_to_save", None) or (), base))
    is_tied = base.get_input_embeddings().weight is base.get_output_embeddings().weight
    unties = is_tied and (has_lora or has_copy) and not getattr(config, "ensure_weight_tying", False)
    return Embeddings(rows if rows != own_rows else None, unties)


def _rows(base: Any) -> int:
    return len(base.get_input_embeddings().weight)


def _of_the_embeddings(names: Iterable[str], base: PreTrainedModel) -> list[str]:
    """Returns those of the tensors' or modules' names that belong to the embeddings or the output layer."""
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    last_parts = {path.rpartition(".")[2] for path, module in base.named_modules() if module in layers}
    return [name for name in names if not last_parts.isdisjoint(name.split("."))]


@torch.no_grad()
def resize(base: PreTrainedModel, rows: int) -> None:
    """Gives the embeddings this many rows. A new one is the mean of the old ones, so that every load is the same."""
    old_rows = _rows(base)
    base.resize_token_embeddings(rows, mean_resizing=False)
    layers: list[Any] = [base.get_input_embeddings(), base.get_output_embeddings()]
    for layer in layers:
        layer.weight[old_rows:] = layer.weight[:old_rows].mean(0)


def merged(base: PreTrainedModel, adapter: str, embeddings: Embeddings) -> PreTrainedModel:
    """Returns the base with the adapter merged in. Layers on the meta device stay without values."""
    import peft

    head = base.get_output_embeddings()
    model = _loaded_on(base, adapter)
    # peft only warns of tensors that it has no place for, and the run would then start from the bare base.
    stored = peft.load_peft_weights(adapter, device="cpu")
    wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    unmatched = sorted(name for name in stored.keys() ^ wanted.keys() if "lora_" in name)
    if unmatched:
        raise ValueError(f"its tensors don't match its base's layers, such as {unmatched[0]}")
    if embeddings.unties:  # else merging into the one would change the other too
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        for config in (base.config, base.config.get_text_config()):
            config.tie_word_embeddings = False
        base.all_tied_weights_keys = {}
    whole: Any = model.merge_and_unload()
    vars(whole).pop("peft_config", None)
    return whole.requires_grad_(True)  # type: ignore[no-any-return]


def _loaded_on(base: PreTrainedModel, adapter: str) -> Any:
    import peft

    config: Any = peft.PeftConfig.from_pretrained(adapter)
    if not _changes_the_base(config):
        return peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu")
    # That change fails on the meta device. So a second adapter makes it, in the layers that have values.
    leaving = replace(config, init_lora_weights=True)
    model: Any = peft.PeftModel.from_pretrained(base, adapter, config=leaving, torch_device="cpu")
    adapted = {path: layer for path, layer in base.named_modules() if isinstance(layer, peft.tuners.lora.LoraLayer)}
    with_values = [path for path, layer in adapted.items() if not next(layer.get_base_layer().parameters()).is_meta]
    if with_values:
        only_there = {"target_modules": with_values, "layers_to_transform": None, "layers_pattern": None}
        model.add_adapter("changing", replace(config, modules_to_save=None, **only_there))
        model.delete_adapter("changing")
    return model


def _changes_the_base(config: Any) -> bool:
    """Says whether loading the adapter takes a part out of the base's weights, as PiSSA and OLoRA do."""
    return str(getattr(config, "init_lora_weights", "")).lower().startswith(("pissa", "olora", "loftq", "corda"))


def can_be_joined(adapter: str) -> bool:
    """Says whether the adapter only adds low-rank products, so that one larger adapter can hold it and another."""
    import peft

    config = peft.PeftConfig.from_pretrained(adapter)
    if not isinstance(config, peft.LoraConfig) or _changes_the_base(config):
        return False
    extras = ("use_dora", "modules_to_save", "trainable_token_indices", "lora_bias")
    return config.bias == "none" and not any(getattr(config, extra) for extra in extras)


def join(base: PreTrainedModel, first: str, folder: Path) -> None:
    """Replaces the adapter in the folder, which was trained on top of `first`, by one that adds both to the base.

    Its matrices are those of the two, side by side. peft can do that too, but not for stacks of experts.
    """
    import peft

    has_embeddings = bool(_of_the_embeddings(peft.load_peft_weights(first, device="cpu"), base))
    both = []
    for adapter in (first, str(folder)):
        twin = with_parameters(base, lambda _, old: old)  # so the base gets any embeddings that the adapter holds
        both.append(_matrices(peft.PeftModel.from_pretrained(twin, adapter, torch_device="cpu")))
    ranks = [max(one.rank for one in matrices.values()) for matrices in both]
    targets = set().union(*both)
    stacks = targets & dict(base.named_parameters()).keys()
    config: Any = peft.PeftConfig.from_pretrained(str(folder))
    config = replace(config, r=sum(ranks), lora_alpha=sum(ranks))
    model: Any = peft.get_peft_model(base, replace(config, target_modules=targets - stacks, target_parameters=stacks))
    for target, joined in _matrices(model).items():
        joined.fill([matrices[target] for matrices in both if target in matrices])
    saved = model.peft_config["default"]
    saved.target_modules = targets - stacks  # peft has shortened them, to names that the experts may have too
    saved.base_model_name_or_path = config.base_model_name_or_path
    shutil.rmtree(folder)
    model.save_pretrained(str(folder), save_embedding_layers=has_embeddings)


@dataclass(frozen=True)
class _Matrices:
    """Holds views of the two matrices of one layer's adapter. A plain layer counts as a stack of one expert."""

    down: Tensor  # [experts, rank, in]
    up: Tensor  # [out, rank, experts]
    scale: float

    @property
    def rank(self) -> int:
        return self.down.shape[1]

    def fill(self, parts: list["_Matrices"]) -> None:
        """Makes its product, at a scale of 1, the sum of the parts' scaled products."""
        self.down.zero_()
        self.up.zero_()
        start = 0
        for part in parts:
            self.down[:, start : start + part.rank] = part.down * part.scale
            self.up[:, start : start + part.rank] = part.up
            start += part.rank


def _matrices(model: Any) -> dict[str, _Matrices]:
    """Returns a PEFT model's adapters, by the name of the layer or of the parameter that each one changes."""
    found = {}
    for path, layer in model.base_model.model.named_modules():
        if not hasattr(layer, "lora_A"):
            continue
        if layer.lora_A:
            down = layer.lora_A["default"].weight
            up = layer.lora_B["default"].weight
        else:
            down = layer.lora_embedding_A["default"]
            up = layer.lora_embedding_B["default"]
        rank = layer.r["default"]
        target = path.replace(".base_layer", "")
        if hasattr(layer, "parameter_name"):
            target += f".{layer.parameter_name}"
        by_expert = down.detach().view(len(down) // rank, rank, -1)
        found[target] = _Matrices(by_expert, up.detach().view(len(up), rank, -1), layer.scaling["default"])
    return found
