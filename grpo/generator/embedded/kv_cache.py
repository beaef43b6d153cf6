"""Holds the keys and values of the groups that are being sampled, and keeps them for later calls.

A group has one slot. That holds its prompt, once, and then its sequences' tokens as they come. Sequences that have
sampled the same tokens so far share a branch, and their tokens stand in the slot once too.

A group never moves, and its entries stay when it has finished. So an episode's next call usually finds its history in
place, and copies nothing. When another group needs the slot first, the history goes to the prefix tree.
"""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from grpo.generator.embedded.prefix_tree import Parts, PrefixTree, Stretch, Tokens
from grpo.generator.embedded.sampling import Sequence
from grpo.generator.protocol import Session
from grpo.media import Media
from grpo.model.scans import Recurrence

# The owners of an entry are the sequences that see it. They are stored as a bit for each, by its index in its group.
_EVERYONE = -1
_NOBODY = 0
SPAN_STEP = 32  # attention reads a multiple of so many entries, since a CPU compiles a kernel for each shape
_GROWTH = 1.5


@dataclass(eq=False)
class Slot:
    """Describes one row of the cache."""

    index: int
    tokens: Tokens = field(default_factory=Tokens)  # of those of its first entries that another prompt may use
    session: Session | None = None  # of its latest group
    sequences: list[Sequence] = field(default_factory=list)  # none while it is free
    columns: list[list[int]] = field(default_factory=list)  # for each sequence, the entries of its sampled tokens
    used: int = 0  # entries

    @property
    def open_session(self) -> Session | None:
        """Returns its session, if that may call again."""
        return self.session if self.session and not self.session.is_over else None

    def branches(self) -> list["Branch"]:
        """Sorts its unfinished sequences by the tokens that they have sampled."""
        alike: dict[tuple[int, ...], list[int]] = {}
        for owner, sequence in enumerate(self.sequences):
            if not sequence.over:
                # Two sequences that share their last entry share all before it. The newest token has no entry yet.
                ending = (*self.columns[owner][-1:], sequence.token_ids[-1])
                alike.setdefault(ending, []).append(owner)
        return [Branch(self, owners, [self.sequences[owner] for owner in owners]) for owners in alike.values()]


@dataclass(frozen=True)
class Branch:
    """Holds those sequences of a group that have sampled the same tokens so far. The model runs once for them all."""

    slot: Slot
    owners: list[int]  # their indices in the group
    sequences: list[Sequence]


@dataclass(frozen=True)
class Placement:
    """Says which slot a group has got, and where the entries of its prompt come from."""

    slot: Slot
    in_place: int  # the prompt's first tokens, which the slot holds already
    known: int  # those, and the next ones that are copied; the rest are computed
    donor: Slot | None = None  # to copy them from, which may be one that the same prefill fills earlier
    stretches: list[Stretch] = field(default_factory=list)  # or else what is copied, from the prefix tree
    experts: list[bytes] = field(default_factory=list)  # of the known tokens, but for those that such a donor gives


class KVCache:
    """Gives each group a slot, and finds what is known of its prompt. On a CPU it takes memory only as needed."""

    def __init__(self, slots: int, length: int, kept_tokens: int, device: torch.device) -> None:
        """Allows for `slots` groups of `length` tokens, and for `kept_tokens` more in the prefix tree."""
        self.slots = [Slot(index) for index in range(slots)]
        self.tree = PrefixTree(kept_tokens)
        # [slots, length]: the owners of each entry, and its position in its own sequence.
        self.owners = torch.full((slots, whole_spans(length)), _NOBODY, device=device)
        self.positions = torch.zeros_like(self.owners)
        self._parts: list[Tensor] = []  # keys and values by turns, each as [rows, heads, columns, size]
        self._rows = 0
        self._columns = 0

    @property
    def busy_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.sequences]

    @property
    def numbers_per_entry(self) -> float:
        """Returns how many numbers an entry has in a layer, on average."""
        return 2 * sum(part.shape[1] * part.shape[3] for part in self._parts) / len(self._parts)

    def layer(self, number: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Returns a layer's keys and values. The first call for a layer makes them, with the heads and sizes given."""
        if len(self._parts) == 2 * number:
            for like in (key, value):  # zeros, since a mask does not hide a NaN that stray memory may hold
                self._parts.append(like.new_zeros(self._rows, like.shape[1], self._columns, like.shape[3]))
        return self._parts[2 * number : 2 * number + 2]

    def place(self, group: list[Sequence]) -> Placement:
        """Gives the group a free slot. The prefill must fill the slots in the order in which they were given."""
        request = group[0].request
        prompt = Tokens.of(request.prompt)
        placement = self._best_placement(prompt, request.media)
        slot = placement.slot
        if slot.open_session and placement.in_place < len(slot.tokens):
            self._to_the_tree(slot, slot.tokens, torch.arange(len(slot.tokens)))
        self._occupy(slot, group, prompt)
        return placement

    def _best_placement(self, prompt: Tokens, media: Media) -> Placement:
        wanted = prompt.ids[:-1]  # the last token is always computed, for its logits
        shared = {slot: slot.tokens.shared_with(wanted) for slot in self.slots}
        free = [slot for slot in self.slots if not slot.sequences]
        slot = max(free, key=lambda one: _gain(one, shared[one]))
        donor = max(self.slots, key=shared.__getitem__)
        stretches = self.tree.find(wanted)
        in_the_tree = sum(len(stretch.tokens) for stretch in stretches)

        known = _outside_of_media(max(shared[donor], in_the_tree), media)
        in_place = _outside_of_media(shared[slot], media)
        experts = slot.tokens.experts[:in_place]
        if shared[donor] >= in_the_tree:
            return Placement(slot, in_place, known, donor, experts=experts + donor.tokens.experts[in_place:known])
        copied = _cut(stretches, in_place, known)
        for stretch in copied:
            experts += stretch.tokens.experts
        return Placement(slot, in_place, known, stretches=copied, experts=experts)

    def _occupy(self, slot: Slot, group: list[Sequence], prompt: Tokens) -> None:
        request = group[0].request
        slot.tokens = prompt
        slot.session = request.session
        slot.sequences = group
        slot.columns = [[] for _ in group]
        slot.used = len(prompt)
        self.owners[slot.index, : slot.used] = _EVERYONE
        self.owners[slot.index, slot.used :] = _NOBODY
        self.positions[slot.index, : slot.used] = torch.arange(slot.used, device=self.positions.device)

    def make_room(self) -> None:
        """Grows the cache to all that its groups may come to need. Call it once they have been placed."""
        busy = self.busy_slots
        requests = [(slot.sequences[0].request, len(slot.sequences)) for slot in busy]
        longest = max(len(request.prompt_ids) + count * request.max_new_tokens for request, count in requests)
        rows = _grown(self._rows, busy[-1].index + 1, len(self.slots))
        columns = whole_spans(_grown(self._columns, longest, self.owners.shape[1]))
        if not self.owners.is_cpu:  # all at once, or the learner may settle on memory that a later prompt needs
            rows, columns = self.owners.shape
        if (rows, columns) == (self._rows, self._columns):
            return
        for number, part in enumerate(self._parts):
            self._parts[number] = pad(part, (0, 0, 0, columns - self._columns, 0, 0, 0, rows - self._rows))
        self._rows = rows
        self._columns = columns

    def prefilling(self, placements: list[Placement]) -> Recurrence | None:
        """Returns what a hybrid model's other layers follow in the prefill of these groups."""
        return None

    def decoding(self, going: list[Branch]) -> Recurrence | None:
        """Returns what a hybrid model's other layers follow in a step of these branches, which are all that go on."""
        return None

    def copy_known(self, placement: Placement, layer: int) -> None:
        """Copies one layer of the known entries that are not in place."""
        missing = slice(placement.in_place, placement.known)
        if missing.start == missing.stop:
            return
        for number in (2 * layer, 2 * layer + 1):
            part = self._parts[number]
            target = part[placement.slot.index, :, missing]
            if placement.donor:
                target.copy_(part[placement.donor.index, :, missing])
            else:
                torch.cat([stretch.parts[number] for stretch in placement.stretches], 1, out=target)

    def note_experts(self, placement: Placement, computed: list[bytes]) -> list[bytes]:
        """Takes the experts of a prompt's computed tokens, in the order of placing. Returns those of all its tokens."""
        experts = placement.experts
        if placement.donor:
            experts = experts + placement.donor.tokens.experts[len(experts) : placement.known]
        slot = placement.slot
        slot.tokens = Tokens(slot.tokens.ids, experts + computed)
        return slot.tokens.experts

    def free_finished(self) -> None:
        """Frees the slots of the groups that are over, and keeps what their episodes' next calls will begin with."""
        for slot in self.busy_slots:
            if all(sequence.over for sequence in slot.sequences):
                if slot.open_session and len(slot.tokens):
                    self._keep_replies(slot)
                slot.sequences = []
        self.tree.drop_ended()

    def _keep_replies(self, slot: Slot) -> None:
        prompt = slot.tokens
        for sequence, columns in zip(slot.sequences, slot.columns, strict=True):
            reply = np.array(sequence.token_ids[: len(columns)], np.int64)  # the model has not read its last token
            whole = Tokens(np.concatenate([prompt.ids, reply]), sequence.experts)
            if len(slot.sequences) == 1:
                slot.tokens = whole
            else:  # several replies lie interleaved, so no call can go on from one in place
                self._to_the_tree(slot, whole, torch.tensor([*range(len(prompt)), *columns]))

    def _to_the_tree(self, slot: Slot, tokens: Tokens, columns: Tensor) -> None:
        """Takes the column of each token's entry in the slot."""
        assert slot.session
        self.tree.add(tokens, slot.session, partial(self._read, slot, columns))

    def _read(self, slot: Slot, columns: Tensor, cut: slice) -> Parts:
        wanted = columns[cut].to(self.owners.device)
        return [part[slot.index].index_select(1, wanted) for part in self._parts]

    def forget(self) -> None:
        """Lets no later prompt use any of the present entries, nor those that the groups in flight will add to them."""
        self.tree.clear()
        for slot in self.slots:
            slot.tokens = Tokens()

    def release(self) -> None:
        """Forgets, and gives back the slots' memory too, unless a group is in flight."""
        self.forget()
        if not self.busy_slots:
            self._parts = []
            self._rows = 0
            self._columns = 0


def whole_spans(entries: int) -> int:
    return math.ceil(entries / SPAN_STEP) * SPAN_STEP


def _gain(slot: Slot, shared: int) -> int:
    """Returns the entries that a prompt finds in place in this slot, less those that must leave it for the tree."""
    displaced = len(slot.tokens) - shared if slot.open_session else 0
    return shared - displaced


def _outside_of_media(known: int, media: Media) -> int:
    """Moves the end of the known tokens to the start of any image that it would cut, as an image is read whole."""
    for attachment in media:
        if attachment.places[0] < known <= attachment.places[-1]:
            return attachment.places[0]
    return known


def _cut(stretches: list[Stretch], start: int, stop: int) -> list[Stretch]:
    """Returns what lies between two places of the stretches, taken as one."""
    within = []
    offset = 0
    for stretch in stretches:
        own = slice(max(start - offset, 0), min(stop - offset, len(stretch.tokens)))
        if own.start < own.stop:
            within.append(stretch[own])
        offset += len(stretch.tokens)
    return within


def _grown(size: int, needed: int, most: int) -> int:
    """Grows by a factor, so that all growing together copies each entry about twice."""
    return size if needed <= size else max(needed, min(math.ceil(_GROWTH * size), most))
