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
        return _rotate(q, cos, sin), _rotate(k, cos, sin)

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
    expected = [_rotate(part, cos, sin) for part in (query, key)]
    pairs = zip(results, expected, strict=False)
    return all(theirs.shape == ours.shape and torch.allclose(theirs, ours, atol=1e-5) for theirs, ours in pairs)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Takes heads as [batch, heads, tokens, size], and cos and sin as [batch, tokens, width]."""
    return _Rotation.apply(heads, cos[:, None], sin[:, None])  # type: ignore[no-any-return]


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first_sin, second_sin = sin.chunk(2, -1)
        return _turned(heads, cos, first_sin, second_sin, direction=1)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        first_sin, second_sin = sin.chunk(2, -1)
        return _turned(outer[0], cos, second_sin, first_sin, direction=-1), None, None


def _turned(heads: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, direction: int) -> Tensor:
    """Returns a tensor that lies in memory as `heads` does, token by token, so that attention need not copy it."""
    width = cos.shape[-1]
    result = torch.empty_like(heads)
    if width < heads.shape[-1]:
        result[..., width:] = heads[..., width:]
    torch.mul(heads[..., :width], cos, out=result[..., :width])
    first, second = heads[..., :width].chunk(2, -1)
    new_first, new_second = result[..., :width].chunk(2, -1)
    new_first.addcmul_(second, first_sin, value=-direction)
    new_second.addcmul_(first, second_sin, value=direction)
    return result
