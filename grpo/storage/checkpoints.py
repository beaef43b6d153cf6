"""Stores a run's checkpoints. Each is written atomically, and its checksums are verified before it is used."""

import json
import logging
import re
import shutil
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from grpo import migrations
from grpo.config import CheckpointConfig
from grpo.errors import InputError, RunError, shorten
from grpo.storage import disk
from grpo.types import DataState

log = logging.getLogger(__name__)

_MANIFEST = "checkpoint.json"


class Manifest(BaseModel):
    """Says what a checkpoint's weights are of. It is stored as checkpoint.json."""

    format: int = migrations.FORMAT
    position: DataState
    settings: dict[str, Any]  # those that a resume must not change
    scoring: str = ""  # stands for the rewards; evaluations are comparable only under the same one
    dtype: str | None = None  # the compute type, which an export rounds to
    files: dict[str, int] = {}  # each one's CRC-32


@dataclass(frozen=True)
class Checkpoint:
    """Is a checkpoint whose files have been verified."""

    folder: Path
    manifest: Manifest


class Checkpoints:
    """Writes, finds and prunes the checkpoints in one folder."""

    def __init__(self, root: Path, keep: int = 1, check: Callable[[], None] = lambda: None) -> None:
        """Opens the folder. `check` runs just before a new checkpoint is put in place, and may raise to stop that."""
        self._root = root
        self._keep = keep
        self._check = check

    def newest(self) -> Checkpoint | None:
        """Returns the newest intact checkpoint, if any, and renames newer damaged ones. Raises if all are damaged."""
        damaged: dict[Path, str] = {}
        for folder in map(self._folder, reversed(self.steps())):
            try:
                checkpoint = _load_verified(folder)
            except (OSError, ValueError) as error:
                damaged[folder] = shorten(" ".join(str(error).split()), 200)
                continue
            for path, cause in damaged.items():
                renamed = path.rename(path.with_name(f"{path.name}.damaged-{time.time_ns() // 10**6}"))
                message = "The checkpoint %s is damaged (%s). It is now %s, and %s is used."
                log.warning(message, path, cause, renamed.name, folder.name)
            return checkpoint
        if damaged:
            causes = "".join(f"\n  {path.name}: {cause}" for path, cause in damaged.items())
            raise InputError(
                f"Every checkpoint in {self._root} is damaged. Restore one from a copy, or set another "
                f"run.dir to start anew.{causes}"
            )
        return None

    def manifest_of(self, step: int) -> Manifest:
        """Returns what a checkpoint says of itself. It neither reads nor checks the weights."""
        return _read_manifest(self._folder(step))

    def open(self, step: int) -> Checkpoint:
        try:
            return _load_verified(self._folder(step))
        except (OSError, ValueError) as error:
            raise InputError(f"{self._folder(step)}: is damaged ({shorten(str(error), 200)}). Take another.") from None

    def write(self, manifest: Manifest, save: Callable[[Path], None]) -> Checkpoint:
        """Writes the checkpoint of the manifest's step. `save` writes the tensors into the folder that it gets."""
        self._root.mkdir(exist_ok=True)
        folder = self._folder(manifest.position.step)
        with disk.replacing_folder(folder, self._check) as partial:
            save(partial)
            files = {file.name: _crc(file) for file in sorted(partial.iterdir())}
            manifest = manifest.model_copy(update={"files": files})
            content = manifest.model_dump(mode="json")
            (partial / _MANIFEST).write_text(json.dumps({**content, "crc": _crc_of(content)}, indent=1))
        return Checkpoint(folder, manifest)

    def copy(self, other: Checkpoint, manifest: Manifest) -> Checkpoint:
        """Writes the weights and the optimizer's state of another run's checkpoint as one of this run's."""

        def save(folder: Path) -> None:
            for name in other.manifest.files:
                shutil.copyfile(other.folder / name, folder / name)

        return self.write(manifest, save)

    def newest_before(self, step: int) -> Checkpoint:
        """Returns the newest intact checkpoint of an earlier step, or else the oldest that there is."""
        steps = self.steps()
        earlier_steps = [earlier for earlier in steps if earlier < step]
        for candidate in reversed(earlier_steps or steps[:1]):
            try:
                return self.open(candidate)
            except InputError as error:
                log.warning("%s", str(error).removesuffix(" Take another."))
        raise RunError(f"{self._root} has no intact checkpoint from before step {step}. Restore one from a copy.")

    def prune(self, best: int | None, doubted: int | None = None, unproven: int | None = None) -> None:
        """Removes old checkpoints. One from a `doubted` or `unproven` step on does not displace the last before it."""
        steps = self.steps()

        def last_before(step: int) -> int:
            oldest = min(steps, default=0)
            return max((earlier for earlier in steps if earlier < step), default=oldest)

        kept = {best}
        if doubted:
            kept.add(last_before(doubted))
        if unproven:
            kept.update(step for step in steps if step >= last_before(unproven))
        for step in steps[: -self._keep]:
            if step not in kept:
                disk.remove_folder(self._folder(step))

    def remove(self, step: int) -> None:
        if step in self.steps():
            disk.remove_folder(self._folder(step))

    def remove_after(self, last: int) -> None:
        for step in reversed(self.steps()):
            if step > last:
                disk.remove_folder(self._folder(step))

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{6}|[1-9]\d{6,})", path.name) for path in self._root.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def trained_steps(self) -> list[int]:
        """Leaves out the starting weights, which are saved only to roll back to."""
        return [step for step in self.steps() if step]

    def _folder(self, step: int) -> Path:
        return self._root / f"step-{step:06d}"


def is_due(config: CheckpointConfig, step: int, unsaved_seconds: float) -> bool:
    due_by_steps = config.every and step % config.every == 0
    due_by_time = config.every_minutes and unsaved_seconds > 60 * config.every_minutes
    return bool(due_by_steps or due_by_time)


def _read_manifest(folder: Path) -> Manifest:
    content = json.loads((folder / _MANIFEST).read_bytes())
    stored_crc = content.pop("crc", None) if isinstance(content, dict) else None
    if stored_crc != _crc_of(content):
        raise ValueError(f"{_MANIFEST} does not match its checksum")
    if content["format"] > migrations.FORMAT:
        raise InputError(f"{folder}: has format {content['format']}, from a later grpo. Upgrade grpo.")
    return Manifest.model_validate(migrations.manifest(content))


def _load_verified(folder: Path) -> Checkpoint:
    manifest = _read_manifest(folder)
    for name, crc in manifest.files.items():
        if _crc(folder / name) != crc:
            raise ValueError(f"{name} does not match its checksum")
    return Checkpoint(folder, manifest)


def _crc_of(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc
