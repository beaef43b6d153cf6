"""Attention kernels for a pack: one row of tokens, with no padding, in which completions share their prompt."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

# The most scores, for one head of one block, that plain matrix products may hold for the backward pass.
_MAX_PLAIN_SCORES = 1100**2
_MAX_PADDING = 1.5  # of a bundle's scores, over those that its blocks need
_MAX_KEPT_KEYS = 2  # for each token of a pack


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Query [batch, key heads, heads for each, queries, size]; key and value [batch, key heads, keys, size].

    The mask is [batch, 1, 1, queries, keys], and is added to the scores.
    """
    shape = query.shape[:-1]
    if query.is_cpu and query.dtype == torch.bfloat16 and mask[0].numel() <= _MAX_PLAIN_SCORES:
        # On CPUs without AMX the fused kernel leaves the bfloat16 instructions unused, and is 3 times slower.
        scores = (query.flatten(2, 3) @ key.contiguous().mT).view(*shape, -1)
        scores = torch.add(mask, scores, alpha=query.shape[-1] ** -0.5 if scale is None else scale)
        return (scores.softmax(-1).flatten(2, 3) @ value).view(*shape, -1)
    # Heads that share a key head stand in as more queries, so that keys are neither copied nor read twice.
    mask = mask.expand(-1, -1, shape[2], -1, -1).flatten(2, 3)
    return scaled_dot_product_attention(query.flatten(2, 3), key, value, mask, scale=scale).reshape(*shape, -1)


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)[:, None, None]


@dataclass(frozen=True)
class _Bundle:
    """Blocks of like size, padded to the largest by repeating their last token."""

    queries: Tensor  # [blocks, queries]: places in the pack
    keys: Tensor  # [blocks, keys]
    mask: Tensor


class Blocks:
    """Each block of tokens attends to its prefix, if it has one, and causally to itself.

    A mask over the whole pack would compute every pair of strangers, and give the sharing's gain back.
    """

    def __init__(
        self, lengths: Sequence[int], prefixes: Sequence[int | None], device: torch.device, dtype: torch.dtype
    ) -> None:
        """`prefixes` has, for each block, the index of the earlier block that it continues."""
        self._device, self._dtype = device, dtype
        self._own = list(torch.arange(sum(lengths)).split(list(lengths)))
        self._seen = [
            own if prefix is None else torch.cat([self._own[prefix], own])
            for own, prefix in zip(self._own, prefixes, strict=True)
        ]
        positions = [torch.arange(len(seen))[-len(own) :] for own, seen in zip(self._own, self._seen, strict=True)]
        self.positions = torch.cat(positions).to(device, non_blocking=True)
        self._flash = device.type == "cuda" and dtype == torch.bfloat16
        # Made now, outside of any pass that is compiled or recomputed.
        _ = self._flash_layout if self._flash else self._bundles

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size], as transformers has them."""
        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
        return (self._by_flash if self._flash else self._by_bundles)(query, key, value, scale)[None]

    def _by_flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        seen, *layout = self._flash_layout

        def flash(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            key, value = (part[seen].repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
            # Flash attention aligns its causal mask to the end of the keys, which is what a prefix needs.
            return varlen_attn(query.contiguous(), key, value, *layout, scale=scale, window_size=(-1, 0))  # type: ignore[arg-type,return-value]

        if len(seen) <= _MAX_KEPT_KEYS * len(query):
            return flash(query, key, value)
        # The kernel would keep each completion's copy of a long prompt for the backward pass, in every layer.
        return checkpoint(flash, query, key, value, use_reentrant=False, preserve_rng_state=False)  # type: ignore[no-any-return]

    def _by_bundles(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        bundles, places = self._bundles
        queries = _gather(query.unflatten(1, (key.shape[1], -1)), [bundle.queries for bundle in bundles])
        keys, values = (_gather(part, [bundle.keys for bundle in bundles]) for part in (key, value))
        outputs = [
            attend(q, k, v, bundle.mask, scale).movedim(-2, 1).flatten(0, 1).flatten(1, 2)
            for bundle, q, k, v in zip(bundles, queries, keys, values, strict=True)
        ]
        return torch.cat(outputs).index_select(0, places)

    @cached_property
    def _flash_layout(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        own, seen = ([len(block) for block in blocks] for blocks in (self._own, self._seen))
        starts = (
            torch.tensor([0, *itertools.accumulate(n)], dtype=torch.int32).to(self._device, non_blocking=True)
            for n in (own, seen)
        )
        return (
            torch.cat(self._seen).to(self._device, non_blocking=True),
            next(starts),
            next(starts),
            max(own),
            max(seen),
        )

    @cached_property
    def _bundles(self) -> tuple[list[_Bundle], Tensor]:
        """The bundles, and where each token of the pack is among their outputs."""
        bundles, places, offset = [], torch.empty(len(self.positions), dtype=torch.int64), 0
        for members in _alike([(len(own), len(seen)) for own, seen in zip(self._own, self._seen, strict=True)]):
            queries, keys = (_padded([blocks[index] for index in members]) for blocks in (self._own, self._seen))
            for index in members:
                places[self._own[index]] = offset + torch.arange(len(self._own[index]))
                offset += queries.shape[1]
            queries, keys = queries.to(self._device, non_blocking=True), keys.to(self._device, non_blocking=True)
            allowed = torch.arange(keys.shape[1], device=self._device) <= self.positions[queries][:, :, None]
            bundles.append(_Bundle(queries, keys, additive_mask(allowed, self._dtype)))
        return bundles, places.to(self._device, non_blocking=True)


def _gather(tokens: Tensor, indices: list[Tensor]) -> list[Tensor]:
    """For each index [blocks, n], [blocks, heads..., n, size]. In one gather: each has a full-size backward."""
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


def head_shape(config: Any) -> tuple[int, int, int]:
    """A text config's number of heads, number of key heads, and head size."""
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, size
