"""Lays a step's training samples out as micro-batches. How they are split changes memory, never the gradient.

Each is built when it is asked for, and copied without waiting, so a GPU computes one while the next is packed.
"""

import heapq
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.media import Media, ModelInput
from grpo.model.attention import Blocks
from grpo.model.forks import Forks
from grpo.types import TrainingSample, shared_length, zeros_of

Samples = list[TrainingSample]

_ENOUGH_FOR_A_CPU = 1408  # tokens in a micro-batch; more take more memory, and no less time
_TOKENS_FOR_EACH_OF_THE_TRUNK = 8


@dataclass(frozen=True)
class Layout:
    """Holds some samples' tokens as the model reads them."""

    inputs: dict[str, Any]  # for the model's call; a tensor is [rows, tokens, ...]
    media: Media  # with their places in the flattened input
    tokens: int  # without padding
    pairs: float  # of a token and one that it attends to
    places: list[NDArray[np.int64]]  # for each sample, where its tokens are in the flattened input


@dataclass(frozen=True)
class MicroBatch:
    """Holds what one pass of the model needs. Each tensor has an entry for each trained token, sample by sample."""

    layout: Layout
    temperature: float | None  # which its samples share
    predictors: Tensor  # the place, in the flattened input, whose output predicts the token
    predictors_on_the_host: NDArray[np.int64]  # to choose among them without waiting for the device
    targets: Tensor  # the token itself
    arrays: dict[str, Tensor]  # the samples' named arrays; an entry is 0 if its sample lacks the array
    tables: dict[str, list[bytes]]  # the distinct entries of each array of bytes, whose tensor has their places here
    samples: Tensor  # the number of the token's sample, from 0
    lengths: Tensor  # the trained tokens of its sample
    episode_lengths: Tensor  # the trained tokens of its episode
    policy_versions: Tensor

    def only(self, indices: NDArray[np.int64]) -> Self:
        """Returns the micro-batch with only these of its trained tokens."""
        on_device = torch.from_numpy(indices).to(self.targets.device, non_blocking=True)
        tensors: dict[str, Any] = {name: one[on_device] for name, one in vars(self).items() if torch.is_tensor(one)}
        arrays = {name: values[on_device] for name, values in self.arrays.items()}
        return replace(self, **tensors, arrays=arrays, predictors_on_the_host=self.predictors_on_the_host[indices])


@dataclass(frozen=True)
class Packer:
    """Splits groups into micro-batches, and builds each one. A subclass says how the samples are laid out."""

    device: torch.device
    dtype: torch.dtype

    def plan(self, groups: Sequence[Samples], limit: int, ranks: int) -> list[Samples]:
        """Returns the samples of each micro-batch, equally many micro-batches for each rank. Some may be empty."""
        # A micro-batch has one temperature, and in a mix of tasks there may be several.
        by_temperature: dict[float | None, list[Samples]] = {}
        for group in groups:
            if group:
                by_temperature.setdefault(group[0].temperature, []).append(group)
        return [samples for alike in by_temperature.values() for samples in self._split(alike, limit, ranks)]

    def size(self, samples: Samples) -> int:
        """Returns the number of tokens that the model reads."""
        raise NotImplementedError

    def micro_batch(self, samples: Samples) -> MicroBatch:
        layout = self._lay_out(samples)
        layout = replace(layout, inputs=layout.inputs | self._input_arrays(samples, layout))
        trained = [np.flatnonzero(sample.loss_mask) for sample in samples]  # the positions, in each sample
        lengths = [len(positions) for positions in trained]

        def at_trained_tokens(rows: Iterable[list[Any]]) -> Tensor:
            # Slicing first spares numpy the conversion of a long prompt.
            return self._joined(np.array(row[at[0] :])[at - at[0]] for row, at in zip(rows, trained, strict=True))

        def for_each_token(values: Iterable[int]) -> Tensor:
            return self._joined(map(np.full, lengths, values))

        arrays = {}
        tables = {}
        for name, rows in _rows_by_name(samples).items():
            if isinstance(rows[0][0], bytes):
                tables[name], rows = _numbered(rows)
            arrays[name] = at_trained_tokens(rows)

        predictors = np.concatenate([places[at - 1] for places, at in zip(layout.places, trained, strict=True)])
        return MicroBatch(
            layout=layout,
            temperature=samples[0].temperature,
            predictors=self._joined([predictors]),
            predictors_on_the_host=predictors,
            targets=at_trained_tokens(sample.token_ids for sample in samples),
            arrays=arrays,
            tables=tables,
            samples=for_each_token(range(len(samples))),
            lengths=for_each_token(lengths),
            episode_lengths=for_each_token(s.episode_tokens or own for s, own in zip(samples, lengths, strict=True)),
            policy_versions=for_each_token(sample.policy_version for sample in samples),
        )

    def _split(self, groups: Sequence[Samples], limit: int, ranks: int) -> list[Samples]:
        raise NotImplementedError

    def _lay_out(self, samples: Samples) -> Layout:
        raise NotImplementedError

    def _input_arrays(self, samples: Samples, layout: Layout) -> dict[str, Tensor]:
        """Returns the bytes of each entry where its token is predicted, as [rows, tokens, bytes]. The rest are 0."""
        rows, width = layout.inputs["input_ids"].shape
        tensors = {}
        for name in {name for sample in samples for name in sample.input_arrays}:
            size = max(len(entry) for sample in samples for entry in sample.input_arrays.get(name, ()))
            flat = np.zeros(rows * width, f"S{size}")
            for sample, places in zip(samples, layout.places, strict=True):
                entries = sample.input_arrays.get(name, [])[1:]
                flat[places[: len(entries)]] = entries
            if size:
                tensors[name] = self._joined([flat.view(np.uint8).reshape(rows, width, size)])
        return tensors

    def _joined(self, parts: Iterable[NDArray[Any]]) -> Tensor:
        tensor = torch.from_numpy(np.concatenate(list(parts)))
        return tensor.to(self.device, torch.float32 if tensor.is_floating_point() else None, non_blocking=True)


class Packed(Packer):
    """Puts a micro-batch in one row, with no padding, as a prefix tree: tokens that samples begin with stand once."""

    def size(self, samples: Samples) -> int:
        return sum(_input_length(sample) - shared for sample, shared in _depth_first(samples))

    def _split(self, groups: Sequence[Samples], limit: int, ranks: int) -> list[Samples]:
        """Returns as few micro-batches as fit the limit. Ranks wait for each other, so their sizes are alike."""
        trees = [list(_depth_first(group)) for group in groups]
        # The trunk is what all samples begin with, such as a system prompt. Every micro-batch has it once.
        outermost = [_comparable(branch.sample) for tree in trees for branch in (tree[0], tree[-1])]
        trunk = shared_length(min(outermost), max(outermost))
        room = max(limit - trunk, 1)
        beyond_trunk = sum(_input_length(sample) - max(shared, trunk) for tree in trees for sample, shared in tree)
        largest_piece = min(room, math.ceil(beyond_trunk / ranks))

        pieces = [piece for tree in trees for piece in _pieces(tree, trunk, largest_piece)]
        # A sample that is over the limit has a micro-batch to itself.
        pieces = [_Piece(min(piece.size, room), piece.samples) for piece in pieces]
        pieces.sort(key=lambda piece: -piece.size)
        if self.device.type == "cpu":
            room = min(room, room_on_a_cpu(pieces[0].size, trunk))
        fewest_rounds = math.ceil(sum(piece.size for piece in pieces) / (room * ranks))
        for rounds in itertools.count(fewest_rounds):
            batches = _dealt(pieces, rounds * ranks)
            if batches[0].size <= room:
                break
        return [batch.samples for batch in batches]

    def _lay_out(self, samples: Samples) -> Layout:
        branches: list[ModelInput] = []  # what each sample adds to the row
        prefixes = []  # how many tokens come before each branch
        width = 0  # of the row so far
        pairs = 0.0
        path = np.arange(0)  # where the last sample's tokens are in the row
        places = {}
        for sample, shared in _depth_first(samples):
            own = sample.model_input[shared:-1]
            if own:
                path = np.append(path[:shared], width + np.arange(len(own)))
                width += len(own)
                branches.append(own)
                prefixes.append(shared)
                pairs += len(own) * (shared + len(own) / 2)
            places[id(sample)] = path
        row = ModelInput.joined(branches)
        lengths = [len(branch) for branch in branches]
        blocks = Blocks(lengths, prefixes, self.device, self.dtype)
        inputs = {
            "input_ids": torch.tensor([row.token_ids]).to(self.device, non_blocking=True),
            "position_ids": blocks.positions[None],
            "grpo_attention": blocks,
            "grpo_recurrence": Forks(lengths, prefixes, self.device),
        }
        return Layout(inputs, row.media, width, pairs, [places[id(sample)] for sample in samples])


def room_on_a_cpu(largest_group: int, trunk: int) -> int:
    """Returns the most tokens beyond the trunk that are worth packing together on a CPU.

    A group still stays whole, and a long trunk is seldom computed again.
    """
    return max(largest_group, _ENOUGH_FOR_A_CPU, _TOKENS_FOR_EACH_OF_THE_TRUNK * trunk)


class Padded(Packer):
    """Gives each sample a row of its own. The padding is on the right, where no causal model sees it."""

    def size(self, samples: Samples) -> int:
        return sum(map(_input_length, samples))

    def _split(self, groups: Sequence[Samples], limit: int, ranks: int) -> list[Samples]:
        left = sorted(itertools.chain(*groups), key=_input_length, reverse=True)
        most_rows = math.ceil(len(left) / ranks)
        batches = []
        while left:
            rows_that_fit = max(limit // _input_length(left[0]), 1)
            rows = min(rows_that_fit, most_rows)
            batches.append(left[:rows])
            del left[:rows]
        while len(batches) % ranks:
            batches.append([])
        return batches

    def _lay_out(self, samples: Samples) -> Layout:
        rows = [sample.model_input[:-1] for sample in samples]
        width = max(map(len, rows))
        flat = ModelInput.joined(row + ModelInput([0] * (width - len(row))) for row in rows)
        inputs = {"input_ids": torch.tensor(flat.token_ids).view(-1, width).to(self.device, non_blocking=True)}
        pairs = sum(len(row) ** 2 / 2 for row in rows)
        places = [index * width + np.arange(len(row)) for index, row in enumerate(rows)]
        return Layout(inputs, flat.media, self.size(samples), pairs, places)


def _rows_by_name(samples: Samples) -> dict[str, list[list[Any]]]:
    """Returns each array's entries, sample by sample. A sample that lacks an array has zeros there."""
    zeros = zeros_of(sample.arrays for sample in samples)
    return {
        name: [sample.arrays.get(name) or [zero] * len(sample.token_ids) for sample in samples]
        for name, zero in zeros.items()
    }


def _numbered(rows: list[list[bytes]]) -> tuple[list[bytes], list[list[int]]]:
    """Returns the distinct entries, and the rows with each entry's place among those."""
    places: dict[bytes, int] = {}
    numbers = [[places.setdefault(entry, len(places)) for entry in row] for row in rows]
    return list(places), numbers


class _Branch(NamedTuple):
    sample: TrainingSample
    shared: int  # how many of its first tokens an earlier sample of the tree has too


class _Piece(NamedTuple):
    size: int  # in tokens, without the trunk's
    samples: Samples


def _comparable(sample: TrainingSample) -> list[int]:
    """Returns what the model reads, for comparing with another sample. The last token predicts nothing."""
    numbers = sample.model_input.comparable[:-1]
    for entries in sample.input_arrays.values():  # with other entries, the same tokens give other results
        read = entries[1:]
        for attachment in sample.media:  # it is shared as a whole, or not at all
            first = attachment.places[0]
            read[first] = b"".join(read[first : attachment.places[-1] + 1])
        numbers = [number ^ (zlib.crc32(entry) << 32) for number, entry in zip(numbers, read, strict=True)]
    return numbers


def _input_length(sample: TrainingSample) -> int:
    return len(sample.token_ids) - 1


def _depth_first(samples: Samples) -> Iterator[_Branch]:
    """Walks the samples' prefix tree. In sorted order, a sample shares the most with the one just before it."""
    previous: list[int] = []
    for sample in sorted(samples, key=_comparable):
        inputs = _comparable(sample)
        yield _Branch(sample, shared_length(previous, inputs))
        previous = inputs


def _pieces(tree: list[_Branch], trunk: int, limit: int) -> Iterator[_Piece]:
    """Cuts a tree into pieces within the limit. A sample counts for at least 1, so that a limit of 1 parts all."""
    size = 0
    samples: Samples = []
    for sample, shared in tree:
        length = _input_length(sample)
        if samples and size + max(length - shared, 1) > limit:
            yield _Piece(size, samples)
            size = 0
            samples = []
        already_there = shared if samples else trunk
        size += max(length - already_there, 1)
        samples.append(sample)
    yield _Piece(size, samples)


def _dealt(pieces: list[_Piece], count: int) -> list[_Piece]:
    """Adds each piece to the smallest of `count` micro-batches. Returns those, the largest first."""
    batches: list[Samples] = [[] for _ in range(count)]
    sizes = [(0, index) for index in range(count)]  # a heap
    for piece in pieces:
        size, index = sizes[0]
        heapq.heapreplace(sizes, (size + piece.size, index))
        batches[index] += piece.samples
    return [_Piece(size, batches[index]) for size, index in sorted(sizes, reverse=True)]
