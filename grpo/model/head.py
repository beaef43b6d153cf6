"""Computes a bfloat16 model's logits in float32, for the learner and the embedded generator alike.

A logit near 20 is rounded to a multiple of 0.125 in bfloat16. That is a third of the gap between the log-probabilities
of the generator and the learner (benchmarks/float32_head.py).
"""

import torch
from torch import Tensor
from transformers import PreTrainedModel


def has_float32_head(setting: str, on_a_gpu: bool) -> bool:
    """Reads model.head_dtype. A GPU sums in float32 anyway, while a CPU would lose its bfloat16 instructions."""
    return on_a_gpu if setting == "auto" else setting == "float32"


def float32_product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns the output layer's product for hidden states [..., size], without rounding it. It has no gradient."""
    rows = hidden.flatten(0, -2).to(weight.dtype)
    if rows.is_cpu or weight.dtype == torch.float32:
        product = rows.float() @ weight.float().T
    else:
        product = torch.mm(rows, weight.T, out_dtype=torch.float32)  # only CUDA has this kernel
    if bias is not None:
        product += bias
    return product.view(*hidden.shape[:-1], -1)


class _Float32Head(torch.nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return float32_product(hidden, self.weight, self.bias)


def use_float32_head(model: PreTrainedModel) -> None:
    """Changes a model that only samples. Its output layer keeps its weights, which may be tied to the embeddings."""
    head = model.get_output_embeddings()
    if type(head) is torch.nn.Linear and model.dtype != torch.float32:
        head.__class__ = _Float32Head
