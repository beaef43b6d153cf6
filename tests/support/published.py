"""The shapes of published models, as their config.json gives them. A folder has neither weights nor a tokenizer."""

import transformers

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960, "tie_word_embeddings": False}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}


def _qwen3(*sizes):
    return _QWEN3 | dict(zip(_SIZES, sizes, strict=True))


SHAPES = {
    "Qwen/Qwen3-8B": ("qwen3", _qwen3(4096, 12288, 36, 32, 8)),
    "Qwen/Qwen3-32B": ("qwen3", _qwen3(5120, 25600, 64, 64, 8)),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", _qwen3(2048, 6144, 48, 32, 4) | _EXPERTS),
}


def save(folder, name):
    kind, shape = SHAPES[name]
    transformers.AutoConfig.for_model(kind, **shape).save_pretrained(folder / name)
    return folder / name
