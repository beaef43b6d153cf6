"""Weights on their way to vLLM, as files."""

import contextlib
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from transformers import PreTrainedModel

from grpo.generator.vllm.plugin.grpo_vllm import Checksum
from grpo.supervisor import Child

_SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True)
class Published:
    version: int
    label: str  # unique to this start of this run, so also the salt of the prefix cache
    folder: Path
    checksum: str


@contextlib.asynccontextmanager
async def scratch_folder(run_dir: Path, local: bool) -> AsyncIterator[Path]:
    """A folder that is removed however the run ends: in the run folder, or with `local` in memory."""
    parent = run_dir
    if local:
        parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else Path(tempfile.gettempdir())
    # The run folder is locked, so whatever has its prefix was left when a keeper was killed too.
    prefix = f"grpo-weights-{hashlib.sha256(bytes(run_dir)).hexdigest()[:12]}-"
    for leftover in parent.glob(f"{prefix}*"):
        shutil.rmtree(leftover, ignore_errors=True)  # its keeper may be at it this moment
    folder = parent / f"{prefix}{secrets.token_hex(4)}"
    async with Child.removing(folder, run_dir / "logs" / "run.log"):
        folder.mkdir(0o700 if local else 0o777)
        yield folder


class WeightFiles:
    """Keeps the newest version on hand, for a server that comes back."""

    def __init__(self, in_memory: Path | None, on_disk: Path) -> None:
        self.run_token = secrets.token_hex(8)
        self._in_memory, self._on_disk = in_memory, on_disk
        self._root: Path | None = None

    def write(self, model: PreTrainedModel, version: int) -> Published:
        if self._root is None:
            # Two versions exist for a moment, and vLLM needs shared memory of its own.
            fits = self._in_memory and shutil.disk_usage(self._in_memory).free > 3 * model.get_memory_footprint()
            self._root = self._in_memory if fits and self._in_memory else self._on_disk
        label = f"{self.run_token}-{version}"
        folder = self._root / label
        model.save_pretrained(folder)  # it also gives the tensors the names and layout that vLLM expects
        checksum = Checksum()
        for file in folder.glob("*.safetensors"):
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (it is no dict)
                    checksum.add(name, tensors.get_tensor(name))
        return Published(version, label, folder, str(checksum))
