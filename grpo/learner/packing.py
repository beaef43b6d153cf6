"""Lays a step's episodes out as micro-batches. How they are split changes memory, never the gradient.

Each is built when it is asked for, and copied without waiting, so a GPU computes one while the next is packed.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo.model.attention import Blocks
from grpo.types import Episode

# A prompt's token ids, and episodes that complete it.
SharedPrefix = tuple[list[int], list[Episode]]


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Any]  # for the model's call
    tokens: int  # without padding
    pairs: float  # of a token and one that it attends to
    # The rest has an entry for each token that gets a loss.
    predictors: Tensor  # the place, in the flattened input, whose output predicts the token
    targets: Tensor
    sampled_logprobs: Tensor
    advantages: Tensor
    episodes: Tensor  # numbered from 0
    lengths: Tensor  # the number of such tokens in its episode


@dataclass(frozen=True)
class Packed:
    """One row, with no padding, and one copy of a prompt for all of its completions there."""

    device: torch.device
    dtype: torch.dtype

    def plan(self, families: Sequence[SharedPrefix], limit: int, ranks: int) -> list[list[SharedPrefix]]:
        """As few rounds as fit, each with a micro-batch for each rank. Ranks wait for each other in every layer,
        so the micro-batches are of like size; some may be empty."""
        fair_share = -(-sum(size_of(family) for family in families if family[1]) // ranks)
        pieces = [piece for family in families for piece in _pieces(family, min(limit, fair_share))]
        sized = sorted(((min(size_of(piece), limit), piece) for piece in pieces), key=lambda pair: -pair[0])
        for rounds in itertools.count(-(-sum(size for size, _ in sized) // (limit * ranks))):
            batches: list[list[SharedPrefix]] = [[] for _ in range(rounds * ranks)]
            loads = [(0, index) for index in range(len(batches))]
            for size, piece in sized:
                load, index = loads[0]
                heapq.heapreplace(loads, (load + size, index))
                batches[index].append(piece)
            if max(loads)[0] <= limit:
                break
        return [batches[index] for _, index in sorted(loads, reverse=True)]

    def micro_batch(self, families: list[SharedPrefix]) -> MicroBatch:
        input_ids: list[int] = []
        lengths: list[int] = []
        prefixes: list[int | None] = []
        places = []
        for prompt, episodes in families:
            input_ids += prompt
            prompt_block, prompt_end = len(lengths), len(input_ids) - 1
            lengths.append(len(prompt))
            prefixes.append(None)
            for episode in episodes:
                own = episode.token_ids[:-1]
                places.append(np.append(prompt_end, len(input_ids) + np.arange(len(own))))
                if own:
                    input_ids += own
                    lengths.append(len(own))
                    prefixes.append(prompt_block)
        blocks = Blocks(lengths, prefixes, self.device, self.dtype)
        inputs = {
            "input_ids": torch.tensor([input_ids]).to(self.device, non_blocking=True),
            "position_ids": blocks.positions[None],
            "grpo_attention": blocks,
        }
        return _micro_batch(inputs, families, places, self.device)


@dataclass(frozen=True)
class Padded:
    """A row for each episode. The padding is on the right, where no causal model sees it."""

    device: torch.device
    dtype: torch.dtype

    def plan(self, families: Sequence[SharedPrefix], limit: int, ranks: int) -> list[list[SharedPrefix]]:
        left = sorted(((prompt, [e]) for prompt, episodes in families for e in episodes), key=size_of, reverse=True)
        batches, most_rows = [], -(-len(left) // ranks)
        while left:
            rows = min(max(limit // size_of(left[0]), 1), most_rows)
            batches.append(left[:rows])
            del left[:rows]
        return batches + [[] for _ in range(-len(batches) % ranks)]

    def micro_batch(self, families: list[SharedPrefix]) -> MicroBatch:
        width = max(map(size_of, families))
        input_ids = np.zeros((len(families), width), dtype=np.int64)
        places = []
        for index, (prompt, (episode,)) in enumerate(families):
            input_ids[index, : size_of(families[index])] = prompt + episode.token_ids[:-1]
            places.append(index * width + len(prompt) - 1 + np.arange(len(episode.token_ids)))
        inputs = {"input_ids": torch.from_numpy(input_ids).to(self.device, non_blocking=True)}
        return _micro_batch(inputs, families, places, self.device)


def size_of(family: SharedPrefix) -> int:
    """Returns the number of input tokens. A completion's last token predicts nothing, so it is none."""
    prompt, episodes = family
    return len(prompt) + sum(len(episode.token_ids) - 1 for episode in episodes)


def _pieces(family: SharedPrefix, limit: int) -> Iterator[SharedPrefix]:
    prompt, episodes = family
    piece: list[Episode] = []
    size = len(prompt)
    for episode in episodes:
        if piece and size + len(episode.token_ids) - 1 > limit:
            yield prompt, piece
            piece, size = [], len(prompt)
        piece.append(episode)
        size += len(episode.token_ids) - 1
    if piece:
        yield prompt, piece


def _micro_batch(
    inputs: dict[str, Any], families: list[SharedPrefix], places: list[Any], device: torch.device
) -> MicroBatch:
    episodes = [episode for _, of_family in families for episode in of_family]
    pairs = sum(
        len(prompt) ** 2 / 2 + sum((len(e.token_ids) - 1) * (len(prompt) + len(e.token_ids) / 2) for e in of_family)
        for prompt, of_family in families
    )
    mask = np.concatenate([episode.mask for episode in episodes])

    def trained(per_episode: list[Any], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(np.concatenate(per_episode)[mask]).to(device, dtype, non_blocking=True)

    def of_episode(values: Sequence[float], dtype: torch.dtype) -> Tensor:
        return trained([np.full(len(e.mask), value) for e, value in zip(episodes, values, strict=True)], dtype)

    return MicroBatch(
        inputs,
        tokens=sum(map(size_of, families)),
        pairs=pairs,
        predictors=trained(places, torch.int64),
        targets=trained([episode.token_ids for episode in episodes], torch.int64),
        sampled_logprobs=trained([episode.logprobs for episode in episodes], torch.float32),
        advantages=of_episode([episode.advantage for episode in episodes], torch.float32),
        episodes=of_episode(range(len(episodes)), torch.int64),
        lengths=of_episode([sum(episode.mask) for episode in episodes], torch.int64),
    )
