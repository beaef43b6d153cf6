"""What a vLLM server holds, against figures that are worked out by hand from published shapes."""

import pytest
import torch
import transformers

from grpo.generator.vllm.memory import Served, ServerMemory, tensor_parallel_sizes
from grpo.model.source import Source
from tests.support import published

DEEPSEEK_V3 = transformers.DeepseekV3Config()
GPT_OSS = transformers.GptOssConfig()
QWEN3_NEXT = transformers.Qwen3NextConfig()


def server(config, gpus=1, episodes=64):
    return ServerMemory(Served(config, 0, 2, 2, {}), gpus, 80e9, episodes)


def test_qwen3_32b_has_no_room_on_one_80_gb_gpu_for_32768_tokens(tmp_path):
    source = Source.without_tokenizer(str(published.save(tmp_path, "Qwen/Qwen3-32B")))

    def on(gpus, *args):
        return ServerMemory(Served.of(source, torch.bfloat16, list(args)), gpus, 80e9, 64)

    assert (round(on(1).weights / 1e9, 1), round(on(1).episode(32768) / 1e9, 1)) == (65.5, 8.6)
    assert on(2).needed(32768) < 0.9 * 80e9 < on(1).needed(32768)
    assert on(16).episode(32768) == on(8).episode(32768) == on(1).episode(32768) / 8  # it has 8 key-value heads
    rounded = on(1, "--kv-cache-dtype=fp8", "--quantization", "fp8", "--max-num-seqs", "7")
    assert (round(rounded.weights / 1e9, 1), round(rounded.episode(32768) / 1e9, 1), rounded.sequences) == (
        34.3,
        4.3,
        7,
    )


def test_every_gpu_caches_all_of_mlas_latent():
    assert server(DEEPSEEK_V3, 8).episode(1024) == server(DEEPSEEK_V3).episode(1024) == 61 * 1024 * (512 + 64) * 2


def test_a_sliding_layer_caches_its_window_and_at_the_start_the_tokens_in_flight():
    token = 2 * 8 * 64 * 2
    assert server(GPT_OSS).episode(32768) == 18 * token * (32768 + 128 + 16)
    assert server(GPT_OSS).least_cache(32768) == 18 * token * (32768 + 128 + 2 * 8192)


def test_a_hybrid_model_needs_a_state_for_each_sequence_of_a_batch():
    state = 32 * 128 * 128 * 4
    assert server(QWEN3_NEXT).episode(1024) == 12 * 1024 * 2 * 2 * 256 * 2 + 2 * 36 * state
    assert server(QWEN3_NEXT, episodes=1000).least_cache(1024) == 256 * 12 * state


@pytest.mark.parametrize(
    ("heads", "key_heads", "vocabulary", "sizes"),
    [(28, 4, 152064, [1, 2, 4]), (24, 8, 49152, [1, 2, 4, 8]), (9, 3, 49152, [1, 3]), (9, 3, 32000, [1])],
)
def test_a_server_splits_only_where_heads_and_embeddings_divide(heads, key_heads, vocabulary, sizes):
    shape = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "vocab_size": vocabulary}
    assert (
        tensor_parallel_sizes(transformers.LlamaConfig(hidden_size=64 * heads, intermediate_size=1536, **shape))
        == sizes
    )
