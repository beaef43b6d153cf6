"""The model in the compute type, and the float32 master weights and AdamW state behind it.

Autocast would keep activations in float32 between layers, and so differ from the generator, which
computes wholly in the compute type. The model here is the very one that the generator gets.
"""

import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from transformers import PreTrainedModel

if TYPE_CHECKING:
    from grpo.config import LearnerConfig


class Weights:
    def __init__(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype, config: "LearnerConfig"):
        """Takes over a model that was loaded in float32."""
        self.model: PreTrainedModel = model.to(device)
        self.masters: dict[str, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        for name, parameter in self.model.named_parameters():
            master: Tensor = parameter
            if parameter.dtype != dtype:
                # Only parameters are cast: rotary frequencies, which are buffers, need float32.
                master, parameter.data = parameter.data, parameter.data.to(dtype)
                parameter.register_post_accumulate_grad_hook(partial(_hand_gradient_to, master))
                self._copies.append((parameter, master))
            self.masters[name] = master
        beta1, beta2 = config.betas
        self._optimizer = torch.optim.AdamW(
            self.masters.values(), config.lr, (beta1, beta2), weight_decay=config.weight_decay, fused=True
        )
        # Made now, so that a checkpoint has a place to load into, and too little memory shows at once.
        for master in self.masters.values():
            self._optimizer.state[master] = {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }

    @property
    def checkpoint_bytes(self) -> int:
        return 3 * sum(master.nbytes for master in self.masters.values())

    def clear_gradient(self) -> None:
        self._optimizer.zero_grad()

    def gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([m.grad for m in self.masters.values() if m.grad is not None])

    def update(self, lr: float, shrink: float) -> None:
        """One AdamW step, on the gradient divided by `shrink`."""
        self._optimizer.param_groups[0]["lr"] = lr
        if shrink > 1:
            torch._foreach_div_([m.grad for m in self.masters.values() if m.grad is not None], shrink)
        self._optimizer.step()
        self.clear_gradient()
        self._refresh_model()

    def save(self, folder: Path) -> None:
        _distributed_checkpoint(dcp.save, self._state(), folder)  # type: ignore[attr-defined]

    def load(self, folder: Path) -> None:
        _distributed_checkpoint(dcp.load, self._state(), folder)  # type: ignore[attr-defined]
        self._refresh_model()

    def _state(self) -> dict[str, Any]:
        return {
            "model": {name: master.detach() for name, master in self.masters.items()},
            "optimizer": {name: self._optimizer.state[master] for name, master in self.masters.items()},
        }

    @torch.no_grad()
    def _refresh_model(self) -> None:
        for parameter, master in self._copies:
            parameter.copy_(master)


def _hand_gradient_to(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches add up in float32."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


def _distributed_checkpoint(operation: Any, state: dict[str, Any], folder: Path) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    try:
        operation(state, checkpoint_id=folder, no_dist=True)
    except dcp.CheckpointException as wrapper:  # type: ignore[attr-defined]
        # It is no Exception, and hides the one that says what happened.
        error, _ = next(iter(wrapper.failures.values()))
        raise error from error.__context__
