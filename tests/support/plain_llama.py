"""The tiny Llama in torch alone, for the scripted server. Importing transformers would triple the time of its start."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional


class PlainLlama:
    """Gives the logits of the next token. Its output layer is tied to its embeddings."""

    def __init__(self, folder):
        self.config = json.loads(Path(folder, "config.json").read_text())
        self.weights = {name: tensor.clone() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}
        self.weights["lm_head.weight"] = self.weights["model.embed_tokens.weight"]

    def next_logits(self, tokens, cache):
        """Takes whole prompts with an empty dict, and then one token of each row with the same dict."""
        hidden = self.weights["model.embed_tokens.weight"][tokens]
        for number in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{number}"
            normed = self._norm(hidden, f"{layer}.input_layernorm")
            hidden = hidden + self._attend(normed, f"{layer}.self_attn", cache)
            normed = self._norm(hidden, f"{layer}.post_attention_layernorm")
            gate = functional.silu(self._linear(normed, f"{layer}.mlp.gate_proj"))
            hidden = hidden + self._linear(
                gate * self._linear(normed, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj"
            )
        return self._linear(self._norm(hidden[:, -1], "model.norm"), "lm_head")

    def _attend(self, hidden, name, cache):
        def heads(kind):  # [rows, heads, tokens, head_dim]
            return (
                self._linear(hidden, f"{name}.{kind}_proj").unflatten(-1, (-1, self.config["head_dim"])).movedim(1, 2)
            )

        start = cache[name][0].shape[2] if name in cache else 0
        queries = self._rotate(heads("q"), start)
        keys = self._rotate(heads("k"), start)
        values = heads("v")
        if start:
            keys = torch.cat([cache[name][0], keys], dim=2)
            values = torch.cat([cache[name][1], values], dim=2)
        cache[name] = (keys, values)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=not start, enable_gqa=True)
        return self._linear(mixed.movedim(1, 2).flatten(2), f"{name}.o_proj")

    def _rotate(self, heads, start):
        size = self.config["head_dim"]
        frequencies = self.config["rope_parameters"]["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        angles = torch.arange(start, start + heads.shape[2])[:, None] * frequencies
        turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    def _norm(self, hidden, name):
        weight = self.weights[f"{name}.weight"]
        return functional.rms_norm(hidden, weight.shape, weight, self.config["rms_norm_eps"])

    def _linear(self, hidden, name):
        return functional.linear(hidden, self.weights[f"{name}.weight"])
