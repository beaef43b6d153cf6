"""Lets a team of ranks share each micro-batch along its length, as DeepSpeed-Ulysses does (Jacobs et al., 2023).

Every rank of a team has the whole micro-batch, and runs the model on a part of its tokens. Only attention needs the
other tokens. There the ranks exchange what they have, so that each gets all of the tokens for a part of the heads.
Attention itself is that of one rank, with the pack's prefix tree, and a second exchange takes its results back.

Tokens are dealt out in turn, so each rank gets as many of the trained ones, which the output layer is run for.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from grpo.errors import InputError
from grpo.learner.packing import MicroBatch
from grpo.model.attention import Scoring
from grpo.model.packs import Attention
from grpo.model.shape import layers_with_state
from grpo.model.source import Source

# Sends each rank of the team its entry of [ranks, ...], and returns the entries that they have sent to this one.
AllToAll = Callable[[Tensor], Tensor]
Scores = tuple[Tensor, ...]  # each has a number for each trained token


def why_not_for_teams(source: Source, why_not_packed: str | None) -> str | None:
    """Says why a model's tokens may reach each other outside of the attention that a team shares."""
    with_state = layers_with_state(source.config)
    return f"it has {min(with_state)} layers" if with_state else why_not_packed


def not_for_teams(source: Source, why_not: str) -> InputError:
    return InputError(
        f"learner.context_parallel: can't serve {source.name}, a {source.config.model_type} model, as "
        f"{why_not}. Set it to 1. learner.activation_checkpointing and learner.offload_activations save "
        "activations too."
    )


@dataclass(frozen=True)
class _Sizes:
    """Holds what the sizes of a micro-batch's exchanges follow from."""

    tokens: int
    trained_tokens: int


class Team:
    """Stands for the ranks that share each micro-batch with this one. By default, this rank is alone."""

    def __init__(self, size: int = 1, member: int = 0, all_to_all: AllToAll = torch.clone) -> None:
        self.size = size
        self.member = member  # this rank's number in the team
        self.all_to_all = all_to_all
        self._owed: _Sizes | None = None

    def own_places(self, tokens: int) -> Tensor | None:
        """Returns the places in a pack that this rank reads, or None for all. The last token pads a short part."""
        if self.size == 1:
            return None
        turns = torch.arange(math.ceil(tokens / self.size))
        return (turns * self.size + self.member).clamp(max=tokens - 1)

    def score(self, batch: MicroBatch, score: Callable[[MicroBatch], Scores]) -> Scores:
        """Has each rank score its part, and returns the whole micro-batch's scores. Only its own have a gradient.

        So each rank computes the whole loss, whatever that makes of an episode, and their gradients add up to its own.
        """
        places = self.own_places(batch.layout.tokens)
        if places is None:
            return score(batch)
        sizes = self._owed or _Sizes(batch.layout.tokens, len(batch.targets))
        own = np.flatnonzero(batch.predictors_on_the_host % self.size == self.member)
        # A rank that has no trained token scores another's and drops it, so that its backward pass is like theirs.
        scored = own if len(own) else np.zeros(1, np.int64)
        inputs = _inputs_at(places.to(batch.targets.device, non_blocking=True), batch.layout.inputs)
        inputs["grpo_attention"] = _SharedAttention(self, inputs["grpo_attention"], batch.layout.tokens, sizes.tokens)
        part = replace(batch.only(scored), layout=replace(batch.layout, inputs=inputs))
        part = replace(
            part,
            predictors=part.predictors // self.size,
            predictors_on_the_host=part.predictors_on_the_host // self.size,
        )
        scores = [values[: len(own)] for values in score(part)]
        indices = torch.from_numpy(own).to(batch.targets.device, non_blocking=True)
        return self._joined(scores, indices, len(batch.targets), sizes.trained_tokens)

    @contextlib.contextmanager
    def catching_up(self, tokens: int, trained_tokens: int) -> Iterator[None]:
        """Gives the exchanges in the block the sizes that the team waits for, of a micro-batch that broke off here."""
        self._owed = _Sizes(tokens, trained_tokens)
        try:
            yield
        finally:
            self._owed = None

    def exchange(self, sent: Tensor, rows: int) -> Tensor:
        """Takes and returns [ranks, own rows, width]. `rows` travel, which are other than its own only to catch up."""
        received: Tensor = _Exchange.apply(_with_rows(sent, rows), self.all_to_all)  # type: ignore[no-untyped-call]
        return _with_rows(received, sent.shape[1])

    def _joined(self, scores: list[Tensor], indices: Tensor, trained_tokens: int, rows: int) -> Scores:
        """Puts this rank's scores at their indices among those of all ranks."""
        own = torch.stack(scores, dim=1).detach()  # [own trained tokens, scores]
        among_zeros = own.new_zeros(trained_tokens, len(scores)).index_copy_(0, indices, own)
        of_all = self.exchange(among_zeros.expand(self.size, -1, -1), rows).sum(0)
        return tuple(of_all[:, column].index_copy(0, indices, values) for column, values in enumerate(scores))


@dataclass(frozen=True)
class _SharedAttention:
    """Attends for this rank's tokens, with the team's help."""

    team: Team
    of_the_pack: Attention
    tokens: int  # of the whole pack
    tokens_to_exchange: int

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes [1, heads, own tokens, size] and returns [1, own tokens, heads, size], as transformers does."""
        ranks = self.team.size
        heads, own_tokens = query.shape[1:3]
        if scoring.sinks is not None:
            scoring = replace(scoring, sinks=scoring.sinks.view(ranks, -1)[self.team.member])
        query, key, value = self._for_own_heads(query, key, value)
        output = self.of_the_pack(query, key, value, scoring)[0].flatten(1)  # [tokens, own heads * size]
        by_rank = _with_rows(output, own_tokens * ranks).unflatten(0, (own_tokens, ranks)).transpose(0, 1)
        received = self._exchange(by_rank)  # [ranks, own tokens, their heads * size]
        return received.transpose(0, 1).reshape(1, own_tokens, heads, -1)

    def _for_own_heads(self, *parts: Tensor) -> list[Tensor]:
        """Turns each [1, heads, own tokens, size] into [1, own heads, tokens, size], all in one exchange."""
        by_rank = [_heads_by_rank(part[0], self.team.size) for part in parts]
        received = self._exchange(torch.cat(by_rank, dim=2))
        results = []
        for part, piece in zip(parts, received.split([sent.shape[2] for sent in by_rank], dim=2), strict=True):
            in_order = piece.transpose(0, 1).flatten(0, 1)[: self.tokens]  # [tokens, own heads * size]
            results.append(in_order.unflatten(1, (-1, part.shape[-1])).transpose(0, 1)[None])
        return results

    def _exchange(self, sent: Tensor) -> Tensor:
        return self.team.exchange(sent, math.ceil(self.tokens_to_exchange / self.team.size))


class _Exchange(torch.autograd.Function):
    """Is its own backward pass. torch's all-to-all has a gradient too, but `Collectives` could not count that one."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, all_to_all: AllToAll) -> Tensor:
        ctx.all_to_all = all_to_all
        return all_to_all(sent.contiguous())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.all_to_all(gradients[0].contiguous()), None


def _heads_by_rank(part: Tensor, ranks: int) -> Tensor:
    """Turns [heads, tokens, size] into [ranks, tokens, heads for each * size].

    Where the ranks don't divide the key heads, a key head goes to each rank that has some of its query heads.
    """
    heads, tokens, _ = part.shape
    copies = math.lcm(heads, ranks) // heads
    copied = part.transpose(0, 1)[:, :, None].expand(-1, -1, copies, -1)  # [tokens, heads, copies, size]
    return copied.reshape(tokens, ranks, -1).transpose(0, 1)


def _inputs_at(places: Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
    """Cuts each tensor, which is [rows, tokens, ...]. Only positions may be [axes, rows, tokens], as M-RoPE's are."""
    return {
        name: value.index_select(-1 if name == "position_ids" else 1, places) if torch.is_tensor(value) else value
        for name, value in inputs.items()
    }


def _with_rows(values: Tensor, rows: int) -> Tensor:
    """Cuts [..., rows, width] to so many rows, or adds rows of zeros."""
    missing = rows - values.shape[-2]
    return pad(values, (0, 0, 0, missing)) if missing else values
