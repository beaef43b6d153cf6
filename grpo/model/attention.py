"""Computes attention for a pack: one row of tokens, with no padding, in which samples share their prefixes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from grpo.model import flash

# The most scores, for one head of one block, that a mask or plain matrix products may hold for the backward pass.
_MAX_KEPT_SCORES = 1100**2
_STRIP = 256  # the queries that a larger block computes at once
_MAX_PADDING = 1.5  # of a bundle's scores, over those that its blocks need
_KEY_STEP = 16  # a bundle has a multiple of so many keys, since a CPU's kernel is slow on a part of a vector
_MAX_KEPT_KEYS = 2  # for each token of a pack
# A smaller pack keeps torch's own kernel. The newer ones read whole tiles of values, past a block's end, so the NaN by
# which packs.py tries a small pack for leaks could reach the other blocks.
_MIN_TOKENS_FOR_NEWER_KERNELS = 256


@dataclass(frozen=True)
class Scoring:
    """Says how one layer turns queries and keys into attention weights."""

    scale: float | None = None
    window: int | None = None  # a token sees this many tokens, itself included
    cap: float | None = None  # scores become cap * tanh(score / cap), as in Gemma 2
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, which has no value, as in gpt-oss

    @property
    def fits_fused_kernels(self) -> bool:
        return not self.cap and self.sinks is None


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """Computes attention under a mask.

    The query is [batch, key heads, heads for each, queries, size]; key and value are [batch, key heads, keys, size].
    The mask is [batch, 1, 1 or heads for each, queries, keys], is added to the scores, and already holds the window.
    """
    # On CPUs without AMX the fused kernel leaves the bfloat16 instructions unused, and is 3 times slower.
    plain_is_faster = query.is_cpu and query.dtype == torch.bfloat16 and mask.shape[-2:].numel() <= _MAX_KEPT_SCORES
    kernel = _plain if plain_is_faster or not scoring.fits_fused_kernels else _fused
    return kernel(query, key, value, mask, scoring)


def _plain(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    shape = query.shape[:-1]  # [batch, key heads, heads for each, queries]
    scores = (query.flatten(2, 3) @ key.contiguous().mT).view(*shape, -1)
    scale = query.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale
    weights = _weights(scores, mask, scale, scoring)
    return (weights.flatten(2, 3) @ value).view(*shape, -1)


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    shape = query.shape[:-1]
    # Heads that share a key head stand in as more queries, so that keys are neither copied nor read twice.
    mask = mask.expand(-1, -1, shape[2], -1, -1).flatten(2, 3)
    return scaled_dot_product_attention(query.flatten(2, 3), key, value, mask, scale=scoring.scale).reshape(*shape, -1)


def _weights(scores: Tensor, mask: Tensor, scale: float, scoring: Scoring) -> Tensor:
    """Turns scores [batch, key heads, heads for each, queries, keys] into attention weights of that shape."""
    if scoring.cap:
        scores = (scores * (scale / scoring.cap)).tanh()
        scale = scoring.cap
    scores = torch.add(mask, scores, alpha=scale)
    if scoring.sinks is None:
        return scores.softmax(-1)
    sinks = scoring.sinks.to(scores.dtype).view(*scores.shape[1:3], 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns booleans [batch, queries, keys] into the mask that `attend` takes."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)[:, None, None]


@dataclass(frozen=True)
class _Bundle:
    """Holds blocks of like size, padded to the largest by repeating their last token."""

    queries: Tensor  # [blocks, queries]: places in the pack
    keys: Tensor  # [blocks, keys]
    lengths: list[tuple[int, int]]  # for each block, of its prefix and of all that it sees


class Blocks:
    """Splits a pack into blocks of tokens, each of which attends to its prefix, if it has one, and causally to itself.

    A mask over the whole pack would compute the scores of unrelated blocks too, and undo the gain of sharing.
    """

    def __init__(self, lengths: Sequence[int], prefixes: Sequence[int], device: torch.device, dtype: torch.dtype):
        """Takes each block's length and its prefix's. The prefix is the start of what the block before it sees."""
        self._device = device
        self._dtype = dtype
        # For each block, the places in the pack of its own tokens, and of all that it sees: its prefix, then its own.
        self._own = list(torch.arange(sum(lengths)).split(list(lengths)))
        self._seen: list[Tensor] = []
        for own, prefix in zip(self._own, prefixes, strict=True):
            self._seen.append(torch.cat([self._seen[-1][:prefix], own]) if prefix else own)
        positions = [torch.arange(len(seen))[-len(own) :] for own, seen in zip(self._own, self._seen, strict=True)]
        self.positions = torch.cat(positions).to(device, non_blocking=True)
        self._longest = max(map(len, self._seen))
        self._masks: dict[tuple[int, int | None, int], Tensor] = {}  # by bundle, window and heads for each key head
        # The meta device stands for a GPU in the estimate of memory.
        self._flash = device.type != "cpu" and dtype == torch.bfloat16
        self._last_seen: Tensor | None = None  # for each token, the last position that it sees, if not its own

    @property
    def whole_blocks(self) -> Tensor:
        """Returns the places in the pack of each block's prefix and own tokens, one block after the other."""
        return torch.cat(self._seen).to(self._device, non_blocking=True)

    def running_sum(self, values: Tensor) -> Tensor:
        """Takes a value for each token, and returns for each the sum over those that it follows, and itself."""
        return torch.cat([values[seen].cumsum(0)[-len(own) :] for own, seen in zip(self._own, self._seen, strict=True)])

    def see_each_other(self, is_image: Tensor) -> None:
        """Has each image's tokens attend to all of that image, as in Gemma 3."""
        is_joined = torch.cat([is_image[:-1] & is_image[1:], is_image.new_zeros(1)])  # to the next token
        ends = (~is_joined).nonzero()[:, 0]  # the places of each image's last token, and of each token of text
        next_end = ends[torch.searchsorted(ends, torch.arange(len(is_image)))]  # [tokens]
        self._last_seen = self.positions[next_end]
        self._flash = False  # its mask can only be causal

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes [1, heads, tokens, size] and returns [1, tokens, heads, size], as transformers does."""
        # The backward pass of `part[0]` would copy the gradient.
        query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
        kernel = self._flash_kernel(query, value, scoring)
        if kernel:
            return self._by_flash(kernel, query, key, value, scoring)[None]
        return self._by_bundles(query, key, value, scoring)[None]

    def _flash_kernel(self, query: Tensor, value: Tensor, scoring: Scoring) -> flash.Kernel | None:
        if not self._flash:
            return None
        tokens, heads, size = query.shape
        _, key_heads, value_size = value.shape
        traits = (bool(scoring.window), bool(scoring.cap), scoring.sinks is not None)
        layer = flash.LayerKind(heads, key_heads, size, value_size, *traits)
        if tokens < _MIN_TOKENS_FOR_NEWER_KERNELS:
            return flash.built_in_kernel(layer)
        return flash.best_kernel(layer, query.device)

    def _by_flash(self, kernel: flash.Kernel, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Attends in one call of the GPU's kernel. It takes and returns [tokens, heads, size]."""
        seen, spans = self._flash_layout
        options = flash.Options(scoring.scale, self._window(scoring), scoring.cap, scoring.sinks)

        def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if len(seen) > len(key):  # the kernel needs a copy of a prefix for each block that sees it
                key = key[seen]
                value = value[seen]
            return kernel(query.contiguous(), key.contiguous(), value.contiguous(), spans, options)

        if len(seen) <= _MAX_KEPT_KEYS * len(query):
            return attention(query, key, value)
        # The kernel would keep each completion's copy of a long prompt for the backward pass, in every layer.
        return checkpoint(attention, query, key, value, use_reentrant=False, preserve_rng_state=False)  # type: ignore[no-any-return]

    def _by_bundles(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Attends in a masked batch for each bundle. It takes and returns [tokens, heads, size]."""
        bundles, places = self._bundles
        by_key_head = query.unflatten(1, (key.shape[1], -1))  # [tokens, key heads, heads for each, size]
        queries = _gather(by_key_head, [bundle.queries for bundle in bundles])
        key_places = [bundle.keys for bundle in bundles]
        keys = _gather(key, key_places)
        values = _gather(value, key_places)
        # From [blocks, key heads, heads for each, queries, size] to [blocks * queries, heads, size].
        outputs = [
            self._by_bundle(index, q, k, v, scoring).movedim(-2, 1).flatten(0, 1).flatten(1, 2)
            for index, (q, k, v) in enumerate(zip(queries, keys, values, strict=True))
        ]
        return torch.cat(outputs).index_select(0, places)

    def _by_bundle(self, index: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes and returns the shapes of `attend`."""
        bundle = self._bundles[0][index]
        heads_for_each, queries = query.shape[2:4]
        keys = key.shape[2]
        if queries * keys > _MAX_KEPT_SCORES:
            return self._by_strips(bundle, query, key, value, scoring)
        window = self._window(scoring)
        kind = (index, window, heads_for_each)
        if kind not in self._masks:  # with a copy for each head, which each layer would otherwise make and keep
            mask = self._mask(bundle.queries, slice(0, keys), window)
            self._masks[kind] = mask.expand(-1, -1, heads_for_each, -1, -1).contiguous()
        return attend(query, key, value, self._masks[kind], scoring)

    def _by_strips(self, bundle: _Bundle, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Attends for a few queries at a time, and again in the backward pass, so memory grows only with the length."""
        window = self._window(scoring)
        kernel = _fused if scoring.fits_fused_kernels else _plain

        def strip(places: Tensor, seen: slice, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Any:
            return kernel(query, key, value, self._mask(places, seen, window), replace(scoring, sinks=sinks))

        # The estimate of memory runs only the last strip, which sees the most keys.
        first = max(query.shape[3] - _STRIP, 0) if query.is_meta else 0
        computed = query[:, :, :, first:] if first else query
        outputs = [query.new_empty(*query.shape[:3], first, value.shape[-1])]
        for number, queries in enumerate(computed.split(_STRIP, dim=3)):
            own = slice(first + number * _STRIP, first + (number + 1) * _STRIP)
            seen = self._seen_by(bundle, own, window)
            work = partial(strip, bundle.queries[:, own], seen)
            if any(part.requires_grad for part in (query, key, value)):
                # Reentrant, as the estimate of memory does not take the same steps the second time.
                work = partial(checkpoint, work, use_reentrant=True, preserve_rng_state=False)
            outputs.append(work(queries, key[:, :, seen], value[:, :, seen], scoring.sinks))
        return torch.cat(outputs, dim=3)

    def _seen_by(self, bundle: _Bundle, queries: slice, window: int | None) -> slice:
        """Returns the keys that these of a bundle's queries may see."""
        # A query that pads a block has the position of the block's last token.
        earliest = min(min(prefix + queries.start, seen - 1) for prefix, seen in bundle.lengths)
        latest = max(min(prefix + queries.stop, seen) for prefix, seen in bundle.lengths)
        first = max(earliest - window + 1, 0) if window else 0
        return slice(first, latest if self._last_seen is None else bundle.keys.shape[1])

    def _window(self, scoring: Scoring) -> int | None:
        """Returns the layer's window, unless it hides nothing in this pack."""
        return scoring.window if scoring.window and scoring.window < self._longest else None

    def _mask(self, places: Tensor, seen: slice, window: int | None) -> Tensor:
        """Takes the queries' places in the pack, as [blocks, queries], and the range of their blocks' keys."""
        # These are all positions, since a key's index in its block is its position.
        keys = torch.arange(seen.start, seen.stop, device=self._device)  # [keys]
        queries = self.positions[places]  # [blocks, queries]
        last_seen = queries if self._last_seen is None else self._last_seen[places]
        allowed = keys <= last_seen[:, :, None]  # [blocks, queries, keys]
        if window:
            allowed &= keys > queries[:, :, None] - window
        return additive_mask(allowed, self._dtype)

    @cached_property
    def _flash_layout(self) -> tuple[Tensor, flash.Spans]:
        """Returns the places in the pack of the tokens that each block sees, and the blocks in the kernel's terms."""
        own = [len(block) for block in self._own]
        seen = [len(block) for block in self._seen]
        query_starts = self._starts(own)
        key_starts = self._starts(seen)
        return self.whole_blocks, flash.Spans(query_starts, key_starts, max(own), max(seen))

    def _starts(self, lengths: list[int]) -> Tensor:
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return starts.to(self._device, non_blocking=True)

    @cached_property
    def _bundles(self) -> tuple[list[_Bundle], Tensor]:
        """Returns the bundles, and where each token of the pack is among their outputs."""
        bundles = []
        places = torch.empty(len(self.positions), dtype=torch.int64)
        offset = 0
        sizes = [(len(own), len(seen)) for own, seen in zip(self._own, self._seen, strict=True)]
        for members in _alike(sizes):
            queries = _padded([self._own[index] for index in members])
            keys = _padded([self._seen[index] for index in members], _KEY_STEP)
            for index in members:
                places[self._own[index]] = offset + torch.arange(len(self._own[index]))
                offset += queries.shape[1]
            queries, keys = (part.to(self._device, non_blocking=True) for part in (queries, keys))
            lengths = [(seen - own, seen) for own, seen in map(sizes.__getitem__, members)]
            bundles.append(_Bundle(queries, keys, lengths))
        return bundles, places.to(self._device, non_blocking=True)


def _gather(tokens: Tensor, indices: list[Tensor]) -> list[Tensor]:
    """Returns [blocks, heads..., n, size] for each index [blocks, n]. It gathers once, as each backward is costly."""
    gathered = tokens.index_select(0, torch.cat([index.flatten() for index in indices]))
    parts = gathered.split([index.numel() for index in indices])
    return [part.unflatten(0, index.shape).movedim(1, -2) for part, index in zip(parts, indices, strict=True)]


def _padded(blocks: list[Tensor], multiple: int = 1) -> Tensor:
    """Stacks the blocks, and pads each to one length, which is a `multiple`, by repeating its last entry."""
    longest = max(map(len, blocks))
    steps = torch.arange(math.ceil(longest / multiple) * multiple)
    return torch.stack([block[steps.clamp(max=len(block) - 1)] for block in blocks])


def _alike(sizes: list[tuple[int, int]]) -> list[list[int]]:
    """Sorts blocks, given as (queries, keys), into few groups that need little padding."""
    groups: list[list[int]] = []
    # Of the last group: the size that its blocks are padded to, and the scores that they need without padding.
    queries = keys = needed = 0
    largest_first = sorted(range(len(sizes)), key=lambda index: sizes[index][0] * sizes[index][1], reverse=True)
    for index in largest_first:
        own, seen = sizes[index]
        queries = max(queries, own)
        keys = max(keys, seen)
        needed += own * seen
        if not groups or (len(groups[-1]) + 1) * queries * keys > _MAX_PADDING * needed:
            groups.append([])
            queries = own
            keys = seen
            needed = own * seen
        groups[-1].append(index)
    return groups
