"""Applies the rotary embedding in three kernels each way. transformers takes five forward and nine back."""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

# An attention layer of transformers calls the function of this name in its model's file.
_NAME = "apply_rotary_pos_emb"
_TRIAL_SIZE = 16


def faster_class(module: torch.nn.Module) -> Any:
    """Returns the class for an attention layer that pairs the first half of its rotary values with the second."""
    return _subclass(type(module))  # type: ignore[arg-type]


@cache
def _subclass(kind: Any) -> Any:
    forward = kind.forward
    if not isinstance(forward, FunctionType) or _NAME not in forward.__code__.co_names:
        return None
    own = forward.__globals__.get(_NAME)
    if not own or list(inspect.signature(own).parameters)[:4] != ["q", "k", "cos", "sin"]:
        return None
    rotates_all = _agrees(own, _TRIAL_SIZE)
    rotates_a_part = _agrees(own, _TRIAL_SIZE // 2)
    if not rotates_all:
        return None

    def apply(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> Any:
        is_as_tried = not (more or options or cos.requires_grad) and (q.ndim, cos.ndim) == (4, 3)
        has_a_tried_width = cos.shape[-1] == q.shape[-1] or rotates_a_part
        if torch.compiler.is_compiling() or not (is_as_tried and has_a_tried_width and q.dtype == k.dtype == cos.dtype):
            return own(q, k, cos, sin, *more, **options)
        return _rotate(q, k, cos, sin)

    # The same code gets its own copy of the file's names, so that other models in the process stay as they are.
    names = forward.__globals__ | {_NAME: apply}
    del names["__name__"]  # or torch.compile would look the names up in the file
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return type(kind.__name__, (kind,), {"forward": copy})


def _agrees(own: Callable[..., Any], width: int) -> bool:
    """Says whether the model's function gives our result, when the first `width` values of each head are rotated."""
    generator = torch.Generator().manual_seed(0)
    query, key = torch.randn(2, 2, 3, 5, _TRIAL_SIZE, generator=generator)
    cos, sin = torch.randn(2, 2, 5, width, generator=generator)
    try:
        results = own(query, key, cos, sin)
    except (RuntimeError, TypeError, ValueError, IndexError):  # it takes other shapes or more arguments
        return False
    pairs = zip(results, _rotate(query, key, cos, sin), strict=False)
    return all(theirs.shape == ours.shape and torch.allclose(theirs, ours, atol=1e-5) for theirs, ours in pairs)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Takes query and key as [batch, heads, tokens, size], and cos and sin as [batch, tokens, width]."""
    factors = (cos.unsqueeze(1), *sin.unsqueeze(1).chunk(2, -1))
    # In decoding, autograd's bookkeeping would take longer than the kernels.
    turn: Callable[..., Tensor] = _Rotation.apply if torch.is_grad_enabled() else _turned
    return turn(query, *factors), turn(key, *factors)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, first_sin, second_sin)
        return _turned(heads, cos, first_sin, second_sin)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        cos, first_sin, second_sin = ctx.saved_tensors
        return _turned(outer[0], cos, second_sin, first_sin, direction=-1), None, None, None


def _turned(heads: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, direction: int = 1) -> Tensor:
    """Returns a tensor that lies in memory as `heads` does, token by token, so that attention need not copy it."""
    width = cos.shape[-1]
    if width < heads.shape[-1]:
        result = heads.clone()
        heads = heads[..., :width]
        turned = result[..., :width].mul_(cos)
    else:
        result = heads * cos
        turned = result
    first, second = heads.chunk(2, -1)
    new_first, new_second = turned.chunk(2, -1)
    new_first.addcmul_(second, first_sin, value=-direction)
    new_second.addcmul_(first, second_sin, value=direction)
    return result
