"""Computes attention for the newest token of each branch of unfinished sequences.

A group's branches attend to its slot together, under a mask. That computes scores which the mask discards, but
decoding is bound by reading the cache, and this reads each entry once. Neighbouring slots attend in one call, as a run,
unless the padding and the free slots between them would cost more than another call.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo.generator.embedded.kv_cache import SPAN_STEP, Branch, KVCache, Slot, whole_spans
from grpo.model.attention import Scoring, additive_mask, attend

# About how many numbers of the cache a device reads in the time that one more call of attention takes.
_CPU_CALL = 200_000
_GPU_CALL = 100_000_000
_ROWS_FOR_A_READ = 4  # so many more sequences in a slot cost as much as reading it again


@dataclass(frozen=True)
class _Run:
    """Covers neighbouring slots, with `width` rows of queries for each. A branch has its first sequence's row."""

    slots: range
    width: int
    span: int  # the entries of each slot that are read
    going: range  # its branches, among those of the step

    @property
    def cost(self) -> float:
        """Returns its time, as a number of entries read."""
        return len(self.slots) * self.span * (1 + (self.width - 1) / _ROWS_FOR_A_READ)

    def joined(self, later: "_Run") -> "_Run":
        slots = range(self.slots.start, later.slots.stop)
        going = range(self.going.start, later.going.stop)
        return _Run(slots, max(self.width, later.width), max(self.span, later.span), going)


class DecodingStep:
    """Is the attention of one pass over the newest tokens. Making it gives each of them an entry in its slot."""

    def __init__(self, cache: KVCache, going: list[Branch], dtype: torch.dtype) -> None:
        """Takes the branches in the order of their slots."""
        self._cache = cache
        self._dtype = dtype
        self._layers = itertools.count()
        self._views: dict[tuple[_Run, int | None, int], tuple[slice, Tensor]] = {}  # by run, window and heads
        self._table: list[tuple[int, ...]] = []  # a row about each branch
        by_slot = itertools.groupby(going, lambda branch: branch.slot)
        runs = self._joined([self._claim_entries(slot, list(branches)) for slot, branches in by_slot])

        # One copy to the device gives seven tensors, each [going].
        table = torch.tensor(self._table).to(cache.owners.device, non_blocking=True)
        tokens, positions, shifts, slots, first_owners, owners, columns = table.T
        cache.owners[slots, columns] = owners
        cache.positions[slots, columns] = positions
        self.inputs = {"input_ids": tokens[:, None], "position_ids": (positions + shifts)[:, None]}
        self._positions = positions
        self._slots = slots
        self._columns = columns
        self._rows: dict[_Run, Tensor] = {}  # of each run's branches, among its rows of queries
        for run in runs:
            own = slice(run.going.start, run.going.stop)
            self._rows[run] = (slots[own] - run.slots.start) * run.width + first_owners[own]

    def _claim_entries(self, slot: Slot, branches: list[Branch]) -> _Run:
        """Returns a run of this slot alone."""
        first = len(self._table)
        for branch in branches:
            sequence = branch.sequences[0]
            token = sequence.token_ids[-1]
            position = len(sequence.request.prompt_ids) + len(sequence.token_ids) - 1
            bits = sum(1 << owner for owner in branch.owners)
            column = slot.used
            self._table.append((token, position, sequence.position_shift, slot.index, branch.owners[0], bits, column))
            for owner in branch.owners:
                slot.columns[owner].append(column)
            slot.used += 1
        going = range(first, len(self._table))
        return _Run(range(slot.index, slot.index + 1), len(slot.sequences), whole_spans(slot.used), going)

    def _joined(self, singles: list[_Run]) -> list[_Run]:
        call = (_CPU_CALL if self._cache.owners.is_cpu else _GPU_CALL) / self._cache.numbers_per_entry
        runs = singles[:1]
        for single in singles[1:]:
            both = runs[-1].joined(single)
            if both.cost <= runs[-1].cost + single.cost + call:
                runs[-1] = both
            else:
                runs.append(single)
        return runs

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes [going, heads, 1, size] and returns [going, 1, heads, size]."""
        keys, values = self._cache.layer(next(self._layers), key, value)
        keys[self._slots, :, self._columns] = key[:, :, 0]
        values[self._slots, :, self._columns] = value[:, :, 0]
        if len(self._rows) == 1:
            return self._attend(next(iter(self._rows)), query, keys, values, scoring)
        queries = query.split([len(run.going) for run in self._rows])
        pairs = zip(self._rows, queries, strict=True)
        return torch.cat([self._attend(run, own, keys, values, scoring) for run, own in pairs])

    def _attend(self, run: _Run, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        heads_for_each = query.shape[1] // keys.shape[1]
        kind = (run, scoring.window, heads_for_each)
        if kind not in self._views:  # with a copy of the mask for each head, which each layer would otherwise make
            seen, mask = self._seen_by(run, scoring.window)
            self._views[kind] = (seen, mask.expand(-1, -1, heads_for_each, -1, -1).contiguous())
        seen, mask = self._views[kind]
        slots = slice(run.slots.start, run.slots.stop)
        all_rows = len(run.slots) * run.width
        is_full = len(run.going) == all_rows
        if not is_full:
            query = query.new_zeros(all_rows, *query.shape[1:]).index_copy_(0, self._rows[run], query)
        # [slots, key heads, heads for each, width, size]
        by_slot = query.reshape(len(run.slots), run.width, keys.shape[1], -1, query.shape[3]).movedim(1, 3)
        output = attend(by_slot, keys[slots, :, seen], values[slots, :, seen], mask, scoring)
        output = output.movedim(3, 1).reshape(all_rows, 1, query.shape[1], -1)  # [all rows, 1, heads, size]
        return output if is_full else output.index_select(0, self._rows[run])

    def _seen_by(self, run: _Run, window: int | None) -> tuple[slice, Tensor]:
        """Returns the entries of each slot that a run reads, and its mask over them.

        A row without a branch may see nothing. Its output is then NaN, and is left out.
        """
        going = slice(run.going.start, run.going.stop)
        earliest = 0
        if window:  # an entry's column is never less than its position
            earliest = max(min(position for _, position, *_ in self._table[going]) - window + 1, 0)
        seen = slice(earliest - earliest % SPAN_STEP, run.span)
        slots = slice(run.slots.start, run.slots.stop)
        entry_owners = self._cache.owners[slots, None, seen]  # [slots, 1, entries]
        row_bits = 1 << torch.arange(run.width, device=entry_owners.device)[:, None]  # [width, 1]
        allowed = (entry_owners & row_bits) != 0  # [slots, width, entries]
        if window:
            newest = self._positions.new_zeros(len(run.slots) * run.width)
            newest.index_copy_(0, self._rows[run], self._positions[going])
            allowed &= self._cache.positions[slots, None, seen] > newest.view(-1, run.width, 1) - window
        return seen, additive_mask(allowed, self._dtype)
