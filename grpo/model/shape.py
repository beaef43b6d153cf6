"""Reads the shape of a model's layers from its config."""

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
    chunk: int | None  # of a layer that attends within chunks
    latent_size: int | None  # with MLA: the values from which all heads' keys and values are made


def attention_shapes(config: PreTrainedConfig) -> list[AttentionShape]:
    """Returns an entry for each attention layer of the language model, in order."""
    text: Any = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    return [
        _shape(layer, kind)
        for layer, kind in zip(text.per_layer_config, kinds, strict=False)
        if kind not in _NO_ATTENTION and hasattr(layer, "num_attention_heads")
    ]


def cached_per_token(config: PreTrainedConfig) -> int:
    """Returns how many numbers a token adds to the KV cache, over all layers."""
    return sum(shape.key_heads * (shape.key_size + shape.value_size) for shape in attention_shapes(config))


def _shape(layer: Any, kind: str) -> AttentionShape:
    heads = layer.num_attention_heads
    window = None
    if kind == "sliding_attention":
        window = getattr(layer, "sliding_window", None) or None  # a window of 0 means none
    chunk = layer.attention_chunk_size if kind == "chunked_attention" else None
    if getattr(layer, "kv_lora_rank", None):  # MLA, which transformers expands to a key and a value for each head
        key_size = layer.qk_nope_head_dim + layer.qk_rope_head_dim
        latent_size = layer.kv_lora_rank + layer.qk_rope_head_dim
        return AttentionShape(heads, heads, key_size, layer.v_head_dim, window, chunk, latent_size)
    size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    key_heads = getattr(layer, "num_key_value_heads", None) or heads
    return AttentionShape(heads, key_heads, size, size, window, chunk, None)


@dataclass(frozen=True)
class RecurrentShape:
    """Holds the sizes of the state that a model's recurrent layers keep for each sequence."""

    layers: int = 0
    heads: int = 0
    head_size: int = 0  # the values in one head's state


def recurrent_shape(config: PreTrainedConfig) -> RecurrentShape:
    """Reads gated delta nets and Mamba 2. A convolution keeps only its last few inputs, which are left out."""
    text = config.get_text_config()
    layers = len(layers_with_state(config))
    heads = size_in(text, "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads")
    rows = size_in(text, "linear_value_head_dim", "mamba_d_head", "mamba_head_dim")
    columns = size_in(text, "linear_key_head_dim", "mamba_d_state", "ssm_state_size")
    return RecurrentShape(layers, heads, rows * columns) if layers else RecurrentShape()


def expert_counts(config: PreTrainedConfig) -> tuple[int, int]:
    """Returns how many of a layer's routed experts a token uses, and how many there are. A dense model has 1 of 1."""
    text = config.get_text_config()
    used = size_in(text, "num_experts_per_tok", "top_k_experts")
    experts = size_in(text, "num_experts", "num_local_experts", "n_routed_experts")
    return (used, experts) if used and experts else (1, 1)


def size_in(config: PreTrainedConfig, *names: str) -> int:
    """Returns a size that families give under several names, or 0 if the config has none of them."""
    sizes = [getattr(config, name, None) for name in names]
    return next((size for size in sizes if isinstance(size, int) and size > 0), 0)


def layers_with_state(config: PreTrainedConfig) -> list[str]:
    """Returns the type of each layer that keeps a recurrent or convolutional state, in order."""
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    return [kind for kind in kinds if kind in _WITH_STATE]


def is_hybrid(config: PreTrainedConfig) -> bool:
    return bool(layers_with_state(config))


def longrope_threshold(config: PreTrainedConfig) -> int | None:
    """Returns the sequence length past which a LongRoPE model encodes every position differently."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    # The parameters are those of all layers, or else there is a set of them for each type of layer.
    kinds = [rope] + [value for value in rope.values() if isinstance(value, dict)]
    lengths = [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]
    return min(lengths, default=None)
