"""Keeps a large data set on the disk of the run folder, so that a run's memory does not grow with its data.

The file has no name, so the system removes it however the process ends. It is not in /tmp, which may be memory.
"""

import os
import shutil
import tempfile
import threading
import weakref
from pathlib import Path
from typing import BinaryIO, NamedTuple

from grpo.errors import RunError

_HELD_BYTES = 16 << 20


class Place(NamedTuple):
    """Says where some bytes are in the file."""

    start: int
    length: int


class Spill:
    """Stores pieces of data: the first few megabytes in memory, and the rest in a file."""

    def __init__(self, near: Path = Path()) -> None:
        """Takes the folder on whose disk the file should be. That folder need not exist yet."""
        self.folder = _writable_folder(near.absolute())
        self._file: BinaryIO | None = None
        self._written = 0
        self._held = 0
        self._lock = threading.Lock()

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    def keep(self, data: bytes) -> bytes | Place:
        """Returns what `read` takes to give the data back. While there is room in memory, that is the data itself."""
        if self._held + len(data) > _HELD_BYTES:
            return self.write(data)
        self._held += len(data)
        return data

    def write(self, data: bytes) -> Place:
        with self._lock:
            try:
                self._append(data)
            except OSError as error:
                raise RunError(
                    f"{self.folder}: {error.strerror}. A large data set is kept on that disk while it is in use, and "
                    f"had taken {self._written / 1e6:,.0f} MB so far. Free space there, or put run.dir on another disk."
                ) from None
            place = Place(self._written, len(data))
            self._written += len(data)
            return place

    def read(self, kept: bytes | Place) -> bytes:
        if isinstance(kept, bytes):
            return kept
        assert self._file
        return os.pread(self._file.fileno(), kept.length, kept.start)

    def _append(self, data: bytes) -> None:
        if not self._file:
            self._file = tempfile.TemporaryFile(buffering=0, dir=self.folder)  # noqa: SIM115 (closed with the spill)
            weakref.finalize(self, self._file.close)
        try:
            done = 0
            while done < len(data):
                done += os.pwrite(self._file.fileno(), data[done:], self._written + done)
        except OSError:
            self._file.truncate(0)  # the run ends, and needs room on that disk to record why
            raise


def _writable_folder(near: Path) -> Path:
    """Returns the folder or its nearest parent. `grpo check` may be given a run.dir that only another machine has."""
    nearest = next(folder for folder in (near, *near.parents) if os.path.isdir(folder))  # noqa: PTH112 (never raises)
    writable = [folder for folder in (nearest, Path.cwd()) if os.access(folder, os.W_OK)]
    return writable[0] if writable else Path(tempfile.gettempdir())
