"""Applies sets of allowed tokens to logits, on their device, and for any chunk of the vocabulary."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.model.token_sets import EVERY_TOKEN, TokenSet, listed_ids, stored_bits


class Masks:
    """Holds the allowed tokens of some places, as compactly as their sets. No method waits for the device."""

    def __init__(self, sets: list[TokenSet], set_of_each_place: Tensor) -> None:
        def on_device(values: NDArray[Any]) -> Tensor:
            return torch.from_numpy(values).to(set_of_each_place.device, non_blocking=True)

        self._set_of_each_place = set_of_each_place
        self._is_free = on_device(np.array([tokens == EVERY_TOKEN for tokens in sets]))  # [sets]

        # The sets that list their ids become pairs of an id and its set. In the order of the ids, a chunk's are a run.
        lists = [listed_ids(tokens) for tokens in sets]
        counts = np.array([len(ids) for ids in lists])
        ids = np.concatenate(lists)
        order = ids.argsort()
        self._ids_on_the_host = ids[order]
        self._ids = on_device(self._ids_on_the_host)
        self._set_of_each_id = on_device(np.arange(len(sets), dtype=np.int32).repeat(counts)[order])
        self._has_one_token = on_device(counts == 1)

        # The others become the rows of a table.
        rows = {number: bits for number, bits in enumerate(map(stored_bits, sets)) if len(bits)}
        table = np.zeros((len(rows), max(map(len, rows.values()), default=0)), np.uint8)
        for row, bits in zip(table, rows.values(), strict=True):
            row[: len(bits)] = bits
        self._table = on_device(table)
        self._set_of_each_row = on_device(np.array(list(rows), np.int64))
        self._bit_values = on_device(1 << np.arange(8, dtype=np.uint8))

    @property
    def is_forced(self) -> Tensor:
        """Says for each place whether it allows just one token."""
        return self._has_one_token[self._set_of_each_place]

    def forbidden(self, start: int, width: int) -> Tensor:
        """Returns [places, width], for the ids from `start` on. `start` is a multiple of 8."""
        allowed = self._is_free[:, None].repeat(1, width)  # [sets, width]

        octets = self._table[:, start // 8 : (start + width + 7) // 8]
        flags = (octets[:, :, None] & self._bit_values).flatten(1)[:, :width].bool()
        allowed[self._set_of_each_row, : flags.shape[1]] = flags

        run = slice(*self._ids_on_the_host.searchsorted([start, start + width]).tolist())
        allowed.index_put_((self._set_of_each_id[run], self._ids[run] - start), allowed.new_ones(()))
        return allowed.logical_not_()[self._set_of_each_place]
