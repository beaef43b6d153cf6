"""Runs AdamW on the float32 master weights."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpo.config import LearnerConfig
from grpo.storage import tensors

State = tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]  # the masters, and each one's AdamW state


class TrainedWeight:
    """Keeps a float32 master and a float32 gradient behind a weight, whatever type the model computes in."""

    def __init__(self, parameter: Tensor, dtype: torch.dtype, master_on_host: bool) -> None:
        """Takes a float32 parameter, and leaves it in the model as `dtype`."""
        self.live = parameter  # what the model computes with
        self.master = parameter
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
        self.live.grad = None
        self.master.grad = None
        self._sum = None

    @torch.no_grad()
    def follow_master(self) -> None:
        if self.master is not self.live:
            self.live.copy_(self.master)

    def _add_to_sum(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        self._sum = parameter.grad.float() if self._sum is None else self._sum.add_(parameter.grad)
        parameter.grad = None


class Optimizer:
    """Holds AdamW's state for this rank's share of the trained weights, and saves and loads it with them."""

    def __init__(self, weights: dict[str, TrainedWeight], config: LearnerConfig) -> None:
        self._weights = weights
        self._on_host = config.offload_optimizer
        self._snapshot: State | None = None
        masters = [weight.master for weight in weights.values()]
        beta1, beta2 = config.betas
        self._adamw = torch.optim.AdamW(
            masters, config.lr, (beta1, beta2), weight_decay=config.weight_decay, fused=True
        )
        # The state is made at the start, so that a checkpoint has a place to load into, and a lack of memory shows.
        for master in masters:
            self._adamw.state[master] = {
                "step": torch.zeros((), device=master.device),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }

    def clear_gradient(self) -> None:
        for weight in self._weights.values():
            weight.clear_gradient()

    def gradient_norm(self) -> Tensor:
        norm: Any = torch.nn.utils.get_total_norm(self._gradients())
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # type: ignore[no-any-return]

    def weight_norm(self) -> float:
        """Returns the norm of this rank's share of the master weights."""
        masters: list[Any] = [weight.master.detach() for weight in self._weights.values()]
        shards = [master.to_local() if hasattr(master, "to_local") else master for master in masters]
        return float(torch.nn.utils.get_total_norm(shards))

    def update(self, lr: float, shrink: float) -> None:
        """Takes one AdamW step, on the gradient divided by `shrink`."""
        self._adamw.param_groups[0]["lr"] = lr
        if shrink > 1:
            torch._foreach_div_(self._gradients(), shrink)
        weights = list(self._weights.values())
        # The host updates one weight at a time, so that it never holds the whole gradient.
        rounds = [[weight] for weight in weights] if self._on_host else [weights]
        for together in rounds:
            for weight in together:
                if weight.gradient is not None:
                    weight.master.grad = weight.gradient.to(weight.master.device)
            self._adamw.step()
            for weight in together:
                weight.clear_gradient()

    def forget(self) -> None:
        """Sets AdamW's state back to that of the start."""
        for state in self._adamw.state.values():
            for tensor in state.values():
                tensor.zero_()

    def take_snapshot(self) -> None:
        """Copies the state to the host's memory, so that it can be saved while updates go on."""
        masters, moments = self._state()
        copied_masters = _on_the_host(masters)
        copied_moments = {name: _on_the_host(state) for name, state in moments.items()}
        self._snapshot = (copied_masters, copied_moments)

    def save(self, folder: Path, group: Any, from_snapshot: bool) -> None:
        state = self._snapshot if from_snapshot else self._state()
        self._snapshot = None
        assert state
        tensors.save(folder, *state, group)

    def load(self, folder: Path, group: Any) -> None:
        tensors.load(folder, *self._state(), group)

    def _gradients(self) -> list[Tensor]:
        return [weight.gradient for weight in self._weights.values() if weight.gradient is not None]

    def _state(self) -> State:
        masters = {name: weight.master.detach() for name, weight in self._weights.items()}
        moments = {name: self._adamw.state[weight.master] for name, weight in self._weights.items()}
        return masters, moments


def _on_the_host(named: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in named.items()}
