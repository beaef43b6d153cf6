"""Hands weights to vLLM as files, in shared memory if they fit.

With LoRA the base is written once. A version is then its adapter and links to the base, and vLLM's workers merge them.
"""

import copy
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import save_file
from torch import Tensor

from grpo.generator.vllm.client import Client, WeightsVersion
from grpo.generator.vllm.plugin.grpo_wire import ADAPTER_FILE, Checksum, buckets
from grpo.model.weights import WeightStream
from grpo.supervisor import Supervisor, Thread, Wait

_WRITING = Wait("writing weights for vLLM has taken {seconds} s", "Check the disk of run.dir.")


class _Written(NamedTuple):
    version: WeightsVersion
    folder: Path
    checksum: str


class WeightFiles:
    """Writes each version of the weights to a folder, and keeps the newest for a server that comes back."""

    def __init__(self, supervisor: Supervisor, thread: Thread, in_memory: Path | None, on_disk: Path) -> None:
        self._supervisor = supervisor
        self._thread = thread
        self._in_memory = in_memory
        self._on_disk = on_disk
        self._root: Path | None = None  # one of those two folders, chosen at the first write
        self._base: Checksum | None = None  # of LoRA's base, once that is written
        self._written: list[_Written] = []

    async def stage(self, weights: WeightStream, version: WeightsVersion) -> None:
        """Writes the weights, which makes them the ones to deliver."""
        with self._supervisor.watch.waiting(_WRITING):
            folder, checksum = await self._thread.call(self._write, weights, version.label)
            self._written.append(_Written(version, folder, checksum))

    async def deliver(self, client: Client) -> WeightsVersion:
        """Loads the weights into a paused server, and returns their version once each worker has proved it."""
        version, folder, checksum = self._written[-1]
        await client.load_files(folder, checksum)
        return version

    async def drop_older(self) -> None:
        """Frees all versions but the newest. No server is loading those any more."""
        while len(self._written) > 1:
            folder = self._written.pop(0).folder
            if folder != self._written[-1].folder:  # they are the same if a version was loaded twice
                await self._thread.call(shutil.rmtree, folder)

    def _write(self, weights: WeightStream, name: str) -> tuple[Path, str]:
        """Writes one version. Returns its folder and its checksum."""
        if self._root is None:
            self._root = self._choose_root(weights)
        folder = self._root / name
        folder.mkdir(exist_ok=True)
        adapter = _adapter_as_saved(weights) if weights.lora else None
        if adapter:
            checksum = self._link_base(weights, folder)
            save_file(dict(checksum.passing(adapter.items())), folder / ADAPTER_FILE)
        else:
            checksum = _write_buckets(weights, folder)
        return folder, str(checksum)

    def _choose_root(self, weights: WeightStream) -> Path:
        # Two versions exist for a moment, and vLLM needs shared memory of its own.
        needed = 3 * weights.skeleton.get_memory_footprint()
        if self._in_memory and shutil.disk_usage(self._in_memory).free > needed:
            return self._in_memory
        return self._on_disk

    def _link_base(self, weights: WeightStream, folder: Path) -> Checksum:
        """Links LoRA's base, which is written the first time, into the folder. Returns a copy of its checksum."""
        assert weights.lora
        base = folder.with_name("base")
        if self._base is None:
            self._base = _write_buckets(replace(weights, read=weights.lora.read_base), base)
        for file in base.iterdir():
            link = folder / file.name
            if not link.exists():
                link.symlink_to(Path("..", base.name, file.name))
        return copy.deepcopy(self._base)


def _write_buckets(weights: WeightStream, folder: Path) -> Checksum:
    folder.mkdir(exist_ok=True)
    checksum = Checksum()
    on_host = ((key, tensor.contiguous().cpu()) for key, tensor in weights.as_saved())
    for number, bucket in enumerate(buckets(checksum.passing(on_host))):
        save_file(dict(bucket), folder / f"{number:05d}.safetensors")
    return checksum


def _adapter_as_saved(weights: WeightStream) -> dict[str, Tensor] | None:
    """Returns the adapter by the names that vLLM knows, or None if saving fuses or splits an adapted weight."""
    assert weights.lora
    adapter = weights.lora.read_adapter()
    names = weights.saved_names()
    if adapter.keys() - names.keys():
        return None
    return {f"{names[name]}:{part}": tensor.cpu() for name, parts in adapter.items() for part, tensor in parts.items()}
