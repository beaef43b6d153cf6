"""Holds a hybrid model's recurrent states beside its keys and values.

A group begins with one state, that after its prompt. Where its sequences part, each new branch gets a copy.

A state can't be taken back to an earlier token. So a prompt uses the cache only where it goes on from the very end of a
finished sequence, as an episode's next call does, and only until another group takes that slot.
"""

import itertools
from collections import abc, deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo.generator.embedded.kv_cache import Branch, KVCache, Placement, Slot
from grpo.generator.embedded.prefix_tree import Tokens
from grpo.generator.embedded.sampling import Sequence
from grpo.media import Media
from grpo.model.attention import Blocks
from grpo.model.scans import Convolution, Recurrence, Scan

# What a sequence holds for each of the model's convolutions and scans, in the order of their calls. Each is [1, ...].
State = list[Tensor]


@dataclass(frozen=True)
class _Kept:
    """Holds the state that a slot's only sequence has ended with."""

    tokens: int  # that it has read
    state: State


class HybridCache(KVCache):
    """Adds a row of state for each unfinished branch. The rows have no gaps, so a step changes them in place."""

    def __init__(self, slots: int, width: int, length: int, device: torch.device) -> None:
        super().__init__(slots, length, 0, device)
        self._most_sequences = slots * width
        self._tables: list[Tensor] = []  # each part of the state, as [most sequences, ...]
        self._holders: list[Branch] = []  # of each row that is in use
        self._kept: dict[Slot, _Kept] = {}

    @property
    def numbers_per_entry(self) -> float:
        return super().numbers_per_entry if self._parts else 1  # it may have no layer of attention

    def _best_placement(self, prompt: Tokens, media: Media) -> Placement:
        wanted = prompt.ids[:-1]  # the last token is always computed, for its logits
        free = [slot for slot in self.slots if not slot.sequences]
        continued = [slot for slot in free if slot in self._kept and self._goes_on_from(slot, wanted)]
        if continued:
            slot = max(continued, key=lambda one: len(one.tokens))
            return Placement(slot, len(slot.tokens), len(slot.tokens), experts=slot.tokens.experts)
        return Placement(min(free, key=lambda one: len(one.tokens) if one.open_session else 0), 0, 0)

    def _goes_on_from(self, slot: Slot, wanted: np.ndarray) -> bool:
        return self._kept[slot].tokens == len(slot.tokens) == slot.tokens.shared_with(wanted)

    def prefilling(self, placements: list[Placement]) -> Recurrence:
        befores = []
        first_row = len(self._holders)
        for placement in placements:
            slot = placement.slot
            kept = self._kept.pop(slot, None)
            befores.append(kept.state if kept and placement.known else None)
            self._holders.append(Branch(slot, list(range(len(slot.sequences))), slot.sequences))
        lengths = [placement.slot.used - placement.known for placement in placements]
        return _Prompts(lengths, befores, partial(self._store, first_row))

    def _store(self, first_row: int, part: int, afters: list[Tensor]) -> None:
        """Copies one part of each prompt's state to its row."""
        if part == len(self._tables):
            self._tables.append(afters[0].new_empty(self._most_sequences, *afters[0].shape[1:]))
        for row, after in enumerate(afters, first_row):
            self._tables[part][row : row + 1] = after

    def decoding(self, going: list[Branch]) -> Recurrence:
        self._keep_only({sequence for branch in going for sequence in branch.sequences})
        rows = {sequence: row for row, holder in enumerate(self._holders) for sequence in holder.sequences}
        heirs: dict[int, int] = {}  # by row, the place in `going` of the first branch that goes on from it
        forks: dict[int, int] = {}  # by the place of each other branch, the row that it goes on from
        for place, branch in enumerate(going):
            row = rows[branch.sequences[0]]
            if row in heirs:
                forks[place] = row
            else:
                heirs[row] = place
        self._append_copies(list(forks.values()))
        order = [heirs[row] for row in range(len(self._holders))] + list(forks)
        self._holders = [going[place] for place in order]
        return _Step([table[: len(going)] for table in self._tables], order, self.owners.device)

    def _append_copies(self, rows: list[int]) -> None:
        """Copies these rows to the first ones that are free."""
        if not rows:
            return
        originals = torch.tensor(rows).to(self.owners.device, non_blocking=True)
        copies = slice(len(self._holders), len(self._holders) + len(rows))
        for table in self._tables:
            table[copies] = table.index_select(0, originals)

    def free_finished(self) -> None:
        super().free_finished()
        self._keep_only({sequence for holder in self._holders for sequence in holder.sequences if not sequence.over})

    def _keep_only(self, going: set[Sequence]) -> None:
        """Frees the rows that none of these sequences holds, and moves the last rows into the gaps."""
        for row in reversed(range(len(self._holders))):
            holder = self._holders[row]
            if not going.isdisjoint(holder.sequences):
                continue
            slot = holder.slot
            if slot.open_session and len(slot.columns) == 1:
                tokens = len(holder.sequences[0].request.prompt_ids) + len(slot.columns[0])
                self._kept[slot] = _Kept(tokens, [table[row : row + 1].clone() for table in self._tables])
            last = self._holders.pop()
            if row < len(self._holders):
                self._holders[row] = last
                for table in self._tables:
                    table[row] = table[len(self._holders)]

    def forget(self) -> None:
        super().forget()
        self._kept.clear()

    def release(self) -> None:
        super().release()
        if not self._holders:
            self._tables = []


class _Prompts:
    """Is the `Recurrence` of a prefill, whose pack has one prompt's new tokens after the other's."""

    def __init__(
        self, lengths: list[int], befores: list[State | None], store: abc.Callable[[int, list[Tensor]], None]
    ) -> None:
        """Takes the state that each prompt goes on from. `store` gets each part's number, and that part for each."""
        self._lengths = lengths
        self._befores = befores
        self._store = store
        self._parts = itertools.count()

    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        part = next(self._parts)
        nothing = inputs.new_zeros(1, convolution.tail, inputs.shape[2])
        outputs = []
        tails = []
        for piece, before in zip(inputs.split(self._lengths, dim=1), self._befores, strict=True):
            with_tail = torch.cat([before[part] if before else nothing, piece], dim=1)
            outputs.append(convolution(with_tail))
            tails.append(with_tail[:, piece.shape[1] :])
        self._store(part, tails)
        return torch.cat(outputs, dim=1)

    def scan(self, scan: Scan, inputs: abc.Sequence[Tensor]) -> Tensor:
        part = next(self._parts)
        by_prompt = zip(*(one.split(self._lengths, dim=1) for one in inputs), strict=True)
        outputs = []
        afters = []
        for pieces, before in zip(by_prompt, self._befores, strict=True):
            output, after = scan.run(pieces, before[part] if before else None, wants_state=True)
            assert after is not None
            outputs.append(output)
            afters.append(after)
        self._store(part, afters)
        return torch.cat(outputs, dim=1)


class _Step:
    """Is the `Recurrence` of a decoding step, whose input has one token in each row."""

    def __init__(self, tables: list[Tensor], order: list[int], device: torch.device) -> None:
        """`order` has, for each row of the tables, its row in the input. The input is moved, as it is far smaller."""
        # A table is dropped once it is used, since the mixers hold this object until the model is called again.
        self._tables = deque(tables)
        self._order = None if order == sorted(order) else torch.tensor(order).to(device, non_blocking=True)

    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        tails = self._tables.popleft()
        with_tail = torch.cat([tails, self._as_the_tables(inputs)], dim=1)
        tails.copy_(with_tail[:, 1:])
        return self._as_the_input(convolution(with_tail))

    def scan(self, scan: Scan, inputs: abc.Sequence[Tensor]) -> Tensor:
        states = self._tables.popleft()
        return self._as_the_input(scan.step([self._as_the_tables(part) for part in inputs], states))

    def _as_the_tables(self, rows: Tensor) -> Tensor:
        return rows if self._order is None else rows.index_select(0, self._order)

    def _as_the_input(self, rows: Tensor) -> Tensor:
        return rows if self._order is None else torch.empty_like(rows).index_copy_(0, self._order, rows)


@torch.inference_mode()
def state_bytes(model: PreTrainedModel) -> int:
    """Measures the state of one sequence, in a model that takes packs. It may equal thousands of tokens' keys."""
    state: State = []
    recurrence = _Prompts([1], [None], lambda _, afters: state.extend(afters))
    blocks = Blocks([1], [0], model.device, model.dtype)
    zero = blocks.positions[None]
    model(zero, position_ids=zero, use_cache=False, grpo_attention=blocks, grpo_recurrence=recurrence)
    return sum(part.nbytes for part in state)
