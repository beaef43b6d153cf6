"""Defines a list that holds millions of rows in little memory: compressed, and if they are many on the disk."""

import bisect
import pickle
from collections.abc import Iterator
from typing import Generic, TypeVar

from grpo.data.spill import Place, Spill

T = TypeVar("T")

_BLOCK_BYTES = 1 << 16  # decompressed in well under a millisecond


class CompressedList(Generic[T]):
    """Holds values in compressed blocks. Each look-up returns a copy, so that no caller can change the data."""

    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self._blocks: list[tuple[bytes | Place, int]] = []  # each with its size before compression
        self._last_read: tuple[int, list[bytes]] = (-1, [])  # so that reading in order decompresses each block once
        self._starts = [0]  # the index of the first value of each block, then of the tail
        self._tail: list[bytes] = []
        self._tail_bytes = 0

    def append(self, value: T) -> None:
        pickled = pickle.dumps(value)
        self._tail.append(pickled)
        self._tail_bytes += len(pickled)
        if self._tail_bytes >= _BLOCK_BYTES:
            self._compress_tail()

    def _compress_tail(self) -> None:
        import pyarrow as pa  # here, so that a small file needn't wait for the import

        block = pickle.dumps(self._tail)
        compressed = pa.compress(block, "zstd").to_pybytes()
        self._blocks.append((self._spill.keep(compressed), len(block)))
        self._starts.append(len(self))
        self._tail = []
        self._tail_bytes = 0

    def __len__(self) -> int:
        return self._starts[-1] + len(self._tail)

    def __getitem__(self, index: int) -> T:
        block = bisect.bisect_right(self._starts, index) - 1
        values = self._tail if block == len(self._blocks) else self._decompressed(block)
        value: T = pickle.loads(values[index - self._starts[block]])
        return value

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def _decompressed(self, block: int) -> list[bytes]:
        import pyarrow as pa

        last_block, values = self._last_read
        if block != last_block:
            kept, size = self._blocks[block]
            values = pickle.loads(pa.decompress(self._spill.read(kept), size, "zstd"))
            self._last_read = (block, values)
        return values
