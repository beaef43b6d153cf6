"""Reads the shape of a model's attention layers from its config."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

# Layer types without attention: recurrent, convolutional or feed-forward only.
_NO_ATTENTION = {"linear_attention", "mamba", "conv", "mlp", "moe"}
_WITH_STATE = {"linear_attention", "mamba", "conv", "hybrid"}


@dataclass(frozen=True)
class AttentionShape:
    """Holds the sizes of one attention layer."""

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
    heads = layer.num_attention_heads
    window = None
    if slides:
        window = getattr(layer, "sliding_window", None) or None  # a window of 0 means none
    if getattr(layer, "kv_lora_rank", None):  # MLA, which transformers expands to a key and a value for each head
        return AttentionShape(heads, heads, layer.qk_nope_head_dim + layer.qk_rope_head_dim, layer.v_head_dim, window)
    size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    key_heads = getattr(layer, "num_key_value_heads", None) or heads
    return AttentionShape(heads, key_heads, size, size, window)


def is_hybrid(config: PreTrainedConfig) -> bool:
    """Returns whether some layers keep a recurrent or convolutional state in place of a KV cache."""
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    return not _WITH_STATE.isdisjoint(kinds)


def longrope_threshold(config: PreTrainedConfig) -> int | None:
    """Returns the sequence length past which a LongRoPE model encodes every position differently."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    # The parameters are those of all layers, or else there is a set of them for each type of layer.
    kinds = [rope] + [value for value in rope.values() if isinstance(value, dict)]
    lengths = [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]
    return min(lengths, default=None)
