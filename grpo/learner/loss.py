"""Puts a token's loss together: the objective, the importance weight, the KL term and the normalization.

Three policies meet here: the one that sampled a token, the proximal one (the weights at the step's start), and the one
being trained. By default the objective compares the last with the first. With an importance weight it compares the
last two, and the weight corrects for the first two. That is decoupled PPO (Hilton et al., 2021).
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grpo.config import LearnerConfig
from grpo.learner import objective
from grpo.learner.packing import MicroBatch
from grpo.learner.passes import TokenLosses
from grpo.types import TrainingSample

_MAX_LOG_RATIO = 80  # for the metric `ratio_max`, which must stay finite in float32


@dataclass(frozen=True)
class Loss:
    """Is GRPO's loss function, for `Learner.forward_backward`."""

    config: LearnerConfig
    max_episode_tokens: int
    on_policy_version: int | None = None  # samples of this policy version are from the very weights that are trained
    rounding_variance: float = 0.0  # of a token's log-ratio in such samples, where only rounding makes it differ from 0

    @property
    def is_decoupled(self) -> bool:
        return bool(self.config.importance_cap or self.config.importance_mask)

    @property
    def has_episode_ratio(self) -> bool:
        return self.config.loss == "gspo"

    def depends_on(self, sample: TrainingSample) -> bool:
        """Says whether the sample may give a gradient. One that can't need not be computed."""
        is_part_of_a_ratio = self.has_episode_ratio and sample.episode_tokens > 0
        is_users_own = self.config.loss not in objective.BUILT_IN
        return any(sample.arrays["advantages"]) or bool(self.config.kl_coef) or is_part_of_a_ratio or is_users_own

    def divisor(self, samples: list[TrainingSample]) -> float:
        """Returns what the sum of the tokens' losses is divided by, in an update on these samples."""
        if self.config.normalization == "token":
            return sum(sample.trained_tokens for sample in samples)
        # A row counts as its share of its episode.
        episodes = sum(sample.trained_tokens / (sample.episode_tokens or sample.trained_tokens) for sample in samples)
        return episodes if self.config.normalization == "episode" else episodes * self.max_episode_tokens

    def __call__(self, batch: MicroBatch, logprobs: Tensor) -> TokenLosses:
        config = self.config
        sampled = batch.arrays["logprobs"]
        proximal = batch.arrays.get("proximal_logprobs", logprobs.detach())
        sampling_log_ratio = proximal - sampled
        on_policy = self._on_policy(batch)

        tokens = objective.Tokens(
            logprobs=logprobs,
            old_logprobs=proximal if self.is_decoupled else sampled,
            advantages=batch.arrays["advantages"],
            episodes=batch.samples,
            lengths=batch.lengths,
            clip_low=config.clip_low,
            clip_high=config.clip_high,
            dual_clip=config.dual_clip,
        )
        if self.has_episode_ratio:
            tokens = self._with_episode_ratio(tokens, batch, on_policy)
        loss, metrics = objective.find(config.loss)(tokens)
        if self.is_decoupled:
            weight, shares = self._importance_weight(sampling_log_ratio.exp())
            loss = loss * weight
            metrics |= shares
        if config.kl_coef:
            metrics["kl"] = objective.kl_estimate(logprobs, sampled, batch.arrays["reference_logprobs"])
            loss = loss + config.kl_coef * metrics["kl"]
        if config.normalization == "episode":
            loss = loss / batch.episode_lengths

        metrics["logprob_gap"] = sampling_log_ratio.abs()
        metrics["on_policy"] = on_policy
        metrics["on_policy_squares"] = torch.where(on_policy, sampling_log_ratio.square(), 0)
        ratio = (logprobs.detach() - sampled).clamp(max=_MAX_LOG_RATIO).exp()
        return TokenLosses(loss, to_sum=metrics, to_max={"ratio_max": ratio})

    def _on_policy(self, batch: MicroBatch) -> Tensor:
        if self.on_policy_version is None:
            return torch.zeros_like(batch.policy_versions, dtype=torch.bool)
        return batch.policy_versions == self.on_policy_version

    def _importance_weight(self, ratio: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns each token's weight, and which tokens the mask and the cap have changed."""
        weight = ratio
        shares = {}
        if self.config.importance_mask:
            low, high = self.config.importance_mask
            shares["masked_share"] = (ratio < low) | (ratio > high)
            weight = weight.masked_fill(shares["masked_share"], 0)
        if self.config.importance_cap:
            shares["capped_share"] = weight > self.config.importance_cap
            weight = weight.clamp(max=self.config.importance_cap)
        return weight, shares

    def _with_episode_ratio(self, tokens: objective.Tokens, batch: MicroBatch, on_policy: Tensor) -> objective.Tokens:
        """Moves the old log-probabilities so that each token has its whole episode's ratio, less the rounding."""
        logprobs = tokens.logprobs.detach()
        of_the_row = tokens.episode_mean(logprobs - tokens.old_logprobs)
        of_all_rows = batch.arrays["episode_log_ratio"]
        of_the_episode = torch.where(of_all_rows.isnan(), of_the_row, of_all_rows)
        log_ratio = objective.without_rounding(of_the_episode, batch.episode_lengths, on_policy, self.rounding_variance)
        return replace(tokens, old_logprobs=logprobs - log_ratio)
