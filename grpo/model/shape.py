"""Reads the shape of a model's attention layers from its config."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

# Layer types without attention: recurrent, convolutional or feed-forward only.
_NO_ATTENTION = {"linear_attention", "mamba", "conv", "mlp", "moe"}
_WITH_STATE = {"linear_attention", "mamba", "conv", "hybrid"}


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    window: int | None  # of a sliding-window layer


def attention_shapes(config: PreTrainedConfig) -> list[AttentionShape]:
    """Returns an entry for each attention layer of the language model, in order."""
    text: Any = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    return [
        _shape(layer, slides=kind == "sliding_attention")
        for layer, kind in zip(text.per_layer_config, kinds, strict=False)
        if kind not in _NO_ATTENTION and hasattr(layer, "num_attention_heads")
    ]


def cached_per_token(config: PreTrainedConfig) -> int:
    """Returns how many numbers a token adds to the KV cache, over all layers."""
    return sum(shape.key_heads * (shape.key_size + shape.value_size) for shape in attention_shapes(config))


def _shape(layer: Any, slides: bool) -> AttentionShape:
    heads, window = layer.num_attention_heads, (slides and getattr(layer, "sliding_window", None)) or None
    if getattr(layer, "kv_lora_rank", None):  # MLA, which transformers expands to a key and a value for each head
        return AttentionShape(heads, heads, layer.qk_nope_head_dim + layer.qk_rope_head_dim, layer.v_head_dim, window)
    size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return AttentionShape(heads, getattr(layer, "num_key_value_heads", None) or heads, size, size, window)


def is_hybrid(config: PreTrainedConfig) -> bool:
    """Returns whether some layers keep a recurrent or convolutional state in place of a KV cache."""
    return bool(_WITH_STATE & set(getattr(config.get_text_config(), "layer_types", None) or ()))


def longrope_threshold(config: PreTrainedConfig) -> int | None:
    """Returns the sequence length past which a LongRoPE model encodes every position differently."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(of_layer_type for of_layer_type in rope.values() if isinstance(of_layer_type, dict))]
    lengths = [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]
    return min(lengths, default=None)
