"""Samples the next token of each sequence in a batch."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from grpo.errors import RunError
from grpo.generator.grammars import Matcher
from grpo.generator.protocol import Request
from grpo.model import token_sets
from grpo.model.expert_choices import EXPERTS
from grpo.model.masks import Masks
from grpo.model.token_sets import ALLOWED, EVERY_TOKEN, TokenSet
from grpo.types import Completion, FinishReason

_BELOW_ONE = 1 - 2**-23  # in float32
_BLOCK = 128  # tokens


@dataclass(eq=False)
class Sequence:
    """Holds a completion that is still being sampled."""

    request: Request
    rng: random.Random  # its own, so that its draws don't depend on the rest of the batch
    decode: Callable[[list[int]], str]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    allowed: list[TokenSet] = field(default_factory=list)  # for each token, if its request is narrowed and trained
    experts: list[bytes] = field(default_factory=list)  # for each token that the model has read, if they are recorded
    matcher: Matcher | None = None  # if its request has a grammar
    position_shift: int = 0  # of its sampled tokens, since the prompt's media may take fewer positions than tokens
    abandoned: bool = False
    stopped: bool = False

    def add(self, token: int, logprob: float, allowed: TokenSet) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if allowed != EVERY_TOKEN and self.request.is_trained:
            self.allowed.append(allowed)
        self.stopped = token in self.request.stop_ids or self._has_written_a_stop_string()
        if self.matcher and not self.over:
            self.matcher.take(token)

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
        is_cut = len(self.token_ids) >= self.request.max_new_tokens or bool(self.matcher and self.matcher.has_given_up)
        return self.abandoned or self.stopped or is_cut

    def completion(self, policy_version: int) -> Completion:
        reason: FinishReason = "stop" if self.stopped else "length"
        prompt = self.request.prompt
        arrays = {ALLOWED: self.allowed} if self.allowed else {}
        input_arrays = {EXPERTS: [b"", *self.experts]} if self.experts and self.request.is_trained else {}
        sampled = Completion(prompt.token_ids, self.token_ids, self.logprobs, reason, policy_version)
        return replace(sampled, arrays=arrays, media=prompt.media, input_arrays=input_arrays)


def extend(sequences: list[Sequence], logits: Tensor) -> None:
    """Draws each sequence's next token from its row of logits [sequences, vocabulary], with one random number a row."""
    draws = [(sequence.request.temperature, sequence.rng.random() * _BELOW_ONE) for sequence in sequences]
    on_device = torch.tensor(draws).to(logits.device, non_blocking=True)
    temperatures, uniforms = on_device.split(1, dim=1)  # each [sequences, 1]
    logits = logits * temperatures.reciprocal()  # a new tensor, in float32
    allowed = _narrow(logits, sequences)
    probabilities = logits.softmax(1)
    tokens = _drawn(probabilities, uniforms)
    if any(allowed):  # a GPU sums in parallel, so its rounding can give a forbidden token a sliver of the sum
        tokens = tokens.where(probabilities.gather(1, tokens) > 0, probabilities.argmax(1, keepdim=True))
    logprobs = probabilities.gather(1, tokens).log()
    for sequence, (token,), (logprob,), among in zip(
        sequences, tokens.tolist(), logprobs.tolist(), allowed, strict=True
    ):
        if math.isnan(logprob):
            raise RunError(
                "The model's logits are not finite. If it has been trained, lower learner.lr; "
                "if not, check model.name's weights, or set model.dtype=float32."
            )
        sequence.add(token, logprob, among)


def _drawn(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Returns the token at which each row's running sum passes its uniform number, as [sequences, 1].

    A running sum over the whole vocabulary is slow. So it finds the block of tokens first, and then the token in that.
    """
    size = math.gcd(probabilities.shape[1], _BLOCK)
    by_block = probabilities.unflatten(1, (-1, size))  # [sequences, blocks, size]
    sums = by_block.sum(2).cumsum(1)
    thresholds = uniforms * sums[:, -1:]
    blocks = _first_above(sums, thresholds)
    before_the_block = pad(sums, (1, 0)).gather(1, blocks)
    sums_within = by_block.take_along_dim(blocks[:, :, None], 1)[:, 0].cumsum(1)
    # Rounding must not carry the rest beyond the block's last possible token.
    rests = torch.minimum(thresholds - before_the_block, _BELOW_ONE * sums_within[:, -1:])
    return blocks * size + _first_above(sums_within, rests)


def _first_above(sums: Tensor, thresholds: Tensor) -> Tensor:
    # `right` steps over entries of probability 0.
    return torch.searchsorted(sums, thresholds, right=True).clamp_(max=sums.shape[1] - 1)


def _narrow(logits: Tensor, sequences: list[Sequence]) -> list[TokenSet]:
    """Sets the logits of the tokens that a sequence may not sample to -inf. Returns the tokens that each has left."""
    allowed = [sequence.matcher.allowed if sequence.matcher else EVERY_TOKEN for sequence in sequences]
    if any(allowed):
        masks = Masks(allowed, torch.arange(len(allowed), device=logits.device))
        logits.masked_fill_(masks.forbidden(0, logits.shape[1]), -math.inf)
    rows = [row for row, sequence in enumerate(sequences) if sequence.request.keeps_the_likeliest]
    if rows:
        logits[rows], kept = _likeliest(logits[rows], [sequences[row].request for row in rows])
        for row, tokens in zip(rows, kept, strict=True):
            allowed[row] = tokens
    return allowed


def _likeliest(logits: Tensor, requests: list[Request]) -> tuple[Tensor, list[TokenSet]]:
    """Keeps each row's top k tokens, and of those the fewest that have top_p of their probability, as vLLM does."""
    vocabulary = logits.shape[1]
    top_ks = [min(request.top_k or vocabulary, vocabulary) for request in requests]
    top_ps = logits.new_tensor([[request.top_p] for request in requests])
    likeliest, tokens = logits.topk(max(top_ks))  # each [rows, ranks]
    ranks = torch.arange(max(top_ks), device=logits.device)
    likeliest.masked_fill_(ranks >= ranks.new_tensor(top_ks)[:, None], -math.inf)
    probabilities = likeliest.softmax(1)
    mass_before = probabilities.cumsum(1) - probabilities
    is_in_the_nucleus = (mass_before < top_ps) | (top_ps == 1)  # rounding can take the mass to 1 too soon
    counts = (is_in_the_nucleus & likeliest.isfinite()).sum(1)
    likeliest.masked_fill_(ranks >= counts[:, None], -math.inf)

    kept_counts = counts.tolist()
    kept_tokens = tokens[:, : max(kept_counts)].cpu().numpy()
    kept = [token_sets.of_ids(row[:count]) for row, count in zip(kept_tokens, kept_counts, strict=True)]
    return torch.full_like(logits, -math.inf).scatter_(1, tokens, likeliest), kept
