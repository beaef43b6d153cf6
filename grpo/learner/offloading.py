"""Keeps in the host's memory what a forward pass saves for its backward pass.

torch's `save_on_cpu` makes the copies. Left to itself it would also copy the weights, copy a tensor once for each
operation that saves it, and lose its strides, on which compiled code and attention kernels rely. So it is given whole
storages, each of them once.
"""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from grpo.learner.policy import Root


class _OnTheHost:
    """Holds a copy of a tensor's storage. It comes back to the device once, and is freed with its last user."""

    def __init__(self, tensor: Tensor) -> None:
        self.version = tensor._version
        self._copier = save_on_cpu(pin_memory=True)
        as_bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        self._copy = self._copier.pack_hook(as_bytes)
        self._returned: Tensor | None = None

    def on_the_device(self) -> Tensor:
        if self._returned is None:
            self._returned = self._copier.unpack_hook(self._copy)
            self._copy = None
        return self._returned


@dataclass(frozen=True)
class _Saved:
    """Says how a saved tensor lies in its storage."""

    storage: _OnTheHost
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    def restore(self) -> Tensor:
        as_bytes = self.storage.on_the_device()
        empty = as_bytes.new_empty(0, dtype=self.dtype)
        return empty.set_(as_bytes.untyped_storage(), self.offset, self.shape, self.strides)


class Offloading:
    """Moves a model's activations to the host. With activation checkpointing, those are mostly the layers' inputs."""

    def __init__(self, root: Root) -> None:
        self._weights: set[UntypedStorage] = set()
        self._copies: weakref.WeakKeyDictionary[UntypedStorage, _OnTheHost] = weakref.WeakKeyDictionary()
        # The weights that FSDP gathers are in a module only during its call.
        for module in (root, *root.layers):
            module.register_forward_pre_hook(torch.compiler.disable(self._note_weights))

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Offloads what the forward pass in the block saves."""
        try:
            with saved_tensors_hooks(torch.compiler.disable(self._pack), _unpack):
                yield
        finally:
            self._copies.clear()

    def _note_weights(self, module: torch.nn.Module, _: Any) -> None:
        gathered = (parameter for parameter in module.parameters() if type(parameter) is torch.nn.Parameter)
        self._weights.update(parameter.untyped_storage() for parameter in gathered)

    def _pack(self, tensor: Tensor) -> _Saved | Tensor:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_conj()
        if not is_plain or tensor.untyped_storage() in self._weights:
            return tensor.detach()  # the tensor itself could hold its own graph alive
        storage = tensor.untyped_storage()
        if storage not in self._copies or self._copies[storage].version != tensor._version:
            self._copies[storage] = _OnTheHost(tensor)
        return _Saved(self._copies[storage], tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())


def _unpack(packed: _Saved | Tensor) -> Tensor:
    return packed.restore() if isinstance(packed, _Saved) else packed
