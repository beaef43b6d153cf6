"""Measures and removes a folder that confined code has written to, however deep or locked it has made it."""

import contextlib
import os
import subprocess
from pathlib import Path

_MOST_ENTRIES = 10_000
_REMOVE_SECONDS = 50


def holds_more_than(folder: Path, most_bytes: int) -> bool:
    """Says whether the files are too large or too many. A folder that can't be looked into counts as too large."""
    waiting = [str(folder)]
    entries = 0
    size = 0
    while waiting:
        try:
            with os.scandir(waiting.pop()) as found:
                for entry in found:
                    entries += 1
                    with contextlib.suppress(FileNotFoundError):  # it was removed while we looked
                        size += entry.stat(follow_symlinks=False).st_blocks * 512
                    if size > most_bytes or entries > _MOST_ENTRIES:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):  # so was this
            continue
        except OSError:
            return True
    return False


def empty(folder: Path) -> None:
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            remove(entry)
        else:
            entry.unlink()


def remove(folder: Path) -> None:
    try:
        folder.rmdir()  # most are empty
    except FileNotFoundError:
        return
    except OSError:
        # shutil.rmtree fails on a folder without permissions, and on a tree that is deeper than Python's stack.
        script = 'rm -rf -- "$0" 2>/dev/null || { chmod -R u+rwx -- "$0" && rm -rf -- "$0"; }'
        subprocess.run(["/bin/sh", "-c", script, folder], check=True, timeout=_REMOVE_SECONDS)
