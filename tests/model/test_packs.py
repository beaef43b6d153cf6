"""The trial pack must pass every model that packs suit, and fail those that they don't."""

import pytest
import torch

from grpo.model.packs import use_packed_attention
from tests.support import families, tiny


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_no_moe_model_fails_by_chance_in_bfloat16(name):
    """With one expert for each token, a token that rounding sends elsewhere changes most."""
    models = (families.model(name, seed, num_experts_per_tok=1 + seed % 2).bfloat16() for seed in range(25))
    assert [use_packed_attention(model, 64) for model in models] == [None] * 25


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_faintest_leak_between_neighbours_is_found(dtype):
    model = tiny.model().to(dtype)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-6 * output.roll(1, dims=1))
    assert "other logits" in use_packed_attention(model, 64)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_goes_by_a_tokens_place_and_not_its_position_is_found(dtype):
    model = tiny.model().to(dtype)
    places = torch.randn(64, 64).to(dtype) * 0.1
    model.model.layers[0].register_forward_hook(lambda _, __, output: output + 10 * places[: output.shape[1]])
    assert "other logits" in use_packed_attention(model, 64)
