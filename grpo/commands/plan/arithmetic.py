"""Counts the work that one token takes in a model's forward pass."""

from dataclasses import dataclass
from typing import Self

import torch

from grpo.model.shape import AttentionShape, attention_shapes, expert_counts, size_in
from grpo.model.source import Source, language_model


@dataclass(frozen=True)
class Arithmetic:
    """Holds the sizes that decide how long a model takes."""

    dense: int  # values in the matrices that every token passes through
    experts: int  # values in all routed experts
    share_of_experts: float  # that one token uses
    attention: list[AttentionShape]
    layers: int
    hidden_size: int

    @classmethod
    def of(cls, source: Source) -> Self:
        model = source.skeleton(torch.bfloat16)
        text = language_model(model)
        used, count = expert_counts(source.config)
        tables = {module.weight for module in text.modules() if isinstance(module, torch.nn.Embedding)}
        matrices = (set(text.parameters()) - tables) | set(model.get_output_embeddings().parameters())
        experts = sum(weight.numel() for weight in matrices if weight.ndim > 2 and len(weight) == count)
        dense = sum(weight.numel() for weight in matrices) - experts
        config = source.config.get_text_config()
        layers = size_in(config, "num_hidden_layers")
        return cls(
            dense, experts, used / count, attention_shapes(source.config), layers, size_in(config, "hidden_size")
        )

    def flops(self, seen: float) -> float:
        """Returns the operations for a token that has so many tokens before it."""
        total = 2 * (self.dense + self.share_of_experts * self.experts)
        for shape in self.attention:
            reach = min(shape.window or shape.chunk or seen, seen)
            total += 2 * reach * shape.heads * (shape.key_size + shape.value_size)
        return total

    def share_read(self, tokens: float) -> float:
        """Returns the share of the weights that a batch of so many tokens reads, if they choose experts at random."""
        reached: float = 1 - (1 - self.share_of_experts) ** tokens
        return (self.dense + reached * self.experts) / (self.dense + self.experts)
