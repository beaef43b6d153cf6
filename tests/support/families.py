"""A tiny random model of each family that people train, with the traits that set the real one apart."""

import json
from dataclasses import dataclass, field

import torch
import transformers

from tests.support import tiny

WINDOW = 8  # shorter than the tests' episodes


@dataclass(frozen=True)
class Family:
    kind: str
    text: dict = field(default_factory=dict)  # changes to the tiny shape
    text_type: str | None = None  # of a multimodal wrapper's language model
    wrapper: dict = field(default_factory=dict)

    @property
    def is_packed(self):
        return "chunked" not in self.kind


_UNTIED = {"tie_word_embeddings": False}
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32} | _UNTIED
_GROUPED = _MOE | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
# vLLM's MLA kernel takes only the real models' latent and rotary sizes.
_MLA = _GROUPED | {"num_key_value_heads": 2, "kv_lora_rank": 512, "q_lora_rank": 32, "n_shared_experts": 1}
_MLA |= {"head_dim": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "initializer_range": 0.05}
_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # in the real configs; only vLLM reads them
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}  # the only size of vLLM's CPU kernel
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1, "mamba_chunk_size": 16}
_QWEN_MOE = _MOE | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
_LLAMA4 = {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "intermediate_size_mlp": 96} | _UNTIED
_LLAMA4 |= {"num_local_experts": 4, "interleave_moe_layer_step": 2}
_GEMMA4 = {"num_hidden_layers": 4, "sliding_window": WINDOW, "layer_types": _SLIDING["layer_types"] * 2}
_GEMMA4 |= {"global_head_dim": 64, "num_kv_shared_layers": 2, "final_logit_softcapping": 5.0}
_GEMMA4 |= {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_QWEN_WRAPPER = {"vision_config": _QWEN_TOWER | {"num_position_embeddings": 16}, "image_token_id": 259}
_LLAMA4_TOWER = _TOWER | {"image_size": 28, "intermediate_size": 128, "vision_output_dim": 32}
_LLAMA4_TOWER |= {"projector_input_dim": 32, "projector_output_dim": 32}

FAMILIES = {
    "llama": Family("dense"),
    "qwen2": Family("dense"),
    "qwen3": Family("dense"),
    "smollm3": Family("dense", {"no_rope_layers": [1, 0]}),
    "granite": Family("dense", {"logits_scaling": 4.0, "attention_multiplier": 0.3}),
    "glm4": Family("dense", _UNTIED),
    "olmo2": Family("dense", _UNTIED),
    "phi3": Family("dense", _UNTIED),
    "gpt2": Family("dense"),
    "mixtral": Family("MoE", {"num_local_experts": 4} | _UNTIED),
    "qwen2_moe": Family("MoE", _QWEN_MOE),
    "qwen3_moe": Family("MoE", _MOE | {"num_experts": 4}),
    "olmoe": Family("MoE", _MOE | {"num_experts": 4}),
    "glm4_moe": Family("MoE", _GROUPED),
    "granitemoe": Family("MoE", {"num_local_experts": 4}),
    "deepseek_v2": Family("MLA, MoE", _MLA),
    "deepseek_v3": Family("MLA, MoE", _MLA | _SIGMOID),
    "glm4_moe_lite": Family("MLA, MoE", _MLA | _SIGMOID),
    "mistral": Family("sliding window", {"sliding_window": WINDOW} | _UNTIED),
    "gemma2": Family("sliding window, capped scores", _SLIDING | {"attn_logit_softcapping": 0.2}),
    "gemma3_text": Family("sliding window", _SLIDING | {"query_pre_attn_scalar": 32}),
    "olmo3": Family("sliding window", _SLIDING | _UNTIED),
    "cohere2": Family("sliding window", _SLIDING | {"logit_scale": 0.5}),
    "gpt_oss": Family("sliding window, sinks, MoE", _SLIDING | _MOE | {"num_local_experts": 4}),
    "llama4_text": Family("chunked, MoE", _LLAMA4),
    "qwen3_next": Family("hybrid, MoE", _DELTA | _QWEN_MOE),
    "lfm2": Family("hybrid", {"layer_types": ["conv", "full_attention"], "conv_dim": 64, "block_dim": 64}),
    "falcon_h1": Family("hybrid", _MAMBA | {"mamba_d_ssm": 128} | _UNTIED),
    "granitemoehybrid": Family("hybrid, MoE", _MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 4}),
    "nemotron_h": Family(
        "hybrid",
        {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "mamba_num_heads": 4, "mamba_head_dim": 32}
        | {"ssm_state_size": 16, "n_groups": 1, "chunk_size": 16}
        | _UNTIED,
    ),
    "qwen3_5": Family("multimodal, hybrid", _DELTA | {"rope_parameters": _MROPE}, "qwen3_5_text", _QWEN_WRAPPER),
    "qwen3_5_moe": Family(
        "multimodal, hybrid, MoE", _DELTA | _QWEN_MOE | {"rope_parameters": _MROPE}, "qwen3_5_moe_text", _QWEN_WRAPPER
    ),
    "qwen3_vl": Family(
        "multimodal",
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}},
        "qwen3_vl_text",
        _QWEN_WRAPPER | {"vision_config": _QWEN_WRAPPER["vision_config"] | {"deepstack_visual_indexes": [0]}},
    ),
    "gemma3": Family(
        "multimodal, sliding window",
        _SLIDING | {"query_pre_attn_scalar": 32},
        "gemma3_text",
        {"vision_config": _TOWER | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    ),
    "gemma4": Family(
        "multimodal, sliding window",
        _GEMMA4,
        "gemma4_text",
        {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}},
    ),
    "mistral3": Family(
        "multimodal",
        {"sliding_window": None} | _UNTIED,
        "mistral",
        {"vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 32}},
    ),
    "llama4": Family("multimodal, chunked, MoE", _LLAMA4, "llama4_text", {"vision_config": _LLAMA4_TOWER}),
}
_FACTORS = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [8.0] * 16}
LONGROPE = {"rope_parameters": _FACTORS, "original_max_position_embeddings": 48}  # for phi3
PROCESSOR_FILE = "preprocessor_config.json"


@torch.no_grad()
def model(name, seed=0, **changes):
    """No weight is left at a constant, so that one that is lost or mixed up shows."""
    family = FAMILIES[name]
    if family.text_type:
        torch.manual_seed(seed)
        text = tiny.SHAPE | family.text | changes | {"model_type": family.text_type}
        settings = json.loads(json.dumps(family.wrapper | {"text_config": text}))  # transformers changes them
        config = transformers.AutoConfig.for_model(name, **settings, tie_word_embeddings=text["tie_word_embeddings"])
        made = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    else:
        made = tiny.model(name, seed, **family.text | changes)
    for tensor in made.state_dict().values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor += 0.1 * torch.randn_like(tensor)
    return made


def save(folder, name, **changes):
    model(name, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    if FAMILIES[name].text_type:
        (folder / PROCESSOR_FILE).write_text(json.dumps({"do_resize": False}))
    return folder
