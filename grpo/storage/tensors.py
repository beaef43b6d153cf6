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
    keys = FileSystemReader(folder).read_metadata().state_dict_metadata
    stored = {key.removeprefix("model.") for key in keys if key.startswith("model.")}

    def as_stored(named: dict[str, Any]) -> dict[str, Any]:
        return {migrations.stored_tensor_name(name, stored): value for name, value in named.items()}

    state = {"model": as_stored(masters)}
    if moments:
        state["optimizer"] = as_stored(moments)
    _run(dcp.load, state, folder, group)  # type: ignore[attr-defined]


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
