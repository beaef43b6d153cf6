"""Weights on their way to vLLM, as files."""

import shutil
from pathlib import Path

from safetensors import safe_open
from transformers import PreTrainedModel

from grpo.generator.vllm.client import Client
from grpo.generator.vllm.plugin.grpo_wire import Checksum
from grpo.generator.vllm.transfer import WeightsVersion
from grpo.supervisor import Supervisor, Thread, Wait

_WRITING = Wait("writing weights for vLLM has taken {seconds} s", "Check the disk of run.dir.")


class WeightFiles:
    """Keeps the newest version on hand, for a server that comes back."""

    def __init__(self, supervisor: Supervisor, thread: Thread, in_memory: Path | None, on_disk: Path) -> None:
        self._supervisor, self._thread, self._in_memory, self._on_disk = supervisor, thread, in_memory, on_disk
        self._root: Path | None = None
        self._written: list[tuple[WeightsVersion, Path, str]] = []

    async def stage(self, model: PreTrainedModel, weights: WeightsVersion) -> None:
        with self._supervisor.watch.waiting(_WRITING):
            self._written.append((weights, *await self._thread.call(self._write, model, weights.label)))

    async def deliver(self, client: Client) -> WeightsVersion:
        weights, folder, checksum = self._written[-1]
        await client.load_files(folder, checksum)
        return weights

    async def drop_older(self) -> None:
        while len(self._written) > 1:
            _, folder, _ = self._written.pop(0)
            if folder != self._written[-1][1]:  # else a version was loaded twice
                await self._thread.call(shutil.rmtree, folder)

    def _write(self, model: PreTrainedModel, name: str) -> tuple[Path, str]:
        if self._root is None:
            # Two versions exist for a moment, and vLLM needs shared memory of its own.
            fits = self._in_memory and shutil.disk_usage(self._in_memory).free > 3 * model.get_memory_footprint()
            self._root = self._in_memory if fits and self._in_memory else self._on_disk
        folder = self._root / name
        model.save_pretrained(folder)  # it also gives the tensors the names and layout that vLLM expects
        checksum = Checksum()
        for file in folder.glob("*.safetensors"):
            with safe_open(file, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118 (it is no dict)
                    checksum.add(key, tensors.get_tensor(key))
        return folder, str(checksum)
