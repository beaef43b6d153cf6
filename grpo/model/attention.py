"""Computes attention for a pack: one row of tokens, with no padding, in which samples share their prefixes."""

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

# The most scores, for one head of one block, that plain matrix products may hold for the backward pass.
_MAX_PLAIN_SCORES = 1100**2
_MAX_PADDING = 1.5  # of a bundle's scores, over those that its blocks need
_MAX_KEPT_KEYS = 2  # for each token of a pack
_MAX_FLASH_HEAD_SIZE = 256
# torch 2.11 lacks this option, and needs a copy of the keys for each query head.
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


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
    The mask is [batch, 1, 1, queries, keys], is added to the scores, and already holds the window.
    """
    shape = query.shape[:-1]
    # On CPUs without AMX the fused kernel leaves the bfloat16 instructions unused, and is 3 times slower.
    plain_is_faster = query.is_cpu and query.dtype == torch.bfloat16 and mask[0].numel() <= _MAX_PLAIN_SCORES
    if plain_is_faster or not scoring.fits_fused_kernels:
        scores = (query.flatten(2, 3) @ key.contiguous().mT).view(*shape, -1)
        weights = _weights(scores, mask, query.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale, scoring)
        return (weights.flatten(2, 3) @ value).view(*shape, -1)
    # Heads that share a key head stand in as more queries, so that keys are neither copied nor read twice.
    mask = mask.expand(-1, -1, shape[2], -1, -1).flatten(2, 3)
    return scaled_dot_product_attention(query.flatten(2, 3), key, value, mask, scale=scoring.scale).reshape(*shape, -1)


def _weights(scores: Tensor, mask: Tensor, scale: float, scoring: Scoring) -> Tensor:
    if scoring.cap:
        scores, scale = (scores * (scale / scoring.cap)).tanh(), scoring.cap
    scores = torch.add(mask, scores, alpha=scale)
    if scoring.sinks is None:
        return scores.softmax(-1)
    sinks = scoring.sinks.to(scores.dtype).view(*scores.shape[1:3], 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)[:, None, None]


@dataclass(frozen=True)
class _Bundle:
    """Holds blocks of like size, padded to the largest by repeating their last token."""

    queries: Tensor  # [blocks, queries]: places in the pack
    keys: Tensor  # [blocks, keys]


class Blocks:
    """Splits a pack into blocks of tokens, each of which attends to its prefix, if it has one, and causally to itself.

    A mask over the whole pack would compute the scores of unrelated blocks too, and undo the gain of sharing.
    """

    def __init__(self, lengths: Sequence[int], prefixes: Sequence[int], device: torch.device, dtype: torch.dtype):
        """Takes each block's length and its prefix's. The prefix is the start of what the block before it sees."""
        self._device, self._dtype = device, dtype
        self._own, self._seen = list(torch.arange(sum(lengths)).split(list(lengths))), list[Tensor]()
        for own, prefix in zip(self._own, prefixes, strict=True):
            self._seen.append(torch.cat([self._seen[-1][:prefix], own]) if prefix else own)
        positions = [torch.arange(len(seen))[-len(own) :] for own, seen in zip(self._own, self._seen, strict=True)]
        self.positions = torch.cat(positions).to(device, non_blocking=True)
        self._longest = max(map(len, self._seen))
        self._masks: dict[int | None, list[Tensor]] = {}  # of the bundles, by window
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
        ends = (~is_joined).nonzero()[:, 0]
        self._last_seen = self.positions[ends[torch.searchsorted(ends, torch.arange(len(is_image)))]]
        self._flash = False  # its mask can only be causal

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes [1, heads, tokens, size] and returns [1, tokens, heads, size], as transformers does."""
        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
        size = query.shape[-1]
        fits = scoring.fits_fused_kernels and size % 8 == 0 and value.shape[-1] <= size <= _MAX_FLASH_HEAD_SIZE
        return (self._by_flash if self._flash and fits else self._by_bundles)(query, key, value, scoring)[None]

    def _by_flash(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        (seen, *layout), window = self._flash_layout, self._window(scoring)
        options = {"scale": scoring.scale, "window_size": (window - 1 if window else -1, 0), **_GROUPED_HEADS}

        def flash(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            size = value.shape[-1]
            if size < key.shape[-1]:  # MLA's values are narrower than its keys, and the kernel takes one size
                value = pad(value, (0, key.shape[-1] - size))
            key, value = (part[seen] if len(seen) > len(part) else part.contiguous() for part in (key, value))
            if not _GROUPED_HEADS:
                key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
            # Flash attention aligns its causal mask and its window to the end of the keys, as a prefix needs.
            return varlen_attn(query.contiguous(), key, value, *layout, **options)[..., :size]  # type: ignore[arg-type,call-overload]

        if len(seen) <= _MAX_KEPT_KEYS * len(query):
            return flash(query, key, value)
        # The kernel would keep each completion's copy of a long prompt for the backward pass, in every layer.
        return checkpoint(flash, query, key, value, use_reentrant=False, preserve_rng_state=False)  # type: ignore[no-any-return]

    def _by_bundles(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        bundles, places = self._bundles
        if (window := self._window(scoring)) not in self._masks:
            self._masks[window] = [self._mask(bundle, window) for bundle in bundles]
        queries = _gather(query.unflatten(1, (key.shape[1], -1)), [bundle.queries for bundle in bundles])
        keys, values = (_gather(part, [bundle.keys for bundle in bundles]) for part in (key, value))
        outputs = [
            attend(q, k, v, mask, scoring).movedim(-2, 1).flatten(0, 1).flatten(1, 2)
            for q, k, v, mask in zip(queries, keys, values, self._masks[window], strict=True)
        ]
        return torch.cat(outputs).index_select(0, places)

    def _window(self, scoring: Scoring) -> int | None:
        """Returns the layer's window, unless it hides nothing in this pack."""
        return scoring.window if scoring.window and scoring.window < self._longest else None

    def _mask(self, bundle: _Bundle, window: int | None) -> Tensor:
        # A key's index in its block is its position.
        keys, queries = torch.arange(bundle.keys.shape[1], device=self._device), self.positions[bundle.queries]
        allowed = keys <= (queries if self._last_seen is None else self._last_seen[bundle.queries])[:, :, None]
        return additive_mask(allowed & (keys > queries[:, :, None] - window) if window else allowed, self._dtype)

    @cached_property
    def _flash_layout(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        own, seen = ([len(block) for block in blocks] for blocks in (self._own, self._seen))
        own_starts, seen_starts = (
            torch.tensor([0, *itertools.accumulate(n)], dtype=torch.int32).to(self._device, non_blocking=True)
            for n in (own, seen)
        )
        return self.whole_blocks, own_starts, seen_starts, max(own), max(seen)

    @cached_property
    def _bundles(self) -> tuple[list[_Bundle], Tensor]:
        """Returns the bundles, and where each token of the pack is among their outputs."""
        bundles, places, offset = [], torch.empty(len(self.positions), dtype=torch.int64), 0
        for members in _alike([(len(own), len(seen)) for own, seen in zip(self._own, self._seen, strict=True)]):
            queries, keys = (_padded([blocks[index] for index in members]) for blocks in (self._own, self._seen))
            for index in members:
                places[self._own[index]] = offset + torch.arange(len(self._own[index]))
                offset += queries.shape[1]
            bundles.append(_Bundle(*(part.to(self._device, non_blocking=True) for part in (queries, keys))))
        return bundles, places.to(self._device, non_blocking=True)


def _gather(tokens: Tensor, indices: list[Tensor]) -> list[Tensor]:
    """Returns [blocks, heads..., n, size] for each index [blocks, n]. It gathers once, as each backward is costly."""
    gathered = tokens.index_select(0, torch.cat([index.flatten() for index in indices]))
    parts = gathered.split([index.numel() for index in indices])
    return [part.unflatten(0, index.shape).movedim(1, -2) for part, index in zip(parts, indices, strict=True)]


def _padded(blocks: list[Tensor]) -> Tensor:
    steps = torch.arange(max(map(len, blocks)))
    return torch.stack([block[steps.clamp(max=len(block) - 1)] for block in blocks])


def _alike(sizes: list[tuple[int, int]]) -> list[list[int]]:
    """Sorts blocks, given as (queries, keys), into few groups that need little padding."""
    groups: list[list[int]] = []
    queries = keys = needed = 0
    for index in sorted(range(len(sizes)), key=lambda index: sizes[index][0] * sizes[index][1], reverse=True):
        own, seen = sizes[index]
        queries, keys, needed = max(queries, own), max(keys, seen), needed + own * seen
        if not groups or (len(groups[-1]) + 1) * queries * keys > _MAX_PADDING * needed:
            groups.append([])
            queries, keys, needed = own, seen, own * seen
        groups[-1].append(index)
    return groups
