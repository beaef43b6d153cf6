"""Takes the supervised steps of a warm start, on the mean cross-entropy of the trained tokens."""

import math

from torch import Tensor

from grpo.config import WarmStartConfig
from grpo.errors import RunError
from grpo.learner.learner import Learner
from grpo.learner.packing import MicroBatch, Samples
from grpo.learner.passes import TokenLosses


def cross_entropy(_: MicroBatch, logprobs: Tensor) -> TokenLosses:
    return TokenLosses(-logprobs)


class SupervisedTrainer:
    """Takes each step in two calls, as `PolicyTrainer` does: `backward` only reads the weights."""

    def __init__(self, learner: Learner, config: WarmStartConfig, peak_lr: float, step: int = 0) -> None:
        self.step = step
        self._learner = learner
        self._config = config
        self._peak_lr = peak_lr
        self._metrics: dict[str, float] = {}

    def backward(self, batch: list[Samples]) -> dict[str, float]:
        tokens = sum(sample.trained_tokens for group in batch for sample in group)
        backward = self._learner.forward_backward(batch, cross_entropy, divisor=tokens)
        self._metrics = {
            "trained_tokens": tokens,
            "loss": backward.sums["loss"],
            "entropy": backward.sums["entropy"] / tokens,
            "grad_norm": backward.gradient_norm,
        }
        _check_is_finite(backward.sums["loss"] + backward.gradient_norm)
        return self._metrics

    def update(self) -> dict[str, float]:
        """Applies the last `backward`, and returns the step's metrics."""
        self.step += 1
        lr = self._peak_lr * self._config.lr_factor(self.step)
        self._learner.optimizer_step(lr, self._metrics["grad_norm"])
        _check_is_finite(self._learner.weight_norm())
        return self._metrics | {"lr": lr}


def _check_is_finite(value: float) -> None:
    if not math.isfinite(value):
        raise RunError(
            "The warm start's loss or weights are not finite. Lower warm_start.lr, or set model.dtype=float32."
        )
