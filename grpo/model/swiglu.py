"""Has a SwiGLU layer keep three tensors of its inner width for the backward pass, where autograd keeps four."""

import copy
import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor

_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def faster_class(module: torch.nn.Module) -> Any:
    """Returns the class for a layer that computes `down_proj(silu(gate_proj(x)) * up_proj(x))`."""
    kind: Any = type(module)
    if set(module._modules) != _PARTS or set(kind.forward.__code__.co_names) != _PARTS:
        return None
    if len(inspect.signature(module.forward).parameters) > 1 or list(module.get_submodule("act_fn").parameters()):
        return None
    # In the trial, three functions that can't be mistaken for each other stand in for the projections.
    trial: Any = copy.copy(module)
    trial._modules = module._modules | {"gate_proj": torch.neg, "up_proj": torch.cos, "down_proj": torch.atan}
    inputs = torch.linspace(-20, 20, 64).view(1, 2, -1)
    is_swiglu = torch.allclose(kind.forward(trial, inputs), _forward(trial, inputs), atol=1e-6)
    return _subclass(kind) if is_swiglu else None


@cache
def _subclass(kind: Any) -> Any:
    return type(kind.__name__, (kind,), {"forward": _forward})


def _forward(module: Any, inputs: Tensor) -> Any:
    gate = module.gate_proj(inputs)
    up = module.up_proj(inputs)
    if gate.requires_grad and not torch.compiler.is_compiling():
        return module.down_proj(_Gating.apply(gate, up))  # type: ignore[no-untyped-call]
    return module.down_proj(torch.nn.functional.silu(gate) * up)


class _Gating(torch.autograd.Function):
    """Keeps the product's two derivatives in place of the gate, its activation and `up`. That takes no more kernels."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        activation = torch.nn.functional.silu(gate)
        by_gate = torch.ops.aten.silu_backward(up, gate)
        ctx.save_for_backward(by_gate, activation)
        return activation * up

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, Tensor]:
        by_gate, by_up = ctx.saved_tensors
        return outer[0] * by_gate, outer[0] * by_up
