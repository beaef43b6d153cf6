"""Stores a checkpoint's master weights and AdamW state, in a form that any number of ranks can write and read."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from grpo import migrations

_TENSORS_IN_A_FILE = 64


def save(folder: Path, masters: dict[str, Tensor], moments: dict[str, Any], group: Any) -> None:
    write = partial(dcp.save, storage_writer=_Writer(folder))  # type: ignore[attr-defined]
    _run(write, {"model": masters, "optimizer": moments}, folder, group)


def load(folder: Path, masters: dict[str, Tensor], moments: dict[str, Any], group: Any) -> None:
    """Fills the given tensors in place, and reads no others."""
    _Reader(folder).fill({"model": masters, "optimizer": moments}, group)


class StoredMasters:
    """Reads a checkpoint's master weights one at a time, each put together from the shards of all ranks."""

    def __init__(self, folder: Path) -> None:
        self._reader = _Reader(folder)

    def read(self, name: str, shape: torch.Size) -> Tensor:
        master = torch.zeros(shape, dtype=torch.float32)
        self._reader.fill({"model": {name: master}}, group=None)
        return master


class _Reader(FileSystemReader):
    """Reads a checkpoint's table of contents only once, since with many ranks that takes seconds."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder = folder
        self._contents = super().read_metadata()
        keys = self._contents.state_dict_metadata
        self._weights = {key.removeprefix("model.") for key in keys if key.startswith("model.")}

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self._contents

    def fill(self, sections: dict[str, dict[str, Any]], group: Any) -> None:
        added = set(migrations.added_weights(sections["model"], self._weights))
        for name in added:
            if not migrations.is_drawn_at_random(name):
                sections["model"][name].zero_()
            for moment in sections.get("optimizer", {}).get(name, {}).values():
                moment.zero_()
        stored_names = {
            name: migrations.stored_tensor_name(name, self._weights) for name in sections["model"] if name not in added
        }
        state = {
            section: {stored_names[name]: value for name, value in named.items() if name in stored_names}
            for section, named in sections.items()
        }
        _run(partial(dcp.load, storage_reader=self), state, self._folder, group)  # type: ignore[attr-defined]


class _Writer(FileSystemWriter):
    """Writes several files for each rank, as torch keeps the host's copy of a GPU tensor until its file is closed."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        results = []
        for start in range(0, len(plan.items), _TENSORS_IN_A_FILE):
            naming = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{start}_")
            part = replace(plan, items=plan.items[start : start + _TENSORS_IN_A_FILE], storage_data=naming)
            results += super().write_data(part, planner).wait()
        written = torch.futures.Future[Any]()
        written.set_result(results)
        return written


def _run(operation: Any, state: dict[str, Any], folder: Path, group: Any) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    try:
        operation(state, checkpoint_id=folder, process_group=group, no_dist=group is None)
    except dcp.CheckpointException as wrapper:  # type: ignore[attr-defined]
        # It is no Exception, and hides the one that says what happened.
        error, _ = next(iter(wrapper.failures.values()))
        raise error from error.__context__
