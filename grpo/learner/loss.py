"""Puts a token's loss together: the objective, the importance weight, the KL term and the normalization.

Three policies meet here: the one that sampled a token, the proximal one (the weights at the step's start), and the one
being trained. By default the objective compares the last with the first. With an importance weight it compares the
last two, and the weight corrects for the first two. That is decoupled PPO (Hilton et al., 2021).
"""

from dataclasses import replace

import torch
from torch import Tensor

from grpo.config import LearnerConfig
from grpo.learner import objective
from grpo.learner.packing import MicroBatch
from grpo.types import TrainingSample


class Loss:
    def __init__(self, config: LearnerConfig, max_episode_tokens: int) -> None:
        self.is_decoupled = bool(config.importance_cap or config.importance_mask)
        self.has_episode_ratio = config.loss == "gspo"
        self.needs_advantage = not config.kl_coef and config.loss in objective.BUILT_IN  # to give any gradient
        self._config, self._max_episode_tokens = config, max_episode_tokens
        self._objective = objective.find(config.loss)

    def divisor(self, samples: list[TrainingSample]) -> float:
        """Returns what the sum of the tokens' losses is divided by, in an update on these samples."""
        lengths = [sum(sample.loss_mask) for sample in samples]
        episodes = sum(n / (sample.episode_tokens or n) for n, sample in zip(lengths, samples, strict=True))
        by_kind = {"token": sum(lengths), "episode": episodes, "constant": episodes * self._max_episode_tokens}
        return by_kind[self._config.normalization]

    def __call__(
        self, batch: MicroBatch, logprobs: Tensor, reference: Tensor | None, on_policy: Tensor, rounding_variance: float
    ) -> objective.Loss:
        """Returns each token's loss and metrics. `on_policy` marks the tokens that these very weights sampled."""
        config = self._config
        proximal = logprobs.detach() if batch.proximal_logprobs is None else batch.proximal_logprobs
        old, log_ratio = proximal if self.is_decoupled else batch.sampled_logprobs, proximal - batch.sampled_logprobs
        tokens = objective.Tokens(
            logprobs=logprobs,
            old_logprobs=old,
            advantages=batch.advantages,
            episodes=batch.samples,
            lengths=batch.lengths,
            clip_low=config.clip_low,
            clip_high=config.clip_high,
            dual_clip=config.dual_clip,
        )
        if self.has_episode_ratio:
            tokens = _with_episode_ratio(tokens, batch, on_policy, rounding_variance)
        loss, metrics = self._objective(tokens)
        metrics = {**metrics, "logprob_gap": log_ratio.abs()}
        metrics |= {"on_policy": on_policy, "on_policy_squares": torch.where(on_policy, log_ratio.square(), 0)}
        if self.is_decoupled:
            weight, shares = self._importance_weight(log_ratio.exp())
            loss, metrics = loss * weight, metrics | shares
        if reference is not None:
            metrics["kl"] = objective.kl_estimate(logprobs, batch.sampled_logprobs, reference)
            loss = loss + config.kl_coef * metrics["kl"]
        return loss / batch.episode_lengths if config.normalization == "episode" else loss, metrics

    def _importance_weight(self, ratio: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        weight, shares = ratio, {}
        if bounds := self._config.importance_mask:
            shares["masked_share"] = (ratio < bounds[0]) | (ratio > bounds[1])
            weight = weight.masked_fill(shares["masked_share"], 0)
        if cap := self._config.importance_cap:
            weight, shares["capped_share"] = weight.clamp(max=cap), weight > cap
        return weight, shares


def _with_episode_ratio(
    tokens: objective.Tokens, batch: MicroBatch, on_policy: Tensor, rounding_variance: float
) -> objective.Tokens:
    """Moves the old log-probabilities so that each token has its whole episode's ratio, less the rounding."""
    logprobs = tokens.logprobs.detach()
    of_sample = tokens.episode_mean(logprobs - tokens.old_logprobs)
    of_episode = torch.where(batch.episode_log_ratios.isnan(), of_sample, batch.episode_log_ratios)
    log_ratio = objective.without_rounding(of_episode, batch.episode_lengths, on_policy, rounding_variance)
    return replace(tokens, old_logprobs=logprobs - log_ratio)
