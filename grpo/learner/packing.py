"""Lays a step's training samples out as micro-batches. How they are split changes memory, never the gradient.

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
from grpo.types import TrainingSample, shared_length

Samples = list[TrainingSample]


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Any]  # for the model's call
    flat_ids: list[int]  # its `input_ids`, which here still have their images
    tokens: int  # without padding
    pairs: float  # of a token and one that it attends to
    temperature: float | None  # which its samples share
    # The rest has an entry for each token that gets a loss, in the order of the samples.
    predictors: Tensor  # the place, in the flattened input, whose output predicts the token
    targets: Tensor
    sampled_logprobs: Tensor
    proximal_logprobs: Tensor | None
    advantages: Tensor
    samples: Tensor  # numbered from 0
    lengths: Tensor  # the number of such tokens in its sample
    episode_lengths: Tensor  # and in its episode
    episode_log_ratios: Tensor  # NaN unless the sample brings one
    policy_versions: Tensor


@dataclass(frozen=True)
class Packed:
    """Puts a micro-batch in one row, with no padding, as a prefix tree: tokens that samples begin with stand once."""

    device: torch.device
    dtype: torch.dtype

    def plan(self, groups: Sequence[Samples], limit: int, ranks: int) -> list[Samples]:
        """Returns as few micro-batches as fit the limit, equally many for each rank.

        Ranks wait for each other in every layer, so the micro-batches are of like size. Some may be empty.
        """
        trees = [list(_depth_first(group)) for group in groups if group]
        # What all samples begin with, such as a system prompt, is in every micro-batch once. The rest is shared out.
        ends = [_inputs(tree[end][0]) for tree in trees for end in (0, -1)]
        trunk = shared_length(min(ends), max(ends))
        room = max(limit - trunk, 1)
        total = sum(len(sample.token_ids) - 1 - max(shared, trunk) for tree in trees for sample, shared in tree)
        pieces = [piece for tree in trees for piece in _pieces(tree, trunk, min(room, -(-total // ranks)))]
        sized = sorted(((min(size, room), piece) for size, piece in pieces), key=lambda pair: -pair[0])
        for rounds in itertools.count(-(-sum(size for size, _ in sized) // (room * ranks))):
            batches: list[Samples] = [[] for _ in range(rounds * ranks)]
            loads = [(0, index) for index in range(len(batches))]
            for size, piece in sized:
                load, index = loads[0]
                heapq.heapreplace(loads, (load + size, index))
                batches[index] += piece
            if max(loads)[0] <= room:
                break
        return [batches[index] for _, index in sorted(loads, reverse=True)]

    def size(self, samples: Samples) -> int:
        """Returns the number of tokens that the model reads."""
        return sum(len(sample.token_ids) - 1 - shared for sample, shared in _depth_first(samples))

    def micro_batch(self, samples: Samples) -> MicroBatch:
        input_ids: list[int] = []
        lengths, prefixes, places, path, pairs = [], [], {}, np.arange(0), 0.0
        for sample, shared in _depth_first(samples):
            if own := sample.token_ids[shared:-1]:
                path = np.append(path[:shared], len(input_ids) + np.arange(len(own)))
                input_ids += own
                lengths.append(len(own))
                prefixes.append(shared)
                pairs += len(own) * (shared + len(own) / 2)
            places[id(sample)] = path
        blocks = Blocks(lengths, prefixes, self.device, self.dtype)
        inputs = {
            "input_ids": torch.tensor([input_ids]).to(self.device, non_blocking=True),
            "position_ids": blocks.positions[None],
            "grpo_attention": blocks,
        }
        return _micro_batch(
            inputs, input_ids, len(input_ids), pairs, samples, [places[id(s)] for s in samples], self.device
        )


@dataclass(frozen=True)
class Padded:
    """Gives each sample a row of its own. The padding is on the right, where no causal model sees it."""

    device: torch.device
    dtype: torch.dtype

    def plan(self, groups: Sequence[Samples], limit: int, ranks: int) -> list[Samples]:
        left = sorted(itertools.chain(*groups), key=lambda sample: len(sample.token_ids), reverse=True)
        batches, most_rows = [], -(-len(left) // ranks)
        while left:
            rows = min(max(limit // self.size(left[:1]), 1), most_rows)
            batches.append(left[:rows])
            del left[:rows]
        return batches + [[] for _ in range(-len(batches) % ranks)]

    def size(self, samples: Samples) -> int:
        return sum(len(sample.token_ids) - 1 for sample in samples)

    def micro_batch(self, samples: Samples) -> MicroBatch:
        rows = [_inputs(sample) for sample in samples]
        width = max(map(len, rows))
        flat = [token for row in rows for token in row + [0] * (width - len(row))]
        places = [index * width + np.arange(len(row)) for index, row in enumerate(rows)]
        inputs = {"input_ids": torch.tensor(flat).view(-1, width).to(self.device, non_blocking=True)}
        pairs = sum(len(row) ** 2 / 2 for row in rows)
        return _micro_batch(inputs, flat, self.size(samples), pairs, samples, places, self.device)


def plan(packer: Packed | Padded, groups: Sequence[Samples], limit: int, ranks: int) -> list[Samples]:
    """Returns the micro-batches. Each has one temperature, and in a mix of tasks there may be several."""
    by_temperature: dict[float | None, list[Samples]] = {}
    for group in filter(None, groups):
        by_temperature.setdefault(group[0].temperature, []).append(group)
    return [batch for alike in by_temperature.values() for batch in packer.plan(alike, limit, ranks)]


def _inputs(sample: TrainingSample) -> list[int]:
    """Returns the tokens that the model reads. The last one predicts nothing."""
    return sample.token_ids[:-1]


def _depth_first(samples: Samples) -> Iterator[tuple[TrainingSample, int]]:
    """Walks the samples' prefix tree. Yields each sample, and how many of its inputs an earlier one has too."""
    last: list[int] = []
    for sample in sorted(samples, key=_inputs):  # so that none shares more with it than the one before it
        yield sample, shared_length(last, inputs := _inputs(sample))
        last = inputs


def _pieces(tree: list[tuple[TrainingSample, int]], trunk: int, limit: int) -> Iterator[tuple[int, Samples]]:
    """Cuts a tree into pieces within the limit, and yields each with its size. The trunk's tokens don't count."""
    size, piece = 0, Samples()
    for sample, shared in tree:
        length = len(sample.token_ids) - 1
        if piece and size + max(length - shared, 1) > limit:
            yield size, piece
            size, piece = 0, []
        size += max(length - (shared if piece else trunk), 1)  # so that a limit of 1 parts even equal samples
        piece.append(sample)
    yield size, piece


def _micro_batch(
    inputs: dict[str, Any],
    flat_ids: list[int],
    tokens: int,
    pairs: float,
    samples: Samples,
    places: list[Any],
    device: torch.device,
) -> MicroBatch:
    """Takes in `places` where each sample's inputs are in the flattened input."""
    trained = [np.flatnonzero(sample.loss_mask) for sample in samples]

    def joined(parts: Any, dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(np.concatenate(list(parts))).to(device, dtype, non_blocking=True)

    def by_token(rows: Any, dtype: torch.dtype) -> Tensor:
        return joined((np.array(row[at[0] :])[at - at[0]] for row, at in zip(rows, trained, strict=True)), dtype)

    def by_sample(values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return joined(map(np.full, map(len, trained), values), dtype)

    proximal = [sample.proximal_logprobs for sample in samples]
    return MicroBatch(
        inputs,
        flat_ids,
        tokens,
        pairs,
        samples[0].temperature,
        predictors=joined((path[at - 1] for path, at in zip(places, trained, strict=True)), torch.int64),
        targets=by_token((sample.token_ids for sample in samples), torch.int64),
        sampled_logprobs=by_token((sample.logprobs for sample in samples), torch.float32),
        proximal_logprobs=joined(proximal, torch.float32) if all(proximal) else None,
        advantages=by_token((sample.advantages for sample in samples), torch.float32),
        samples=by_sample(range(len(samples))),
        lengths=by_sample(map(len, trained)),
        episode_lengths=by_sample(s.episode_tokens or len(at) for s, at in zip(samples, trained, strict=True)),
        episode_log_ratios=by_sample((sample.episode_log_ratio for sample in samples), torch.float32),
        policy_versions=by_sample(sample.policy_version for sample in samples),
    )
