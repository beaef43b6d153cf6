"""Computes attention for the new tokens of prompts. Each prompt reads its history where that lies, in its slot."""

import itertools

import torch
from torch import Tensor

from grpo.generator.embedded.kv_cache import SPAN_STEP, KVCache, Placement, whole_spans
from grpo.model.attention import Blocks, Scoring, additive_mask, attend

_STRIP = 256  # the queries that attend at once, so that a long prompt's mask and scores stay small


class Prefill(Blocks):
    """Is the attention of one pass over a pack, in which each block is the part of a prompt that is not known."""

    def __init__(self, cache: KVCache, placements: list[Placement], dtype: torch.dtype) -> None:
        device = cache.owners.device
        self.lengths = [placement.slot.used - placement.known for placement in placements]
        super().__init__(self.lengths, [0] * len(placements), device, dtype)
        self._cache = cache
        self._prompts = [_Prompt(placement, device, dtype) for placement in placements]
        self._layers = itertools.count()

    def see_each_other(self, is_image: Tensor) -> None:
        for prompt, own in zip(self._prompts, is_image.split(self.lengths), strict=True):
            prompt.see_each_other(own)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes [1, heads, tokens, size] and returns [1, tokens, heads, size]."""
        layer = next(self._layers)
        keys, values = self._cache.layer(layer, key, value)
        by_key_head = query.unflatten(1, (key.shape[1], -1))  # [1, key heads, heads for each, tokens, size]
        pieces = [part.split(self.lengths, dim=-2) for part in (by_key_head, key, value)]
        outputs = []
        # In order, since a prompt may copy from the slot of one before it.
        for prompt, queries, new_keys, new_values in zip(self._prompts, *pieces, strict=True):
            placement = prompt.placement
            row = slice(placement.slot.index, placement.slot.index + 1)
            new = slice(placement.known, placement.slot.used)
            self._cache.copy_known(placement, layer)
            keys[row, :, new] = new_keys
            values[row, :, new] = new_values
            outputs += prompt.attend(queries, keys[row], values[row], scoring)
        return torch.cat([output.movedim(3, 1) for output in outputs], dim=1).flatten(2, 3)


class _Prompt:
    """Knows which entries of its slot each new token of a prompt sees. An entry's column is its position."""

    def __init__(self, placement: Placement, device: torch.device, dtype: torch.dtype) -> None:
        self.placement = placement
        self._device = device
        self._dtype = dtype
        self._positions = torch.arange(placement.known, placement.slot.used)
        self._last_seen = self._positions
        # The layers share a short prompt's masks, with and without a window. A long one's are too large to keep.
        self._masks: dict[tuple[int, int | None], tuple[slice, Tensor]] = {}

    def see_each_other(self, is_image: Tensor) -> None:
        """Has each image's tokens attend to all of that image, as in Gemma 3."""
        _, lengths = is_image.unique_consecutive(return_counts=True)  # of text and of images, by turns
        ends = self._positions[lengths.cumsum(0) - 1].repeat_interleave(lengths)
        self._last_seen = ends.where(is_image, self._positions)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> list[Tensor]:
        """Takes the shapes of `attend`, with the whole slot. Returns the output of each strip of the queries."""
        outputs = []
        for number, queries in enumerate(query.split(_STRIP, dim=3)):
            kind = (number, scoring.window)
            seen, mask = self._masks.get(kind) or self._seen_by(*kind)
            if len(self._positions) <= _STRIP:
                self._masks[kind] = (seen, mask)
            outputs.append(attend(queries, keys[:, :, seen], values[:, :, seen], mask, scoring))
        return outputs

    def _seen_by(self, strip: int, window: int | None) -> tuple[slice, Tensor]:
        """Returns the entries that a strip of the queries reads, and its mask over them."""
        own = slice(strip * _STRIP, (strip + 1) * _STRIP)
        positions = self._positions[own, None]  # [queries, 1]
        last_seen = self._last_seen[own, None]
        earliest = max(int(positions[0]) - window + 1, 0) if window else 0
        seen = slice(earliest - earliest % SPAN_STEP, whole_spans(int(last_seen[-1]) + 1))
        columns = torch.arange(seen.start, seen.stop, device=self._device)
        allowed = columns <= last_seen.to(self._device, non_blocking=True)  # [queries, keys]
        if window:
            allowed &= columns > positions.to(self._device, non_blocking=True) - window
        return seen, additive_mask(allowed[None], self._dtype)
