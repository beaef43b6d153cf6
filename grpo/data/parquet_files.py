"""Reads Parquet, a batch at a time, as plain Python values."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from grpo.data.record import MAX_DEPTH, MAX_SIZE, TOO_DEEP, TOO_LARGE, Record
from grpo.errors import InputError, shorten

_BATCH_BYTES = 1 << 20


def read_parquet(path: Path) -> Iterator[tuple[int, Record]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # With these options, a row group is streamed, however large it is.
        with pq.ParquetFile(path, buffer_size=_BATCH_BYTES, pre_buffer=False) as file:
            to_convert = [field.name for field in file.schema_arrow if _needs_conversion(field.type, 1, path)]
            number = 0
            for batch in file.iter_batches(_batch_size(file.metadata, path), use_threads=False):
                # maps_as_pydicts makes this several times slower, so it is set only if needed.
                for record in batch.to_pylist(maps_as_pydicts="lossy" if to_convert else None):
                    for name in to_convert:
                        record[name] = _to_builtins(record[name])
                    yield number, record
                    number += 1
    except (pa.ArrowException, OSError, ValueError, TypeError, OverflowError) as error:
        cause = shorten(" ".join(str(error).split()), 200)
        raise InputError(f"{path}: can't be read as Parquet. Write or download it again. {cause}") from None


def _needs_conversion(kind: Any, depth: int, path: Path) -> bool:
    """Returns whether the Arrow type holds dates, times, decimals or a map's keys, which become text."""
    import pyarrow as pa

    if depth > MAX_DEPTH:
        raise InputError(f"{path}: a column {TOO_DEEP}.")
    inner = [_needs_conversion(kind.field(index).type, depth + 1, path) for index in range(kind.num_fields)]
    return any(inner) or pa.types.is_temporal(kind) or pa.types.is_decimal(kind) or pa.types.is_map(kind)


def _to_builtins(value: Any) -> Any:
    return msgspec.to_builtins(value, builtin_types=[bytes], str_keys=True, enc_hook=str)


def _batch_size(metadata: Any, path: Path) -> int:
    """Returns how many rows make about `_BATCH_BYTES`, going by the row group with the largest rows."""
    widest, first = 1, 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        widest = max(widest, group.total_byte_size // max(group.num_rows, 1))
        if widest > MAX_SIZE:  # refused before anything is decompressed
            raise InputError(f"{path}, row {first} (from 0) or one after it: {TOO_LARGE}. Shorten it.")
        first += group.num_rows
    return min(max(_BATCH_BYTES // widest, 1), 256)
