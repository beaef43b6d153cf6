"""Defines the objectives. Each gives every token's loss; learner.normalization then decides what each token weighs.

docs/explanation/algorithm.md has the formulas, and grpo/config/ the settings that each paper takes with its objective.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo.errors import InputError, RunError
from grpo.workers import user_code

# The most that a token's ratio counts in the KL term. A rare token that has become likely would outweigh its batch.
_MAX_KL_WEIGHT = 20.0


@dataclass(frozen=True)
class Tokens:
    """Holds what an objective gets. Each tensor has an entry for each trained token of some whole episodes."""

    logprobs: Tensor  # the learner's; only this has a gradient
    old_logprobs: Tensor  # those that the token was sampled with
    advantages: Tensor
    episodes: Tensor  # a number that the tokens of one episode share
    lengths: Tensor  # the trained tokens of the token's episode
    clip_low: float
    clip_high: float
    dual_clip: float | None = None

    def episode_mean(self, values: Tensor) -> Tensor:
        """Returns, for each token, the mean of the values over its episode."""
        sum_by_episode = torch.zeros_like(values).index_add(0, self.episodes, values)
        return sum_by_episode[self.episodes] / self.lengths


Loss = tuple[Tensor, dict[str, Tensor]]  # each token's loss, and metrics that have an entry for each token too
Objective = Callable[[Tokens], Loss]


def token_clipped(tokens: Tokens) -> Loss:
    """Clips each token's ratio. GRPO, DAPO and Dr. GRPO differ only in bounds, advantages and normalization."""
    log_ratio = tokens.logprobs - tokens.old_logprobs
    return _clipped(log_ratio, tokens)


def gspo(tokens: Tokens) -> Loss:
    """Clips one ratio for a whole episode: the geometric mean of its tokens' ratios."""
    log_ratio = tokens.logprobs - tokens.old_logprobs
    return _clipped(tokens.episode_mean(log_ratio), tokens)


def without_rounding(log_ratio: Tensor, lengths: Tensor, on_policy: Tensor, variance: float) -> Tensor:
    """Takes out of each episode's log-ratio what the generator's rounding explains, which exceeds GSPO's clip range.

    For an on-policy episode, that is the whole log-ratio. For an older one, it is up to three standard errors and a
    bias. `variance` is that of one token's log-ratio in on-policy episodes.
    """
    standard_error = (variance / lengths).sqrt()
    bias = variance / 2  # of sampling from the rounded policy
    margin = torch.where(on_policy, torch.inf, 3 * standard_error + bias)
    return log_ratio - log_ratio.clamp(-margin, margin)


def cispo(tokens: Tokens) -> Loss:
    """Clips a token's importance weight and not its ratio, so that no token loses its gradient."""
    ratio = (tokens.logprobs.detach() - tokens.old_logprobs).exp()
    weight = ratio.clamp(1 - tokens.clip_low, 1 + tokens.clip_high)
    loss = -weight * tokens.advantages * tokens.logprobs
    return loss, {"clip_share": weight != ratio}


BUILT_IN: dict[str, Objective] = {
    "grpo": token_clipped,
    "dapo": token_clipped,
    "dr_grpo": token_clipped,
    "gspo": gspo,
    "cispo": cispo,
}


def kl_estimate(logprobs: Tensor, sampled_logprobs: Tensor, reference: Tensor) -> Tensor:
    """Returns GRPO's estimate of the KL divergence from the reference, times the probability ratio.

    With the ratio, both its mean and the mean of its gradient are exact, whichever policy sampled the tokens.
    """
    log_ratio = logprobs.detach() - sampled_logprobs
    ratio = log_ratio.clamp(max=math.log(_MAX_KL_WEIGHT)).exp()
    distance = reference - logprobs.detach()
    estimate = ratio * (distance.expm1() - distance)
    # The derivative of that product is written out, since autograd would get it as a difference of two huge terms.
    derivative = -ratio * distance
    zero_with_gradient = logprobs - logprobs.detach()
    return estimate + derivative * zero_with_gradient


@functools.cache
def find(name: str) -> Objective:
    """Returns the objective. A user's own is tried on a few tokens, so its mistakes show before the model loads."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    try:
        objective = _checked(user_code.load(name))
    except InputError as error:
        raise InputError(f"learner.loss: {error}") from error
    try:
        objective(_trial_tokens())
    except RunError as error:
        raise InputError(str(error)) from None
    except Exception as error:  # it is the user's code, and may raise anything
        problem = f"{name} raised {type(error).__name__}: {error}"
        raise InputError(f"learner.loss: {problem}. docs/reference/python.md shows what it is called with.") from error
    return objective


def _trial_tokens() -> Tokens:
    """Returns an episode of two tokens with a positive advantage, and one of a single token with a negative one."""
    return Tokens(
        logprobs=torch.tensor([-0.5, -1.0, -2.0], requires_grad=True),
        old_logprobs=-torch.ones(3),
        advantages=torch.tensor([1.0, 1.0, -1.0]),
        episodes=torch.tensor([0, 0, 1]),
        lengths=torch.tensor([2, 2, 1]),
        clip_low=0.2,
        clip_high=0.2,
        dual_clip=3.0,
    )


def _checked(function: Callable[[Tokens], Tensor | Loss]) -> Objective:
    """Returns a user's function as an objective, which refuses a result of the wrong form."""

    def objective(tokens: Tokens) -> Loss:
        result = function(tokens)
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        shapes = {getattr(values, "shape", None) for values in (loss, *metrics.values())}
        if shapes != {tokens.logprobs.shape} or not loss.requires_grad:
            raise RunError(
                "learner.loss: must return a tensor with a loss for each token, computed from tokens.logprobs, or "
                "that and a dict of metrics of the same shape. Don't sum them: learner.normalization does."
            )
        return loss, {_metric_name(name): values for name, values in metrics.items()}

    return objective


def _metric_name(name: str) -> str:
    """Returns the name of a user's metric. Any but `clip_share` gets a prefix, as it could be another metric's."""
    return name if name == "clip_share" else f"loss_{name}"


def _clipped(log_ratio: Tensor, tokens: Tokens) -> Loss:
    """Returns PPO's -min(r A, clip(r) A). With a negative advantage, r counts only up to the dual clip."""
    ratio = log_ratio.detach().exp()
    if_positive = ratio.clamp(max=1 + tokens.clip_high)
    if_negative = ratio.clamp(min=1 - tokens.clip_low, max=tokens.dual_clip)
    bounded = torch.where(tokens.advantages >= 0, if_positive, if_negative)
    is_clipped = bounded != ratio
    # Masked before `exp`: an overflow there would turn a clipped token's gradient of 0 into NaN.
    with_gradient = log_ratio.masked_fill(is_clipped, 0).exp()
    loss = -tokens.advantages * torch.where(is_clipped, bounded, with_gradient)
    has_lost_gradient = is_clipped & (tokens.advantages != 0)
    return loss, {"clip_share": has_lost_gradient}
