"""The folder of checkpoints: each is whole or not there, and is checked before it is trusted."""

import json
import logging
import re
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from grpo import disk
from grpo.episode import Position
from grpo.errors import InputError, shorten

log = logging.getLogger(__name__)

FORMAT = 1
_MANIFEST = "checkpoint.json"


class Manifest(BaseModel):
    format: int = FORMAT
    position: Position
    settings: dict[str, Any]  # those that a resume must not change
    files: dict[str, int]  # each one's CRC-32


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest


class Checkpoints:
    def __init__(self, root: Path, keep: int, check: Callable[[], None]) -> None:
        """`check` raises if a checkpoint that has been written must no longer take its place."""
        self._root, self._keep, self._check = root, keep, check

    def newest(self) -> Checkpoint | None:
        """The newest whole one. Damaged ones after it are set aside; if all are damaged, it refuses."""
        damaged: dict[Path, str] = {}
        for folder in reversed(self._folders()):
            try:
                checkpoint = Checkpoint(folder, _verified(folder))
            except (OSError, ValueError) as error:
                damaged[folder] = shorten(" ".join(str(error).split()), 200)
                continue
            for path, cause in damaged.items():
                aside = path.rename(path.with_name(f"{path.name}.damaged-{time.time_ns() // 10**6}"))
                message = "The checkpoint %s is damaged (%s). It is now %s, and %s is used."
                log.warning(message, path, cause, aside.name, folder.name)
            return checkpoint
        if damaged:
            causes = "".join(f"\n  {path.name}: {cause}" for path, cause in damaged.items())
            raise InputError(
                f"Every checkpoint in {self._root} is damaged. Restore one from a copy, or set another "
                f"run.dir to start anew.{causes}"
            )
        return None

    def write(self, position: Position, settings: dict[str, Any], save_weights: Callable[[Path], None]) -> Path:
        self._root.mkdir(exist_ok=True)
        folder = self._root / f"step-{position.step:06d}"
        with disk.replacing_folder(folder, self._check) as partial:
            save_weights(partial)
            files = {file.name: _crc(file) for file in sorted(partial.iterdir())}
            content = Manifest(position=position, settings=settings, files=files).model_dump(mode="json")
            (partial / _MANIFEST).write_text(json.dumps({**content, "crc": _crc_of(content)}, indent=1))
        for old in self._folders()[: -self._keep]:
            disk.remove_folder(old)
        return folder

    def _folders(self) -> list[Path]:
        folders = [path for path in self._root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")))


def _verified(folder: Path) -> Manifest:
    content = json.loads((folder / _MANIFEST).read_bytes())
    if not isinstance(content, dict) or content.pop("crc", None) != _crc_of(content):
        raise ValueError(f"{_MANIFEST} does not match its checksum")
    if content["format"] > FORMAT:
        raise InputError(f"{folder}: has format {content['format']}, from a later grpo. Upgrade grpo.")
    manifest = Manifest.model_validate(content)
    for name, crc in manifest.files.items():
        if _crc(folder / name) != crc:
            raise ValueError(f"{name} does not match its checksum")
    return manifest


def _crc_of(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc
