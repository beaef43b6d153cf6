"""The loss of each token. Every tensor here has an entry for each trained token of a micro-batch."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from grpo.config import LearnerConfig


def clipped(logprobs: Tensor, sampled: Tensor, advantages: Tensor, config: "LearnerConfig") -> tuple[Tensor, Tensor]:
    """PPO's clipped objective with DAPO's wider upper bound, as a loss, and where the clip held."""
    log_ratio = logprobs - sampled
    ratio = log_ratio.detach().exp()
    held = torch.where(advantages >= 0, ratio > 1 + config.clip_high, ratio < 1 - config.clip_low)
    # Masked before `exp`: an overflow there would turn a clipped token's gradient of 0 into NaN.
    free = log_ratio.masked_fill(held, 0).exp()
    used = torch.where(held, ratio.clamp(1 - config.clip_low, 1 + config.clip_high), free)
    return -advantages * used, held & (advantages != 0)


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """GRPO's estimator of the KL divergence from the reference, which is never negative."""
    log_ratio = reference - logprobs
    return log_ratio.expm1() - log_ratio
