"""Computes RMSNorm with torch's own kernels. On a GPU that is one, where transformers launches eight."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor


def faster_class(module: torch.nn.Module) -> Any:
    """Returns the class for an RMSNorm that multiplies by its weight, or by 1 more as Gemma's and Qwen3.5's do."""
    kind: Any = type(module)
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not kind.__name__.endswith("RMSNorm") or not eps:
        return None
    shapes = {name: tensor.shape for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    takes_more = len(inspect.signature(module.forward).parameters) > 1  # such as a gate
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or takes_more:
        return None
    weight, row, other_row = torch.randn(3, *shapes["weight"], generator=torch.Generator().manual_seed(0))
    small_row = other_row * eps**0.5  # small enough to show the epsilon
    inputs = torch.stack([row, small_row])[None]  # [1, 2, size]
    own = torch.func.functional_call(module, {"weight": weight}, inputs)
    for offset in (0, 1):
        if torch.allclose(own, torch.nn.functional.rms_norm(inputs, weight.shape, weight + offset, eps), atol=1e-5):
            return _subclass(kind, eps, offset)
    return None


@cache
def _subclass(kind: Any, eps: float, offset: int) -> Any:
    def forward(module: Any, inputs: Tensor) -> Any:
        if inputs.dtype != module.weight.dtype:  # then the type of the result is the class's to choose
            return kind.forward(module, inputs)
        if offset:  # in bfloat16, adding 1 would round a small weight away
            return rms_norm(inputs.float(), module.weight.float() + offset, eps).to(inputs.dtype)
        return rms_norm(inputs, module.weight, eps)

    return type(kind.__name__, (kind,), {"forward": forward})


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    if inputs.is_cuda or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.nn.functional.rms_norm(inputs, weight.shape, weight, eps)
    return _RMSNorm.apply(inputs, weight, eps)  # type: ignore[no-any-return,no-untyped-call]


class _RMSNorm(torch.autograd.Function):
    """Keeps only its inputs, as the GPU's kernel does. On a CPU, torch's backward pass is a chain of kernels."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.eps = eps
        return torch.nn.functional.rms_norm(inputs, weight.shape, weight, eps)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = map(_at_least_float32, ctx.saved_tensors)
        gradient = _at_least_float32(outer[0]).contiguous()
        squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_()
        inverse_rms = squares.div_(len(weight)).add_(ctx.eps).rsqrt_()  # [..., 1]
        # LayerNorm has a kernel on a CPU. With means of 0, it differs only by centring the inputs' gradient.
        means = torch.zeros_like(inverse_rms)
        wanted = [True, ctx.needs_input_grad[1], False]
        centred, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, means, inverse_rms, weight, None, wanted
        )
        centre = (gradient @ weight)[..., None] * inverse_rms
        return centred.add_(centre, alpha=1 / len(weight)), for_weight, None


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
