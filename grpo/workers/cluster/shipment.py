"""Gets the users' code to a node that does not share this machine's files, without their data or their secrets."""

import contextlib
import hashlib
import io
import os
import pickle
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from grpo.sandbox import paths
from grpo.supervisor import masking
from grpo.types import OBJECT_FILE
from grpo.workers.job import Job

T = TypeVar("T")

_FILE_BYTES = 10_000_000
_ALL_BYTES = 100_000_000
_MOST_ENTRIES = 50_000  # of the project that are looked at, the shallowest first
_MARKS_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class File:
    """Describes one file of a shipment."""

    mode: int
    digest: str | None  # of code. Other files, such as a log, may change while they stay the project's own.


@dataclass(frozen=True)
class Shipment:
    """Lists the files of the users' project, by their paths on the run's machine."""

    working_folder: Path
    import_folders: list[Path]  # of the users' own, on Python's path
    files: dict[Path, File]

    def is_here(self) -> bool:
        """Says whether this machine has the project at the same paths, with the same code."""
        return os.access(self.working_folder, os.X_OK) and all(map(self._has, self.files))

    def unpack(self, contents: dict[Path, bytes], root: Path) -> "Copy":
        """Writes the files below the root, each at its whole path, so that relative paths between them hold."""
        copy = Copy(root, self._paths())
        for folder in (self.working_folder, *self.import_folders):
            copy.path_of(folder).mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            file = copy.path_of(path)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            file.chmod(self.files[path].mode)
        return copy

    def _has(self, path: Path) -> bool:
        if not os.access(path, os.R_OK):
            return False
        digest = self.files[path].digest
        return digest is None or digest == _digest(path.read_bytes())

    def _paths(self) -> frozenset[str]:
        """Returns its files and their folders, but no folder above the project, such as /tmp."""
        tops = {self.working_folder, *self.import_folders, *(file.parent for file in self.files)}
        between = {folder for top in tops for folder in top.parents if not tops.isdisjoint(folder.parents)}
        return frozenset(str(path) for path in [*self.files, *tops, *between] if path != path.parent)


@dataclass(frozen=True)
class Copy:
    """Is a shipment that has been unpacked on a node."""

    root: Path
    originals: frozenset[str]

    def path_of(self, original: Path) -> Path:
        return self.root / original.relative_to("/")

    def pointing_here(self, value: T) -> T:
        """Returns the value with each text in it that names a shipped file, or `file.py:name`, naming the copy."""
        pickled = io.BytesIO()
        pickler = _Marking(pickled)
        pickler.originals = self.originals
        pickler.dump(value)
        unpickler = _Moving(io.BytesIO(pickled.getvalue()))
        unpickler.root = self.root
        moved: T = unpickler.load()
        return moved


class _Marking(pickle.Pickler):
    """Marks the paths in a value. Pickling reaches each text, in whatever settings or arguments it is."""

    originals: frozenset[str]

    def persistent_id(self, value: Any) -> bytes | None:
        is_a_path = type(value) is str and not self.originals.isdisjoint([value, value.rpartition(":")[0]])
        return os.fsencode(value) if is_a_path else None


class _Moving(pickle.Unpickler):
    root: Path

    def persistent_load(self, marked: bytes) -> str:
        return f"{self.root}{os.fsdecode(marked)}"


class Packed:
    """Holds a shipment with its contents as they were at the run's start, so that every node gets the same."""

    def __init__(self, jobs: list[Job], private: list[Path]) -> None:
        """Reads the project, so it blocks."""
        self.contents: dict[Path, bytes] = {}
        self.left_out: list[Path] = []  # for their size, or for a secret in them
        self._files: dict[Path, File] = {}
        self._room = _ALL_BYTES
        self._software = set(paths.software())
        self._private = {path.resolve() for path in [*private, *paths.private_on_this_machine()]}
        self._secrets = list(map(os.fsencode, masking.replacements()))

        code = {use.rpartition(":")[0] for job in jobs for use in job.uses}
        named = [file for job in jobs for file in job.files if self._may_send_named(file, str(file) in code)]
        has_users_code = any(job.uses or job.is_driven_by_the_model for job in jobs)
        import_folders = self._import_folders() if has_users_code else []
        # An object's file is in the run folder, which is no project.
        projects = [file.parent for file in named if file.name != OBJECT_FILE and not self._is_installed(file)]
        if has_users_code:
            projects += [Path.cwd(), *import_folders]
        found = list(self._files_in(projects))
        for file in [*named, *sorted(found, key=lambda file: file.suffix != ".py")]:
            if file not in self._files:
                self._add(file, is_code=file in named or file.suffix == ".py")
        self.shipment = Shipment(Path.cwd(), import_folders, self._files)

    def _import_folders(self) -> list[Path]:
        """Returns the folders on Python's path that are the users' own. A node has grpo already."""
        folders = [Path(folder).absolute() for folder in sys.path if Path(folder).is_dir()]
        ours = Path(__file__).parents[3]
        return [folder for folder in folders if folder != ours and not self._is_installed(folder)]

    def _may_send_named(self, file: Path, is_imported: bool) -> bool:
        """Says whether to send a file that the settings name. A word of a command may be a program, or the data."""
        if is_imported:
            return True
        # What holds the working directory hides nothing, since a project may well be in ~/.cache.
        around = {Path.cwd(), *Path.cwd().parents}
        places = {file, file.resolve(), *file.resolve().parents} - around
        is_private = any(place in self._private or paths.is_private(place) for place in places)
        return not is_private and not self._is_installed(file)

    def _is_installed(self, path: Path) -> bool:
        real = path.resolve()
        return not self._software.isdisjoint([real, *real.parents]) or any(map(_is_an_environment, path.parents[:2]))

    def _files_in(self, projects: list[Path]) -> Iterator[Path]:
        """Yields the files that may be sent, the shallowest first. Of links it takes only those to Python's files."""
        waiting = deque(folder for folder in dict.fromkeys(projects) if folder != folder.parent)
        tops = set(waiting)
        seen = 0
        while waiting and seen < _MOST_ENTRIES:
            with contextlib.suppress(PermissionError, FileNotFoundError):  # then the users' code can't read it either
                for entry in sorted(waiting.popleft().iterdir()):
                    seen += 1
                    if paths.is_private(entry) or entry.resolve() in self._private:
                        continue
                    if entry.is_symlink():
                        if entry.is_file() and entry.resolve().suffix == ".py":
                            yield entry
                    elif entry.is_file():
                        yield entry
                    elif entry.is_dir() and entry not in tops and self._is_the_users_own(entry):
                        waiting.append(entry)

    def _is_the_users_own(self, folder: Path) -> bool:
        return folder.name != "__pycache__" and folder not in self._software and not _is_an_environment(folder)

    def _add(self, file: Path, is_code: bool) -> None:
        try:
            status = file.stat()
            fits = file.name == OBJECT_FILE or status.st_size <= min(_FILE_BYTES, self._room)
            content = file.read_bytes() if fits else None
        except (PermissionError, FileNotFoundError):  # then the users' code can't read it here either
            return
        if content is None or (not is_code and any(secret in content for secret in self._secrets)):
            self.left_out.append(file)
            return
        self._room -= 0 if file.name == OBJECT_FILE else len(content)
        self._files[file] = File(status.st_mode & 0o700 | 0o600, _digest(content) if is_code else None)
        self.contents[file] = content


def _is_an_environment(folder: Path) -> bool:
    return any(os.access(folder / name, os.F_OK) for name in _MARKS_AN_ENVIRONMENT)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
