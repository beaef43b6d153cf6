"""Tiny hybrid models: those of families.py, and more of each kind of recurrent layer."""

import pytest
import torch

from grpo.model import mixers
from tests.support import families, tiny

_SMALL_HEADS = {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
_TWO_GROUPS = {"mamba_n_groups": 2}
_CHANGES = {
    "qwen3_5": _SMALL_HEADS,
    "qwen3_next": _SMALL_HEADS,
    "lfm2": {"conv_bias": True},
    "falcon_h1": _TWO_GROUPS,
    "granitemoehybrid": {},
    "nemotron_h": {"time_step_min": 0.05},  # under which padding would change the state
}
_DELTA = families.FAMILIES["qwen3_next"].text | _SMALL_HEADS
_OTHERS = {
    "bamba": families.FAMILIES["falcon_h1"].text | _TWO_GROUPS | {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
    "olmo_hybrid": {key: value for key, value in _DELTA.items() if key.startswith(("linear", "layer"))},
}
NAMES = [*_CHANGES, *_OTHERS]
OF_EACH_KIND = ["qwen3_5", "falcon_h1", "jamba", "lfm2"]


@torch.no_grad()
def model(name, seed=0):
    """Its states fade slowly. As initialised, most would be forgotten within a few tokens, and no fault would show."""
    made = families.model(name, seed, **_CHANGES[name]) if name in _CHANGES else tiny.model(name, seed, **_OTHERS[name])
    for path, weight in made.named_parameters():
        if path.endswith("A_log"):
            weight.uniform_(-5, -1)
        if path.endswith(("dt_bias", "dt_proj.bias")):
            weight.normal_()
    return made


def save(folder, name):
    if name in families.FAMILIES:
        families.save(folder, name, **_CHANGES[name])  # for the files beside the model's own
    model(name).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def kernels(request, monkeypatch):
    """If true, takes a GPU's path. That calls transformers' references here, which have the kernels' signatures."""
    monkeypatch.setattr(mixers, "has_kernels", lambda *_: request.param)


WITH_AND_WITHOUT_KERNELS = pytest.mark.parametrize(
    ("name", "kernels"),
    [(name, False) for name in NAMES] + [(name, True) for name in OF_EACH_KIND],
    indirect=["kernels"],
)
