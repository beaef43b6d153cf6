"""Writes that a crash or a power cut leaves either whole or not there."""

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


def replace_file(path: Path, text: str, durable: bool = True) -> None:
    partial = _hidden(path, _PARTIAL)
    partial.write_text(text, encoding="utf-8")
    if durable:
        sync(partial)
    partial.replace(path)


@contextlib.contextmanager
def replacing_folder(path: Path, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Gives an empty folder to fill, which takes the path's place once it is on the disk and `check` agrees."""
    partial = _hidden(path, _PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)  # of a writer that was killed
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
    """Renames it first, so that half of a folder is never taken for a whole one."""
    shutil.rmtree(path.rename(_hidden(path, _PARTIAL)))


def clear_leftovers(parent: Path) -> None:
    """Mends what a kill in the middle of the functions above left in this folder."""
    for old in parent.glob(f".*{_OLD}"):
        if (path := parent / old.name[1 : -len(_OLD)]).exists():
            shutil.rmtree(old)
        else:
            old.rename(path)
    for partial in parent.glob(f".*{_PARTIAL}"):
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink()


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")
