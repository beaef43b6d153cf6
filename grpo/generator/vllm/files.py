"""Hands weights to vLLM as files, in shared memory if they fit.

With LoRA the base is written once. A version is then its adapter and links to the base, and vLLM's workers merge them.
One bucket is written while the next is gathered. The servers go on sampling until all of them are written.
"""

import copy
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from grpo.generator.vllm.client import Client, WeightsVersion
from grpo.generator.vllm.gathering import Gatherer
from grpo.generator.vllm.plugin.grpo_wire import ADAPTER_FILE, Checksum
from grpo.generator.vllm.sent import adapter_as_sent, as_sent
from grpo.model.weights import WeightStream
from grpo.supervisor import Supervisor, Thread, Wait

log = logging.getLogger(__name__)

_HOST = torch.device("cpu")
_WRITING = Wait("writing weights for vLLM has taken {seconds} s", "Check the disk of run.dir.")


class _Written(NamedTuple):
    version: WeightsVersion
    folder: Path
    checksum: str


class WeightFiles:
    """Writes each version of the weights to a folder, and keeps the newest for a server that comes back."""

    def __init__(
        self, supervisor: Supervisor, thread: Thread, gatherer: Gatherer, in_memory: Path | None, on_disk: Path
    ) -> None:
        self._supervisor = supervisor
        self._thread = thread
        self._gatherer = gatherer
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
        adapter = adapter_as_sent(weights) if weights.lora else None
        if adapter:
            checksum = self._link_base(weights, folder)
            self._write_adapter(adapter, checksum, folder)
        else:
            checksum = self._write_buckets(weights, folder)
        return folder, str(checksum)

    def _choose_root(self, weights: WeightStream) -> Path:
        if not self._in_memory:
            log.info("The weights are written to run.dir, where servers that this process did not start can read them.")
            return self._on_disk
        # Two versions exist for a moment, and vLLM needs shared memory of its own.
        needed = 3 * weights.skeleton.get_memory_footprint()
        free = shutil.disk_usage(self._in_memory).free
        if free > needed:
            return self._in_memory
        log.warning(
            "The weights are written to run.dir at each step, which is slower than shared memory: %s has %.2f GB "
            "free, and they need %.2f GB. Make it larger (in Docker, with --shm-size), or set "
            "generator.weight_sync=broadcast.",
            self._in_memory.parent,
            free / 1e9,
            needed / 1e9,
        )
        return self._on_disk

    def _link_base(self, weights: WeightStream, folder: Path) -> Checksum:
        """Links LoRA's base, which is written the first time, into the folder. Returns a copy of its checksum."""
        assert weights.lora
        base = folder.with_name("base")
        if self._base is None:
            self._base = self._write_buckets(replace(weights, read=weights.lora.read_base), base)
        for file in base.iterdir():
            link = folder / file.name
            if not link.exists():
                link.symlink_to(Path("..", base.name, file.name))
        return copy.deepcopy(self._base)

    def _write_buckets(self, weights: WeightStream, folder: Path) -> Checksum:
        folder.mkdir(exist_ok=True)
        checksum = Checksum()
        with self._gatherer.buckets(as_sent(weights), checksum, _HOST) as buckets:
            for number, bucket in enumerate(buckets):
                save_file(dict(bucket.tensors()), folder / f"{number:05d}.safetensors")
        return checksum

    def _write_adapter(self, adapter: dict[str, Tensor], checksum: Checksum, folder: Path) -> None:
        with self._gatherer.buckets(adapter.items(), checksum, _HOST) as buckets:
            on_host = {name: tensor for bucket in buckets for name, tensor in bucket.tensors()}
        save_file(on_host, folder / ADAPTER_FILE)
