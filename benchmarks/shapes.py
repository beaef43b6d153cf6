"""Random models in the shapes of real ones, so that a benchmark needs no download."""

import transformers

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "qwen3-0.6b": ("qwen3", (151936, 1024, 3072, 28, 16), {"num_key_value_heads": 8, "head_dim": 128}),
    "qwen3-8b": ("qwen3", (151936, 4096, 12288, 36, 32), {"num_key_value_heads": 8, "head_dim": 128}),
    "smollm2-135m": ("llama", (49152, 576, 1536, 30, 9), {"num_key_value_heads": 3}),
    "tiny": ("llama", (49152, 64, 128, 2, 2), {"num_key_value_heads": 1}),
}


def random_model(shape, dtype):
    kind, sizes, more = SHAPES[shape]
    config = transformers.AutoConfig.for_model(
        kind, **dict(zip(SIZES, sizes, strict=True)), **more, tie_word_embeddings=True
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
