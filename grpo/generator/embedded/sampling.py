"""Samples the next token of each sequence in a batch."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from grpo.errors import RunError
from grpo.generator.protocol import Request
from grpo.types import Completion, FinishReason

_BELOW_ONE = 1 - 2**-23  # in float32


@dataclass(eq=False)
class Sequence:
    """Holds a completion that is still being sampled."""

    request: Request
    rng: random.Random  # its own, so that its draws don't depend on the rest of the batch
    decode: Callable[[list[int]], str]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    position_shift: int = 0  # of its sampled tokens, since the prompt's media may take fewer positions than tokens
    abandoned: bool = False
    stopped: bool = False

    def add(self, token: int, logprob: float) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self.stopped = token in self.request.stop_ids or self._has_written_a_stop_string()

    def _has_written_a_stop_string(self) -> bool:
        stops = self.request.stop
        if not stops:
            return False
        # A token has at least one byte, so a stop string spans no more tokens than it has bytes.
        longest = max(len(stop.encode()) for stop in stops)
        tail = self.decode(self.token_ids[-1 - longest :])
        return any(stop in tail for stop in stops)

    @property
    def over(self) -> bool:
        return self.abandoned or self.stopped or len(self.token_ids) >= self.request.max_new_tokens

    def completion(self, policy_version: int) -> Completion:
        reason: FinishReason = "stop" if self.stopped else "length"
        prompt = self.request.prompt
        return Completion(prompt.token_ids, self.token_ids, self.logprobs, reason, policy_version, media=prompt.media)


def extend(sequences: list[Sequence], logits: Tensor) -> None:
    """Draws each sequence's next token from its row of logits [sequences, vocabulary], with one random number a row."""
    draws = [(sequence.request.temperature, sequence.rng.random() * _BELOW_ONE) for sequence in sequences]
    temperatures, uniforms = torch.tensor(draws).to(logits.device).split(1, dim=1)  # each [sequences, 1]
    probabilities = logits.to(torch.float32, copy=True).mul_(temperatures.reciprocal()).softmax(1)
    for row, sequence in enumerate(sequences):
        if sequence.request.top_p < 1 or sequence.request.top_k:
            _narrow(probabilities[row], sequence.request)
    cumulative = probabilities.cumsum(1)
    # `right` steps over tokens of probability 0.
    tokens = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
    tokens.clamp_(max=logits.shape[1] - 1)
    logprobs = probabilities.gather(1, tokens).log()
    for sequence, (token,), (logprob,) in zip(sequences, tokens.tolist(), logprobs.tolist(), strict=True):
        if math.isnan(logprob):
            raise RunError(
                "The model's logits are not finite. If it has been trained, lower learner.lr; "
                "if not, check model.name's weights, or set model.dtype=float32."
            )
        sequence.add(token, logprob)


def _narrow(probabilities: Tensor, request: Request) -> None:
    """Keeps the top k tokens, and of those the fewest that have top_p of their probability, as vLLM does."""
    vocabulary = len(probabilities)
    likeliest, tokens = probabilities.topk(min(request.top_k or vocabulary, vocabulary))
    mass_before = likeliest.cumsum(0) - likeliest
    is_kept = mass_before < request.top_p * likeliest.sum()
    probabilities.zero_().scatter_(0, tokens, likeliest * is_kept)
