"""Runs a model on the meta device, where tensors have sizes but no values, and finds the memory that it would take."""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class DryRun(TorchDispatchMode):
    """Finds the most bytes that the tensors made under it hold at one time."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = 0
        self.now = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return True  # transformers asks whether a batch is free of padding, and the like
        if operation is torch.ops.aten._grouped_mm.default:  # its meta kernel takes only bfloat16
            left, right, *others = args
            result = operation(left.bfloat16(), right.bfloat16(), *others, **kwargs).to(left.dtype)
        else:
            result = operation(*args, **kwargs)
        for storage in _storages(result) - _storages((args, kwargs)):  # a view adds nothing
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, count: int) -> None:
        self.now += count
        self.peak = max(self.peak, self.now)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}


class FusedAttentionMode(TorchFunctionMode, contextlib.ContextDecorator):
    """Has attention keep what a fused kernel keeps. On the meta device, torch would compute and keep every score."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            return _FusedAttention.apply(*args[:3], mask)  # type: ignore[no-untyped-call]
        return function(*args, **kwargs)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        ctx.save_for_backward(query, key, value, mask, output)
        return output

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors[:3]
        return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), None
