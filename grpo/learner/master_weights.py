"""Keeps a float32 master and a float32 gradient behind each trained weight, whatever type the model computes in."""

import torch
from torch import Tensor


class TrainedWeight:
    def __init__(self, parameter: Tensor, dtype: torch.dtype, master_on_host: bool) -> None:
        """Takes a float32 parameter, and leaves it in the model as `dtype`."""
        self.live = self.master = parameter
        self._sum: Tensor | None = None
        if master_on_host:
            self.master = parameter.detach().to("cpu", copy=True)
        elif parameter.dtype != dtype:
            self.master = parameter.data
        if parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
            parameter.register_post_accumulate_grad_hook(self._add_to_sum)

    @property
    def gradient(self) -> Tensor | None:
        """Returns the float32 sum over the micro-batches so far, on the model's device."""
        return self.live.grad if self._sum is None else self._sum

    def clear_gradient(self) -> None:
        self.live.grad = self.master.grad = self._sum = None

    @torch.no_grad()
    def follow_master(self) -> None:
        if self.master is not self.live:
            self.live.copy_(self.master)

    def _add_to_sum(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        self._sum = parameter.grad.float() if self._sum is None else self._sum.add_(parameter.grad)
        parameter.grad = None
