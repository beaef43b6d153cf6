"""Writes a model's safetensors files a tensor at a time. The library's own writer needs a whole file's at once.

Such a file is the length of its header in 8 bytes, the header, which is JSON, and then the tensors' bytes.
"""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from transformers import utils
from transformers.modeling_utils import str_to_torch_dtype

from grpo.errors import RunError

_TYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}
_MOST_FILE_BYTES = 50e9  # as in `save_pretrained`


def write_tensors(
    planned: dict[str, Tensor],
    tensors: Iterable[tuple[str, Tensor]],
    folder: Path,
    most_file_bytes: float = _MOST_FILE_BYTES,
) -> None:
    """Writes the tensors, which may come in any order. `planned` has their shapes and types beforehand."""
    files = _split(planned, most_file_bytes)
    with contextlib.ExitStack() as stack:
        places: dict[str, tuple[BinaryIO, int]] = {}
        for file_name, in_this_file in files.items():
            file = stack.enter_context((folder / file_name).open("wb"))
            places |= {name: (file, start) for name, start in _write_header(file, in_this_file).items()}
        for name, tensor in tensors:
            if name not in places or (tensor.shape, tensor.dtype) != (planned[name].shape, planned[name].dtype):
                raise RunError(f"The model's tensor {name} is not what its config describes, so it can't be written.")
            _write_at(*places.pop(name), tensor)
            del tensor  # it may be a view of a whole stack of experts, and the next layer is about to be gathered
    if places:
        raise RunError(f"The model has no tensor {min(places)}, which its config describes, so it can't be written.")
    if len(files) > 1:
        _write_index(files, folder)


def _split(planned: dict[str, Tensor], most_file_bytes: float) -> dict[str, dict[str, Tensor]]:
    """Returns each file's tensors, by the file's name."""
    parts: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, tensor in planned.items():
        if filled and filled + tensor.nbytes > most_file_bytes:
            parts.append({})
            filled = 0
        parts[-1][name] = tensor
        filled += tensor.nbytes
    if len(parts) == 1:
        return {utils.SAFE_WEIGHTS_NAME: parts[0]}
    return {f"model-{number:05}-of-{len(parts):05}.safetensors": part for number, part in enumerate(parts, start=1)}


def _write_header(file: BinaryIO, planned: dict[str, Tensor]) -> dict[str, int]:
    """Returns where in the file each tensor starts. Wide types come first, which keeps every tensor aligned."""
    entries: dict[str, Any] = {}
    end = 0
    for name in sorted(planned, key=lambda name: (-planned[name].itemsize, name)):
        tensor = planned[name]
        offsets = [end, end + tensor.nbytes]
        entries[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        end += tensor.nbytes
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    return {name: 8 + len(header) + entry["data_offsets"][0] for name, entry in entries.items()}


def _write_at(file: BinaryIO, start: int, tensor: Tensor) -> None:
    flat = tensor.cpu().contiguous().flatten()
    file.seek(start)
    file.write(flat.view(torch.uint8).numpy().data)


def _write_index(files: dict[str, dict[str, Tensor]], folder: Path) -> None:
    total_size = sum(tensor.nbytes for part in files.values() for tensor in part.values())
    weight_map = {name: file_name for file_name, part in files.items() for name in part}
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / utils.SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
