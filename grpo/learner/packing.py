"""Lays a step's training samples out as micro-batches. How they are split changes memory, never the gradient.

Each is built when it is asked for, and copied without waiting, so a GPU computes one while the next is packed.
"""

import heapq
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo.model.attention import Blocks
from grpo.types import TrainingSample


class SharedPrefix(NamedTuple):
    """Holds tokens that get no loss, such as a prompt, and the rest of each sample that begins with them."""

    token_ids: list[int]
    suffixes: list[TrainingSample]

    @property
    def size(self) -> int:
        """Returns the number of input tokens. A sample's last token predicts nothing, so it is no input."""
        return len(self.token_ids) + sum(len(suffix.token_ids) - 1 for suffix in self.suffixes)


def share_prefixes(samples: list[TrainingSample]) -> Iterator[SharedPrefix]:
    """Splits off what the samples have in common before the first loss, so that it is computed once."""
    for _, run in itertools.groupby(samples, lambda sample: sample.token_ids[0]):
        alike = list(run)
        prefix = list(os.path.commonprefix([sample.token_ids[: sample.loss_mask.index(True)] for sample in alike]))
        yield SharedPrefix(prefix, [sample.after(len(prefix)) for sample in alike])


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
    samples: Tensor  # numbered from 0
    lengths: Tensor  # the number of such tokens in its sample
    policy_versions: Tensor


@dataclass(frozen=True)
class Packed:
    """Puts a micro-batch in one row, with no padding, and with one copy of each shared prefix."""

    device: torch.device
    dtype: torch.dtype

    def plan(self, prefixes: Sequence[SharedPrefix], limit: int, ranks: int) -> list[list[SharedPrefix]]:
        """Returns as few micro-batches as fit the limit, equally many for each rank.

        Ranks wait for each other in every layer, so the micro-batches are of like size. Some may be empty.
        """
        fair_share = -(-sum(prefix.size for prefix in prefixes) // ranks)
        pieces = [piece for prefix in prefixes for piece in _pieces(prefix, min(limit, fair_share))]
        sized = sorted(((min(piece.size, limit), piece) for piece in pieces), key=lambda pair: -pair[0])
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

    def micro_batch(self, prefixes: list[SharedPrefix]) -> MicroBatch:
        input_ids: list[int] = []
        lengths: list[int] = []
        continued: list[int | None] = []  # for each block, the one before it
        places = []
        for prefix, suffixes in prefixes:
            input_ids += prefix
            prefix_block, prefix_end = len(lengths), len(input_ids) - 1
            lengths.append(len(prefix))
            continued.append(None)
            for suffix in suffixes:
                own = suffix.token_ids[:-1]
                places.append(np.append(prefix_end, len(input_ids) + np.arange(len(own))))
                if own:
                    input_ids += own
                    lengths.append(len(own))
                    continued.append(prefix_block)
        blocks = Blocks(lengths, continued, self.device, self.dtype)
        inputs = {
            "input_ids": torch.tensor([input_ids]).to(self.device, non_blocking=True),
            "position_ids": blocks.positions[None],
            "grpo_attention": blocks,
        }
        return _micro_batch(inputs, prefixes, places, self.device)


@dataclass(frozen=True)
class Padded:
    """Gives each sample a row of its own. The padding is on the right, where no causal model sees it."""

    device: torch.device
    dtype: torch.dtype

    def plan(self, prefixes: Sequence[SharedPrefix], limit: int, ranks: int) -> list[list[SharedPrefix]]:
        left = [SharedPrefix(prefix, [suffix]) for prefix, suffixes in prefixes for suffix in suffixes]
        left.sort(key=lambda row: row.size, reverse=True)
        batches, most_rows = [], -(-len(left) // ranks)
        while left:
            rows = min(max(limit // left[0].size, 1), most_rows)
            batches.append(left[:rows])
            del left[:rows]
        return batches + [[] for _ in range(-len(batches) % ranks)]

    def micro_batch(self, rows: list[SharedPrefix]) -> MicroBatch:
        width = max(row.size for row in rows)
        input_ids = np.zeros((len(rows), width), dtype=np.int64)
        places = []
        for index, (prefix, (suffix,)) in enumerate(rows):
            input_ids[index, : rows[index].size] = prefix + suffix.token_ids[:-1]
            places.append(index * width + len(prefix) - 1 + np.arange(len(suffix.token_ids)))
        inputs = {"input_ids": torch.from_numpy(input_ids).to(self.device, non_blocking=True)}
        return _micro_batch(inputs, rows, places, self.device)


def _pieces(whole: SharedPrefix, limit: int) -> Iterator[SharedPrefix]:
    """Splits the samples into pieces within the limit, each with its own copy of the prefix."""
    piece = SharedPrefix(whole.token_ids, [])
    for suffix in whole.suffixes:
        if piece.suffixes and piece.size + len(suffix.token_ids) - 1 > limit:
            yield piece
            piece = SharedPrefix(whole.token_ids, [])
        piece.suffixes.append(suffix)
    yield piece


def _micro_batch(
    inputs: dict[str, Any], prefixes: list[SharedPrefix], places: list[Any], device: torch.device
) -> MicroBatch:
    samples = [suffix for prefix in prefixes for suffix in prefix.suffixes]
    pairs = sum(
        len(prefix) ** 2 / 2 + sum((len(r.token_ids) - 1) * (len(prefix) + len(r.token_ids) / 2) for r in suffixes)
        for prefix, suffixes in prefixes
    )
    mask = np.concatenate([sample.loss_mask for sample in samples])

    def trained(by_sample: list[Any], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(np.concatenate(by_sample)[mask]).to(device, dtype, non_blocking=True)

    return MicroBatch(
        inputs,
        tokens=sum(prefix.size for prefix in prefixes),
        pairs=pairs,
        predictors=trained(places, torch.int64),
        targets=trained([sample.token_ids for sample in samples], torch.int64),
        sampled_logprobs=trained([sample.logprobs for sample in samples], torch.float32),
        advantages=trained([sample.advantages for sample in samples], torch.float32),
        samples=trained([np.full(len(s.loss_mask), number) for number, s in enumerate(samples)], torch.int64),
        policy_versions=trained([np.full(len(s.loss_mask), s.policy_version) for s in samples], torch.int64),
        lengths=trained([np.full(len(s.loss_mask), sum(s.loss_mask)) for s in samples], torch.int64),
    )
