"""Counts the arithmetic that a micro-batch needs, and what a GPU can do, for model FLOPs utilisation (MFU)."""

import torch
from transformers import PreTrainedModel

from grpo.learner.packing import MicroBatch
from grpo.model.cards import card_named
from grpo.model.shape import attention_shapes
from grpo.model.source import language_model


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    card = card_named(torch.cuda.get_device_name(device))
    return card.flops("bfloat16") if card else None


class FlopCount:
    """Counts forward and backward, with a shared prefix once. Padding and recomputation don't count."""

    def __init__(self, model: PreTrainedModel, context: int) -> None:
        config = model.config.get_text_config()
        shapes = attention_shapes(model.config)
        text = language_model(model)
        ends = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
        tables = {module.weight for module in text.modules() if isinstance(module, torch.nn.Embedding)}
        body = set(text.parameters()) - ends - tables
        self._per_token = sum(
            _flops_per_value(weight.requires_grad) * weight.numel() for weight in body if weight.ndim > 1
        )
        head_is_trained = any(weight.requires_grad for weight in ends)
        self._per_target = _flops_per_value(head_is_trained) * config.vocab_size * config.hidden_size
        self._per_pair = 6 * sum(shape.heads * (shape.key_size + shape.value_size) for shape in shapes)
        # Of stacked experts a token uses only a few, and a sliding window skips pairs.
        has_experts = any(parameter.ndim > 2 for parameter in body)
        has_short_windows = any(shape.window and shape.window < context for shape in shapes)
        self.is_exact = not has_experts and not has_short_windows

    def __call__(self, batch: MicroBatch) -> float:
        body = self._per_token * batch.layout.tokens
        attention = self._per_pair * batch.layout.pairs
        head = self._per_target * len(batch.targets)
        return float(body + attention + head)


def _flops_per_value(is_trained: bool) -> int:
    """Counts 2 for each product: the forward pass, the input's gradient, and a trained weight's own gradient."""
    return 6 if is_trained else 4
