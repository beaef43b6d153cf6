"""Runs a hybrid model's convolutions and scans over a pack, whose tokens form a prefix tree.

A convolution gets, before each block, the last tokens of its prefix. A scan goes through the tree a level at a time:
first over the prompts, and then over the completions, each from a copy of the state that its prompt has left.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.model.scans import Convolution, Scan

Places = NDArray[np.int64]  # in the pack

_NOWHERE = -1  # the place before a sample's first token
# Completions often begin with the same few tokens. Scanning those again for each costs less than another level.
_SHORTEST_SHARED = 32
_MAX_PADDING = 1.25  # of a batch's tokens, over those that its stretches have


@dataclass(frozen=True)
class _Stretch:
    """Holds tokens that follow each other, and that one row of a scan goes over."""

    places: Places
    after: int  # the place whose state it starts from
    level: int  # how many stretches come before it
    is_forked: bool  # others start from its last state

    @property
    def end(self) -> int:
        return int(self.places[-1])


class _Plan(NamedTuple):
    """Lays the stretches out as batches, in the order in which they are scanned."""

    batches: list[list[_Stretch]]  # each has its longest stretch first
    places: Tensor  # of all rows of all batches, one after the other; a short row repeats its last token
    padding: Tensor  # where those repeats are among `places`
    outputs: Tensor  # for each token of the pack, where it is among `places`


class _Spread(NamedTuple):
    """Lays the pack out as one row, with a convolution's tail before each block."""

    places: Tensor
    empty: Tensor  # where in the row a tail reaches back past a sample's start
    outputs: Tensor  # for each token of the pack, where it is among the convolution's outputs


class Forks:
    """Is the `Recurrence` of a pack. It computes nothing until a model uses it."""

    def __init__(
        self,
        lengths: Sequence[int],
        prefixes: Sequence[int],
        device: torch.device,
        shortest_shared: int = _SHORTEST_SHARED,
    ) -> None:
        """Takes the lengths and prefixes that `Blocks` takes."""
        self._lengths = lengths
        self._prefixes = prefixes
        self._device = device
        self._shortest_shared = shortest_shared
        self._ends = [total - 1 for total in itertools.accumulate(lengths)]  # the place of each block's last token
        self._spreads: dict[int, _Spread] = {}  # by the length of the tail
        self._plans: dict[bool, _Plan] = {}  # by whether the scan can resume

    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        if convolution.tail not in self._spreads:
            self._spreads[convolution.tail] = self._spread(convolution.tail)
        spread = self._spreads[convolution.tail]
        row = inputs.squeeze(0).index_select(0, spread.places).index_fill_(0, spread.empty, 0)
        return convolution(row[None]).squeeze(0).index_select(0, spread.outputs)[None]

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        if scan.can_resume not in self._plans:
            self._plans[scan.can_resume] = self._plan(scan.can_resume)
        plan = self._plans[scan.can_resume]
        # Each input is gathered once, as each backward of that is costly.
        gathered = [part.squeeze(0).index_select(0, plan.places) for part in inputs]
        for gate in gathered[-scan.gates :]:
            gate.index_fill_(0, plan.padding, 0)
        sizes = [len(batch) * len(batch[0].places) for batch in plan.batches]
        by_batch = zip(*(part.split(sizes) for part in gathered), strict=True)

        outputs = []
        states: dict[int, Tensor] = {}  # by the place that they follow
        for batch, parts in zip(plan.batches, by_batch, strict=True):
            rows = [part.unflatten(0, (len(batch), -1)) for part in parts]
            before = torch.stack([states[stretch.after] for stretch in batch]) if batch[0].level else None
            wants_state = any(stretch.is_forked for stretch in batch)
            output, after = scan.run(rows, before, wants_state)
            outputs.append(output.flatten(0, 1))
            if after is not None:
                states.update(zip((stretch.end for stretch in batch), after, strict=True))
        return torch.cat(outputs).index_select(0, plan.outputs)[None]

    @cached_property
    def _previous(self) -> Places:
        """Returns the place of the token that each token follows. A last entry leads from nowhere to nowhere."""
        previous = np.arange(-1, sum(self._lengths))
        previous[_NOWHERE] = _NOWHERE
        path = np.arange(0)  # the places of the last block's prefix and own tokens
        for end, length, prefix in zip(self._ends, self._lengths, self._prefixes, strict=True):
            own = np.arange(end + 1 - length, end + 1)
            previous[own[0]] = path[prefix - 1] if prefix else _NOWHERE
            path = np.append(path[:prefix], own)
        return previous

    def _up_to(self, lasts: Places, count: int) -> Places:
        """Returns the places of so many tokens that end with each of `lasts`, as [lasts, count]."""
        places = np.empty((len(lasts), count), np.int64)
        for column in reversed(range(count)):
            places[:, column] = lasts
            lasts = self._previous[lasts]
        return places

    def _spread(self, tail: int) -> _Spread:
        blocks = np.split(np.arange(sum(self._lengths)), np.array(self._ends[:-1], np.int64) + 1)
        tails = self._up_to(self._previous[[block[0] for block in blocks]], tail)
        places = np.concatenate([part for pair in zip(tails, blocks, strict=True) for part in pair])
        outputs = np.concatenate([block + tail * number for number, block in enumerate(blocks)])
        return _Spread(*map(self._on_device, (places.clip(min=0), np.flatnonzero(places == _NOWHERE), outputs)))

    def _plan(self, can_resume: bool) -> _Plan:
        batches = _batches(self._stretches(can_resume))
        rows = []
        is_padding = []
        for batch in batches:
            steps = np.arange(len(batch[0].places))
            rows += [stretch.places.take(steps, mode="clip") for stretch in batch]
            is_padding += [steps >= len(stretch.places) for stretch in batch]
        places = np.concatenate(rows)
        _, first_of_each = np.unique(places, return_index=True)
        padding = np.flatnonzero(np.concatenate(is_padding))
        return _Plan(batches, *map(self._on_device, (places, padding, first_of_each)))

    def _stretches(self, can_resume: bool) -> list[_Stretch]:
        """Cuts the tree at its forks. What comes before a fork that is not worth a state goes into each branch."""
        previous = self._previous[:-1].tolist()
        followers = Counter(previous)
        forks = [place for place, count in followers.items() if count > 1 and place != _NOWHERE]
        stretches = []
        # By the place of a cut: the stretch so far, to which a branch from there adds its own tokens.
        begun = {_NOWHERE: _Stretch(np.arange(0), _NOWHERE, 0, False)}
        for last_cut, cut in itertools.pairwise([_NOWHERE, *sorted({*forks, *self._ends})]):
            so_far = begun[previous[last_cut + 1]]
            places = np.append(so_far.places, np.arange(last_cut + 1, cut + 1))
            is_forked = can_resume and followers[cut] > 1 and len(places) >= self._shortest_shared
            stretch = _Stretch(places, so_far.after, so_far.level, is_forked)
            if is_forked or not followers[cut]:
                stretches.append(stretch)
            begun[cut] = _Stretch(np.arange(0), cut, stretch.level + 1, False) if is_forked else stretch
        return stretches

    def _on_device(self, indices: Places) -> Tensor:
        return torch.from_numpy(indices).to(self._device, non_blocking=True)


def _batches(stretches: list[_Stretch]) -> list[list[_Stretch]]:
    """Sorts the stretches of each level into few batches that need little padding."""
    batches: list[list[_Stretch]] = []
    needed = 0  # the tokens of the last batch, without padding
    for stretch in sorted(stretches, key=lambda stretch: (stretch.level, -len(stretch.places))):
        needed += len(stretch.places)
        is_same_level = bool(batches) and batches[-1][0].level == stretch.level
        if is_same_level and (len(batches[-1]) + 1) * len(batches[-1][0].places) <= _MAX_PADDING * needed:
            batches[-1].append(stretch)
        else:
            batches.append([stretch])
            needed = len(stretch.places)
    return batches
