"""Samples with continuous batching: groups join at any time, and a finished sequence leaves at once.

A group has one slot of the KV cache. That holds its prompt, once, and then its sequences' tokens as they come, each
marked with its owner. Its sequences attend to the slot together, under a mask. That computes scores which the mask
discards, but decoding is bound by reading the cache, and this reads each entry once.
"""

import itertools
import math
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from grpo.generator.embedded.sampling import Sequence, extend
from grpo.media import ModelInput
from grpo.model.attention import Blocks, Scoring, additive_mask, attend
from grpo.model.expert_choices import RoutingShape
from grpo.model.routing import Recording
from grpo.model.tower import Tower, position_shifts
from grpo.types import shared_length

# The owner of an entry of the cache is a sequence's index in its group, or one of these two.
_PROMPT = -1
_EMPTY = -2
_SPAN_STEP = 32  # few distinct shapes, since a CPU compiles a kernel for each


@dataclass
class _CacheSlot:
    sequences: list[Sequence]
    used: int  # entries of the cache


@dataclass
class _Prefix:
    """Holds each layer's keys and values for one prompt, as [1, heads, tokens, size]."""

    token_ids: list[int] = field(default_factory=list)
    keys: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    experts: list[bytes] = field(default_factory=list)  # that these were computed with

    def add_layer(self, key: Tensor, value: Tensor) -> None:
        """Takes the next layer's keys and values, from a pack that begins with this prompt."""
        self.keys.append(key[:, :, : len(self.token_ids)].clone())
        self.values.append(value[:, :, : len(self.token_ids)].clone())


class ContinuousBatch:
    """Holds the groups that are being sampled, and their KV cache."""

    def __init__(
        self,
        model: PreTrainedModel,
        tower: Tower,
        slots: int,
        width: int,
        length: int,
        reuses_prefixes: bool,
        routing: RoutingShape | None,
    ) -> None:
        """Makes room for `slots` groups of `width` sequences, with `length` tokens in a group.

        With `routing`, it records the experts that the model chooses.
        """
        self._routing = routing
        self._model = model
        self._tower = tower
        self._width = width
        self._reuses_prefixes = reuses_prefixes
        self._prefix = _Prefix()
        self._slots: list[_CacheSlot] = []
        # [slots, length]: the owner of each entry of the cache.
        self._owners = torch.full((slots, length + _SPAN_STEP), _EMPTY, device=model.device)
        self._positions = torch.zeros_like(self._owners)  # of each entry in its own sequence, for sliding windows
        # Each layer's keys and values, as [slots, heads, length, size], made at the first prefill.
        self._cache: list[tuple[Tensor, Tensor]] = []

    @property
    def busy(self) -> bool:
        return bool(self._slots)

    @property
    def room(self) -> int:
        """Returns how many more groups may join now."""
        return len(self._owners) - len(self._slots)

    def advance(self, joining: list[list[Sequence]]) -> None:
        """Gives the joining groups their first token, or if there are none, every sequence its next."""
        self._close_gaps()  # of groups that were abandoned meanwhile
        if joining:
            self._prefill(joining)
        elif self._slots:
            self._decode()
        self._close_gaps()
        if not self._slots and self._owners.is_cpu:  # it is the learner's turn, which can use the memory
            self._cache.clear()

    def forget_prefix(self) -> None:
        """Call it when the weights change."""
        self._prefix = _Prefix()

    def _prefill(self, groups: list[list[Sequence]]) -> None:
        """Computes the prompts as one pack, and copies each one's keys and values into its slot.

        What all prompts begin with, such as a system prompt, stands in the pack once. As far as the last pack began
        the same way, it is not computed at all.
        """
        prompts = [group[0].request.prompt for group in groups]
        lengths = [len(prompt) for prompt in prompts]
        device = self._model.device
        # Each prompt keeps a token of its own, for its logits.
        trunk = min(len(ModelInput.shared_start(prompts)), min(lengths) - 1)
        prefixes = [0] + [trunk] * (len(prompts) - 1)
        pieces = [prompt[prefix:] for prompt, prefix in zip(prompts, prefixes, strict=True)]
        piece_lengths = [len(piece) for piece in pieces]
        pack = ModelInput.joined(pieces)
        blocks = Blocks(piece_lengths, prefixes, device, self._model.dtype)
        # These three have an entry for each token of each whole prompt.
        places = blocks.whole_blocks  # in the pack
        positions = blocks.positions[places]
        slots = self._claim_slots(lengths, positions)

        may_reuse = self._reuses_prefixes and not pack.media
        earlier = self._prefix
        latest = _Prefix(prompts[0].token_ids if may_reuse else [])
        known = min(shared_length(earlier.token_ids, latest.token_ids), lengths[0] - 1)  # tokens not computed again
        layers = itertools.count()

        def attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            # Query, key and value are [1, heads, tokens, size], without the known tokens.
            layer = next(layers)
            if layer == len(self._cache):
                self._cache.append((self._allocate(key), self._allocate(value)))
            if known:
                query = pad(query, (0, 0, known, 0))
                key = torch.cat([earlier.keys[layer][:, :, :known], key], 2)
                value = torch.cat([earlier.values[layer][:, :, :known], value], 2)
            latest.add_layer(key, value)
            for cached, new in zip(self._cache[layer], (key, value), strict=True):
                cached[slots, :, positions] = new[0].transpose(0, 1)[places]
            return blocks(query, key, value, scoring)[:, known:]

        ends = (torch.tensor(piece_lengths).cumsum(0) - 1 - known).to(device)  # each prompt's last place in the input
        inputs = {
            "input_ids": torch.tensor([pack.token_ids[known:]]).to(device),
            "position_ids": blocks.positions[None, known:],
        }
        recording = Recording(self._routing)
        with self._tower.showing(self._model, pack.media, inputs | recording.arguments, blocks) as shown:
            logits = self._model(**shown, logits_to_keep=ends, use_cache=False, grpo_attention=attention).logits[0]
        experts = earlier.experts[:known] + recording.entries()  # for each token of the pack
        _deal_experts(groups, experts, prefixes, piece_lengths)
        latest.experts = experts[: len(latest.token_ids)]
        self._prefix = latest
        if pack.media:
            _shift_positions(groups, position_shifts(inputs, shown)[0, ends].tolist())
        group_of_each_sequence = [index for index, group in enumerate(groups) for _ in group]
        extend(list(itertools.chain(*groups)), logits[group_of_each_sequence])
        self._slots += map(_CacheSlot, groups, lengths)

    def _claim_slots(self, lengths: list[int], positions: Tensor) -> Tensor:
        """Marks the next free slots as holding prompts of these lengths. Returns the slot of each prompt token."""
        first = len(self._slots)
        slots = (first + torch.repeat_interleave(torch.tensor(lengths))).to(self._model.device)
        self._owners[first:] = _EMPTY
        self._owners[slots, positions] = _PROMPT
        self._positions[slots, positions] = positions
        return slots

    def _claim_entries(self) -> tuple[list[Sequence], list[tuple[int, ...]]]:
        """Gives each unfinished sequence's newest token an entry in its slot. Returns those, and a row about each."""
        going = []
        table: list[tuple[int, ...]] = []
        for number, slot in enumerate(self._slots):
            for owner, sequence in enumerate(slot.sequences):
                if not sequence.over:
                    position = len(sequence.request.prompt_ids) + len(sequence.token_ids) - 1
                    going.append(sequence)
                    table.append((sequence.token_ids[-1], position, sequence.position_shift, number, owner, slot.used))
                    slot.used += 1
        return going, table

    def _decode(self) -> None:
        """Samples the next token of each unfinished sequence."""
        going, table = self._claim_entries()
        if not going:
            return
        # One copy to the device gives six tensors, each [going].
        tokens, positions, shifts, slots, owners, columns = torch.tensor(table).to(self._model.device).T
        self._owners[slots, columns] = owners
        self._positions[slots, columns] = positions

        count = len(self._slots)
        most_used = max(slot.used for slot in self._slots)
        span = math.ceil(most_used / _SPAN_STEP) * _SPAN_STEP  # the entries of each slot that are read
        # Attention has `width` rows for each slot, whether or not a sequence is going in each.
        all_rows = count * self._width
        rows = slots * self._width + owners  # [going]
        full = len(going) == all_rows
        entry_owners = self._owners[:count, None, :span]  # [slots, 1, span]
        row_owners = torch.arange(self._width, device=owners.device)[:, None]  # [width, 1]
        layers = iter(self._cache)

        @cache
        def mask(window: int | None) -> Tensor:
            allowed = (entry_owners == _PROMPT) | (entry_owners == row_owners)  # [slots, width, span]
            if window:  # a finished sequence stands at 0, so that its row still sees something
                newest = positions.new_zeros(all_rows).index_copy_(0, rows, positions)
                allowed &= self._positions[:count, None, :span] > newest.view(count, -1, 1) - window
            return additive_mask(allowed, self._model.dtype)

        def attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            # Query, key and value are [going, heads, 1, size].
            keys, values = next(layers)
            keys[slots, :, columns] = key[:, :, 0]
            values[slots, :, columns] = value[:, :, 0]
            if not full:
                query = query.new_zeros(all_rows, *query.shape[1:]).index_copy_(0, rows, query)
            # [slots, key heads, heads for each, width, size]
            by_slot = query.reshape(count, self._width, key.shape[1], -1, query.shape[3]).movedim(1, 3)
            output = attend(by_slot, keys[:count, :, :span], values[:count, :, :span], mask(scoring.window), scoring)
            output = output.movedim(3, 1).reshape(all_rows, 1, query.shape[1], -1)  # [all rows, 1, heads, size]
            return output if full else output.index_select(0, rows)

        recording = Recording(self._routing)
        inputs = {"input_ids": tokens[:, None], "position_ids": (positions + shifts)[:, None]}
        output = self._model(**inputs, **recording.arguments, use_cache=False, grpo_attention=attention)
        for sequence, entry in zip(going, recording.entries(), strict=False):
            sequence.experts.append(entry)
        extend(going, output.logits[:, 0])

    def _allocate(self, like: Tensor) -> Tensor:
        # It is filled with zeros, since a mask does not hide a NaN that stray memory may hold.
        return like.new_zeros(len(self._owners), like.shape[1], self._owners.shape[1], like.shape[3])

    def _close_gaps(self) -> None:
        """Moves the last groups into the slots of those that are over."""
        over = [all(sequence.over for sequence in slot.sequences) for slot in self._slots]
        count = over.count(False)
        gaps = [index for index in range(count) if over[index]]
        movers = [index for index in range(count, len(over)) if not over[index]]
        for gap, mover in zip(gaps, movers, strict=True):
            slot = self._slots[mover]
            self._slots[gap] = slot
            self._owners[gap] = self._owners[mover]
            self._positions[gap] = self._positions[mover]
            for cached in itertools.chain(*self._cache):
                cached[gap, :, : slot.used] = cached[mover, :, : slot.used]
        del self._slots[count:]


def _deal_experts(groups: list[list[Sequence]], entries: list[bytes], prefixes: list[int], lengths: list[int]) -> None:
    """Gives each sequence its prompt's entries. A prompt is the pack's first tokens, and then a piece of its own."""
    start = 0
    for group, prefix, length in zip(groups, prefixes, lengths, strict=True):
        for sequence in group:
            sequence.experts = entries[:prefix] + entries[start : start + length]
        start += length


def _shift_positions(groups: list[list[Sequence]], shifts: list[int]) -> None:
    for group, shift in zip(groups, shifts, strict=True):
        for sequence in group:
            sequence.position_shift = shift
