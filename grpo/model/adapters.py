"""Starts from a PEFT adapter: its base is loaded, and the adapter is merged in. peft takes seconds to import."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

CONFIG_FILE = "adapter_config.json"


def base_of(config_file: Path) -> str:
    base = json.loads(config_file.read_bytes()).get("base_model_name_or_path")
    if not base:
        raise ValueError(f"its {CONFIG_FILE} has no base_model_name_or_path. Write the base model's name there")
    return str(base)


def merged(base: PreTrainedModel, adapter: str) -> PreTrainedModel:
    import peft

    model = peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu")
    # peft only warns of tensors that it has no place for, and the run would then start from the bare base.
    stored = peft.load_peft_weights(adapter, device="cpu")
    wanted = peft.get_peft_model_state_dict(model)
    unmatched = sorted(name for name in stored.keys() ^ wanted.keys() if "lora_" in name)
    if unmatched:
        raise ValueError(f"its tensors don't match its base's layers, such as {unmatched[0]}")
    whole: Any = model.merge_and_unload()
    vars(whole).pop("peft_config", None)
    return whole.requires_grad_(True)  # type: ignore[no-any-return]


def can_be_joined(adapter: str) -> bool:
    """Says whether the adapter only adds low-rank products, so that one larger adapter can hold it and another."""
    import peft

    config = peft.PeftConfig.from_pretrained(adapter)
    if not isinstance(config, peft.LoraConfig):
        return False
    extras = ("use_dora", "modules_to_save", "trainable_token_indices", "target_parameters", "lora_bias")
    return config.bias == "none" and not any(getattr(config, extra) for extra in extras)


def join(base: PreTrainedModel, first: str, folder: Path) -> None:
    """Replaces the adapter in the folder, which was trained on top of `first`, by one that adds both to the base."""
    import peft

    model: Any = peft.PeftModel.from_pretrained(base, first, "first", torch_device="cpu")
    model.load_adapter(str(folder), "second", torch_device="cpu")
    for name in ("first", "second"):  # peft joins only lists of layers, and not patterns
        layers = [path for path, layer in model.base_model.model.named_modules() if name in getattr(layer, "r", ())]
        model.peft_config[name].target_modules = set(layers)
    model.add_weighted_adapter(["first", "second"], [1.0, 1.0], "default", combination_type="cat")
    shutil.rmtree(folder)
    model.save_pretrained(str(folder), selected_adapters=["default"])
