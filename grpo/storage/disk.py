"""Writes files and folders atomically, so that a crash or a power cut leaves each one whole or absent."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from grpo.errors import InputError, RunError

_PARTIAL = ".grpo-partial"  # ends the name of what is being written or removed
_OLD = ".grpo-old"  # ends the name of a folder that is being replaced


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
        usual_mode = partial.stat().st_mode & 0o666  # as the umask has it
        for entry in [*partial.rglob("*"), partial]:
            mode = entry.stat().st_mode & 0o777
            if mode == 0o600 and mode != usual_mode:  # safetensors writes for the owner alone
                entry.chmod(usual_mode)
            sync(entry)
        check()
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)  # on a full disk, this frees what the error report needs
        raise
    replaced = path.exists()
    if replaced:
        path.rename(_hidden(path, _OLD))
    partial.rename(path)
    sync(path.parent)
    if replaced:
        shutil.rmtree(_hidden(path, _OLD))


def remove_folder(path: Path) -> None:
    """Removes the folder after renaming it, so that half of a folder is never taken for a whole one."""
    renamed = path.rename(_hidden(path, _PARTIAL))
    shutil.rmtree(renamed)


def clear_leftovers(parent: Path) -> None:
    """Cleans up after writes in this folder that a kill interrupted, and restores a folder that was being replaced."""
    for old in parent.glob(f".*{_OLD}"):
        path = parent / old.name.removeprefix(".").removesuffix(_OLD)
        if path.exists():
            shutil.rmtree(old)
        else:
            old.rename(path)
    for partial in parent.glob(f".*{_PARTIAL}"):
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink()


def explain(error: BaseException | None, run_dir: Path) -> str | None:
    """Returns the cause and the cure if the disk caused this error. torch and safetensors wrap the system's own."""
    full = f"The disk is full. Free space for {run_dir}, or lower checkpoint.keep."
    too_large = f"A file in {run_dir} is over the limit on a file's size. Raise `ulimit -f`, or use another disk."
    explanations = {errno.ENOSPC: full, errno.EDQUOT: full, errno.EFBIG: too_large}
    for _ in range(10):  # a chain of causes may be a circle
        if error is None or isinstance(error, RunError | InputError):
            break
        for number, explanation in explanations.items():
            if os.strerror(number) in str(error):
                return explanation
        if isinstance(error, OSError) and Path(str(error.filename)).is_relative_to(run_dir):
            return f"{error.filename}: {error.strerror}. Check that path, its permissions and its disk."
        error = error.__cause__ or error.__context__
    return None


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")
