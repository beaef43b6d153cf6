"""Lays a step's episodes out as micro-batches. How they are split changes memory, never the gradient.

Each is built when it is asked for, and copied without waiting, so a GPU computes one while the next is packed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo.episode import Episode
from grpo.model.attention import Blocks

# A prompt's token ids, and episodes that complete it.
Family = tuple[list[int], list[Episode]]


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


def packed(families: Sequence[Family], limit: int, model: PreTrainedModel) -> Iterator[MicroBatch]:
    """One row each, with no padding, and one copy of a prompt for all of its completions there."""
    packs: list[list[Family]] = []
    room: list[int] = []
    pieces = [piece for family in families for piece in _pieces(family, limit)]
    for piece in sorted(pieces, key=_size, reverse=True):
        size = _size(piece)
        index = next((index for index, free in enumerate(room) if free >= size), len(packs))
        if index == len(packs):
            packs.append([])
            room.append(limit)
        packs[index].append(piece)
        room[index] -= size
    return (_pack(pack, model.device, model.dtype) for pack in packs)


def padded(families: Sequence[Family], limit: int, model: PreTrainedModel) -> Iterator[MicroBatch]:
    """A row for each episode. The padding is on the right, where no causal model sees it."""
    left = sorted(((prompt, [e]) for prompt, episodes in families for e in episodes), key=_size, reverse=True)
    device = model.device
    while left:
        width = _size(left[0])
        rows, left = left[: max(limit // width, 1)], left[max(limit // width, 1) :]
        input_ids = np.zeros((len(rows), width), dtype=np.int64)
        places = []
        for index, (prompt, (episode,)) in enumerate(rows):
            input_ids[index, : _size(rows[index])] = prompt + episode.token_ids[:-1]
            places.append(index * width + len(prompt) - 1 + np.arange(len(episode.token_ids)))
        inputs = {"input_ids": torch.from_numpy(input_ids).to(device, non_blocking=True)}
        yield _micro_batch(inputs, rows, places, device)


def _size(family: Family) -> int:
    """A completion's last token predicts nothing, so it is no input."""
    prompt, episodes = family
    return len(prompt) + sum(len(episode.token_ids) - 1 for episode in episodes)


def _pieces(family: Family, limit: int) -> Iterator[Family]:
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


def _pack(families: list[Family], device: torch.device, dtype: torch.dtype) -> MicroBatch:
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
    blocks = Blocks(lengths, prefixes, device, dtype)
    inputs = {
        "input_ids": torch.tensor([input_ids]).to(device, non_blocking=True),
        "position_ids": blocks.positions[None],
        "grpo_attention": blocks,
    }
    return _micro_batch(inputs, families, places, device)


def _micro_batch(inputs: dict[str, Any], families: list[Family], places: list[Any], device: torch.device) -> MicroBatch:
    episodes = [episode for _, of_family in families for episode in of_family]
    pairs = sum(
        len(prompt) ** 2 / 2 + sum((len(e.token_ids) - 1) * (len(prompt) + len(e.token_ids) / 2) for e in of_family)
        for prompt, of_family in families
    )
    mask = np.concatenate([episode.mask for episode in episodes])

    def trained(per_episode: list[Any], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(np.concatenate(per_episode)[mask]).to(device, dtype, non_blocking=True)

    return MicroBatch(
        inputs,
        tokens=sum(map(_size, families)),
        pairs=pairs,
        predictors=trained(places, torch.int64),
        targets=trained([episode.token_ids for episode in episodes], torch.int64),
        sampled_logprobs=trained([episode.logprobs for episode in episodes], torch.float32),
        advantages=trained([np.full(len(e.token_ids), e.advantage) for e in episodes], torch.float32),
    )
