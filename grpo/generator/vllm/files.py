"""Hands weights to vLLM as files, in shared memory if they fit.

With LoRA the base is written once. A version is then its adapter and links to the base, and vLLM's workers merge them.
"""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from grpo.generator.vllm.client import Client, WeightsVersion
from grpo.generator.vllm.plugin.grpo_wire import ADAPTER_FILE, Checksum, buckets
from grpo.model.weights import WeightStream
from grpo.supervisor import Supervisor, Thread, Wait

_WRITING = Wait("writing weights for vLLM has taken {seconds} s", "Check the disk of run.dir.")


class WeightFiles:
    """Keeps the newest version on hand, for a server that comes back."""

    def __init__(self, supervisor: Supervisor, thread: Thread, in_memory: Path | None, on_disk: Path) -> None:
        self._supervisor, self._thread, self._in_memory, self._on_disk = supervisor, thread, in_memory, on_disk
        self._root: Path | None = None
        self._base: Checksum | None = None  # once it is written
        self._written: list[tuple[WeightsVersion, Path, str]] = []

    async def stage(self, weights: WeightStream, version: WeightsVersion) -> None:
        """Writes the weights, which makes them the ones to deliver."""
        with self._supervisor.watch.waiting(_WRITING):
            self._written.append((version, *await self._thread.call(self._write, weights, version.label)))

    async def deliver(self, client: Client) -> WeightsVersion:
        """Loads the weights into a paused server, and returns their version once each worker has proved it."""
        version, folder, checksum = self._written[-1]
        await client.load_files(folder, checksum)
        return version

    async def drop_older(self) -> None:
        """Frees all versions but the newest. No server is loading those any more."""
        while len(self._written) > 1:
            _, folder, _ = self._written.pop(0)
            if folder != self._written[-1][1]:  # else a version was loaded twice
                await self._thread.call(shutil.rmtree, folder)

    def _write(self, weights: WeightStream, name: str) -> tuple[Path, str]:
        if self._root is None:
            # Two versions exist for a moment, and vLLM needs shared memory of its own.
            needed = 3 * weights.skeleton.get_memory_footprint()
            fits = self._in_memory and shutil.disk_usage(self._in_memory).free > needed
            self._root = self._in_memory if fits and self._in_memory else self._on_disk
        (folder := self._root / name).mkdir(exist_ok=True)
        if not weights.lora or not (adapter := _adapter_as_saved(weights)):
            return folder, str(_write_buckets(weights, folder))
        base = self._root / "base"
        self._base = self._base or _write_buckets(replace(weights, read=weights.lora.read_base), base)
        for file in base.iterdir():
            if not (link := folder / file.name).exists():
                link.symlink_to(Path("..", base.name, file.name))
        checksum = copy.deepcopy(self._base)
        save_file(dict(checksum.passing(adapter.items())), folder / ADAPTER_FILE)
        return folder, str(checksum)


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
    adapter, names = weights.lora.read_adapter(), weights.saved_names()
    if adapter.keys() - names.keys():
        return None
    return {f"{names[name]}:{part}": tensor.cpu() for name, parts in adapter.items() for part, tensor in parts.items()}
