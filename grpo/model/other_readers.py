"""Words an exported model's config and tokenizer so that transformers 4 reads them as transformers 5 does.

Many serving tools are built on transformers 4. It passes over the keys that transformers 5 has renamed, and silently
takes defaults in their place. So both spellings are written.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

Settings = dict[str, Any]

# `auto_map` names code that an export does not have. The others describe files that it has replaced.
_OF_THE_ORIGINAL_ONLY = ("auto_map", "_name_or_path", "transformers_weights")
_ROPE_BY_LAYER_TYPE = ("gemma3_text", "gemma3n_text", "olmo3")  # the models of that kind that transformers 4 has
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt")  # for slow tokenizers, and converters to GGUF


def write_config(model: PreTrainedModel, original: bytes, folder: Path) -> None:
    """Writes the original's config.json, which its readers know, with what has changed since."""
    settings = json.loads(original)
    for key in _OF_THE_ORIGINAL_ONLY:
        settings.pop(key, None)
    settings["architectures"] = [type(model).__name__]

    of_the_text = settings.get("text_config") or settings
    of_the_text["vocab_size"] = model.config.get_text_config().vocab_size
    if "vocab_size" in settings:
        settings["vocab_size"] = of_the_text["vocab_size"]
    # transformers 5 reads this at the top, and transformers 4 in the text's section.
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for section in (settings, of_the_text):
        section["tie_word_embeddings"] = is_tied

    _add_older_keys(settings, model.config, str(model.dtype).removeprefix("torch."))
    _write(settings, folder / "config.json")


def _add_older_keys(settings: Settings, config: PreTrainedConfig, dtype: str) -> None:
    settings["dtype"] = dtype
    settings["torch_dtype"] = dtype
    if config.model_type == "granitemoehybrid":
        settings["layer_types"] = ["attention" if kind == "full_attention" else "mamba" for kind in config.layer_types]
    for alias, key in config.attribute_map.items():  # such as `num_experts`, which is now `num_local_experts`
        if key in settings and alias.endswith("_experts"):
            settings.setdefault(alias, settings[key])
    if settings.get("rope_parameters") and getattr(config, "rope_parameters", None):
        settings.update(_older_rope_keys(config))
    for name in config.sub_configs:
        if isinstance(settings.get(name), dict):
            _add_older_keys(settings[name], getattr(config, name), dtype)


def _older_rope_keys(config: Any) -> Settings:
    """Returns `rope_theta`, `rope_scaling` and their like, which `rope_parameters` has replaced."""
    rope = dict(config.rope_parameters)
    keys: Settings = {}
    if config.model_type in _ROPE_BY_LAYER_TYPE:
        if config.model_type != "olmo3":
            keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope["full_attention"])
    if "rope_theta" not in rope:  # it has a set for each type of layer, and is newer than transformers 4
        return {}

    is_neox = config.model_type.startswith("gpt_neox")
    keys["rotary_emb_base" if is_neox else "rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        keys["rotary_pct" if is_neox else "partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if config.model_type in ("phi3", "phi4_multimodal") and rope["rope_type"] == "longrope":  # it takes no more keys
        rope["type"] = rope.pop("rope_type")
        keys["original_max_position_embeddings"] = rope.pop("original_max_position_embeddings")
    is_scaled = rope.keys() - {"rope_type", "type"} or rope["rope_type"] not in ("default", config.default_rope_type)
    keys["rope_scaling"] = rope if is_scaled else None
    return keys


def write_tokenizer(tokenizer: PreTrainedTokenizerBase, original: Path, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    for name in _VOCABULARY_FILES:
        if (original / name).exists() and not (folder / name).exists():
            shutil.copyfile(original / name, folder / name)

    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_bytes())
    settings.pop("auto_map", None)
    if settings["tokenizer_class"] == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if settings["tokenizer_class"] == "LlamaTokenizer" and settings.get("add_prefix_space"):
        del settings["add_prefix_space"]  # it is the default, and naming it makes transformers 4 need SentencePiece
    settings["model_input_names"] = tokenizer.model_input_names  # else `generate` is handed `token_type_ids`
    settings["chat_template"] = _as_in_a_config(tokenizer.chat_template)
    _add_special_tokens(settings, tokenizer)
    _write(settings, file)


def _as_in_a_config(template: str | dict[str, str] | None) -> str | list[dict[str, str]] | None:
    """Returns the chat template for tools that don't look for chat_template.jinja."""
    if isinstance(template, dict):
        return [{"name": name, "template": text} for name, text in template.items()]
    return template


def _add_special_tokens(settings: Settings, tokenizer: PreTrainedTokenizerBase) -> None:
    # `extra_special_tokens` was an object of named tokens, such as `image_token`, and is now the list of unnamed ones.
    if unnamed := settings.pop("extra_special_tokens", None):
        settings["additional_special_tokens"] = unnamed
    settings.pop("model_specific_special_tokens", None)
    usual = PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES
    if named := {name: token for name, token in tokenizer.special_tokens_map.items() if name not in usual}:
        settings["extra_special_tokens"] = named
    added = tokenizer.added_tokens_decoder
    settings["added_tokens_decoder"] = {str(number): token.__getstate__() for number, token in added.items()}
    # Several of transformers 4's classes go by these two, whatever tokenizer.json says.
    around_a_text = tokenizer.encode("a")
    settings["add_bos_token"] = around_a_text[0] == tokenizer.bos_token_id
    settings["add_eos_token"] = around_a_text[-1] == tokenizer.eos_token_id


def _write(settings: Settings, file: Path) -> None:
    file.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
