"""Defines a list that holds millions of rows in about as much memory as their compressed file takes on disk."""

import bisect
import functools
import pickle
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

_BLOCK_BYTES = 1 << 16  # decompressed in well under a millisecond, since the event loop looks rows up


class CompressedList(Generic[T]):
    """Holds values in compressed blocks. Each look-up returns a copy, so that no caller can change the data."""

    def __init__(self) -> None:
        self._blocks: list[tuple[bytes, int]] = []  # each with its size before compression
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
        self._blocks.append((pa.compress(block, "zstd").to_pybytes(), len(block)))
        self._starts.append(len(self))
        self._tail = []
        self._tail_bytes = 0

    def __len__(self) -> int:
        return self._starts[-1] + len(self._tail)

    def __getitem__(self, index: int) -> T:
        block = bisect.bisect_right(self._starts, index) - 1
        values = self._tail if block == len(self._blocks) else _decompress(*self._blocks[block])
        value: T = pickle.loads(values[index - self._starts[block]])
        return value

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))


@functools.lru_cache(maxsize=1)  # so that reading in order decompresses each block once
def _decompress(block: bytes, size: int) -> list[bytes]:
    import pyarrow as pa

    return list(pickle.loads(pa.decompress(block, size, "zstd")))
