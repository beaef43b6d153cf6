"""Writes files and folders atomically, so that a crash or a power cut leaves each one whole or absent."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

_PARTIAL, _OLD = ".grpo-partial", ".grpo-old"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, content: str | bytes, durable: bool = True) -> None:
    partial = _hidden(path, _PARTIAL)
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    if durable:
        sync(partial)
    partial.replace(path)


@contextlib.contextmanager
def replacing_folder(path: Path, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yields an empty folder to fill, which replaces `path` once it is synced to disk, unless `check` raises."""
    partial = _hidden(path, _PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)  # left by a writer that was killed
    partial.mkdir()
    try:
        yield partial
        for entry in [*partial.rglob("*"), partial]:
            sync(entry)
        check()
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)  # on a full disk, this frees what the error report needs
        raise
    if replaced := path.exists():
        path.rename(_hidden(path, _OLD))
    partial.rename(path)
    sync(path.parent)
    if replaced:
        shutil.rmtree(_hidden(path, _OLD))


def remove_folder(path: Path) -> None:
    """Removes the folder after renaming it, so that half of a folder is never taken for a whole one."""
    shutil.rmtree(path.rename(_hidden(path, _PARTIAL)))


def clear_leftovers(parent: Path) -> None:
    """Cleans up after writes in this folder that a kill interrupted, and restores a folder that was being replaced."""
    for old in parent.glob(f".*{_OLD}"):
        if (path := parent / old.name[1 : -len(_OLD)]).exists():
            shutil.rmtree(old)
        else:
            old.rename(path)
    for partial in parent.glob(f".*{_PARTIAL}"):
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink()


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")
