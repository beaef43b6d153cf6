"""AdamW on the master weights, its schedule, and both as the files of a checkpoint."""

import math
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemWriter

from grpo.learner.weights import TrainedWeight

if TYPE_CHECKING:
    from grpo.config import LearnerConfig

_TENSORS_IN_A_FILE = 64


def learning_rate(step: int, config: "LearnerConfig") -> float:
    """For a step counted from 1. It is never 0, so that no step is wasted."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - config.warmup_steps - 1) / (config.steps - config.warmup_steps)
    shape = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * shape[config.schedule]


class Optimizer:
    def __init__(self, weights: dict[str, TrainedWeight], config: "LearnerConfig") -> None:
        self._weights, self._on_host = weights, config.offload_optimizer
        masters = [weight.master for weight in weights.values()]
        beta1, beta2 = config.betas
        self._adamw = torch.optim.AdamW(
            masters, config.lr, (beta1, beta2), weight_decay=config.weight_decay, fused=True
        )
        # Made now, so that a checkpoint has a place to load into, and too little memory shows at once.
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

    def update(self, lr: float, shrink: float) -> None:
        """One AdamW step, on the gradient divided by `shrink`."""
        self._adamw.param_groups[0]["lr"] = lr
        if shrink > 1:
            torch._foreach_div_(self._gradients(), shrink)
        weights = list(self._weights.values())
        # For the host a weight at a time, so that it never holds the whole gradient.
        for together in [[weight] for weight in weights] if self._on_host else [weights]:
            for weight in together:
                if weight.gradient is not None:
                    weight.master.grad = weight.gradient.to(weight.master.device)
            self._adamw.step()
            for weight in together:
                weight.clear_gradient()

    def save(self, folder: Path, group: Any) -> None:
        save = partial(dcp.save, storage_writer=_Writer(folder))  # type: ignore[attr-defined]
        _distributed_checkpoint(save, self._state(), folder, group)

    def load(self, folder: Path, group: Any) -> None:
        """Whatever number of ranks wrote it."""
        _distributed_checkpoint(dcp.load, self._state(), folder, group)  # type: ignore[attr-defined]

    def _gradients(self) -> list[Tensor]:
        return [weight.gradient for weight in self._weights.values() if weight.gradient is not None]

    def _state(self) -> dict[str, Any]:
        moments = {name: self._adamw.state[weight.master] for name, weight in self._weights.items()}
        return {**_model_state(self._weights), "optimizer": moments}


class _Writer(FileSystemWriter):
    """torch keeps the host's copy of each GPU tensor until its file is closed, so a rank writes several files."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        results = []
        for start in range(0, len(plan.items), _TENSORS_IN_A_FILE):
            naming = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{start}_")
            part = replace(plan, items=plan.items[start : start + _TENSORS_IN_A_FILE], storage_data=naming)
            results += super().write_data(part, planner).wait()
        (written := torch.futures.Future[Any]()).set_result(results)
        return written


def load_masters(weights: dict[str, TrainedWeight], folder: Path) -> None:
    _distributed_checkpoint(dcp.load, _model_state(weights), folder, None)  # type: ignore[attr-defined]


def _model_state(weights: dict[str, TrainedWeight]) -> dict[str, Any]:
    return {"model": {name: weight.master.detach() for name, weight in weights.items()}}


def _distributed_checkpoint(operation: Any, state: dict[str, Any], folder: Path, group: Any) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    try:
        operation(state, checkpoint_id=folder, process_group=group, no_dist=group is None)
    except dcp.CheckpointException as wrapper:  # type: ignore[attr-defined]
        # It is no Exception, and hides the one that says what happened.
        error, _ = next(iter(wrapper.failures.values()))
        raise error from error.__context__
