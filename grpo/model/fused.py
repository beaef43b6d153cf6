"""Has a model's RMSNorm layers call torch's own, which on a GPU is one kernel where transformers launches eight."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor


def fuse_norms(model: torch.nn.Module) -> None:
    """Switches each layer that computes a plain RMSNorm. Gemma's, which adds 1 to its weight, is one that stays."""
    for module in model.modules():
        kind: Any = type(module)
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if kind.__name__.endswith("RMSNorm") and eps and _is_plain(module, eps):
            module.__class__ = _fused(kind, eps)


@cache
def _fused(kind: Any, eps: float) -> Any:
    """Returns a subclass. With a `forward` for each module, torch.compile would compile each layer anew."""

    def forward(module: Any, inputs: Tensor) -> Any:
        if inputs.dtype != module.weight.dtype:  # then the type of the result is the class's to choose
            return kind.forward(module, inputs)
        return torch.nn.functional.rms_norm(inputs, module.weight.shape, module.weight, eps)

    return type(kind.__name__, (kind,), {"forward": forward})


def _is_plain(module: torch.nn.Module, eps: float) -> bool:
    """Tries the layer on made-up values, since no list of classes stays complete."""
    shapes = {name: tensor.shape for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    takes_more = len(inspect.signature(module.forward).parameters) > 1  # such as a gate
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or takes_more:
        return False
    weight, row, other_row = torch.randn(3, *shapes["weight"], generator=torch.Generator().manual_seed(0))
    small_row = other_row * eps**0.5  # small enough to show the epsilon
    inputs = torch.stack([row, small_row])[None]  # [1, 2, size]
    expected = torch.nn.functional.rms_norm(inputs, weight.shape, weight, eps)
    return torch.allclose(torch.func.functional_call(module, {"weight": weight}, inputs), expected, atol=1e-5)
