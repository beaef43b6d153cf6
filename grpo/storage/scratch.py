"""Creates scratch folders that are removed however the run ends."""

import contextlib
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from grpo.storage.paths import RunPaths
from grpo.supervisor import Child

SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True)
class Scratch:
    """Holds the scratch folders of a generator server on this machine."""

    in_memory: Path
    temporary: Path  # not in memory, where a container allows no compiled kernel to run


@contextlib.asynccontextmanager
async def scratch_folder(parent: Path, purpose: str, run_dir: Path, locked: bool) -> AsyncIterator[Path]:
    """Yields a new folder. If we have `locked` the run folder, it first removes those that killed keepers left."""
    run_id = hashlib.sha256(bytes(run_dir)).hexdigest()[:12]
    separator = "-" if locked else "+"  # so that the lock's holder leaves the folders of other commands alone
    prefix = f"grpo-{purpose}-{run_id}{separator}"
    if locked:
        for leftover in parent.glob(f"{prefix}*"):  # noqa: ASYNC240 (only during start-up)
            shutil.rmtree(leftover, ignore_errors=True)  # its keeper may be removing it right now
    folder = parent / f"{prefix}{secrets.token_hex(4)}"
    async with Child.removing(folder, RunPaths(run_dir).run_log):
        folder.mkdir(0o777 if parent == run_dir else 0o700)
        yield folder


@contextlib.asynccontextmanager
async def local_scratch(run_dir: Path, locked: bool) -> AsyncIterator[Scratch]:
    temporary = Path(tempfile.gettempdir())
    memory = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else temporary
    async with (
        scratch_folder(memory, "weights", run_dir, locked) as in_memory,
        scratch_folder(temporary, "tmp", run_dir, locked) as on_disk,
    ):
        yield Scratch(in_memory, on_disk)
